"""From a search file to a study's spec. Bad input is refused before anything is created."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from autotune.builder.config.loader import Origin
from autotune.builder.config.schema import SearchFile
from autotune.builder.context import Compiler, Installation
from autotune.builder.recipe import knobs
from autotune.findings import Finding
from autotune.hailo.alls import nms
from autotune.hailo.alls.layer_names import scope_in
from autotune.hailo.alls.settings import has_nms
from autotune.preflight.problem.accuracy import with_default_minimum
from autotune.preflight.problem.float_model import examine
from autotune.preflight.problem.own_script import OwnScript
from autotune.preflight.problem.source_model import load_model
from autotune.preflight.program import only_with_nms, suited
from autotune.preflight.space.script_knobs import SpaceContext, allowed_remedies, script_knobs
from autotune.search.study.spec import StudySpec


@dataclass(frozen=True)
class Resolved:
    spec: StudySpec
    installation: Installation
    findings: list[Finding]
    output_values: int  # that the chip gives for one sample


def resolve(
    search: SearchFile,
    origin: Origin,
    folder: Path,
    compiler: Compiler,
    find: Callable[[], Installation],
    *,
    seed: int = 0,
    own: OwnScript | None = None,
    among_others: bool = False,
) -> Resolved:
    """Check a search, and copy its inputs to `folder`. `own` takes the place of the file's script.

    `find` is called late, because importing the DFC is slow.
    """
    model = load_model(search, origin, compiler)
    examined = examine(search, origin, model, folder, own, among_others=among_others)
    base, script, resolutions = examined.spec, examined.script, examined.resolutions
    if search.program:
        with origin.blame("program"):
            base = suited(search.program, search.arch, model, base, script)
    elif search.nms == "on" and not has_nms(script):
        with origin.blame("nms"):
            base = only_with_nms(base)
    installation = find()
    with origin.blame("space"):
        context = SpaceContext(
            base.calibration_count,
            model.parameters,
            model.workload,
            installation.has_gpu,
            compiler,
            model.first_cut,
        )
        space, baseline, of_space = script_knobs(search, script, context)
    first = {
        knobs.RESOLUTION: resolutions[0] if len(resolutions) == 1 else model.native,
        knobs.END_NODES: next(iter(base.cuts)),
    }
    scope = scope_in(script, nms.layer_names(examined.nms_config or {}))
    goal, default_minimum, of_goal = with_default_minimum(search.goal, base.accuracy)
    base = base.model_copy(
        update={"compiler": compiler.name, "compiler_version": installation.version, "goal": goal}
    )
    spec = StudySpec(
        **dict(base),
        default_minimum=default_minimum,
        remedies=allowed_remedies(search, script, space, context),
        rewrites=model.rewrites,
        chip_repairs=model.chip_repairs,
        arch=search.arch,
        seed=seed,
        start_nodes=model.start_nodes,
        script=script.text,
        nms_config=examined.nms_config,
        net_name=scope or re.sub(r"[^A-Za-z0-9_]", "_", search.model.stem)[:60],
        space=space | {knobs.RESOLUTION: resolutions, knobs.END_NODES: list(base.cuts)},
        baseline=baseline | first,
    )
    findings = [*examined.findings, *of_goal, *of_space, *installation.findings]
    return Resolved(spec, installation, findings, model.output_values)
