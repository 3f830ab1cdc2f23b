"""What a variant is likely to give. Each figure is modelled from its own causes alone, so results are shared.

A forecast is what this compiler usually does, corrected by a Gaussian process on this study's results.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from autotune.diagnosis.explanation import LOW_SNR_DB
from autotune.recipe import knobs
from autotune.recipe.knobs import CAPS, COMPRESSION, CUT, EFFORT, FPS_TARGET, LEVEL, RESOLUTION, Params
from autotune.samplers.acquisition import chance_above
from autotune.samplers.gaussian_process import Array, posterior
from autotune.samplers.space import Pool
from autotune.search.history import History

_MOST_OBSERVED = 80
_SMALLEST_LOSS = 0.002  # of agreement; smaller ones are noise
_FPS_SURPRISE = 0.02  # allocation is erratic, so no untried compile is certain
_LEAST_CHANCE = 0.003  # nor is any untried quantization
_DEFAULT_CAP = 0.6

# Natural logarithms of the usual effect on FPS, and on the agreement that quantization loses.
_FPS_BY_CAP = ((0.3, 0.6, 0.8, 0.9, 1.0, 1.2), (-0.3, 0.0, 0.1, 0.17, 0.15, 0.0))
_FPS_BY_EFFORT = {"0": -0.15, "2": 0.17, "max": 0.18}
_FPS_EXPONENT = 0.75  # of the share of pixels
_LOSS_BY_LEVEL = {"1": -0.4, "2": -0.9, "3": -1.1, "4": -1.3}

# How far apart two choices of a knob are, where 1 means hardly related.
_FPS_DISTANCES = {RESOLUTION: 0.6, CUT: 0.2, COMPRESSION: 0.25, CAPS: 2.5, EFFORT: 0.25, FPS_TARGET: 0.1}
_BUILD_DISTANCES = {**_FPS_DISTANCES, RESOLUTION: 0.8, CUT: 1.2, CAPS: 3.0, EFFORT: 0.5, LEVEL: 0.1}
_ACCURACY_DISTANCES = {RESOLUTION: 0.3, CUT: 0.8, COMPRESSION: 0.5, LEVEL: 0.5}
_EXTRA_DISTANCE = 0.4


@dataclass(frozen=True)
class _Model:
    usual: Callable[[Pool], Array]
    distances: Mapping[str, float]
    amplitude: float
    noise: float
    centred: bool = True  # the first result sets the scale of all the others


def mean_cap(label: str) -> float:
    return statistics.fmean(knobs.caps_of(label).values()) if label != "default" else _DEFAULT_CAP


def _with_extras(distances: Mapping[str, float], among: Iterable[str]) -> dict[str, float]:
    return {**distances, **{knob: _EXTRA_DISTANCE for knob in among if knob.startswith(knobs.EXTRA)}}


class Forecast:
    def __init__(self, history: History) -> None:
        self._history, self._spec = history, history.spec
        self._first_cut = self._spec.base_graph[1]
        accuracy = _with_extras(_ACCURACY_DISTANCES, history.quantization_knobs)
        self._fps = _Model(self._usual_log_fps, _with_extras(_FPS_DISTANCES, self._spec.space), 0.17, 0.01)
        self._loss = _Model(self._usual_log_loss, accuracy, 1.0, 0.25)
        self._snr = _Model(lambda pool: 5 - 4 * self._usual_log_loss(pool), accuracy, 4.0, 1.0)
        self._usable = _Model(
            self._usual_chance, _with_extras(_BUILD_DISTANCES, self._spec.space), 0.4, 0.2, centred=False
        )

    def _log_share(self, size: str) -> float:
        return math.log(self._history.pixel_shares[size])

    def _usual_log_fps(self, pool: Pool) -> Array:
        return (
            pool.values(RESOLUTION, lambda size: -_FPS_EXPONENT * self._log_share(size))
            + pool.values(CAPS, lambda caps: np.interp(mean_cap(caps), *_FPS_BY_CAP))
            + pool.values(EFFORT, lambda effort: _FPS_BY_EFFORT.get(effort, 0))
            + pool.values(COMPRESSION, lambda level: 0.03 * int(level))
            + pool.values(CUT, lambda cut: -0.03 * (cut != self._first_cut))
            + pool.values(FPS_TARGET, lambda target: -0.02 * (target != "none"))
        )

    def _usual_log_loss(self, pool: Pool) -> Array:
        def of_cut(cut: str) -> float:
            # With a detector's decoding on the chip, pixels and scores share one 8-bit scale.
            return (
                0
                if cut == self._first_cut
                else 3
                if cut == "outputs" and self._spec.judge.layout.detects
                else 0.7
            )

        per_compression = pool.values(LEVEL, lambda level: 0.5 if int(level) >= 2 else 0.8)
        by_level = pool.values(LEVEL, lambda level: _LOSS_BY_LEVEL.get(level, 0))
        return (
            math.log(0.015)
            + by_level
            + pool.values(COMPRESSION, float) * per_compression
            + pool.values(CUT, of_cut)
        )

    def _usual_chance(self, pool: Pool) -> Array:
        return pool.values(CUT, lambda cut: 0.85 if cut == self._first_cut else 0.6)

    def _features(self, pool: Pool, distances: Mapping[str, float]) -> Array:
        ordered: dict[str, Callable[[str], float]] = {
            RESOLUTION: self._log_share,
            COMPRESSION: float,
            CAPS: mean_cap,
        }
        columns = [np.zeros((len(pool), 1))]
        for knob, distance in distances.items():
            count = len(pool.space.labels[knob])
            if count > 1:
                apart = (
                    pool.values(knob, ordered[knob])[:, None]
                    if knob in ordered
                    else np.eye(count)[pool.of(knob)] / 2**0.5
                )
                columns.append(apart * distance)
        return np.hstack(columns)

    def _predict(
        self, model: _Model, pool: Pool, observed: Sequence[tuple[Params, float]]
    ) -> tuple[Array, Array]:
        """The most telling observations come first."""
        known = pool.space.coded(params for params, _ in observed[:_MOST_OBSERVED])
        surprises = np.array([value for _, value in observed[:_MOST_OBSERVED]]) - model.usual(known)
        offset = float(surprises.mean()) if model.centred and observed else 0.0
        # Many variants differ only in knobs that this figure ignores.
        rows, twins = np.unique(pool.rows_in(pool, model.distances), return_inverse=True)
        x, at = (
            self._features(known, model.distances),
            self._features(Pool(pool.space, pool.codes[rows]), model.distances),
        )
        mean, std = posterior(
            x,
            surprises - offset,
            at,
            scales=np.ones(at.shape[1]),
            amplitude=model.amplitude,
            noise=model.noise,
        )
        return model.usual(pool) + offset + mean[twins], std[twins]

    def log_fps(self, pool: Pool) -> tuple[Array, Array]:
        records = self._history.study.trials
        observed = [(records[trial].params, value) for trial, value in self._history.known_log_fps.items()]
        mean, std = self._predict(self._fps, pool, observed)
        if running := [(record.params, 0.0) for record in self._history.running]:
            # Taking running trials as already known sends parallel ones elsewhere.
            std = self._predict(self._fps, pool, [*running, *observed])[1]
        same_compile = pool.rows_in(pool.space.coded(params for params, _ in observed), self._fps.distances)
        known = np.array([*(value for _, value in observed), np.nan])[same_compile]
        return np.where(np.isnan(known), mean, known), np.isnan(known) * np.hypot(std, _FPS_SURPRISE)

    def _float_agreement(self, size: str) -> float:
        screen = self._history.study.float_scores.get(size)
        return 1.0 if screen is None or screen.agreement is None else screen.agreement

    def _known(self, pool: Pool, figure: str) -> Array:
        """NaN where the quantization has not been scored."""
        scored = self._history.scored
        rows = pool.rows_in(
            pool.space.coded(record.params for record in scored), self._history.quantization_knobs
        )
        return np.array([*(getattr(record, figure) for record in scored), None], float)[rows]

    def agreement(self, pool: Pool, floor: float) -> tuple[Array, Array, Array]:
        """Its mean and deviation, and its chance of reaching `floor`."""
        observed = [
            (
                record.params,
                math.log(max(self._float_agreement(record.graph[0]) - record.agreement, _SMALLEST_LOSS)),
            )
            for record in self._history.scored
            if record.agreement is not None
        ]
        log_loss, std = self._predict(self._loss, pool, observed)
        ceiling, known = pool.values(RESOLUTION, self._float_agreement), self._known(pool, "agreement")
        room = np.maximum(ceiling - floor, _SMALLEST_LOSS / 2)
        chance = chance_above(-log_loss, np.hypot(std, self._loss.noise), -np.log(room)).clip(_LEAST_CHANCE)
        unknown, loss = np.isnan(known), np.exp(np.minimum(log_loss, 0))
        return (
            np.where(unknown, ceiling - loss, known),
            unknown * loss * np.minimum(std, 1),
            np.where(unknown, chance, known >= floor),
        )

    def snr(self, pool: Pool) -> tuple[Array, Array]:
        observed = [
            (record.params, record.snr_db) for record in self._history.scored if record.snr_db is not None
        ]
        (mean, std), known = self._predict(self._snr, pool, observed), self._known(pool, "snr_db")
        return np.where(np.isnan(known), mean, known), np.isnan(known) * std

    def chance_accurate(self, pool: Pool) -> Array:
        goal, scored = self._history.goal, self._history.scored
        has_agreement = not scored or any(record.agreement is not None for record in scored)
        chance = np.ones(len(pool))
        if goal.min_agreement is not None:
            native = pool.has(RESOLUTION, [self._spec.native]).astype(float)
            chance = self.agreement(pool, goal.min_agreement)[2] if has_agreement else native
        least_snr = goal.min_snr_db if has_agreement or goal.min_snr_db is not None else LOW_SNR_DB
        if least_snr is not None and any(record.snr_db is not None for record in scored):
            chance = chance * chance_above(*self.snr(pool), least_snr)
        return chance

    def chance_usable(self, pool: Pool) -> Array:
        """Of building, and of keeping to the goal's bounds on contexts and latency."""
        goal, failed = (
            self._history.goal,
            [row for row in reversed(self._history.failures) if row.status == "failed"],
        )
        observed = [(row.result.params, 0.0) for row in failed[: _MOST_OBSERVED // 2]]
        for row in self._history.built:
            latency = row.speed.extras.get("latency_ms") if row.speed else None
            bounded = ((row.result.contexts, goal.max_contexts), (latency, goal.max_latency_ms))
            observed.append(
                (
                    row.result.params,
                    float(all(not (value and most) or value <= most for value, most in bounded)),
                )
            )
        return self._predict(self._usable, pool, observed)[0].clip(0.03, 1)
