"""How long a variant will take: typical ratios from real logs, scaled by what this study has seen."""

from __future__ import annotations

import statistics
from collections import defaultdict

import numpy as np

from autotune.recipe import knobs
from autotune.samplers.gaussian_process import Floats, Mask
from autotune.samplers.space import Points
from autotune.search.history import History, is_exhaustive
from autotune.study.recipes import bias_correction_samples, states_level_1
from autotune.study.remedy import SLOW
from autotune.study.trial import OWN_TUNING, TrialResult

# The knob that decides each stage's time, its typical seconds, and how those grow with the pixels.
_STAGES = {
    "optimize": (
        knobs.OPTIMIZATION_LEVEL,
        {"-100": 60, "0": 90, "1": 600, "2": 1100, "3": 5000, "4": 11000},
        0.7,
    ),
    "compile": (knobs.COMPILER_EFFORT, {"0": 300, "1": 700, "2": 4000, "max": 4000}, 0.3),
}
_SCORING = {"emulate", "score", "preview"}
_RECENT = 100
_PAST_A_TIMEOUT = 1.5
_WORTH_A_GAMBLE = 600  # seconds; losing less to a timeout is cheaper than trusting a forecast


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
        return pool.values(knob, lambda label: seconds.get(label, 0)) * shares**exponent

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
        self, pool: Points, chance_of_compiling: Floats | float = 1, risk: Floats | float = 0
    ) -> Floats:
        """For comparing variants, which needs ratios even before anything has been timed.

        `risk` is the chance that the compile fails, which may take far longer than one that works.
        """
        optimize, compile_ = (
            self._scaled(stage, pool, self._seconds[stage] if self._seconds["compile"] else typical)
            for stage, typical in self._typical.items()
        )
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
