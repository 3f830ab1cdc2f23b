"""What a variant is likely to give. Each value is modelled from its own causes alone, so results are shared.

A forecast is what this compiler usually does, corrected by a Gaussian process on this study's results.
Its scales are the usual ones. Nothing is usual for many knobs of the user's own, so there they are fitted.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from autotune.builder.recipe import knobs
from autotune.builder.recipe.knobs import Knob, Params
from autotune.runtime.tasks.registry import detects
from autotune.samplers.acquisition import chance_above, evened, widening
from autotune.samplers.gaussian_process import Floats, Term, fitted_posterior, posterior
from autotune.samplers.space import Feature, Points, number_features
from autotune.search.results.goal import minimums
from autotune.search.results.ranking import SMALLEST_LOSS, in_float, quantization_loss
from autotune.search.rules.history import History

# The digits in a name, such as conv12 or a16_w16, have no order.
_NUMBER = re.compile(r"(?<![\w.])-?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?(?![\w.])")
_COMMENT = re.compile(r"#.*")
_SPAN_OF_NUMBERS = 2.0  # their ends differ more than two unordered choices do
_MOST_OBSERVED = 48
_FPS_SURPRISE = 0.02  # allocation is erratic, so no untried compile is certain
_LEAST_CHANCE = 0.003  # nor is any untried quantization
_FPS_EXPONENT = 0.75  # of the share of pixels
_LOSS_BY_LEVEL = {"1": -0.4, "2": -0.9, "3": -1.1, "4": -1.3}  # logarithms of the effect on lost agreement
_FPS_OF_A_CHOICE = 0.07
_USUAL_LOSS = 0.015
_USUAL_SNR_DB = 22
_USUAL_CHANCE = 0.85
_EARLIER_DISTANCE = 0.15  # between the same variant in this study and in an earlier one
_CHANCE_AFTER_A_CRASH = 0.4  # since it may not repeat
_GAIN_OF_ONE_CONTEXT = 2.3  # in the Model Zoo it makes 3.3 times the FPS at batch size 1, and 1.5 at 8
_PAST_A_TARGET = 1.1
_DISTANCE_OF_REGIMES = 0.6
_MOST_FOR_USUAL_SCALES = 8  # combinations of the user's own knobs


class Seen(NamedTuple):
    params: Params
    value: float
    is_single: bool = False


Observed = Sequence[Seen]


def features_of(history: History, knob: Knob, choices: Sequence[str]) -> list[tuple[Feature, float]]:
    """Each comes with how far apart its ends are, in the unit of the knob's distances."""
    if len(choices) == 1:
        return []
    if knob.name.startswith(knobs.EXTRA):
        return [(each, _SPAN_OF_NUMBERS if each.ordered else 1) for each in features_of_lines(tuple(choices))]
    if knob.name == knobs.RESOLUTION:
        places = np.array([math.log(history.pixel_shares[size]) for size in choices])
    elif knob.position:
        places = np.array([knob.position(choice) for choice in choices])
    else:
        return [(_unordered(choices), 1)]
    span = float(np.ptp(places)) or 1
    return [(Feature((places - places.min()) / span), span)]


def _ceiling(target: str) -> float:
    return -math.inf if target == "none" else math.log(_PAST_A_TARGET * float(target))


def _unordered(choices: Sequence[str]) -> Feature:
    return Feature(np.arange(len(choices), dtype=float), ordered=False)


@cache
def features_of_lines(choices: tuple[str, ...]) -> list[Feature]:
    """Script lines that differ only in their numbers are ordered by each of those numbers."""
    texts = [_COMMENT.sub("", lines) for lines in choices]
    forms = ["".join(_NUMBER.sub("0", text).split()) for text in texts]
    commonest = Counter(forms).most_common(1)[0][0]
    is_alike = np.array([form == commonest for form in forms])
    numbers = [_NUMBER.findall(text) if alike else [] for text, alike in zip(texts, is_alike, strict=True)]
    columns = (
        [float(each[place]) if each else None for each in numbers] for place in range(max(map(len, numbers)))
    )
    found = (feature for column in columns for feature in number_features(column))
    if not (varying := [feature for feature in found if np.ptp(feature.coordinates[is_alike]) > 0]):
        return [_unordered(choices)]
    others = Feature(np.where(is_alike, -1.0, np.arange(len(choices))), ordered=False)
    return varying if is_alike.all() else [*varying, others]


@dataclass(frozen=True, kw_only=True)
class _Model:
    usual: float
    effects: Callable[[Points], list[Floats]]  # what the knobs usually add to that
    distances: Mapping[str, float]
    # The rest are standard deviations: how far this study may be from the usual.
    level: float = 0
    doubt: float = 0  # of each effect, as a share of it, so that one trial can reverse an effect
    of_a_choice: float = 0  # whatever the other knobs are
    amplitude: float  # of what the knobs do together
    noise: float
    step: float = 0  # what one context usually adds

    def expected(self, points: Points) -> Floats:
        return np.asarray(self.usual + sum(self.effects(points)))


class Surrogate:
    def __init__(self, history: History) -> None:
        self._history, self._spec, self._knobs = history, history.spec, history.space.knobs
        self._first_cut = self._spec.base_graph[1]
        batch_size = history.study.settings.device.usual_batch_size
        self._extras = {knob: each for knob, each in self._spec.space.items() if knob.startswith(knobs.EXTRA)}
        self._fits_scales = math.prod(map(len, self._extras.values())) > _MOST_FOR_USUAL_SCALES
        accuracy = {knob.name: knob.distances.accuracy for knob in self._knobs if knob.affects != "compile"}
        self._fps = _Model(
            usual=0,
            effects=self._effects_on_log_fps,
            distances={knob.name: knob.distances.fps for knob in self._knobs if knob.distances.fps},
            level=1,
            doubt=0.6,
            of_a_choice=_FPS_OF_A_CHOICE,
            step=math.log(1 + _GAIN_OF_ONE_CONTEXT / batch_size**0.75),
            amplitude=0.1,
            noise=0.01,
        )
        self._loss = _Model(
            usual=math.log(_USUAL_LOSS),
            effects=self._effects_on_log_loss,
            distances=accuracy,
            level=1,
            doubt=0.5,
            amplitude=0.6,
            noise=0.2,
        )
        self._snr = _Model(
            usual=_USUAL_SNR_DB,
            effects=lambda pool: [-4 * each for each in self._effects_on_log_loss(pool)],
            distances=accuracy,
            level=10,
            doubt=0.5,
            amplitude=4,
            noise=1,
        )
        self._usable = _Model(
            usual=_USUAL_CHANCE,
            effects=self._effects_on_chance,
            distances={knob.name: knob.distances.building for knob in self._knobs},
            amplitude=0.4,
            noise=0.2,
        )

    def _log_share(self, size: str) -> float:
        return math.log(self._history.pixel_shares[size])

    def _effects_on_log_fps(self, pool: Points) -> list[Floats]:
        return [
            pool.values(knobs.RESOLUTION, lambda size: -_FPS_EXPONENT * self._log_share(size)),
            pool.values(knobs.END_NODES, lambda cut: -0.03 * (cut != self._first_cut)),
            *(pool.values(knob.name, knob.fps_effect) for knob in self._knobs),
        ]

    def _effects_on_log_loss(self, pool: Points) -> list[Floats]:
        def of_cut(cut: str) -> float:
            # With a detector's decoding on the chip, pixels and scores share one 8-bit scale.
            return (
                0 if cut == self._first_cut else 3 if cut == "outputs" and detects(self._spec.task) else 0.7
            )

        per_compression = pool.values(knobs.OPTIMIZATION_LEVEL, lambda level: 0.5 if int(level) >= 2 else 0.8)
        return [
            pool.values(knobs.OPTIMIZATION_LEVEL, lambda level: _LOSS_BY_LEVEL.get(level, 0)),
            pool.values(knobs.COMPRESSION_LEVEL, float) * per_compression,
            pool.values(knobs.END_NODES, of_cut),
        ]

    def _effects_on_chance(self, pool: Points) -> list[Floats]:
        return [pool.values(knobs.END_NODES, lambda cut: -0.25 * (cut != self._first_cut))]

    def _predict(
        self,
        model: _Model,
        pool: Points,
        observed: Observed,
        earlier: Observed = (),
        *,
        is_single: bool = False,
        explored: Sequence[Params] = (),
    ) -> tuple[Floats, Floats]:
        """The most telling observations come first. Those of an `earlier` study count for less.

        The `explored` variants have no value, but lower the doubt around them.
        """
        own = [each for each in observed if self._can_place(each.params)][:_MOST_OBSERVED]
        observed = [*own, *(each for each in earlier if self._can_place(each.params))][:_MOST_OBSERVED]
        known = pool.space.coded(each.params for each in observed)
        visited = pool.space.coded([*filter(self._can_place, explored)][-_MOST_OBSERVED:])
        # Many variants differ only in knobs that this forecast ignores.
        rows, twins = np.unique(pool.rows_in(pool, model.distances), return_inverse=True)
        points = Points(pool.space, np.vstack([known.codes, visited.codes, pool.codes[rows]]))
        regime, is_earlier = np.full(len(points), float(is_single)), np.zeros(len(points))
        regime[: len(known)] = [each.is_single for each in observed]
        is_earlier[len(own) : len(known)] = 1
        surprises = (
            np.array([each.value for each in observed])
            - model.expected(known)
            - model.step * regime[: len(known)]
        )
        if self._fits_scales and observed:
            mean, std = self._fitted(model, points, [is_earlier, regime], surprises, len(visited))
        else:
            centre = float(surprises.mean()) if model.level and observed else 0.0
            terms = [
                Term(is_earlier, _EARLIER_DISTANCE, main_effect=model.level),
                *self._terms(model, points),
            ]
            if np.ptp(regime):
                terms += [
                    Term(regime, _DISTANCE_OF_REGIMES),
                    Term(0.5 + model.step * regime, slope=model.doubt),
                ]
            mean, std = posterior(
                terms,
                surprises - centre,
                level=model.level,
                amplitude=model.amplitude,
                noise=model.noise,
                explored=len(visited),
            )
            mean += centre
        return model.expected(pool) + model.step * is_single + mean[twins], std[twins]

    def _can_place(self, params: Params) -> bool:
        """The baseline has none of the user's lines, so it says nothing about their numbers."""
        return not self._fits_scales or all(params[knob] in each for knob, each in self._extras.items())

    def _fitted(
        self, model: _Model, points: Points, labels: list[Floats], values: Floats, explored: int
    ) -> tuple[Floats, Floats]:
        columns = [(each, False) for each in labels if np.ptp(each)]
        for knob in (knob for knob in self._knobs if knob.name in model.distances):
            choices = self._extras.get(knob.name, self._history.space.labels[knob.name])
            for feature, _ in features_of(self._history, knob, choices):
                if model is self._fps or not feature.hint:
                    columns.append((feature.coordinates[points.of(knob.name)], feature.ordered))
        if not columns:
            return np.full(len(points) - len(values) - explored, values.mean()), np.full(
                len(points) - len(values) - explored, model.noise
            )
        x, visited, pool = np.split(
            np.column_stack([each for each, _ in columns]), [len(values), len(values) + explored]
        )
        if model is self._fps:
            ranked = evened(np.exp(values))
            values = values.max() + (ranked - ranked.max()) * values.std()
        random = np.random.default_rng([self._spec.seed, self._history.counted])
        return fitted_posterior(
            x, values, pool, ordered=np.array([each for _, each in columns]), explored=visited, rng=random
        )

    def _terms(self, model: _Model, points: Points) -> Iterator[Term]:
        for knob in (knob for knob in self._knobs if knob.name in model.distances):
            codes = points.of(knob.name)
            features = features_of(self._history, knob, self._history.space.labels[knob.name])
            for feature, span in features:
                yield Term(feature.coordinates[codes], span * model.distances[knob.name])
            if features and model.of_a_choice:
                yield Term(codes.astype(float), main_effect=model.of_a_choice)
        for effect in model.effects(points):
            if model.doubt and effect.any():
                yield Term(0.5 + effect, slope=model.doubt)

    def log_fps(self, pool: Points) -> Floats:
        """The expected value, over both regimes."""
        return np.asarray(sum(chance * mean for chance, mean, _ in self.regimes(pool)))

    def regimes(self, pool: Points) -> list[tuple[Floats, Floats, Floats]]:
        """For several contexts and then for one: its chance, and the mean and deviation of the log FPS."""
        history, records = self._history, self._history.study.trials
        observed = [
            Seen(records[trial].params, value, records[trial].contexts == 1)
            for trial, value in history.known_log_fps.items()
        ]
        earlier = [
            Seen(each.params, each.log_fps, each.contexts == 1)
            for each in self._spec.earlier_trials
            if each.log_fps is not None
        ]
        # Taking running trials as already known sends parallel ones elsewhere.
        explored = [result.params for result in history.running]
        if self._fits_scales:
            explored += [row.result.params for row in history.failures if row.status == "failed"]
        same_compile = pool.rows_in(pool.space.coded(each.params for each in observed), self._fps.distances)
        known = np.array([*(each.value for each in observed), np.nan])[same_compile]
        observed = [
            each
            for each in observed
            if not (each.is_single and each.value < _ceiling(each.params[knobs.FPS_TARGET]))
        ]
        single, found = history.contexts.chance(pool), []
        for is_single, chance in ((False, 1 - single), (True, single)):
            mean = std = np.zeros(len(pool))
            if chance.max() > _LEAST_CHANCE:
                mean, std = self._predict(
                    self._fps, pool, observed, earlier, is_single=is_single, explored=explored
                )
            if is_single:  # the compiler stops at a target that it can reach
                ceiling = pool.values(knobs.FPS_TARGET, _ceiling)
                is_held = np.isfinite(ceiling) & (ceiling < mean)
                mean, std = np.where(is_held, ceiling, mean), std * ~is_held
            if self._fits_scales and observed:
                std = std * widening(
                    np.exp(
                        [
                            [value]
                            for trial, value in sorted(history.known_log_fps.items())
                            if self._can_place(records[trial].params)
                        ]
                        or [[0]]
                    )
                )
            found.append(
                (
                    chance,
                    np.where(np.isnan(known), mean, known),
                    np.isnan(known) * np.hypot(std, _FPS_SURPRISE),
                )
            )
        return found

    def _known(self, pool: Points, metric: str) -> Floats:
        """NaN where the quantization has not been scored."""
        scored = self._history.scored
        rows = pool.rows_in(
            pool.space.coded(result.params for result in scored), self._history.quantization_knobs
        )
        return np.array([*(result.score.value(metric) for result in scored), None], float)[rows]

    def accuracy(self, pool: Points, metric: str, minimum: Floats | float) -> tuple[Floats, Floats, Floats]:
        """The metric's mean and deviation, and its chance of reaching `minimum`."""
        study = self._history.study
        losses = (
            (result.params, quantization_loss(study, result, metric)) for result in self._history.scored
        )
        observed = [Seen(params, math.log(loss)) for params, loss in losses if loss]
        earlier = [
            Seen(each.params, math.log(each.losses[metric]))
            for each in self._spec.earlier_trials
            if metric in each.losses
        ]
        log_loss, std = self._predict(self._loss, pool, observed, earlier)
        ceiling = pool.values(knobs.RESOLUTION, partial(in_float, study, metric=metric))
        known = self._known(pool, metric)
        room = np.maximum(ceiling - minimum, SMALLEST_LOSS / 2)
        chance = chance_above(-log_loss, np.hypot(std, self._loss.noise), -np.log(room)).clip(_LEAST_CHANCE)
        unknown, loss = np.isnan(known), np.exp(np.minimum(log_loss, 0))
        return (
            np.where(unknown, ceiling - loss, known),
            unknown * loss * np.minimum(std, 1),
            np.where(unknown, chance, known >= minimum),
        )

    def snr(self, pool: Points) -> tuple[Floats, Floats]:
        observed = [
            Seen(result.params, result.score.snr_db)
            for result in self._history.scored
            if result.score.snr_db is not None
        ]
        (mean, std), known = self._predict(self._snr, pool, observed), self._known(pool, "snr_db")
        return np.where(np.isnan(known), mean, known), np.isnan(known) * std

    def chance_accurate(self, pool: Points) -> Floats:
        goal, scored = self._history.goal, self._history.scored
        chance = np.ones(len(pool))
        for metric, minimum in minimums(goal).items():
            is_kept = metric == "accuracy_kept"
            needed = pool.values(knobs.RESOLUTION, self._history.kept_to_win) if is_kept else minimum
            chance = chance * self.accuracy(pool, metric, needed)[2]
        if goal.min_snr_db is not None and any(result.score.snr_db is not None for result in scored):
            chance = chance * chance_above(*self.snr(pool), goal.min_snr_db)
        return np.asarray(chance)

    def chance_usable(self, pool: Points) -> Floats:
        """Of building, and of keeping to the goal's bounds on contexts and latency."""
        goal = self._history.goal
        failed = [row for row in reversed(self._history.failures) if row.status == "failed"]
        observed = [
            Seen(row.result.params, _CHANCE_AFTER_A_CRASH * (row.failure.kind == "compiler_crash"))
            for row in failed[: _MOST_OBSERVED * 2 // 3]
            if row.failure
        ]
        for row in self._history.built:
            latency = row.speed.extras.get("latency_ms") if row.speed else None
            bounded = ((row.result.contexts, goal.max_contexts), (latency, goal.max_latency_ms))
            observed.append(
                Seen(
                    row.result.params,
                    float(all(not (value and most) or value <= most for value, most in bounded)),
                )
            )
        earlier = [Seen(each.params, float(not each.has_failed)) for each in self._spec.earlier_trials]
        mean, std = self._predict(self._usable, pool, observed, earlier)
        if not self._fits_scales or not observed:
            return mean.clip(0.03, 1)
        return (
            chance_above(mean, std, 0.5) if min(each.value for each in observed) < 1 else np.ones(len(pool))
        )
