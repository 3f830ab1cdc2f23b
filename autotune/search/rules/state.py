"""Where a search stands: how long variants take, and which may start. It follows from the study alone."""

import math
import statistics
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from autotune.builder.recipe import knobs
from autotune.builder.recipe.knobs import OPTIMIZATION_LEVEL, Params
from autotune.samplers.gaussian_process import Floats, Mask
from autotune.samplers.space import Points
from autotune.search.rules.exclusions import Exclusion, find_exclusions
from autotune.search.rules.history import History, is_exhaustive
from autotune.search.rules.more_samples import seconds_to_confirm
from autotune.search.study.recipes import bias_correction_samples, states_level_1
from autotune.search.study.trial import OWN_TUNING, SLOW, TrialResult
from autotune.values import format_seconds

# The knob that decides each stage's time, its typical seconds, and how those grow with the pixels.
_STAGES = {
    "optimize": (
        knobs.OPTIMIZATION_LEVEL,
        {"-100": 60, "0": 90, "1": 600, "2": 1100, "3": 5000, "4": 11000},
        0.7,
    ),
    "compile": (knobs.COMPILER_EFFORT, {"0": 300, "1": 700, "2": 4000, "max": 4000}, 0.3),
}
_SCORING = {"emulate", "score"}
_RECENT = 100
_OF_ONE_CONTEXT = 0.3  # of the time of a compile, which is mostly the search for a partition
_QUICK_MISS = 30  # seconds
_PAST_A_TIMEOUT = 1.5
_WORTH_A_GAMBLE = 600  # seconds; losing less to a timeout is cheaper than trusting a forecast
MARGIN = 1.2  # on a duration that must fit in the time left
_FEWEST_TRIALS_TO_FINISH = 6  # a shorter search has none to spare


class Durations:
    def __init__(self, history: History) -> None:
        self._history = history
        seen: dict[str, dict[str, list[float]]] = {stage: defaultdict(list) for stage in _STAGES}
        for result in (row.result for row in history.ended[-_RECENT:]):
            for stage, seconds in self._times_in(result).items():
                knob, _, exponent = _STAGES[stage]
                seen[stage][result.params[knob]].append(
                    seconds / history.pixel_shares[result.graph[0]] ** exponent
                )
        self._typical = {stage: dict[str, float](typical) for stage, (_, typical, _) in _STAGES.items()}
        if states_level_1(history.spec):  # bias correction takes its time for each sample
            self._typical["optimize"]["1"] *= max(1, bias_correction_samples(history.spec) / 64)
        self._seconds = {stage: _filled_in(seen[stage], typical) for stage, typical in self._typical.items()}

    def _times_in(self, result: TrialResult) -> dict[str, float]:
        runs, times = {run.name: run.seconds for run in result.stages}, {}
        if len(result.parts) > 1:
            runs = {name: sum(run.seconds for run in result.stages if run.name == name) for name in runs}
        timed_out = result.failure.limit[0] if result.failure and result.failure.limit else None
        if OWN_TUNING not in result.params and not set(SLOW) & set(
            result.remedies
        ):  # which take their own time
            if runs.keys() & _SCORING:
                times["optimize"] = sum(runs.get(name, 0) for name in ("optimize", *_SCORING))
            elif (
                timed_out == "optimize"
                and "optimize" in runs
                and result.params[knobs.OPTIMIZATION_LEVEL] != "0"
            ):
                times["optimize"] = runs["optimize"] * _PAST_A_TIMEOUT
        # Other compiles that time out are hopeless, not slow.
        if result.hef or (timed_out == "compile" and is_exhaustive(result.params)):
            times["compile"] = runs["compile"] * (1 if result.hef else _PAST_A_TIMEOUT)
            times["compile"] /= _OF_ONE_CONTEXT if result.contexts == 1 else 1
        return times

    def of_stage(self, stage: str, pool: Points) -> Floats:
        """A stage never yet timed counts as instant: a guess must not keep a trial from starting."""
        return self._scaled(stage, pool, self._seconds[stage])

    def to_optimize(self, level: str, resolution: str) -> float:
        """The seconds at a level that may lie outside the space."""
        pixels: float = self._history.pixel_shares[resolution] ** _STAGES["optimize"][2]
        return self._seconds["optimize"].get(level, 0) * pixels

    def _scaled(self, stage: str, pool: Points, seconds: dict[str, float]) -> Floats:
        knob, _, exponent = _STAGES[stage]
        shares = pool.values(knobs.RESOLUTION, self._history.pixel_shares.get)
        regime = 1 - (1 - _OF_ONE_CONTEXT) * self._history.contexts.chance(pool) if stage == "compile" else 1
        return np.asarray(pool.values(knob, lambda label: seconds.get(label, 0)) * shares**exponent * regime)

    def must_optimize(self, pool: Points) -> Mask:
        return ~pool.matches(self._history.optimized, self._history.quantization_knobs)

    def of(self, pool: Points) -> Floats:
        return self.of_stage("compile", pool) + self.of_stage("optimize", pool) * self.must_optimize(pool)

    def over_limits(self, pool: Points) -> dict[str, Floats]:
        """By stage, each variant's seconds where it is expected to time out, and otherwise 0."""
        limits = self._history.study.settings.limits
        allowed = {"optimize": limits.optimize, "compile": limits.value("compile")}
        if limits.compile is None:  # which has let slower compiles finish
            runs = (run for row in self._history.built if (run := row.result.stage("compile")))
            allowed["compile"] = max([allowed["compile"], *(_PAST_A_TIMEOUT * run.seconds for run in runs)])
        expected = {
            "optimize": self.of_stage("optimize", pool) * self.must_optimize(pool),
            "compile": self.of_stage("compile", pool),
        }
        return {
            stage: seconds * (seconds > max(allowed[stage], _WORTH_A_GAMBLE))
            for stage, seconds in expected.items()
        }

    def weights(
        self,
        pool: Points,
        chance_of_compiling: Floats | float = 1,
        risk: Floats | float = 0,
        *,
        is_hunt: bool = False,
    ) -> Floats:
        """For comparing variants, which needs ratios even before anything has been timed.

        `risk` is the chance that the compile fails, which may take far longer than one that works.
        A hunt's compile is held to one context, and otherwise ends at once.
        """
        optimize, compile_ = (
            self._scaled(stage, pool, self._seconds[stage] if self._seconds["compile"] else typical)
            for stage, typical in self._typical.items()
        )
        if is_hunt:
            fits, misses = self._history.contexts.chance(pool), self._history.misses
            missed = statistics.fmean(
                [run.seconds for each in misses if (run := each.stage("compile"))] or [_QUICK_MISS]
            )
            single = compile_ * _OF_ONE_CONTEXT / (1 - (1 - _OF_ONE_CONTEXT) * fits)
            compile_, risk = fits * single + (1 - fits) * missed, risk * fits
        failed = (row.result.stage("compile") for row in self._history.failures[-_RECENT:])
        lost = statistics.fmean([run.seconds for run in failed if run] or [0])
        compile_ = compile_ + risk * np.maximum(lost - compile_, 0)
        return np.maximum(compile_ * chance_of_compiling + optimize * self.must_optimize(pool), 1e-3)


def _filled_in(seen: dict[str, list[float]], typical: dict[str, float]) -> dict[str, float]:
    timed = {choice: statistics.median(seconds) for choice, seconds in seen.items() if choice in typical}
    if not timed:
        return {}
    pace = statistics.median(seconds / typical[choice] for choice, seconds in timed.items())
    return {choice: timed.get(choice, pace * seconds) for choice, seconds in typical.items()}


class SearchState:
    def __init__(
        self, history: History, seconds_left: float, most_kept: float = 0, *, is_overlapping: bool = False
    ) -> None:
        """Up to `most_kept` seconds are kept for confirming the winner.

        A trial that `is_overlapping` starts beside a compile, and its own compile must wait for that one.
        """
        self.is_overlapping = is_overlapping
        self.history = history
        self.space = history.space
        self.seconds_left = seconds_left - min(seconds_to_confirm(history), most_kept)
        self.durations = Durations(history)
        if is_overlapping:
            running = self.space.coded(result.params for result in history.running)
            self.seconds_left -= float(self.durations.of_stage("compile", running).sum())
        self._trials = history.study.settings.budget.trials or math.inf
        self.is_short = self._trials < _FEWEST_TRIALS_TO_FINISH
        self.trials_left = self._trials - history.counted
        self.baseline_is_due = not any(result.role == "baseline" for result in history.attempts)

    @cached_property
    def exclusions(self) -> list[Exclusion]:
        return find_exclusions(self.history)

    def random(self) -> np.random.Generator:
        return np.random.default_rng([self.history.spec.seed, self.history.counted])

    def is_down_to(self, trials: int) -> bool:
        """Whether a search of a set length has come to its last few trials."""
        return not self.is_short and self.trials_left <= trials

    def is_banned(self, params: Params) -> bool:
        point = self.space.coded([params])
        return any(exclusion.covers(point)[0] for exclusion in self.exclusions)

    def fits(self, points: Points, reserved: float = 0) -> Mask:
        """Which variants can finish in time, with `reserved` seconds of other trials still to follow."""
        return (self.durations.of(points) + reserved) * MARGIN ** (1 + bool(reserved)) < self.seconds_left

    def can_begin(self, points: Points) -> Mask:
        """A trial with nothing to optimize gains no time beside a compile, and is better chosen after it."""
        return self.durations.must_optimize(points) | (not self.is_overlapping)

    def skips_compile(self, points: Points) -> Mask:
        """Which variants are not compiled if inaccurate. The others may show a speed worth rescuing."""
        best = self.at_best_level(points).values(OPTIMIZATION_LEVEL, int)
        has_result = self.history.fastest_accurate is not None
        return (points.values(OPTIMIZATION_LEVEL, int) >= best) | (
            self.history.is_proven(points) & has_result
        )

    def at_best_level(self, points: Points) -> Points:
        """The same variants at the highest level that the limits and the time left allow."""
        limit = min(self.history.study.settings.limits.optimize, self.seconds_left / MARGIN)
        levels = sorted(self.space.choices[OPTIMIZATION_LEVEL], key=int)
        cheapest, *others = map(self.space.columns[OPTIMIZATION_LEVEL].code, levels)
        best = np.full(len(points), cheapest)
        for level in others:
            best[self.durations.of_stage("optimize", points.changed(OPTIMIZATION_LEVEL, level)) < limit] = (
                level
            )
        return points.changed(OPTIMIZATION_LEVEL, best)

    def best_level(self, params: Params) -> str:
        return str(self.at_best_level(self.space.coded([params])).params(0)[OPTIMIZATION_LEVEL])


@dataclass(frozen=True)
class Allowed:
    variants: Points
    reasons: list[str]  # each rule that left some out
    too_slow: dict[str, float]  # by stage, the longest forecast that is over its limit
    short_of_time: bool


def check_variants(state: SearchState, points: Points, reserved: float = 0) -> Allowed:
    tried = points.matches(state.history.taken, state.space.choices)
    reasons = ["It has been tried."] * bool(tried.any())
    points = points[~tried]
    banned = np.zeros(len(points), bool)
    for exclusion in state.exclusions:
        if (covered := exclusion.covers(points)).any():
            banned |= covered
            reasons.append(exclusion.why)
    points = points[~banned]
    over = state.durations.over_limits(points)
    too_slow = {stage: float(seconds.max()) for stage, seconds in over.items() if seconds.any()}
    points = points[np.asarray(sum(over.values()) == 0)]
    fits = state.fits(points, reserved)
    reasons += [*slow_stages(too_slow), *["It cannot finish in the time left."] * (not fits.all())]
    return Allowed(points[fits], reasons, too_slow, not fits.all())


def slow_stages(too_slow: dict[str, float]) -> list[str]:
    return [
        f"Variants that are expected to {stage} for longer than limits.{stage}, "
        f"up to {format_seconds(seconds)}."
        for stage, seconds in too_slow.items()
    ]


def why_forbidden(state: SearchState, params: knobs.Params, reserved: float = 0) -> str | None:
    if not state.space.holds(params):
        return knobs.conflict(params) or "Only the baseline has this choice."
    return next(iter(check_variants(state, state.space.coded([params]), reserved).reasons), None)


def allowed_variants(state: SearchState, reserved: float = 0) -> Allowed:
    """Of a large space, a sample is enough."""
    history, refused = state.history, list[Allowed]()
    leaders = [*(row.result.params for row in history.built[:3]), history.spec.baseline]
    for part in state.space.parts(leaders, state.random(), {}):
        allowed = check_variants(state, part, reserved)
        if len(allowed.variants):
            return allowed
        refused.append(allowed)
    return Allowed(
        state.space.coded([]),
        list(dict.fromkeys(reason for each in refused for reason in each.reasons)),
        dict(sorted(item for each in refused for item in each.too_slow.items())),
        any(each.short_of_time for each in refused),
    )
