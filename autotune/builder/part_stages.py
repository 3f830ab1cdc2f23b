"""The stages that a split model needs on the host: extracting its parts, and the data that reaches each."""

from __future__ import annotations

import math
import statistics
import timeit
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import onnx

from autotune.builder.data import Shapes, arranged, channels_last
from autotune.data.dataset import Sample, save_samples
from autotune.evaluation.evaluator import Evaluator, HostRequest, Scored, Scoring
from autotune.evaluation.pipeline import preprocessed
from autotune.evaluation.snr import SnrMeter
from autotune.model.graph import label
from autotune.model.inputs import InputSpec
from autotune.model.parts import Part, Step, run_steps, steps_of
from autotune.model.runtime import Runner, Tensors
from autotune.model.split import describe, plan_split
from autotune.stages.stage import Stored

_TIMED_RUNS = 7


class Extracted(Stored):
    part: Part
    nodes: list[str]
    inputs: list[str]  # tensors
    outputs: dict[str, str]  # each tensor's node
    repeats: int
    parameters: int
    operations: int  # these two are for one repeat
    input_values: int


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
        parameters, operations = self.graph.cost(step.nodes)
        return Extracted(
            part=part,
            nodes=[label(node) for node in step.nodes],
            inputs=step.inputs,
            outputs={name: label(self.graph.producers[name]) for name in step.outputs},
            repeats=step.repeats,
            parameters=parameters,
            operations=operations // step.repeats,
            input_values=sum(math.prod(step.shape(name)) for name in step.inputs),
        )


class PartData(HostRequest):
    """The float activations that reach a part, as the chip takes them. Each slice of a batch is a sample."""

    stage = "activations"
    tensors: list[str]
    shapes: Shapes  # as parsed
    frames: int = 0

    def run(self) -> Stored:
        indices = self.dataset.calibration[: self.frames]
        frames: Iterable[Tensors] = preprocessed(self.dataset, indices, self.inputs)
        if computed := [name for name in self.tensors if name not in self.graph.inputs]:
            front = Runner(self.graph.between(self.graph.inputs, computed))
            frames = (sample | front(sample) for sample in frames)
        self.save("calibration", indices, frames)
        return Stored()

    def save(self, stem: str, indices: range, frames: Iterable[Tensors]) -> None:
        samples = (
            each
            for tensors, raw in zip(frames, self.dataset.samples(indices, self.inputs), strict=True)
            for each in slices_for_chip(tensors, raw, self.inputs, self.tensors, self.shapes)
        )
        paths = [Path(f"{stem}.{index}.npy") for index in range(len(self.tensors))]
        save_samples(samples, len(indices) * self.graph.shapes[self.tensors[0]][0], paths)


def slices_for_chip(
    tensors: Tensors, raw: Sample, inputs: Sequence[InputSpec], names: list[str], shapes: Shapes
) -> Iterator[Sample]:
    """Yield what a part takes in each repeat of one frame. `raw` is the frame before normalization."""
    specs = {spec.name: spec for spec in inputs}
    pixels = dict(zip(specs, raw, strict=True))
    for at in range(len(tensors[names[0]])):
        yield [
            pixels[name]
            if name in specs and specs[name].normalized_on_chip
            else arranged(
                channels_last(tensors[name][at], name not in specs or specs[name].channels_first), shape
            ).astype(np.float32)
            for name, shape in zip(names, shapes, strict=True)
        ]


class PartsScoring(Scoring):
    """Scores the whole pipeline. Each part gets what the quantized parts before it gave."""

    parts: list[Part]

    @cached_property
    def steps(self) -> list[Step]:
        return steps_of(self.graph, self.parts)

    def chip(self, step: Step, tensors: Tensors) -> Tensors:
        """Return a part's quantized outputs for the next frame."""
        raise NotImplementedError

    def run(self) -> Scored:
        graph, meter, evaluator = self.graph, SnrMeter(), Evaluator(self)
        ends = [name for step in self.steps if step.on_chip for name in step.outputs]

        def frame(sample: Tensors) -> Tensors:
            exact, rounded = run_steps(self.steps, sample), run_steps(self.steps, sample, self.chip)
            for name in ends:
                meter.add(label(graph.producers[name]), exact[name], rounded[name])
            return {name: rounded[name] for name in graph.outputs}

        scored = evaluator.score(evaluator.pipeline(partial(map, frame)))
        return scored.model_copy(update={"snr_db": meter.decibels()})
