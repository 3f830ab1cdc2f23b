"""Trials grouped by what quantization does to them, for choosing remedies."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property
from operator import itemgetter

from autotune.config.schema import Goal
from autotune.recipe.knobs import OPTIMIZATION_LEVEL, Params
from autotune.study.goal import shortfall
from autotune.study.remedy import LAYERS_4BIT, SLOW, name_of
from autotune.study.trial import TrialResult

LEAST_GAIN = 0.005  # of the minimum; a remedy that gains less did not help


class QuantizationGroup:
    """Trials that are quantized alike, except for their level and their remedies."""

    def __init__(self, aim: Goal, trials: list[TrialResult]) -> None:
        self.aim, self.trials = aim, trials

    @cached_property
    def shortfalls(self) -> dict[int, float]:
        known = (
            (each.trial, shortfall(self.aim, each.score)) for each in self.trials if each.status != "failed"
        )
        return {trial: value for trial, value in known if value is not None}

    @cached_property
    def accurate(self) -> list[TrialResult]:
        return [result for result in self.trials if self.shortfalls.get(result.trial, 1) <= 0]

    @cached_property
    def best(self) -> TrialResult:
        """The most accurate trial, without remedies that did not help. Some trial must have a score."""
        return min(
            (result for result in self.trials if result.trial in self.shortfalls),
            key=lambda result: (
                self.shortfalls[result.trial] + LEAST_GAIN * len({*map(name_of, result.remedies)})
            ),
        )

    def helped(self, result: TrialResult) -> bool:
        ours = self.shortfalls.get(result.trial, math.inf)
        before = self.shortfalls.get(-1 if result.parent is None else result.parent, math.inf)
        return ours <= 0 or ours < before - LEAST_GAIN

    def at_level(self, params: Params) -> list[TrialResult]:
        return [each for each in self.trials if each.params[OPTIMIZATION_LEVEL] == params[OPTIMIZATION_LEVEL]]


class Families:
    def __init__(
        self, aim: Callable[[str], Goal], trials: Iterable[TrialResult], quantization_knobs: list[str]
    ) -> None:
        """`aim` gives the minimums that remedies try to reach at a resolution."""
        self._key = itemgetter(*(knob for knob in quantization_knobs if knob != OPTIMIZATION_LEVEL))
        grouped = defaultdict(list)
        for result in trials:
            grouped[self._key(result.params)].append(result)
        self._families = {key: QuantizationGroup(aim(own[0].resolution), own) for key, own in grouped.items()}

    @cached_property
    def scored(self) -> list[QuantizationGroup]:
        return [family for family in self._families.values() if family.shortfalls]

    def of(self, result: TrialResult) -> QuantizationGroup:
        return self._families[self._key(result.params)]

    def inherited(self, params: Params, teacher: TrialResult) -> list[str]:
        """The remedies that a new variant takes from `teacher`. Slow ones only where that work is cached."""
        is_alike = self._key(teacher.params) == self._key(params)
        same_level = teacher.params[OPTIMIZATION_LEVEL] == params[OPTIMIZATION_LEVEL]
        left_out = (*SLOW * (not (is_alike and same_level)), *[LAYERS_4BIT] * (not is_alike))
        return [remedy for remedy in teacher.remedies if name_of(remedy) not in left_out]
