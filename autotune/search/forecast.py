"""What a variant is likely to give. Each value is modelled from its own causes alone, so results are shared.

A forecast is what this compiler usually does, corrected by a Gaussian process on this study's results.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from autotune.recipe.knobs import (
    COMPRESSION_LEVEL,
    END_NODES,
    OPTIMIZATION_LEVEL,
    RESOLUTION,
    Params,
)
from autotune.samplers.acquisition import chance_above
from autotune.samplers.gaussian_process import Array, posterior
from autotune.samplers.space import Points
from autotune.search.history import History
from autotune.study.goal import minimums
from autotune.tasks.registry import detects

_MOST_OBSERVED = 80
_SMALLEST_LOSS = 0.002  # of agreement; smaller ones are noise
_FPS_SURPRISE = 0.02  # allocation is erratic, so no untried compile is certain
_LEAST_CHANCE = 0.003  # nor is any untried quantization
_FPS_EXPONENT = 0.75  # of the share of pixels
_LOSS_BY_LEVEL = {"1": -0.4, "2": -0.9, "3": -1.1, "4": -1.3}  # logarithms of the effect on lost agreement


@dataclass(frozen=True)
class _Model:
    usual: Callable[[Points], Array]
    distances: Mapping[str, float]
    amplitude: float
    noise: float
    centred: bool = True  # the first result sets the scale of all the others


class Forecast:
    def __init__(self, history: History) -> None:
        self._history, self._spec, self._knobs = history, history.spec, history.space.knobs
        self._first_cut = self._spec.base_graph[1]
        fps = {knob.name: knob.distances.fps for knob in self._knobs if knob.distances.fps}
        building = {knob.name: knob.distances.building for knob in self._knobs}
        accuracy = {knob.name: knob.distances.accuracy for knob in self._knobs if knob.affects != "compile"}
        self._fps = _Model(self._usual_log_fps, fps, 0.17, 0.01)
        self._loss = _Model(self._usual_log_loss, accuracy, 1.0, 0.25)
        self._snr = _Model(lambda pool: 5 - 4 * self._usual_log_loss(pool), accuracy, 4.0, 1.0)
        self._usable = _Model(self._usual_chance, building, 0.4, 0.2, centred=False)

    def _log_share(self, size: str) -> float:
        return math.log(self._history.pixel_shares[size])

    def _usual_log_fps(self, pool: Points) -> Array:
        return (
            pool.values(RESOLUTION, lambda size: -_FPS_EXPONENT * self._log_share(size))
            + pool.values(END_NODES, lambda cut: -0.03 * (cut != self._first_cut))
            + sum(pool.values(knob.name, knob.fps_effect) for knob in self._knobs)
        )

    def _usual_log_loss(self, pool: Points) -> Array:
        def of_cut(cut: str) -> float:
            # With a detector's decoding on the chip, pixels and scores share one 8-bit scale.
            return (
                0 if cut == self._first_cut else 3 if cut == "outputs" and detects(self._spec.task) else 0.7
            )

        per_compression = pool.values(OPTIMIZATION_LEVEL, lambda level: 0.5 if int(level) >= 2 else 0.8)
        by_level = pool.values(OPTIMIZATION_LEVEL, lambda level: _LOSS_BY_LEVEL.get(level, 0))
        return (
            math.log(0.015)
            + by_level
            + pool.values(COMPRESSION_LEVEL, float) * per_compression
            + pool.values(END_NODES, of_cut)
        )

    def _usual_chance(self, pool: Points) -> Array:
        return pool.values(END_NODES, lambda cut: 0.85 if cut == self._first_cut else 0.6)

    def _features(self, pool: Points, distances: Mapping[str, float]) -> tuple[Array, Array]:
        """A column for each knob, and how far apart its ends are."""
        columns, spans = [], []
        for knob in (knob for knob in self._knobs if knob.name in distances):
            position = self._log_share if knob.name == RESOLUTION else knob.position
            labels = pool.space.columns[knob.name].values
            places = np.array(
                [position(label) for label in labels] if position else range(len(labels)), float
            )
            span = (np.ptp(places) or 1) if position else 1
            columns.append(((places - places.min()) / span)[pool.of(knob.name)])
            spans.append(span * distances[knob.name])
        return np.column_stack(columns), np.array(spans)

    def _predict(
        self, model: _Model, pool: Points, observed: Sequence[tuple[Params, float]]
    ) -> tuple[Array, Array]:
        """The most telling observations come first."""
        known = pool.space.coded(params for params, _ in observed[:_MOST_OBSERVED])
        surprises = np.array([value for _, value in observed[:_MOST_OBSERVED]]) - model.usual(known)
        offset = float(surprises.mean()) if model.centred and observed else 0.0
        # Many variants differ only in knobs that this forecast ignores.
        rows, twins = np.unique(pool.rows_in(pool, model.distances), return_inverse=True)
        (x, spans), (at, _) = (
            self._features(known, model.distances),
            self._features(pool[rows], model.distances),
        )
        mean, std = posterior(
            x, surprises - offset, at, distances=spans, amplitude=model.amplitude, noise=model.noise
        )
        return model.usual(pool) + offset + mean[twins], std[twins]

    def log_fps(self, pool: Points) -> tuple[Array, Array]:
        records = self._history.study.trials
        observed = [(records[trial].params, value) for trial, value in self._history.known_log_fps.items()]
        mean, std = self._predict(self._fps, pool, observed)
        if running := [(result.params, 0.0) for result in self._history.running]:
            # Taking running trials as already known sends parallel ones elsewhere.
            std = self._predict(self._fps, pool, [*running, *observed])[1]
        same_compile = pool.rows_in(pool.space.coded(params for params, _ in observed), self._fps.distances)
        known = np.array([*(value for _, value in observed), np.nan])[same_compile]
        return np.where(np.isnan(known), mean, known), np.isnan(known) * np.hypot(std, _FPS_SURPRISE)

    def _in_float(self, metric: str, resolution: str) -> float:
        value = getattr(self._history.study.float_scores.get(resolution), metric, None)
        return 1.0 if value is None else float(value)

    def _known(self, pool: Points, metric: str) -> Array:
        """NaN where the quantization has not been scored."""
        scored = self._history.scored
        rows = pool.rows_in(
            pool.space.coded(result.params for result in scored), self._history.quantization_knobs
        )
        return np.array([*(getattr(result, metric) for result in scored), None], float)[rows]

    def accuracy(self, pool: Points, metric: str, minimum: float) -> tuple[Array, Array, Array]:
        """The metric's mean and deviation, and its chance of reaching `minimum`."""
        observed = [
            (result.params, math.log(max(self._in_float(metric, result.resolution) - value, _SMALLEST_LOSS)))
            for result in self._history.scored
            if (value := getattr(result, metric)) is not None
        ]
        log_loss, std = self._predict(self._loss, pool, observed)
        ceiling, known = pool.values(RESOLUTION, partial(self._in_float, metric)), self._known(pool, metric)
        room = np.maximum(ceiling - minimum, _SMALLEST_LOSS / 2)
        chance = chance_above(-log_loss, np.hypot(std, self._loss.noise), -np.log(room)).clip(_LEAST_CHANCE)
        unknown, loss = np.isnan(known), np.exp(np.minimum(log_loss, 0))
        return (
            np.where(unknown, ceiling - loss, known),
            unknown * loss * np.minimum(std, 1),
            np.where(unknown, chance, known >= minimum),
        )

    def snr(self, pool: Points) -> tuple[Array, Array]:
        observed = [
            (result.params, result.snr_db) for result in self._history.scored if result.snr_db is not None
        ]
        (mean, std), known = self._predict(self._snr, pool, observed), self._known(pool, "snr_db")
        return np.where(np.isnan(known), mean, known), np.isnan(known) * std

    def chance_accurate(self, pool: Points) -> Array:
        goal, scored = self._history.goal, self._history.scored
        chance = np.ones(len(pool))
        for metric, minimum in minimums(goal).items():
            chance = chance * self.accuracy(pool, metric, minimum)[2]
        if goal.min_snr_db is not None and any(result.snr_db is not None for result in scored):
            chance = chance * chance_above(*self.snr(pool), goal.min_snr_db)
        return np.asarray(chance)

    def chance_usable(self, pool: Points) -> Array:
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
