"""The frames of an export's self-test, with the answers to expect. Unless asked, they are not the user's."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from autotune.compilers.dfc.matching import activated
from autotune.data.dataset import Dataset
from autotune.evaluation.chip_sample import CHIP_SAMPLE, ChipSample
from autotune.exporter.build import Build
from autotune.exporter.pipeline import Entry
from autotune.inference.comparison import box_rows, sure_boxes
from autotune.inference.self_test import EXPECTED, SAMPLES_FILE, TEST_FRAMES, Reference, float_boxes
from autotune.inference.steps import RAW, entering
from autotune.model import onnx_file
from autotune.model.graph import Graph, fold, label
from autotune.model.inputs import InputSpec
from autotune.model.runtime import Runner
from autotune.stages.cache import StageCache
from autotune.tasks.base import Array, Tensors
from autotune.tasks.detection import NMS_OUTPUT
from autotune.tasks.registry import detects, task_for
from autotune.values import Size

_FRAMES, _FRAMES_WITH_BOXES, _SAMPLES_SEEN = 2, 8, 32
_MOST_TRIES, _ENOUGH_BOXES = 128, 12
_CLEAR_SCORE = 0.3  # over the threshold; quantization may take a weaker box away
_LEAST_BOX_NOISE = 0.2  # generated frames give less certain boxes than photos do
_USUAL_SNR_DB = 20


def write_test_frames(build: Build, pipeline: list[Entry], folder: Path, *, with_data: bool) -> list[str]:
    """Write the file, and return a warning if the self-test will need more than that."""
    steps, spec = [step for step in pipeline if step["on"] == "chip"], build.spec
    path = folder / (SAMPLES_FILE if with_data else TEST_FRAMES)
    dataset, inputs = Dataset(build.files / spec.data.input.path), spec.inputs_at(build.recipe.resolution)
    if spec.is_tflite or (steps[0]["nms"] and not detects(spec.task)):
        reference = _from_emulator(build, steps[0], dataset) if with_data else Reference([], {}, False)
        reference.save(path)
        fix = "`autotune resume` makes them again" if with_data else "Export with --with-data to get them"
        return [] if reference.frames else [f"This model's self-test needs the emulator's outputs. {fix}."]
    graph, random = fold(onnx_file.read_onnx(folder / spec.model.name)), np.random.default_rng(0)
    own = [_by_name(inputs, each) for each in dataset.samples(dataset.held_out[:_SAMPLES_SEEN], inputs)]
    if not steps[0]["nms"]:
        samples = own if with_data else [_generated(inputs, own, random) for _ in range(_FRAMES)]
        _from_values(build, steps, graph, samples[:_FRAMES]).save(path)
        return []
    run, task = Runner(graph.whole()), task_for(spec.task)

    def boxes_on(sample: Tensors) -> Array:
        tensors = entering(inputs, sample)
        return float_boxes(task, run({name: tensors[name] for name in graph.inputs}), inputs[0])

    clear, kept = spec.task.least_score + _CLEAR_SCORE, _chip_sample(build)
    noise = max(_LEAST_BOX_NOISE, kept.box_noise(spec.task.least_score) if kept else 0)
    if with_data:
        found = sorted(((each, boxes_on(each)) for each in own), key=lambda pair: -_merit(pair[1], clear))
    elif noise > _LEAST_BOX_NOISE:  # quantization alone takes away most boxes of generated frames
        found = [(_generated(inputs, own, random), np.zeros((0, 6)))]
    else:
        found = _scenes_with_boxes(inputs, own, boxes_on, clear, random)
    found = [(sample, rows) for sample, rows in found[:_FRAMES_WITH_BOXES] if len(rows)] or found[:1]
    frames = [
        {**_entering(graph, inputs, steps, sample), EXPECTED + NMS_OUTPUT: rows} for sample, rows in found
    ]
    Reference(frames, {NMS_OUTPUT: noise}, is_float=True).save(path)
    if not sure_boxes([rows for _, rows in found], spec.task.least_score):
        return ["No test frame gives sure boxes. The self-test needs photos: infer.py --self-test PHOTO..."]
    return []


def _by_name(inputs: Sequence[InputSpec], arrays: Sequence[Array]) -> Tensors:
    return {spec.name: array for spec, array in zip(inputs, arrays, strict=True)}


def _with_floats(graph: Graph, tensors: Tensors, wanted: list[str]) -> Tensors:
    computed = [name for name in dict.fromkeys(wanted) if name not in tensors]
    if not computed:
        return tensors
    run = Runner(graph.between(graph.inputs, computed))
    return tensors | run({name: tensors[name] for name in graph.inputs})


def _taken(steps: list[Entry]) -> list[str]:
    return [RAW * each["raw_pixels"] + each["tensor"] for step in steps for each in step["inputs"]]


def _entering(graph: Graph, inputs: Sequence[InputSpec], steps: list[Entry], sample: Tensors) -> Tensors:
    """What the float model sends into each HEF."""
    tensors = _with_floats(graph, entering(inputs, sample), _taken(steps))
    return {name: tensors[name] for name in _taken(steps)}


def _from_values(build: Build, steps: list[Entry], graph: Graph, samples: list[Tensors]) -> Reference:
    inputs, result = build.spec.inputs_at(build.recipe.resolution), build.verdict.result
    names = [each["tensor"] for step in steps for each in step["outputs"]]
    ends = {name: name if name in graph.shapes else name.removesuffix(".sigmoid") for name in names}
    frames = []
    for sample in samples:
        floats = _with_floats(graph, entering(inputs, sample), [*_taken(steps), *ends.values()])
        frames.append({name: floats[name] for name in _taken(steps)})
        for name, end in ends.items():
            added, values = result.activations.get(end, "none"), floats[end].astype(np.float32)
            frames[-1][EXPECTED + name] = activated(values, added, 1 if values.ndim == 4 else -1)
    noise = {}
    for name, end in ends.items():
        snr_db = result.snr_by_output.get(label(graph.producers[end]), _USUAL_SNR_DB)
        power = np.mean([np.square(frame[EXPECTED + name], dtype=float).mean() for frame in frames])
        noise[name] = float(power * 10 ** (-snr_db / 10))
    return Reference(frames, noise, is_float=True)


def _from_emulator(build: Build, step: Entry, dataset: Dataset) -> Reference:
    """For a model whose answers only the DFC can compute."""
    kept, inputs = _chip_sample(build), build.spec.inputs
    if kept is None:
        return Reference([], {}, is_float=False)
    frames = [entering(inputs, _by_name(inputs, each)) for each in dataset.samples(kept.indices, inputs)]
    names = [NMS_OUTPUT] if step["nms"] else [each["tensor"] for each in step["outputs"]]
    for name, outputs in zip(names, kept.outputs, strict=False):
        for frame, output in zip(frames, outputs, strict=True):
            frame[EXPECTED + name] = box_rows(output) if step["nms"] else output
    noise = [kept.box_noise(build.spec.task.least_score)] if step["nms"] else kept.noise
    return Reference(frames, dict(zip(names, noise, strict=False)), is_float=False)


def _chip_sample(build: Build) -> ChipSample | None:
    for run in build.verdict.result.stages:
        outcome = StageCache(build.files).find(Path(run.folder).name) if run.name == "score" else None
        if outcome and CHIP_SAMPLE in outcome.files:
            return ChipSample.load(build.files / outcome.file(CHIP_SAMPLE).path)
    return None


def _merit(rows: Array, clear: float) -> float:
    """It grows with weak boxes too, so that a search can climb from them."""
    return float(np.square(np.minimum(rows[:, 4] / clear, 1)).sum())


def _scenes_with_boxes(
    inputs: Sequence[InputSpec],
    own: list[Tensors],
    boxes_on: Callable[[Tensors], Array],
    clear: float,
    random: np.random.Generator,
) -> list[tuple[Tensors, Array]]:
    """Generate frames until enough boxes are clear. Those with the most come first."""
    found: list[tuple[Tensors, Array]] = []
    for _ in range(_MOST_TRIES):
        sample = _generated(inputs, own, random)
        found.append((sample, boxes_on(sample)))
        found = sorted(found, key=lambda pair: -_merit(pair[1], clear))[:_FRAMES_WITH_BOXES]
        if sum(int((rows[:, 4] >= clear).sum()) for _, rows in found) >= _ENOUGH_BOXES:
            break
    return found


def _generated(inputs: Sequence[InputSpec], own: list[Tensors], random: np.random.Generator) -> Tensors:
    """Of the user's samples, only the range, the mean and the deviation are used."""
    sample = {}
    for spec in inputs:
        known = np.stack([each[spec.name] for each in own[:4]])
        low, high = float(known.min()), float(known.max())
        if spec.size and spec.shape[2] in (1, 3) and known.dtype == np.uint8:
            values = _scene(spec.size, random)[..., : spec.shape[2]]
        else:
            values = random.normal(known.mean(), known.std(), spec.shape).clip(low, high)
        sample[spec.name] = values.astype(known.dtype)
    return sample


def _scene(size: Size, random: np.random.Generator) -> Array:
    """Shapes on a ground, in colours that are often pure. Detectors take some for balls, signs or screens."""

    def colour() -> tuple[int, ...]:
        pure = random.random() < 0.6
        return tuple(
            map(int, 40 + 190 * random.integers(2, size=3) if pure else random.integers(256, size=3))
        )

    image = Image.new("RGB", (size.width, size.height), (int(random.integers(30, 220)),) * 3)
    draw, columns = ImageDraw.Draw(image), int(random.integers(2, 5))
    cell = np.array([size.width, size.height]) / columns
    for place in itertools.product(range(columns), repeat=2):
        if random.random() < 0.4:
            continue
        centre, half = (np.add(place, 0.5)) * cell, cell.min() * random.uniform(0.3, 0.48, 2)
        paint = draw.ellipse if random.random() < 0.5 else draw.rectangle
        for shrink in (1, 0.8, 0.3)[: random.integers(1, 4)]:
            paint([*(centre - shrink * half), *(centre + shrink * half)], fill=colour())
    pixels = np.asarray(image.filter(ImageFilter.GaussianBlur(min(size) / 400)), float)
    return np.asarray((pixels + random.normal(0, 4, pixels.shape)).clip(0, 255))
