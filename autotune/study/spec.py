"""Everything that decides what a study's results mean. Only its goal may change later."""

from __future__ import annotations

import math
from typing import Any

from autotune.alls import editing, settings
from autotune.alls.syntax import Statement, parse
from autotune.builder.spec import BuildSpec
from autotune.recipe import knobs, repairs
from autotune.recipe.knobs import (
    OPTIMIZATION_LEVEL,
    Params,
)
from autotune.study.earlier import EarlierTrial
from autotune.study.trial import OWN_TUNING, with_repairs


class StudySpec(BuildSpec):
    arch: str
    seed: int
    default_minimum: str | None = None  # the key in the goal that the user did not state
    remedies: list[str] = []  # the names of those that the search may try
    rewrites: list[str] = []  # the names of those that the study's copy of the model has
    chip_repairs: list[str] = []  # that apply to this model, if the chip and the emulator disagree
    start_nodes: list[str]
    script: str
    nms_config: dict[str, Any] | None
    net_name: str
    space: dict[str, list[str]]
    baseline: dict[str, str]
    is_one_of_several: bool = False  # it was named in one `run` with other models, not by a search file
    earlier_winner: dict[str, str] | None = None  # the parameters of the first trial
    earlier_trials: list[EarlierTrial] = []

    @property
    def base_graph(self) -> tuple[str, str]:
        """The resolution and end nodes that the user's script is taken to be written for."""
        return self.native, next(iter(self.cuts))

    @property
    def labels(self) -> dict[str, list[str]]:
        """Each knob's choices, and then the baseline's, which may lie outside the space."""
        return {knob: list(dict.fromkeys([*each, self.baseline[knob]])) for knob, each in self.space.items()}

    @property
    def space_size(self) -> int:
        names, legal = knobs.legal_combinations(self.space)
        return len(legal) * math.prod(len(each) for knob, each in self.space.items() if knob not in names)

    def with_own_tuning(self, params: Params) -> dict[str, str]:
        """The same, but keeping the script's lines that override the level."""
        return {**params, OWN_TUNING: "yes"} if self.overriding_lines(params) else dict(params)

    def without_tuning(self, params: Params) -> dict[str, str]:
        """The same, but with none of the script's tuning, which is slow."""
        rest = editing.without(parse(self.script), self.overriding_lines(params))
        needed = len(self.space[OPTIMIZATION_LEVEL]) > 1 and settings.is_tuned(rest)
        return with_repairs(params, [repairs.NO_TUNING] if needed else [])

    def overriding_lines(self, params: Params) -> list[Statement]:
        if OWN_TUNING in params or len(self.space[OPTIMIZATION_LEVEL]) == 1:
            return []
        return settings.overriding_lines(parse(self.script), params[OPTIMIZATION_LEVEL])
