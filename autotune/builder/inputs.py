"""The stages that make a compiler's inputs: the model at one resolution, its parts, and their data."""

import copy
import shutil
import statistics
import timeit
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from autotune.builder.scoring.samples import MODEL, HostRequest, preprocessed
from autotune.builder.scoring.score import Score
from autotune.builder.scoring.stage import ChosenBackend, Unreadable, through
from autotune.builder.stages.stage import Stored
from autotune.data.dataset import save_samples
from autotune.model import onnx_file
from autotune.model.graph import HIGHEST_IR_VERSION, fold, label
from autotune.model.parts import Part, Step, run_steps, steps_of
from autotune.model.resize import at_size
from autotune.model.rewrites.layers import without_deconv
from autotune.model.runner import Runner
from autotune.model.split import describe, plan_split
from autotune.runtime.inputs import before_conversion
from autotune.runtime.steps import RAW
from autotune.runtime.tasks.base import Array, Tensors

SOURCE = "source.onnx"
_READ_BY_EVERY_DFC = 8  # the IR version of DFC 3.28's onnxruntime
_TIMED_RUNS = 7
Shapes = list[list[int] | None]


class Prepare(HostRequest):
    stage = "prepare"
    deconv_as_conv: bool = False

    def run(self) -> Stored:
        source, size = onnx_file.read_onnx(Path(SOURCE)), self.inputs[0].size
        graph = fold(source, size)
        if self.deconv_as_conv:
            source = without_deconv(graph)
            graph = fold(source, size)
        resized = at_size(graph, size) if size else graph
        static = all(None not in shape for shape in onnx_file.declared_inputs(source).values())
        named = all(node.name for node in source.graph.node)
        as_given = static and named and resized is graph
        if as_given and not self.deconv_as_conv and source.ir_version <= _READ_BY_EVERY_DFC:
            shutil.copyfile(SOURCE, MODEL)  # the user's layer names come from this very file
        else:
            model = copy.deepcopy(source) if as_given else resized.whole(with_shapes=True)
            needed = onnx.helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
            model.ir_version = min(max(needed, 8 if model.functions else 4), HIGHEST_IR_VERSION)
            for node in model.graph.node:
                node.name = label(node)  # so that end nodes do not depend on what the DFC calls unnamed ones
            for entry in model.metadata_props:
                entry.value = str(list(size)) if size and entry.key == "imgsz" else entry.value
            onnx.save(model, MODEL)
        return Stored()


class Extracted(Stored):
    part: Part
    nodes: list[str]
    inputs: list[str]  # tensors
    outputs: dict[str, str]  # each tensor's node
    repeats: int
    parameters: int


class Extraction(Stored):
    parts: list[Extracted] = []
    host_seconds: float = 0  # for one frame
    notes: list[str] = []


class ExtractParts(HostRequest):
    stage = "split"
    parts: list[Part]
    on_host: list[str]  # if any, the parts are planned around these nodes

    def run(self) -> Extraction:
        if not set(self.on_host) <= set(map(label, self.graph.nodes)):  # the parser's own name for a node
            return Extraction()
        parts = plan_split(self.graph, self.on_host) if self.on_host else self.parts
        if not parts:
            return Extraction()
        steps = steps_of(self.graph, parts)
        [sample] = preprocessed(self.dataset, self.dataset.held_out[:1], self.inputs)
        tensors, on_chip = run_steps(steps, sample), [step for step in steps if step.on_chip]
        for number, step in enumerate(on_chip, 1):
            if step.repeats > 1:
                step.require_separate_slices(tensors)
            onnx.save(step.model(), f"part.{number}.onnx")
        host = partial(run_steps, [step for step in steps if not step.on_chip], tensors)
        return Extraction(
            parts=list(map(self._described, parts, on_chip)),
            host_seconds=statistics.median(timeit.repeat(host, number=1, repeat=_TIMED_RUNS)),
            notes=list(filter(None, describe(self.graph, parts))),
        )

    def _described(self, part: Part, step: Step) -> Extracted:
        return Extracted(
            part=part,
            nodes=[label(node) for node in step.nodes],
            inputs=step.inputs,
            outputs={name: label(self.graph.producers[name]) for name in step.outputs},
            repeats=step.repeats,
            parameters=self.graph.cost(step.nodes)[0],
        )


class Written(Stored):
    problem: str | None = None


class Data(HostRequest):
    """What reaches one HEF. Each slice of a batch is a sample of its own."""

    stage = "data"
    tensors: list[str]
    repeats: int = 1
    calibration: int | None = None  # the number of frames to calibrate on. None takes the held-out ones
    conversions: list[str] = []
    outer_size: list[int] | None = None  # of a packed input that the script resizes
    shapes: Shapes | None = None  # as parsed, of the inputs that are not images
    # Held-out samples come through the quantized parts before this one.
    parts: list[Part] = []
    backend: ChosenBackend | None = None

    def run(self) -> Written:
        stem, indices = "held_out", self.dataset.held_out
        if self.calibration is not None:
            stem, indices = "calibration", self.dataset.calibration[: self.calibration]
        samples = (
            self._slice(tensors, at) for tensors in self._reaching(indices) for at in range(self.repeats)
        )
        paths = [Path(f"{stem}.{index}.npy") for index in range(len(self.tensors))]
        try:
            save_samples(samples, len(indices) * self.repeats, paths)
        except Unreadable as why:
            return Written(problem=str(why))
        return Written()

    def _reaching(self, indices: range) -> Iterable[Tensors]:
        frames, given = self.frames(indices), {spec.name for spec in self.inputs}
        if self.backend:
            steps = steps_of(self.graph, self.parts)
            before = steps[: max(at for at, step in enumerate(steps) if step.on_chip)]
            return through(self, before, self.backend.load(), frames, Score(), self.tensors)
        if computed := [name for name in self.tensors if name not in given]:
            front = Runner(self.graph.between(self.graph.inputs, computed))
            return (tensors | front(tensors) for tensors in frames)
        return frames

    def _slice(self, tensors: Tensors, at: int) -> list[Array]:
        specs, arrays = {spec.name: spec for spec in self.inputs}, []
        for name in self.tensors:
            spec = specs.get(name)
            if spec and spec.normalized_on_chip:
                arrays.append(tensors[RAW + name][0])
            else:
                arrays.append(
                    channels_last(tensors[name][at], not spec or spec.channels_first).astype(np.float32)
                )
        arrays[0] = before_conversion(arrays[0], self.conversions, self.outer_size)
        return list(map(arranged, arrays, self.shapes or [None] * len(arrays)))


def channels_last(sample: Array, channels_first: bool = True) -> Array:
    if sample.ndim == 2:  # (channels, length) is usually one row of an image to the DFC
        return sample.T[None]
    return sample.transpose(1, 2, 0) if sample.ndim == 3 and channels_first else sample


def arranged(sample: Array, parsed: list[int] | None) -> Array:
    if not parsed or np.prod(parsed) != sample.size:
        return sample
    sides = [side for side in parsed if side > 1]
    return (sample if list(sample.squeeze().shape) == sides else sample.squeeze().T).reshape(parsed)
