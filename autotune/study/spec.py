"""Everything that decides what a study's results mean. Only its goal may change later."""

from __future__ import annotations

import math
from typing import Any

from autotune.alls import editing, settings
from autotune.alls.commands import placements, stage_of
from autotune.alls.syntax import Script, Statement, parse
from autotune.builder.spec import BuildSpec
from autotune.recipe import knobs, repairs
from autotune.recipe.knobs import (
    COMPRESSION_LEVEL,
    END_NODES,
    MAX_UTILIZATION,
    OPTIMIZATION_LEVEL,
    RESOLUTION,
    Params,
)
from autotune.recipe.recipe import Recipe
from autotune.study.earlier import EarlierTrial
from autotune.study.remedy import LEVELS, recipe_fields, remedies_of, with_remedies
from autotune.study.trial import OWN_TUNING, graph_of, repairs_of, with_repairs

_MOST_MEMORY = 0.9  # of the chip's; the compiler's own exhaustive search goes no higher
_IMAGES_AT_LEVEL_1 = "64"  # bias correction keeps each on the disk, about 55 MB for a YOLO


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

    @property
    def states_level_1(self) -> bool:
        """Whether the user's own script asks for level 1, and so for its own number of samples there."""
        return settings.level_in(parse(self.script)) == "1"

    def samples_at_level_1(self, script: Script) -> int:
        stated = settings.number(script.setting(settings.CONFIG, "calibset_size", "calibration"))
        return min(self.calibration_count, int(stated or _IMAGES_AT_LEVEL_1))

    @property
    def bias_correction_samples(self) -> int:
        """The most samples that a trial at level 1 keeps on the disk."""
        script = self.recipe_for({**self.baseline, OPTIMIZATION_LEVEL: "1"})[0].script
        return self.samples_at_level_1(parse(script))

    def with_own_tuning(self, params: Params) -> dict[str, str]:
        """The same, but keeping the script's lines that override the level."""
        return {**params, OWN_TUNING: "yes"} if self._overriding(params) else dict(params)

    def without_tuning(self, params: Params) -> dict[str, str]:
        """The same, but with none of the script's tuning, which is slow."""
        rest = editing.without(parse(self.script), self._overriding(params))
        needed = len(self.space[OPTIMIZATION_LEVEL]) > 1 and settings.is_tuned(rest)
        return with_repairs(params, [repairs.NO_TUNING] if needed else [])

    def _overriding(self, params: Params) -> list[Statement]:
        if OWN_TUNING in params or len(self.space[OPTIMIZATION_LEVEL]) == 1:
            return []
        return settings.overriding_lines(parse(self.script), params[OPTIMIZATION_LEVEL])

    def recipe_for(self, params: Params) -> tuple[Recipe, list[str]]:
        """The recipe that a trial's parameters stand for, and notes on the lines that it leaves out."""
        remedies = remedies_of(params)
        level = next((LEVELS[each] for each in remedies if each in LEVELS), params[OPTIMIZATION_LEVEL])
        if self.script_rules > 2 and level == "1":
            remedies = [each for each in remedies if each != repairs.MORE_CALIBRATION]
        params = with_remedies({**params, OPTIMIZATION_LEVEL: level}, remedies)
        script, dropped = parse(self.script), self._overriding(params)
        notes = [
            f"Dropped `{' '.join(script.source(line).split())}`: "
            f"it would override {OPTIMIZATION_LEVEL} {params[OPTIMIZATION_LEVEL]}."
            for line in dropped
        ]
        extra = "\n".join(lines for knob, lines in params.items() if knob.startswith(knobs.EXTRA) and lines)
        own = {**self.baseline, **knobs.read_settings(script)}
        requantized = (
            dropped
            or remedies
            or any(params[knob] != own[knob] for knob in (OPTIMIZATION_LEVEL, COMPRESSION_LEVEL))
            or "optimize" in map(stage_of, parse(extra).statements)
            or set(repairs_of(params)) - {repairs.FORCED_CONTEXTS, repairs.NO_PLACEMENTS}
        )
        script = editing.append(editing.without(script, dropped), extra)
        if (placed := placements(script)) and (requantized or graph_of(params) != self.base_graph):
            script = editing.without(script, placed)
            notes.append(
                f"Dropped {len(placed)} placement lines. They fit only the graph and quantization that they "
                "were made for."
            )
        chosen = {knob: params[knob] for knob in knobs.SCRIPT_KNOBS if knob in params}
        if self.script_rules > 1:
            script = _without_needless_work(script, params, has_nms=params[END_NODES] in self.heads)
            share = knobs.utilization_of(params[MAX_UTILIZATION])
            if (
                share.keys() == {"all"}
                and share["all"] > _MOST_MEMORY
                and params[MAX_UTILIZATION] != own[MAX_UTILIZATION]
            ):
                chosen[MAX_UTILIZATION] = knobs.utilization_label({**share, "memory": _MOST_MEMORY})
                notes.append(
                    f"The chip's memory is limited to {_MOST_MEMORY}, as in the compiler's own search."
                )
        is_too_many = level == "1" and self.samples_at_level_1(script) > int(_IMAGES_AT_LEVEL_1)
        if self.script_rules > 2 and is_too_many and not self.states_level_1:
            script = editing.set_argument(
                script, settings.CONFIG, "calibset_size", _IMAGES_AT_LEVEL_1, "calibration"
            )
            notes.append(f"Level 1 uses {_IMAGES_AT_LEVEL_1} samples, since it keeps each one on the disk.")
        recipe = Recipe(
            arch=self.arch,
            net_name=self.net_name,
            resolution=params[RESOLUTION],
            start_nodes=self.start_nodes,
            end_nodes=self.cuts[params[END_NODES]],
            parts=self.splits.get(params[END_NODES], []),
            on_host=repairs.host_nodes(repairs_of(params)),
            rewrites=self.rewrites,
            settings=chosen,
            script=script.text,
            nms_config=self.nms_config,
            add_nms=params[END_NODES] in self.heads,
            repairs=[
                *(each for each in repairs_of(params) if not repairs.host_nodes([each])),
                *(each for each in remedies if each in repairs.REMEDIES),
            ],
            **recipe_fields(remedies),
            script_end_nodes=self.cuts[self.base_graph[1]] if self.script_file or extra else None,
        )
        return recipe, notes


def _without_needless_work(script: Script, params: Params, *, has_nms: bool) -> Script:
    """Set what the script leaves open."""
    is_usual = repairs.MORE_CALIBRATION not in remedies_of(params)
    if (
        is_usual
        and params[OPTIMIZATION_LEVEL] == "1"
        and not script.setting(settings.CONFIG, "calibset_size", "calibration")
    ):
        script = editing.set_argument(
            script, settings.CONFIG, "calibset_size", _IMAGES_AT_LEVEL_1, "calibration"
        )
    # Without NMS the emulator gives the SNR, and the noise analysis can use up the machine's memory.
    if not (has_nms or settings.has_nms(script) or settings.noise_analysis_policy(script)):
        script = repairs.apply_repair(script, repairs.NO_NOISE_ANALYSIS, {})
    return script
