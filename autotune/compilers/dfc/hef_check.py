"""Confirming that a HEF is the one that its trial asked for."""

from __future__ import annotations

from pathlib import Path

from autotune.alls import settings
from autotune.alls.syntax import Script
from autotune.device.hef import read_hef
from autotune.errors import AutotuneError
from autotune.recipe import knobs
from autotune.study.spec import StudySpec
from autotune.study.trial import Failure, TrialResult


def outer_size(script: Script) -> list[int] | None:
    """The size that a `resize` on the input makes the HEF take."""
    for statement in script.find("resize"):
        shapes = statement.get("resize_shapes")
        if shapes and (not statement.positional or "input_layer" in statement.feature):
            return [int(settings.number(side.text) or 0) for side in shapes.leaves()]
    return None


def check_hef(path: Path, spec: StudySpec, record: TrialResult, script: Script) -> Failure | None:
    """Also fills in what the log did not say. A HEF that cannot be followed draws only a note."""
    try:
        hef = read_hef(path)
    except AutotuneError as error:
        record.notes.append(
            "The HEF's architecture and size were not confirmed: "
            f"it{str(error).removeprefix(str(path)).split('. ')[0]}."
        )
        return None
    record.contexts = record.contexts or hef.contexts
    if record.contexts == 1:  # with several, the stored figure is one context's
        record.estimated_fps = record.estimated_fps or hef.estimated_fps
    size, problem = spec.size_of(record.params[knobs.RESOLUTION]), None
    # A conversion packs its input in ways that the contract does not give.
    comparable = (
        size
        and len(hef.inputs) == 1
        and not (spec.has_front or script.find("input_conversion") or script.find("transpose"))
    )
    if hef.is_for(spec.arch) is False:
        problem = f"is for {hef.arch}, not {spec.arch}"
    elif (
        comparable
        and size
        and all(hef.inputs[0].shape)
        and hef.inputs[0].shape[:2] not in (list(size), outer_size(script))
    ):
        problem = f"takes {'x'.join(map(str, hef.inputs[0].shape[:2]))}, not {size} (height x width)"
    return Failure(stage="compile", kind="unknown", summary=f"The HEF {problem}.") if problem else None
