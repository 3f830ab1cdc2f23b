"""What a variant is likely to give. Each value is modelled from its own causes alone, so results are shared.

A forecast is what this compiler usually does, corrected by a Gaussian process on this study's results.
"""

import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from autotune.builder.recipe import knobs
from autotune.builder.recipe.knobs import Knob, Params
from autotune.runtime.tasks.registry import detects
from autotune.samplers.acquisition import chance_above
from autotune.samplers.gaussian_process import Floats, Term, posterior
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
_WEIGHT_OF_THE_GUESS = 0.1  # in trials
_USUAL_LOSS = 0.015
_USUAL_SNR_DB = 22
_USUAL_CHANCE = 0.85
_EARLIER_DISTANCE = 0.15  # between the same variant in this study and in an earlier one
_CHANCE_AFTER_A_CRASH = 0.4  # since it may not repeat
Observed = Sequence[tuple[Params, float]]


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
    of_extras: float = 1  # how much the user's own knobs matter, compared with the others

    def expected(self, points: Points) -> Floats:
        return np.asarray(self.usual + sum(self.effects(points)))


def _spread_by_extras(history: History) -> float:
    """How much the log FPS varies among trials that differ only in the user's own knobs."""
    others = [knob.name for knob in history.space.knobs if knob.distances.fps and knob.name in knobs.KNOBS]
    groups = defaultdict(list)
    for trial, value in itertools.islice(history.known_log_fps.items(), _MOST_OBSERVED):
        params = history.study.trials[trial].params
        groups[tuple(params[knob] for knob in others)].append(value)
    squares = sum(len(values) * float(np.var(values)) for values in groups.values())
    freedom = sum(len(values) - 1 for values in groups.values())
    return math.sqrt(
        (_WEIGHT_OF_THE_GUESS * _FPS_OF_A_CHOICE**2 + squares) / (_WEIGHT_OF_THE_GUESS + freedom)
    )


class Surrogate:
    def __init__(self, history: History) -> None:
        self._history, self._spec, self._knobs = history, history.spec, history.space.knobs
        self._first_cut = self._spec.base_graph[1]
        accuracy = {knob.name: knob.distances.accuracy for knob in self._knobs if knob.affects != "compile"}
        self._fps = _Model(
            usual=0,
            effects=self._effects_on_log_fps,
            distances={knob.name: knob.distances.fps for knob in self._knobs if knob.distances.fps},
            level=1,
            doubt=0.6,
            of_a_choice=_FPS_OF_A_CHOICE,
            of_extras=_spread_by_extras(history) / _FPS_OF_A_CHOICE,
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
        self, model: _Model, pool: Points, observed: Observed, earlier: Observed = ()
    ) -> tuple[Floats, Floats]:
        """The most telling observations come first. Those of an `earlier` study count for less."""
        own = observed[:_MOST_OBSERVED]
        observed = [*own, *earlier[: _MOST_OBSERVED - len(own)]]
        known = pool.space.coded(params for params, _ in observed)
        surprises = np.array([value for _, value in observed]) - model.expected(known)
        centre = float(surprises.mean()) if model.level and observed else 0.0
        # Many variants differ only in knobs that this forecast ignores.
        rows, twins = np.unique(pool.rows_in(pool, model.distances), return_inverse=True)
        points = Points(pool.space, np.vstack([known.codes, pool.codes[rows]]))
        is_earlier = np.zeros(len(points))
        is_earlier[len(own) : len(known)] = 1
        terms = [Term(is_earlier, _EARLIER_DISTANCE, main_effect=model.level), *self._terms(model, points)]
        mean, std = posterior(
            terms, surprises - centre, level=model.level, amplitude=model.amplitude, noise=model.noise
        )
        return model.expected(pool) + centre + mean[twins], std[twins]

    def _terms(self, model: _Model, points: Points) -> Iterator[Term]:
        for knob in (knob for knob in self._knobs if knob.name in model.distances):
            codes = points.of(knob.name)
            weight = model.of_extras if knob.name.startswith(knobs.EXTRA) else 1
            features = features_of(self._history, knob, self._history.space.labels[knob.name])
            for feature, span in features:
                yield Term(feature.coordinates[codes], span * model.distances[knob.name] * min(weight, 1))
            if features and model.of_a_choice:
                yield Term(codes.astype(float), main_effect=model.of_a_choice * weight)
        for effect in model.effects(points):
            if model.doubt and effect.any():
                yield Term(0.5 + effect, slope=model.doubt)

    def log_fps(self, pool: Points) -> tuple[Floats, Floats]:
        records = self._history.study.trials
        observed = [(records[trial].params, value) for trial, value in self._history.known_log_fps.items()]
        earlier = [
            (each.params, each.log_fps) for each in self._spec.earlier_trials if each.log_fps is not None
        ]
        mean, std = self._predict(self._fps, pool, observed, earlier)
        if running := [(result.params, 0.0) for result in self._history.running]:
            # Taking running trials as already known sends parallel ones elsewhere.
            std = self._predict(self._fps, pool, [*running, *observed], earlier)[1]
        same_compile = pool.rows_in(pool.space.coded(params for params, _ in observed), self._fps.distances)
        known = np.array([*(value for _, value in observed), np.nan])[same_compile]
        return np.where(np.isnan(known), mean, known), np.isnan(known) * np.hypot(std, _FPS_SURPRISE)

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
        observed = [(params, math.log(loss)) for params, loss in losses if loss]
        earlier = [
            (each.params, math.log(each.losses[metric]))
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
            (result.params, result.score.snr_db)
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
            (row.result.params, _CHANCE_AFTER_A_CRASH * (row.failure.kind == "compiler_crash"))
            for row in failed[: _MOST_OBSERVED // 2]
            if row.failure
        ]
        for row in self._history.built:
            latency = row.speed.extras.get("latency_ms") if row.speed else None
            bounded = ((row.result.contexts, goal.max_contexts), (latency, goal.max_latency_ms))
            observed.append(
                (
                    row.result.params,
                    float(all(not (value and most) or value <= most for value, most in bounded)),
                )
            )
        earlier = [(each.params, float(not each.has_failed)) for each in self._spec.earlier_trials]
        return self._predict(self._usable, pool, observed, earlier)[0].clip(0.03, 1)
