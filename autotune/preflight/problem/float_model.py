"""The float model on the user's data: its preprocessing, its task and its resolutions."""

import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from autotune.builder.config.loader import Origin
from autotune.builder.config.schema import SearchFile
from autotune.builder.recipe import knobs
from autotune.builder.recipe.script import NMS_IOU, NMS_SCORE
from autotune.builder.scoring.samples import DATA
from autotune.builder.scoring.score import FEWEST_ADVISED
from autotune.builder.scoring.score_command import score_files
from autotune.builder.spec import BuildSpec, KeptFile
from autotune.data.collection import collect
from autotune.data.dataset import Dataset, keep_classes, renumber_classes
from autotune.data.labels.names import possible_ids
from autotune.data.sources import fingerprint, splits, validation_split
from autotune.errors import AutotuneError
from autotune.files import file_hash
from autotune.findings import Finding
from autotune.hailo.alls import nms, settings
from autotune.hailo.alls.syntax import Script, parse
from autotune.model.cuts import inexact_bins
from autotune.model.heads import Head
from autotune.preflight.problem import preprocessing
from autotune.preflight.problem.accuracy import choose_accuracy, usable_labels
from autotune.preflight.problem.labelled_check import FULL_MAP
from autotune.preflight.problem.own_script import OwnScript, fit_to_head, read_own_script
from autotune.preflight.problem.source_model import OnnxSource, SourceModel, asked_sizes, can_resize
from autotune.preflight.space import graphs
from autotune.preflight.space.script_knobs import default_script
from autotune.runtime.inputs import ANTIALIASED, BILINEAR, InputSpec, normalization_lines
from autotune.runtime.tasks.base import TaskSpec
from autotune.runtime.tasks.detection import Detection
from autotune.runtime.tasks.reading import TOP_K
from autotune.runtime.tasks.registry import detects, task_for, task_name

_LEAST_SCORE_ON_HOST = 0.05
_FEW_HELD_OUT = 10
_USUAL_CALIBSET = 64
_GAPS_TO_YOLO_VAL = {
    "segmentation": ", and compares masks on a coarser grid. Its value can be a few hundredths higher",
    "oriented_boxes": ", and uses ProbIoU in place of the exact overlap. Its mAP50-95 can be far higher",
}
_TO_BE_TRIED = preprocessing.ModelFamily("the usual values", "stretch")
_NOTICEABLE = 0.03  # of an anchor's size
_NO_NMS = "The HEF will have no NMS"
_COST = "infer.py does it on the host, but `export --for` needs it in the HEF."


@dataclass(frozen=True)
class FloatModel:
    spec: BuildSpec  # without a compiler
    script: Script
    nms_config: nms.NmsConfig | None
    resolutions: list[str]
    assumption: str  # states the preprocessing
    findings: list[Finding]


def examine(
    search: SearchFile,
    origin: Origin,
    model: SourceModel,
    folder: Path,
    own: OwnScript | None = None,
    *,
    among_others: bool = False,
) -> FloatModel:
    """Check the model and the data together, and copy both to `folder`."""
    given = own
    with origin.blame("script"):
        own = own or read_own_script(search)
    heads, first_cut = model.heads(), next(iter(model.cuts), "")
    family = preprocessing.family_of(model.metadata, has_yolo_head=bool(heads))
    own = fit_to_head(own, heads[first_cut]) if own and first_cut in heads else own
    nms_config = own.nms_config if own else None
    adds_nms = search.nms != "off" and (not own or own.add_nms)

    with origin.blame("calibration", "data"):
        inputs, dataset, assumption, of_data = _inputs_and_data(search, model, own, family, folder / DATA)
    if isinstance(model, OnnxSource) and model.discard_differing_rewrite(dataset, inputs):
        return examine(search, origin, model, folder, given, among_others=among_others)
    with origin.blame("calibration", "data"):
        script = own.script if own else default_script(normalization_lines(inputs), model.first_cut)
        has_nms, nms_settings = settings.has_nms(script), nms.settings_in(script, nms_config)
        labels, of_labels = usable_labels(search, model, dataset, inputs[0])
        layout = model.detect_task(dataset, inputs, *nms_thresholds(nms_settings, has_nms=has_nms)).layout
    if search.classes and not (isinstance(model, OnnxSource) and model.kept_classes):
        with origin.blame("classes"):
            if not isinstance(model, OnnxSource):
                raise AutotuneError("Classes can be removed only from an ONNX model.")
            model.keep_classes(model.class_names or dataset.class_names, layout)
        return examine(search, origin, model, folder, given, among_others=among_others)
    if own and has_nms:
        own = fit_to_head(own, model.heads(layout).get(first_cut), layout.classes)
        script, nms_config = own.script, own.nms_config
    findings = own.findings if own else []
    heads = model.heads(layout) if adds_nms else {}  # most heads show only with the outputs' layout
    # Models compare only at equal thresholds, so among others, one without NMS gets those of a HEF too.
    as_in_hef = has_nms or bool(heads) or (among_others and bool(labels))
    thresholds = nms_thresholds(nms_settings, has_nms=as_in_hef) if model.for_chip else FULL_MAP
    task = TaskSpec(layout, *thresholds)
    resampling = search.calibration.resampling or (BILINEAR if detects(task) else ANTIALIASED)
    inputs = [replace(each, resampling=resampling) for each in inputs]
    accuracy, of_accuracy = choose_accuracy(search.goal, model, dataset, inputs, task, labels)
    resolutions, of_resolutions = _resolutions(search, origin, model, inputs, dataset, task)

    # The script's NMS decodes only the heads.
    only_heads = has_nms and first_cut and not search.space.end_nodes
    cuts = {first_cut: model.cuts[first_cut]} if only_heads else model.cuts
    exports = {size: path for size, path in search.exports.items() if size != model.native}
    spec = BuildSpec(
        name=search.model.stem,
        compiler="",
        compiler_version="",
        score_files=score_files(search.goal.score_command, origin.score_folder),
        goal=search.goal,
        score_folder=str(origin.score_folder),
        model=_kept(search.model, folder / model.file_name, model.copy),
        exports={
            size: _kept(path, folder / f"model-{size}.onnx", model.copy) for size, path in exports.items()
        },
        data=_kept(search.calibration.data, folder / DATA),
        validation=_kept(search.validation, folder / DATA, as_validation=True) if search.validation else None,
        script_file=_kept(search.script, folder / "base.alls", shutil.copyfile) if search.script else None,
        calibration_count=len(dataset.calibration),
        held_out_count=len(dataset.held_out),
        inputs=inputs,
        native=model.native,
        chip_inputs=model.chip_inputs,
        has_front=model.starts_inside and not script.find("normalization"),
        cuts=cuts,
        splits={name: parts for name, parts in model.splits.items() if name in cuts},
        heads={name: head for name, head in heads.items() if name in cuts},
        program=search.program,
        workload=model.workload,
        task=task,
        accuracy=accuracy,
        class_names=model.class_names or dataset.class_names,
        lacks_other_classes=bool(search.classes),
        outputs=search.outputs.model_dump(exclude_none=True),
    )
    is_unchecked = preprocessing.takes_photos(inputs[0]) and not inputs[0].mean
    findings = [
        *(nms_findings(model, spec, is_off=search.nms == "off") if not has_nms else ()),
        *model.findings,
        *findings,
        Finding("warning" if is_unchecked else "note", assumption),
        *of_data,
        *of_labels,
        *of_accuracy,
        *_data_findings(spec, script, len(set(dataset.scenes))),
        *of_resolutions,
    ]
    doubts = [Finding("warning", doubt) for doubt in origin.doubts]
    return FloatModel(spec, script, nms_config, resolutions, assumption, doubts + findings)


def _inputs_and_data(
    search: SearchFile,
    model: SourceModel,
    own: OwnScript | None,
    family: preprocessing.ModelFamily | None,
    target: Path,
) -> tuple[list[InputSpec], Dataset, str, list[Finding]]:
    """Collect the data, and settle the preprocessing. Labels settle it where the user did not."""
    stated, script = search.calibration, own.script if own else None
    is_open = not (stated.mean or stated.std or (script and settings.normalizations(script)))
    may_try = is_open and not (family and family.is_certain) and can_resize(model, raw_pixels=True)
    if may_try:
        path, validation = stated.data, search.validation
        held_out = splits(path, validation)[1] if model.for_chip else validation_split(validation or path)
        may_try = bool(held_out and held_out.read_labels)

    def infer(family: preprocessing.ModelFamily | None) -> tuple[list[InputSpec], str]:
        return preprocessing.infer_inputs(
            model.inputs, stated, script, family, starts_inside=model.starts_inside, has_labels=may_try
        )

    inputs, assumption = infer(family or (_TO_BE_TRIED if may_try else None))
    if script:
        settings.require_emulated(script)
    wanted = settings.images_wanted(script or parse("")) if model.for_chip else 0
    findings = collect(stated.data, inputs, wanted, target, search.validation)
    if isinstance(model, OnnxSource) and model.kept_classes:
        findings += renumber_classes(target, model.all_classes)
        keep_classes(target, model.kept_classes, model.class_names)
    else:
        findings += renumber_classes(target, model.class_names)
    dataset = Dataset(target)
    if not isinstance(model, OnnxSource):
        return inputs, dataset, assumption, findings
    is_unnamed = bool(dataset.labels) and not model.class_names
    ids = possible_ids(dataset.class_names, dataset.class_ids) if is_unnamed else ()
    if may_try:
        if best := model.with_labels(dataset, ids).best_preprocessing(inputs[0], stated):
            source = f"its {best.measure.name} on the labels, the best of the usual choices"
            inputs, assumption = [best.spec], preprocessing.assumption(best.spec, source)
        else:
            inputs, assumption = infer(family)
    elif not (family or stated.fit) and inputs[0].mean and model.is_yolo(dataset, inputs):
        inputs, assumption = infer(preprocessing.YOLO)
    if is_unnamed:
        names = model.with_labels(dataset, ids).class_names(inputs[0])
        if len(names) > 1:
            findings.append(
                Finding("note", "The model numbers its classes by the labels' COCO category ids.")
            )
        findings += renumber_classes(target, names)
    return inputs, Dataset(target), assumption, findings


def _kept(
    original: Path,
    copy: Path,
    write: Callable[[Path, Path], object] | None = None,
    *,
    as_validation: bool = False,
) -> KeptFile:
    if write:
        write(original, copy)
    return KeptFile(
        name=copy.name,
        sha256=file_hash(copy),
        origin=str(original.absolute()),
        fingerprint=fingerprint(original, as_validation=as_validation),
    )


def nms_thresholds(config: nms.NmsConfig, *, has_nms: bool) -> tuple[float, float]:
    """The least score and the IoU, so that the float model and a variant both get the HEF's own NMS."""
    least_score = config.get("nms_scores_th", NMS_SCORE if has_nms else _LEAST_SCORE_ON_HOST)
    return least_score, config.get("nms_iou_th", NMS_IOU)


def _data_findings(spec: BuildSpec, script: Script, scenes: int) -> Iterator[Finding]:
    counts = f"{spec.held_out_count} held out"
    counts = f"{spec.calibration_count} to calibrate, {counts}" if spec.calibration_count else counts
    yield Finding("detail", f"Samples: {counts}. {spec.accuracy_measure}")
    if spec.accuracy and spec.accuracy.basis == "labels" and detects(spec.task):
        gap = _GAPS_TO_YOLO_VAL.get(spec.accuracy.task, "")
        yield Finding(
            "detail" if spec.calibration_count else "note",
            f"`yolo val` gives another mAP: it counts boxes from a score of 0.001{gap}.",
        )
    if spec.task.layout.class_axes:
        note = "Agreement is also at most the share of samples whose best classes are all the float model's."
        yield Finding("detail", f"The outputs hold class scores. {note}")
    if (
        spec.calibration_count
        and spec.accuracy
        and spec.accuracy.basis == "labels"
        and scenes < FEWEST_ADVISED
    ):
        few = f"{scenes} different labelled photos are too few to prove much, so a slower variant may win."
        yield Finding(
            "warning", f"{few} Give --val at least {FEWEST_ADVISED}, and better {2 * FEWEST_ADVISED}."
        )
    elif spec.held_out_count < _FEW_HELD_OUT:
        few = f"Accuracy rests on only {spec.held_out_count} held-out samples."
        yield Finding("warning", f"{few} Give a few hundred images or more.")
    used = settings.number(script.setting(settings.CONFIG, "calibset_size", "calibration"))
    if used and used < min(spec.calibration_count, _USUAL_CALIBSET):
        few = f"The script's calibset_size uses only {used:g} of the {spec.calibration_count} samples."
        yield Finding("warning", f"{few} Raise it, or remove it.")
    first = spec.inputs[0]
    normalizes = any(first.mean or ()) or any(value != 1 for value in first.std or ())
    if spec.script_file and normalizes and not first.normalized_on_chip:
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
    aspect = graphs.photo_aspect(dataset.sizes)
    if not task_for(task).compares_resolutions and not search.goal.score_command:
        warning = (
            "The layout of the model's outputs is unknown, so they are compared at the native resolution "
            "only. Describe them under outputs: in a search file, or set goal.score_command to search "
            "resolutions with your own metric."
        )
        return [model.native], [Finding("warning", warning)]
    if task_for(task).shrinks_with_input and not (search.space.resolution or search.exports):
        note = (
            "A smaller input would shrink the model's output, so other resolutions are tried only if listed."
        )
        return [model.native], [Finding("detail", note)]
    warnings = filter(None, (graphs.orientation_warning(size, aspect) for _, size in others))
    return model.sizes(None if inputs[0].fit == "crop" else aspect), [
        Finding("warning", each) for each in warnings
    ]


def nms_findings(model: SourceModel, spec: BuildSpec, *, is_off: bool) -> list[Finding]:
    """For a search whose script has no NMS of its own."""
    if not model.for_chip or not detects(spec.task):
        return []
    if spec.heads:
        return _rounded_anchors(next(iter(spec.heads.values())))
    if is_off:
        return [Finding("detail", f"{_NO_NMS}, since nms is off.")]
    if task_name(spec.task) != Detection.name:
        return [Finding("detail", f"{_NO_NMS}, since it would drop the masks, keypoints or angles.")]
    if spec.task.layout.kind in (TOP_K, "detr"):
        return [Finding("detail", f"{_NO_NMS}, since the model chooses its boxes itself.")]
    if model.heads(spec.task.layout):
        why = "your script has no nms_postprocess line. To add it, set `nms: on` in a search file"
    elif model.first_cut and inexact_bins(model.first_cut):
        why = (
            "the weights of the model's DFL layer are not exactly 0, 1, 2 and so on, as after an earlier "
            "quantization. Export it again from the float checkpoint"
        )
    else:
        why = "the DFC's NMS cannot decode the layers at these end nodes in the way that the model does"
    return [Finding("warning", f"{_NO_NMS}, since {why}. {_COST}")]


def _rounded_anchors(head: Head) -> list[Finding]:
    moved = max(branch.rounded_by for branch in head.branches)
    note = (
        f"A HEF holds only whole anchors. Rounding changes one by {moved:.0%}, and so the size of its boxes. "
        "To avoid that, set nms: off."
    )
    return [Finding("note", note)] if moved > _NOTICEABLE else []
