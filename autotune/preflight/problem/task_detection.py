"""A first run of the float model: which task it has, and whether photos confirm that reading."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice, tee
from typing import NamedTuple

import numpy as np

from autotune.builder.config.schema import Outputs
from autotune.builder.scoring.samples import StreamedModel, decoded, preprocessed
from autotune.data.dataset import Dataset
from autotune.errors import AutotuneError
from autotune.findings import Finding
from autotune.model import onnx_file
from autotune.model.graph import Graph
from autotune.model.runner import Runner
from autotune.preflight.problem.preprocessing import bare_inputs, written
from autotune.runtime.inputs import InputSpec
from autotune.runtime.tasks import boxes
from autotune.runtime.tasks.base import Array, Layout, Stated, TaskSpec, Tensors
from autotune.runtime.tasks.box_layouts import box_layouts, lacks_anchors, with_metadata
from autotune.runtime.tasks.detection import CONFIDENT, Detection, confident, read
from autotune.runtime.tasks.reading import CELL_KINDS, TABLE_KINDS, TOP_K, YOLOV5_RAW, cells_of
from autotune.runtime.tasks.registry import recognize_layout, task_name
from autotune.runtime.tasks.similarity import Dense, Embedding, Semantic, Unknown, Vector
from autotune.values import Size

_BEST_BOXES, _BEST_CELLS = 10, 200
_LEAST_MOVED, _LEAST_NEIGHBOURS = 0.55, 0.6
_ENOUGH_BOXES = 10
_SAMPLES = 3  # whose structure is read
_PHOTOS, _MOST_PHOTOS = 6, 24  # that confirm a reading, and that are searched for those
_CLEARLY_BETTER = 0.03
_ANCHOR_KEYS = {
    "ssd": "outputs.anchors and outputs.strides in a search file, as the model was trained",
    YOLOV5_RAW: "outputs.anchors in a search file, as the model was trained",
}
_DECODED = (*TABLE_KINDS, TOP_K)
_WITHOUT_BOXES = (Vector.name, Embedding.name, Semantic.name, Dense.name, Unknown.name)


# A right reading gives boxes that move with the photo, and on which neighbouring cells agree.


class Views(NamedTuple):
    """The outputs for one photo."""

    plain: Tensors
    shifted: Tensors  # to the right, by `shift_of`
    mirrored: Tensors


class TypicalOverlaps(NamedTuple):
    """Typical IoUs, or None where nothing could be compared."""

    shifted: float | None
    mirrored: float | None  # only this shows an error that moves all boxes alike
    neighbours: float | None

    @property
    def holds(self) -> bool:
        return (self.shifted or 0) >= _LEAST_MOVED and (
            self.neighbours is None or self.neighbours >= _LEAST_NEIGHBOURS
        )

    @property
    def strength(self) -> float:
        return sum(each or 0 for each in self)


def shift_of(size: Size) -> int:
    """About an eighth of the width, and off the grids so that other cells must find the same boxes."""
    return size.width // 64 * 8 + 4


def evidence_for(layout: Layout, photos: Sequence[Views], size: Size) -> TypicalOverlaps:
    task, whole = Detection(TaskSpec(layout, CONFIDENT / 2, 0.6)), (0, 0, size.width, size.height)
    shift = shift_of(size) / size.width
    moved = list[float]()
    mirrored = list[float]()
    neighbours = list[float]()
    for views in photos:
        plain, after_shift, after_mirror = (task.decode(each, size, whole).values for each in views)
        plain = boxes.best_first(plain[plain[:, 4] > CONFIDENT], _BEST_BOXES)
        after_mirror[:, [2, 0]] = 1 - after_mirror[:, [0, 2]]
        mirrored += _best_overlaps(plain, after_mirror)
        plain[:, [0, 2]] = (plain[:, [0, 2]] + shift).clip(0, 1)
        moved += _best_overlaps(plain[plain[:, 0] < 1 - shift / 2], after_shift)
        if layout.kind in CELL_KINDS:
            neighbours += _neighbours(layout, views.plain, size)
    return TypicalOverlaps(
        *(float(np.median(each)) if each else None for each in (moved, mirrored, neighbours))
    )


def _best_overlaps(found: Array, again: Array) -> list[float]:
    """Classes do not count, since a mirror turns left into right."""
    classless = [1, 1, 1, 1, 1, 0]
    return list(boxes.overlaps(found * classless, again * classless).max(axis=1, initial=0))


def _neighbours(layout: Layout, outputs: Tensors, size: Size) -> list[float]:
    """The IoU of the boxes of each two cells that touch and see the same class."""
    reading, cells = read(outputs, layout, size), cells_of(layout, size)
    found = boxes.best_first(boxes.candidates(reading.places, reading.scores, CONFIDENT), _BEST_CELLS)
    rows = found[:, 6].astype(int)
    centres, strides = ((cells.at + 0.5) * cells.strides)[rows], cells.strides[rows]
    touch = np.abs(centres[:, None] - centres).max(axis=2) <= np.maximum(strides, strides.T)
    first, second = np.nonzero(np.triu(touch & (found[:, 5, None] == found[:, 5]), 1))
    return list(boxes.paired_overlaps(found[first], found[second]))


def detect_layout(
    model: StreamedModel,
    dataset: Dataset,
    inputs: list[InputSpec],
    metadata: Mapping[str, str],
    section: Outputs,
) -> tuple[Layout, list[Finding]]:
    """Choose how to read the outputs: as stated, or else by their structure, confirmed on the photos."""
    # A model with its own NMS may give only zeros.
    answers = model(preprocessed(dataset, dataset.held_out, inputs))
    some = list(islice((each for each in answers if any(array.any() for array in each.values())), _SAMPLES))
    if not some:
        raise _nothing("gives only zeros for", dataset, inputs[0])
    outputs, size, stated = max(some, key=_filled), inputs[0].size, stated_in(section)
    if stated.layout in _WITHOUT_BOXES:
        return _stated_without_boxes(outputs, inputs[0].shape, stated), []
    readings = list(box_layouts(outputs, size, with_metadata(stated, metadata))) if size else []
    if readings or stated != Stated(classes=stated.classes):
        readings = _as_stated(readings, stated, outputs)
    if not size or not readings:
        layouts = [recognize_layout(each, inputs[0].shape, metadata) for each in some]
        layouts = [each for each in layouts if each.kind not in Detection.kinds]
        layout = max(layouts, key=layouts.count, default=Layout("unknown", tuple(outputs)))
        if stated.classes not in (0, layout.classes):
            raise _misfit("classes", outputs, "Correct it, or set outputs.layout too.")
        return layout, []
    likely = readings[0]
    if lacks_anchors(likely):
        return _unknown(
            outputs, likely, f"the graph does not hold the anchors. Set {_ANCHOR_KEYS[likely.kind]}"
        )
    readings = [each for each in readings if not lacks_anchors(each)]
    # Boxes in pixels with their scores can be nothing else, however badly a weak model places them.
    is_sure = likely.kind in _DECODED and not likely.fractions
    if is_sure and len(readings) == 1:
        return likely, []
    photos = list(_views(model, dataset, inputs, readings, size))
    evidence = {each: evidence_for(each, photos, size) for each in readings}
    if held := {each: found.strength for each, found in evidence.items() if found.holds}:
        return next(each for each in held if held[each] >= max(held.values()) - _CLEARLY_BETTER), []
    # Without boxes nothing speaks against a reading, and `check_detections` names the cause.
    if is_sure or evidence[likely].shifted is None:
        return likely, []
    if stated.layout or stated.anchors:
        doubt = f"The photos do not confirm the layout {likely.kind}. Check outputs and the preprocessing."
        return likely, [Finding("warning", doubt)]
    return _unknown(
        outputs, likely, "the photos do not confirm it. Check the preprocessing, or set outputs.layout"
    )


def task_by_structure(graph: Graph) -> str:
    """The name of a model's task, from its outputs for a made-up photo. The preprocessing is not known."""
    inputs = bare_inputs({name: graph.shapes[name] for name in graph.inputs})
    run, names = Runner(graph.whole()), []
    for scale in (1, 255):
        try:
            outputs = run({spec.name: spec.for_model(_made_up(spec.shape) * scale) for spec in inputs})
        except AutotuneError:  # an input that is no photo may allow only some values
            break
        if all(array.size and np.isfinite(array).all() for array in outputs.values()):
            layout = recognize_layout(outputs, inputs[0].shape, onnx_file.metadata(graph.origin))
            names.append(task_name(TaskSpec(layout, 0, 0)))
            if names[-1] not in (Unknown.name, Dense.name):
                return names[-1]
    if any(node.op_type == "NonMaxSuppression" for node in graph.nodes) and len(graph.outputs) <= 4:
        return Detection.name  # which found nothing in that photo
    return names[0] if names else Unknown.name


def _made_up(shape: tuple[int, ...]) -> Array:
    """Large patches of colour with some grain, from 0 to 1."""
    random = np.random.default_rng(0)
    values = random.random([min(side, 4) for side in shape])
    for axis, side in enumerate(shape):
        values = values.take(np.arange(side) * min(side, 4) // side, axis)
    return np.asarray(0.95 * values + 0.05 * random.random(shape))


def stated_in(section: Outputs) -> Stated:
    given = section.model_dump(exclude_none=True)
    given["anchors"] = list(map(tuple, section.anchors or ()))
    given |= {key: tuple(value) for key, value in given.items() if isinstance(value, list)}
    return Stated(**given)


def _filled(outputs: Tensors) -> int:
    return sum(int(np.count_nonzero(array)) for array in outputs.values())


def _views(
    model: StreamedModel, dataset: Dataset, inputs: list[InputSpec], readings: list[Layout], size: Size
) -> Iterator[Views]:
    """Run the first photos in which some reading sees an object again, shifted and mirrored."""
    spec, left = inputs[0], _PHOTOS
    axis = 3 if spec.channels_first else 2
    tasks = [Detection(TaskSpec(each, CONFIDENT, 1)) for each in readings]
    samples, again = tee(preprocessed(dataset, dataset.held_out[:_MOST_PHOTOS], inputs))
    for sample, plain in zip(samples, model(again), strict=True):
        if any(len(task.decode(plain, size, (0, 0, size.width, size.height)).values) for task in tasks):
            image = sample[spec.name]
            shifted = image.take((np.arange(size.width) - shift_of(size)).clip(0), axis)
            yield Views(
                plain, *model([sample | {spec.name: each} for each in (shifted, np.flip(image, axis))])
            )
            if not (left := left - 1):
                return


def _unknown(outputs: Tensors, likely: Layout, why: str) -> tuple[Layout, list[Finding]]:
    warning = f"No boxes are compared. The outputs look like the layout {likely.kind}, but {why}."
    return Layout("unknown", tuple(outputs)), [Finding("warning", warning)]


def _as_stated(readings: list[Layout], stated: Stated, outputs: Tensors) -> list[Layout]:
    """Keep the readings that agree with all that the user stated."""
    tests: dict[str, Callable[[Layout], bool]] = {
        "layout": lambda each: each.kind == stated.layout,
        "anchors": lambda each: each.anchors == stated.anchors,
        "strides": lambda each: each.strides == stated.strides,
        "classes": lambda each: each.classes - each.background in (0, stated.classes),
        "keypoints": lambda each: each.keypoints == stated.keypoints,
        "task": lambda each: (each.task or Detection.name) == stated.task,
    }
    for key, test in tests.items():
        if getattr(stated, key) and not (readings := list(filter(test, readings))):
            is_priors = key == "anchors" and stated.layout == "ssd"
            fix = "Give a list of priors for each of outputs.strides" if is_priors else "Correct it"
            raise _misfit(key, outputs, f"{fix}, or leave it out.")
    if stated.layout and lacks_anchors(readings[0]):
        fix = f"The layout {stated.layout} needs {_ANCHOR_KEYS[stated.layout]}."
        raise AutotuneError(f"The graph does not hold the anchors. {fix}", key=("outputs", "layout"))
    return readings


def _stated_without_boxes(outputs: Tensors, input_shape: tuple[int, ...], stated: Stated) -> Layout:
    if stated.layout == Unknown.name:
        return Unknown.layout_for(outputs)
    layout = None
    if stated.layout in (Vector.name, Embedding.name) and len(outputs) == 1:
        classes = next(iter(outputs.values())).size if stated.layout == Vector.name else 0
        layout = Vector.recognize(outputs, input_shape, {})
        layout = layout and replace(layout, task=stated.layout, classes=classes)
    elif stated.layout in (Dense.name, Semantic.name) and (
        layout := Dense.layout_of_maps(outputs, input_shape)
    ):
        layout = Semantic.layout_of(layout, outputs) if stated.layout == Semantic.name else layout
    if not layout:
        raise _misfit("layout", outputs, "Name another layout, or leave it out.")
    if stated.classes and layout.classes not in (0, stated.classes):
        raise _misfit("classes", outputs, f"They hold {layout.classes} classes.")
    return layout


def _misfit(key: str, outputs: Tensors, fix: str) -> AutotuneError:
    shapes = ", ".join("x".join(map(str, array.shape)) for array in outputs.values())
    return AutotuneError(
        f"outputs.{key} does not fit the model's outputs ({shapes}). {fix}", key=("outputs", key)
    )


def check_detections(
    model: StreamedModel, dataset: Dataset, inputs: list[InputSpec], task: TaskSpec
) -> list[Finding]:
    boxes = 0
    for found in decoded(task, model(preprocessed(dataset, dataset.held_out, inputs)), dataset, inputs[0]):
        boxes += len(confident(found.values))
        if boxes >= _ENOUGH_BOXES:
            return []
    if not boxes:
        raise _nothing(f"detects nothing above {max(CONFIDENT, task.least_score):g} in", dataset, inputs[0])
    warning = (
        f"Agreement rests on only {boxes} of the float model's boxes. Check the preprocessing, and "
        "give photos that show what the model was trained on."
    )
    return [Finding("warning", warning)]


class NothingDetected(AutotuneError):
    pass


def _nothing(does: str, dataset: Dataset, spec: InputSpec) -> NothingDetected:
    settings = f"mean {written(spec.mean)}, std {written(spec.std)} and channels {spec.channels}"
    return NothingDetected(
        f"The float model {does} the {len(dataset.held_out)} held-out samples. The preprocessing "
        f"is the likely cause: check {settings if spec.mean else 'how the arrays were scaled'}. "
        "Otherwise, use photos that show what the model was trained on.",
        key=("calibration",),
    )
