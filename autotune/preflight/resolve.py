"""From a search file to a spec. What would spoil the night is refused before anything is created."""

from __future__ import annotations

import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from autotune.alls import nms, settings
from autotune.alls.retarget import scope_in
from autotune.alls.syntax import parse
from autotune.compilers.dfc.installation import gpus
from autotune.config.loader import Origin
from autotune.config.schema import SearchFile
from autotune.data.collection import collect, sources_in
from autotune.data.dataset import Dataset
from autotune.errors import AutotuneError
from autotune.evaluation.score_command import check_score_command
from autotune.files import file_hash, value_hash
from autotune.findings import Finding
from autotune.model.inputs import InputSpec
from autotune.preflight import default_space, preprocessing, sizes
from autotune.preflight.own_script import fit_to_head, read_own_script
from autotune.preflight.source_model import SourceModel, TfliteSource, asked_sizes, can_resize, load_model
from autotune.recipe import knobs
from autotune.recipe.script import NMS_IOU, NMS_SCORE
from autotune.study.spec import Source, StudySpec
from autotune.tasks.base import Judge

_LEAST_SCORE_ON_HOST = 0.05
_FEW_HELD_OUT = 10


@dataclass(frozen=True)
class Draft:
    """A spec whose input files still lie in a temporary folder, and whose compiler is not yet known."""

    spec: StudySpec
    search: SearchFile
    findings: list[Finding]


def fingerprint(path: Path) -> str:
    """Of a folder, its files' names and sizes, which survive a copy to another machine."""
    if not path.is_dir():
        return file_hash(path)
    files = [file for kind in sources_in(path) for file in kind if file.is_file()]
    return value_hash([(os.fsencode(file.relative_to(path)).hex(), file.stat().st_size) for file in files])


def resolve(search: SearchFile, origin: Origin, folder: Path, *, preview: bool, seed: int = 0) -> Draft:
    """Copies of the inputs are written to `folder`."""
    findings = [Finding("warning", doubt) for doubt in origin.doubts]
    score_folder = origin.file.absolute().parent if origin.file else Path.cwd()
    if search.goal.score_command:
        with origin.blame("goal", "score_command"):
            check_score_command(search.goal.score_command, score_folder)
    subject = load_model(search, origin, findings, preview=preview)
    with origin.blame("script"):
        own_script, nms_config = read_own_script(search, subject.inputs[0].size, findings)
    heads = subject.heads()
    family = preprocessing.family_of(subject.metadata, has_yolo_head=bool(heads))
    if nms_config and (head := heads.get(next(iter(subject.cuts)))):
        findings += fit_to_head(nms_config, head)
    if own_script is not None or search.nms == "off":
        heads = {}  # no NMS is generated

    with origin.blame("calibration", "data"):
        inputs, assumption = preprocessing.infer_inputs(
            subject.inputs, search.calibration, own_script, family, starts_inside=subject.starts_inside
        )
        script = own_script or parse(preprocessing.normalization_lines(inputs))
        skipped = collect(
            search.calibration.data, inputs, settings.images_wanted(script), folder / "data.zip"
        )
        findings += [Finding("note", assumption), *(Finding("warning", text) for text in skipped)]
        dataset = Dataset(folder / "data.zip")
        has_nms = bool(heads or script.find("nms_postprocess"))
        judge = subject.judge(dataset, inputs, *_thresholds(nms_config or {}, has_nms=has_nms))
    findings += _data_findings(dataset, inputs, judge, search)

    cuts, first_cut = subject.cuts, next(iter(subject.cuts))
    if script.find("nms_postprocess") and not search.space.end_nodes:
        cuts = {first_cut: cuts[first_cut]}  # the script's NMS decodes only the heads
    resolutions = _sizes(search, origin, subject, inputs, dataset, judge, findings)
    with origin.blame("space"):
        known = default_space.SpaceContext(
            len(dataset.calibration), subject.parameters, subject.rough_fps(), bool(gpus()), preview
        )
        space, baseline = default_space.script_knobs(search, script, known, findings)
    space |= {knobs.RESOLUTION: resolutions, knobs.CUT: list(cuts)}
    baseline |= {
        knobs.RESOLUTION: resolutions[0] if len(resolutions) == 1 else subject.native,
        knobs.CUT: first_cut,
    }

    def keep(path: Path, name: str) -> Source:
        if name.endswith(".alls"):
            shutil.copyfile(path, folder / name)
        elif not (folder / name).exists():
            subject.copy(path, folder / name)
        return Source(
            name=name,
            sha256=file_hash(folder / name),
            origin=str(path.absolute()),
            fingerprint=fingerprint(path),
        )

    scope = scope_in(script, nms.layer_names(nms_config or {}))
    spec = StudySpec(
        name=search.model.stem,
        arch=search.arch,
        compiler="preview" if preview else "dfc",
        compiler_version="preview",
        seed=seed,
        goal=search.goal,
        score_folder=str(score_folder),
        model=keep(search.model, "model.tflite" if isinstance(subject, TfliteSource) else "model.onnx"),
        exports={
            size: keep(path, f"model-{size}.onnx")
            for size, path in search.exports.items()
            if size != subject.native
        },
        data=keep(search.calibration.data, "data.zip"),
        script_file=keep(search.script, "base.alls") if search.script else None,
        calibration_count=len(dataset.calibration),
        held_out_count=len(dataset.held_out),
        inputs=inputs,
        native=subject.native,
        start_nodes=subject.start_nodes,
        chip_inputs=subject.chip_inputs,
        has_front=subject.starts_inside and not script.find("normalization"),
        cuts=cuts,
        heads=heads,
        judge=judge,
        script=script.text,
        nms_config=nms_config,
        net_name=scope or re.sub(r"[^A-Za-z0-9_]", "_", search.model.stem)[:60],
        space=space,
        baseline=baseline,
    )
    return Draft(spec, search, findings)


def _thresholds(config: nms.NmsConfig, *, has_nms: bool) -> tuple[float, float]:
    """The least score and the IoU, so that both sides of the agreement get the HEF's own NMS."""
    least_score = config.get("nms_scores_th", NMS_SCORE if has_nms else _LEAST_SCORE_ON_HOST)
    return least_score, config.get("nms_iou_th", NMS_IOU)


def _data_findings(
    dataset: Dataset, inputs: list[InputSpec], judge: Judge, search: SearchFile
) -> list[Finding]:
    measure = "your score_command" if search.goal.score_command else judge.layout.measure
    held_out = len(dataset.held_out)
    findings = [
        Finding(
            "note",
            f"Samples: {len(dataset.calibration)} to calibrate, {held_out} held out. Agreement is {measure}.",
        )
    ]
    if held_out < _FEW_HELD_OUT:
        findings.append(
            Finding(
                "warning",
                f"Accuracy rests on only {held_out} held-out samples. Give a few hundred images or more.",
            )
        )
    if search.script and inputs[0].mean and not inputs[0].normalized_on_chip:
        findings.append(
            Finding("warning", "The script has no normalization, so the host must normalize the HEF's input.")
        )
    return findings


def _sizes(
    search: SearchFile,
    origin: Origin,
    subject: SourceModel,
    inputs: list[InputSpec],
    dataset: Dataset,
    judge: Judge,
    findings: list[Finding],
) -> list[str]:
    others = [(index, size) for index, size in asked_sizes(search) if str(size) != subject.native]
    if not can_resize(subject, raw_pixels=bool(inputs[0].mean)):
        if others or search.exports:
            key = ("space", knobs.RESOLUTION, others[0][0]) if others else ("exports",)
            raise AutotuneError(
                f"{origin.of(key)}Only an ONNX model with one image input, calibrated on raw pixels, can "
                "be resized. Use native."
            )
        return [subject.native]
    aspect = sizes.photo_aspect(dataset.sizes)
    if judge.layout.kind == "unknown" and not search.goal.score_command:
        findings.append(
            Finding(
                "warning",
                "The layout of the model's outputs is unknown, so they are compared at the native size "
                "only, and no other size is tried. Set goal.score_command to search sizes with your "
                "own metric.",
            )
        )
        return [subject.native]
    warnings = (sizes.orientation_warning(size, aspect) for _, size in others)
    findings += [Finding("warning", warning) for warning in warnings if warning]
    return subject.sizes(None if inputs[0].fit == "crop" else aspect)
