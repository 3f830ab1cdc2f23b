"""Confirming that a HEF is the one that its recipe asked for."""

from __future__ import annotations

from pathlib import Path

from autotune import values
from autotune.alls.settings import outer_size
from autotune.builder.job import ChipPart
from autotune.builder.spec import BuildSpec
from autotune.device.hef import Hef, UnreadableHef, read_hef
from autotune.stages.stage import Failure, StageFailed


def check_hef(path: Path, spec: BuildSpec, part: ChipPart) -> tuple[Hef | None, list[str]]:
    """What the HEF holds, and notes. A HEF that cannot be read gets only a note: its format may be new."""
    try:
        hef = read_hef(path)
    except UnreadableHef as error:
        return None, [f"The HEF's architecture and resolution were not confirmed: it {error.reason}."]
    recipe, script = part.recipe, part.script.script
    size, problem = values.size_or_none(recipe.resolution), None
    # A conversion packs its input in ways that are not documented.
    changes_input = spec.has_front or part.file or script.find("input_conversion") or script.find("transpose")
    taken = hef.inputs[0].shape if len(hef.inputs) == 1 and not changes_input else [0]
    if hef.is_for(recipe.arch) is False:
        problem = f"is for {hef.arch}, not {recipe.arch}"
    elif size and all(taken) and taken[:2] not in (list(size), outer_size(script)):
        problem = f"takes {'x'.join(map(str, taken[:2]))}, not {size} (height x width)"
    if problem:
        raise StageFailed(Failure(stage="compile", kind="unknown", summary=f"The HEF {problem}."))
    return hef, []
