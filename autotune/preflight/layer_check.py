"""Parsing the model in `check`, to find a script's wrong layer names before a search."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from autotune.alls.references import references
from autotune.alls.syntax import parse
from autotune.builder.job import ChipPart
from autotune.compilers.build import Builder
from autotune.compilers.registry import DFC
from autotune.config.schema import Limits
from autotune.findings import Finding
from autotune.preflight.resolve import Resolved
from autotune.stages.stage import EnvironmentFault, StageFailed
from autotune.study.recipes import recipe_for


def layer_findings(resolved: Resolved, limits: Limits, files: Path) -> Iterator[Finding]:
    """Check the layer names of the user's script, if there is a DFC. `files` holds the study's inputs/."""
    spec, dfc = resolved.spec, resolved.installation
    if not spec.script_file or not any(references(parse(spec.script), spec.nms_config)):
        return
    if not dfc.python:
        yield Finding("note", "The script's layer names are not checked, since that needs the DFC.")
        return
    part = ChipPart(recipe=recipe_for(spec, spec.baseline), inputs=spec.chip_inputs)
    try:
        written = Builder(spec, files, limits, dfc=dfc).run(lambda job: DFC.write_script(job, part))
    except StageFailed as failed:
        if failed.failure.stage == "script":
            yield Finding("error", failed.failure.summary)
        else:
            yield Finding("warning", f"The script's layer names are not checked. {failed.failure.summary}")
    except EnvironmentFault as fault:
        yield Finding("warning", f"The script's layer names are not checked. {fault}")
    else:
        yield from (Finding("note", note) for note in written.notes)
        yield Finding("ok", "The script's layer names fit the parsed model.")
