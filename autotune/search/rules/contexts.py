"""How far each variant is from one context, which runs about three times as fast as several.

A variant fits if it needs no more of each resource than its cap allows. What it needs is learnt from the
compiler's resource tables, from the figures of a compile that did not fit, and from what has fitted.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from autotune.builder.compilers.registry import COMPILERS
from autotune.builder.recipe import knobs
from autotune.builder.recipe.knobs import (
    COMPILER_EFFORT,
    COMPRESSION_LEVEL,
    MAX_UTILIZATION,
    RESOLUTION,
    Params,
)
from autotune.builder.recipe.repairs import WIDE_OUTPUTS
from autotune.hailo.alls import settings
from autotune.hailo.alls.syntax import parse
from autotune.hailo.diagnosis.reader import RESOURCES
from autotune.samplers.gaussian_process import Floats, Mask
from autotune.samplers.space import Points
from autotune.search.study.recipes import MOST_MEMORY
from autotune.search.study.trial import ALL_16BIT, LAYERS_16BIT, TrialResult, name_of

if TYPE_CHECKING:
    from autotune.search.rules.history import History

_DEFAULT_CAP, _DEFAULT_CAP_OF_SEVERAL = 0.75, 0.6
_DOUBT_OF_A_MISS = 0.01
_MOST_OBSERVED = 48
_DRAWS = 400
_SHARPNESS = 0.015  # of the edge between fitting and not, as a logarithm
_ACTS_ON_FIT = (*knobs.GRAPH, COMPRESSION_LEVEL, MAX_UTILIZATION, COMPILER_EFFORT, knobs.PARTITION)
# By resource, the logarithm of a need is a sum of these: a constant, and slopes on the logarithms of the
# pixels and of the weights' bytes, on another cut, on 16 bits, and on being read from tables. Those add up
# to more than is needed, since the compiler spends what is spare on speed.
_USUAL = np.array(
    [[-0.2, 0.1, 0, 0.05, 0.05, 0.25], [-0.6, 0.15, 0, 0.03, 0.08, 0.3], [-0.6, 0.3, 0.8, 0.03, 0.05, 0.2]]
)
_DOUBT = np.array(
    [[0.6, 0.15, 0.15, 0.1, 0.08, 0.2], [0.6, 0.2, 0.3, 0.1, 0.1, 0.25], [0.6, 0.2, 0.3, 0.1, 0.08, 0.2]]
)


class Distance(NamedTuple):
    resource: str  # the one that binds
    load: float  # what it needs of that, over what its cap allows


def _caps(label: str, default: float = _DEFAULT_CAP) -> list[float]:
    stated = knobs.utilization_of(label)
    caps = [stated.get(name) or stated.get("all") or default for name in RESOURCES]
    return [*caps[:2], caps[2] if "memory" in stated else min(caps[2], MOST_MEMORY)]


def _width(remedies: Sequence[str]) -> float:
    """How much of the network has 16 bits, in groups of layers."""
    groups = sum(name_of(each) == LAYERS_16BIT for each in remedies)
    return 10 if ALL_16BIT in remedies else math.sqrt(groups) + 0.5 * (WIDE_OUTPUTS in remedies)


def _resource_of(unit: str) -> int:
    return RESOURCES.index("control" if "LCU" in unit else "memory" if "L3" in unit else "compute")


def _has_fitted(result: TrialResult) -> bool | None:
    """None if the trial does not tell."""
    if result.parts:
        return None
    if result.is_miss or (result.failure and result.failure.kind == "single_context_overflow"):
        return False
    is_forced = result.contexts != 1 and settings.context_mode(parse(result.script)) == "enabled"
    return None if is_forced or not result.contexts else result.contexts == 1


class ContextForecast:
    def __init__(self, history: History) -> None:
        self._history, self._space = history, history.space
        results = [*history.misses, *(row.result for row in reversed(history.ended))][:_MOST_OBSERVED]
        self._seen = [(each, fits) for each in results if (fits := _has_fitted(each)) is not None]
        self._remedies = history.inherited_remedies(history.spec.baseline)
        scripts = (history.spec.script, *itertools.chain(*history.spec.space.values()))
        is_left_open = not any("context_switch_param" in each or "context(" in each for each in scripts)
        is_left_open &= COMPILERS[history.spec.compiler].makes_hef
        # Each miss raises the chance that the next hunt must have.
        self.least_chance = 0.01 + _DOUBT_OF_A_MISS * len(history.misses) ** 2 if is_left_open else math.inf

    def _features(self, points: Points, widths: Floats | float) -> Floats:
        columns = (
            1,
            np.log(points.values(RESOLUTION, self._history.pixel_shares.get)),
            np.log(1 - points.values(COMPRESSION_LEVEL, int) / 10),
            ~points.has(knobs.END_NODES, [self._history.spec.base_graph[1]]),
            widths,
            0,
        )
        return np.column_stack(np.broadcast_arrays(*columns))

    def _log_caps(self, points: Points) -> Floats:
        caps = np.array([_caps(label) for label in self._space.labels[MAX_UTILIZATION]])[
            points.of(MAX_UTILIZATION)
        ]
        caps[points.has(COMPILER_EFFORT, settings.EXHAUSTIVE_EFFORTS)] = _caps("1.0")  # it tries them all
        return np.asarray(np.log(caps))

    @cached_property
    def _known(self) -> tuple[Points, Floats, Floats, Mask]:
        points = self._space.coded(result.params for result, _ in self._seen)
        widths = np.array([_width(result.remedies) for result, _ in self._seen])
        fitted = np.array([fits for _, fits in self._seen], bool)
        return points, self._features(points, widths), self._log_caps(points), fitted

    def _readings(self, result: TrialResult, log_caps: Floats) -> list[tuple[int, float, bool, float]]:
        """Each is a resource, the logarithm of its need, whether tables gave it, and its error."""
        if result.failure and result.failure.lacking:
            worst = {
                _resource_of(unit): load
                for unit, load in sorted(result.failure.lacking.items(), key=lambda pair: pair[1])
            }
            return [(at, math.log(load) + log_caps[at], False, 0.02) for at, load in worst.items()]
        if (result.contexts or 1) == 1:  # one context is filled up to its caps, whatever it needs
            return []
        if used := result.compiled[0].utilization:
            return [(at, math.log(max(used[name], 0.01)), True, 0.1) for at, name in enumerate(RESOURCES)]
        cap = _caps(result.params[MAX_UTILIZATION], _DEFAULT_CAP_OF_SEVERAL)[0]
        return [(0, math.log(((result.contexts or 0) - 0.5) * cap), True, 0.3)]

    @cached_property
    def _draws(self) -> tuple[Floats, Floats]:
        """Coefficients that suit the figures, weighted by how well they suit what has fitted."""
        _, features, log_caps, fitted = self._known
        precisions, sums = np.array([np.diag(each**-2) for each in _DOUBT]), _USUAL / _DOUBT**2
        is_ample = np.tile(fitted[:, None], len(RESOURCES))
        for row, (result, _) in enumerate(self._seen):
            readings = self._readings(result, log_caps[row])
            is_ample[row] |= bool(result.failure and result.failure.lacking)
            for resource, need, is_table, error in readings:
                x = np.append(features[row, :-1], is_table)
                precisions[resource] += np.outer(x, x) / error**2
                sums[resource] += x * need / error**2
                is_ample[row, resource] = False
        noise = np.random.default_rng(0).normal(size=(*_USUAL.shape, _DRAWS))
        spreads = np.linalg.inv(precisions)
        draws = spreads @ sums[..., None] + np.linalg.cholesky(spreads) @ noise
        loads = (features @ draws - log_caps.T[..., None]) / _SHARPNESS  # resource, trial, draw
        doubts = np.logaddexp(0, loads[is_ample.T]).sum(axis=0)
        doubts += np.logaddexp(0, -loads.max(axis=0)[~fitted]).sum(axis=0)
        weights = np.exp(doubts.min() - doubts)
        is_likely = weights > 1e-3
        return draws[..., is_likely], weights[is_likely] / weights[is_likely].sum()

    def _log_loads(self, points: Points, remedies: Sequence[str]) -> Floats:
        """By resource, point and draw."""
        needs = self._features(points, _width(remedies)) @ self._draws[0]
        return np.asarray(needs - self._log_caps(points).T[..., None])

    def chance(self, pool: Points, remedies: Sequence[str] | None = None) -> Floats:
        """Of fitting one context, by default with the remedies that new variants get."""
        if not self._seen or not len(pool):
            return np.zeros(len(pool))
        remedies = self._remedies if remedies is None else remedies
        among = [knob for knob in _ACTS_ON_FIT if knob in self._space.choices]
        rows, twins = np.unique(pool.rows_in(pool, among), return_inverse=True)
        points = pool[rows]
        excess = self._log_loads(points, remedies).max(axis=0)
        chance = (1 - np.tanh(excess / _SHARPNESS / 2)) / 2 @ self._draws[1]
        # A trial overrules the forecast for its own graph and quantization.
        known, features, log_caps, fitted = self._known
        is_same = (self._features(points, _width(remedies))[:, None] == features).all(axis=2)
        for knob in knobs.GRAPH:
            is_same &= points.of(knob)[:, None] == known.of(knob)
        room = self._log_caps(points)[:, None] - log_caps
        chance[(is_same & fitted & (room >= 0).all(axis=2)).any(axis=1)] = 1
        chance[(is_same & ~fitted & (room <= 0).all(axis=2)).any(axis=1)] = 0
        chance[points.has(knobs.END_NODES, self._history.spec.splits)] = 0
        if knobs.PARTITION in among:
            chance[points.has(knobs.PARTITION, ["zoo"])] = 0
        return np.asarray(chance[twins])

    def chance_of(self, params: Params, remedies: Sequence[str]) -> float:
        return float(self.chance(self._space.coded([params]), remedies)[0])

    def distance(self, params: Params) -> Distance | None:
        """None until the compiler has given figures."""
        if not any(
            (each.failure and each.failure.lacking)
            or (not fits and each.compiled and each.compiled[0].utilization)
            for each, fits in self._seen
        ):
            return None
        loads = self._log_loads(self._space.coded([params]), self._remedies)[:, 0] @ self._draws[1]
        return Distance(RESOURCES[int(loads.argmax())], math.exp(loads.max()))
