"""From a search file to a study's spec. Bad input is refused before anything is created."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from autotune.alls import conversions, nms, settings
from autotune.alls.retarget import scope_in
from autotune.builder.compiler import Compiler, Installation
from autotune.builder.spec import SCRIPT_RULES, Source
from autotune.config.loader import Origin
from autotune.config.schema import SearchFile
from autotune.data.collection import collect, sources_in
from autotune.data.dataset import Dataset
from autotune.errors import AutotuneError
from autotune.evaluation.evaluator import DATA
from autotune.evaluation.score_command import check_score_command, score_files
from autotune.files import file_hash, value_hash
from autotune.findings import Finding
from autotune.model.inputs import InputSpec
from autotune.preflight import preprocessing, sizes
from autotune.preflight.default_space import SpaceContext, default_script, script_knobs
from autotune.preflight.own_script import OwnScript, fit_to_head, read_own_script
from autotune.preflight.source_model import SourceModel, asked_sizes, can_resize, load_model
from autotune.recipe import knobs
from autotune.recipe.script import NMS_IOU, NMS_SCORE
from autotune.render.wording import agreement_measure
from autotune.study.spec import StudySpec
from autotune.tasks.base import TaskSpec
from autotune.tasks.registry import task_for

_LEAST_SCORE_ON_HOST = 0.05
_FEW_HELD_OUT = 10


@dataclass(frozen=True)
class Resolved:
    spec: StudySpec
    installation: Installation
    findings: list[Finding]
    output_values: int  # that the chip gives for one sample


def fingerprint(path: Path) -> str:
    """A file's hash, or that of a folder's file names and sizes, which survive a copy to another machine."""
    if not path.is_dir():
        return file_hash(path)
    files = [file for kind in sources_in(path) for file in kind if file.is_file()]
    return value_hash([(os.fsencode(file.relative_to(path)).hex(), file.stat().st_size) for file in files])


def resolve(
    search: SearchFile,
    origin: Origin,
    folder: Path,
    compiler: Compiler,
    find: Callable[[], Installation],
    *,
    seed: int = 0,
    own: OwnScript | None = None,
) -> Resolved:
    """Check a search, and copy its inputs to `folder`. `own` takes the place of the file's script.

    `find` is called late, because importing the DFC is slow.
    """
    score_folder = origin.folder or (origin.file.absolute().parent if origin.file else Path.cwd())
    if search.goal.score_command:
        with origin.blame("goal", "score_command"):
            check_score_command(search.goal.score_command, score_folder)
    model = load_model(search, origin, compiler)
    with origin.blame("script"):
        own = own or read_own_script(search)
    heads, first_cut = model.heads(), next(iter(model.cuts))
    family = preprocessing.family_of(model.metadata, has_yolo_head=bool(heads))
    own = fit_to_head(own, heads[first_cut]) if own and first_cut in heads else own
    findings, nms_config = ([*own.findings], own.nms_config) if own else ([], None)
    if (own and not own.add_nms) or search.nms == "off":
        heads = {}

    with origin.blame("calibration", "data"):
        inputs, assumption = preprocessing.infer_inputs(
            model.inputs,
            search.calibration,
            own.script if own else None,
            family,
            starts_inside=model.starts_inside,
        )
        script = (
            own.script if own else default_script(preprocessing.normalization_lines(inputs), model.first_cut)
        )
        conversions.require_emulated(script)
        skipped = collect(search.calibration.data, inputs, settings.images_wanted(script), folder / DATA)
        dataset, has_nms = Dataset(folder / DATA), settings.has_nms(script)
        task = model.detect_task(
            dataset, inputs, *_thresholds(nms.settings_in(script, nms_config), has_nms=has_nms or bool(heads))
        )
    findings += [Finding("note", assumption), *(Finding("warning", text) for text in skipped)]

    # The script's NMS decodes only the heads.
    cuts = {first_cut: model.cuts[first_cut]} if has_nms and not search.space.end_nodes else model.cuts
    resolutions, of_resolutions = _resolutions(search, origin, model, inputs, dataset, task)
    installation = find()
    with origin.blame("space"):
        context = SpaceContext(
            len(dataset.calibration),
            model.parameters,
            model.rough_fps(),
            installation.has_gpu,
            compiler,
            model.first_cut,
        )
        space, baseline, of_space = script_knobs(search, script, context)
    first = {
        knobs.RESOLUTION: resolutions[0] if len(resolutions) == 1 else model.native,
        knobs.END_NODES: first_cut,
    }

    scope = scope_in(script, nms.layer_names(nms_config or {}))
    exports = {size: path for size, path in search.exports.items() if size != model.native}
    spec = StudySpec(
        name=search.model.stem,
        arch=search.arch,
        compiler=compiler.name,
        compiler_version=installation.version,
        seed=seed,
        script_rules=SCRIPT_RULES,
        score_files=score_files(search.goal.score_command, score_folder),
        goal=search.goal,
        score_folder=str(score_folder),
        model=_kept(search.model, folder / model.file_name, model.copy),
        exports={
            size: _kept(path, folder / f"model-{size}.onnx", model.copy) for size, path in exports.items()
        },
        data=_kept(search.calibration.data, folder / DATA, lambda source, target: None),
        script_file=_kept(search.script, folder / "base.alls", shutil.copyfile) if search.script else None,
        calibration_count=len(dataset.calibration),
        held_out_count=len(dataset.held_out),
        inputs=inputs,
        native=model.native,
        start_nodes=model.start_nodes,
        chip_inputs=model.chip_inputs,
        has_front=model.starts_inside and not script.find("normalization"),
        cuts=cuts,
        heads={name: head for name, head in heads.items() if name in cuts},
        task=task,
        script=script.text,
        nms_config=nms_config,
        net_name=scope or re.sub(r"[^A-Za-z0-9_]", "_", search.model.stem)[:60],
        space=space | {knobs.RESOLUTION: resolutions, knobs.END_NODES: list(cuts)},
        baseline=baseline | first,
    )
    doubts = [Finding("warning", doubt) for doubt in origin.doubts]
    findings = [*doubts, *model.findings, *findings, *_data_findings(spec), *of_resolutions, *of_space]
    return Resolved(spec, installation, findings + installation.findings, model.output_values)


def _kept(original: Path, copy: Path, write: Callable[[Path, Path], object]) -> Source:
    write(original, copy)
    return Source(
        name=copy.name,
        sha256=file_hash(copy),
        origin=str(original.absolute()),
        fingerprint=fingerprint(original),
    )


def _thresholds(config: nms.NmsConfig, *, has_nms: bool) -> tuple[float, float]:
    """The least score and the IoU, so that both sides of the agreement get the HEF's own NMS."""
    least_score = config.get("nms_scores_th", NMS_SCORE if has_nms else _LEAST_SCORE_ON_HOST)
    return least_score, config.get("nms_iou_th", NMS_IOU)


def _data_findings(spec: StudySpec) -> Iterator[Finding]:
    counts = f"{spec.calibration_count} to calibrate, {spec.held_out_count} held out"
    yield Finding("note", f"Samples: {counts}. Agreement is {agreement_measure(spec)}.")
    if spec.held_out_count < _FEW_HELD_OUT:
        few = f"Accuracy rests on only {spec.held_out_count} held-out samples."
        yield Finding("warning", f"{few} Give a few hundred images or more.")
    if spec.script_file and spec.inputs[0].mean and not spec.inputs[0].normalized_on_chip:
        yield Finding(
            "warning", "The script has no normalization, so the host must normalize the HEF's input."
        )


def _resolutions(
    search: SearchFile,
    origin: Origin,
    model: SourceModel,
    inputs: list[InputSpec],
    dataset: Dataset,
    task: TaskSpec,
) -> tuple[list[str], list[Finding]]:
    others = [(index, size) for index, size in asked_sizes(search) if str(size) != model.native]
    if not can_resize(model, raw_pixels=bool(inputs[0].mean)):
        if others or search.exports:
            key = ("space", knobs.RESOLUTION, others[0][0]) if others else ("exports",)
            raise AutotuneError(
                f"{origin.of(key)}Only an ONNX model with one image input, calibrated on raw pixels, can "
                "be resized. Use native."
            )
        return [model.native], []
    aspect = sizes.photo_aspect(dataset.sizes)
    if not task_for(task).compares_resolutions and not search.goal.score_command:
        warning = (
            "The layout of the model's outputs is unknown, so they are compared at the native resolution "
            "only. Set goal.score_command to search resolutions with your own metric."
        )
        return [model.native], [Finding("warning", warning)]
    warnings = filter(None, (sizes.orientation_warning(size, aspect) for _, size in others))
    return model.sizes(None if inputs[0].fit == "crop" else aspect), [
        Finding("warning", each) for each in warnings
    ]
