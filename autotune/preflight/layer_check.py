"""Parsing the model in `check`, to find a script's wrong layer names before a search."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from autotune.alls.references import references
from autotune.alls.syntax import parse
from autotune.builder.job import Job
from autotune.compilers.registry import DFC
from autotune.config.schema import Limits
from autotune.executors.local import LocalExecutor
from autotune.findings import Finding
from autotune.preflight.resolve import Resolved
from autotune.stages.cache import StageCache
from autotune.stages.chain import Chain
from autotune.stages.runner import StageRunner
from autotune.stages.stage import EnvironmentFault, StageFailed, StageProgress


def layer_findings(resolved: Resolved, limits: Limits, files: Path) -> Iterator[Finding]:
    """Check the layer names of the user's script, if there is a DFC. `files` holds the study's inputs/."""
    spec, dfc = resolved.spec, resolved.installation
    if not spec.script_file or not any(references(parse(spec.script), spec.nms_config)):
        return
    if not dfc.python:
        yield Finding("note", "The script's layer names are not checked, since that needs the DFC.")
        return
    runner = StageRunner(StageCache(files), LocalExecutor(1, limits, dfc.python, use_gpu=False), limits.disk)
    job = Job(spec, Chain(runner, StageProgress()), spec.first_samples)
    try:
        written = job.chain.until_done(lambda: DFC.write_script(job, spec.recipe_for(spec.baseline)[0]))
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
