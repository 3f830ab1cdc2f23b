"""Where a search stands. It follows from the study alone, so a resumed search goes on unchanged."""

from __future__ import annotations

import math
from functools import cached_property

import numpy as np

from autotune.recipe.knobs import OPTIMIZATION_LEVEL, Params
from autotune.samplers.gaussian_process import Mask
from autotune.samplers.space import Points
from autotune.search.bans import Exclusion, find_exclusions
from autotune.search.durations import Durations
from autotune.search.history import History
from autotune.search.more_samples import seconds_to_confirm

MARGIN = 1.2  # on a duration that must fit in the time left
_FEWEST_TRIALS_TO_FINISH = 6  # a shorter search has none to spare


class SearchState:
    def __init__(
        self, history: History, seconds_left: float, most_kept: float = 0, *, is_overlapping: bool = False
    ) -> None:
        """Up to `most_kept` seconds are kept for confirming the winner.

        A trial that `is_overlapping` starts beside a compile, and its own compile must wait for that one.
        """
        self.is_overlapping = is_overlapping
        self.history = history
        self.space, self.seconds_left = (
            history.space,
            seconds_left - min(seconds_to_confirm(history), most_kept),
        )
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
