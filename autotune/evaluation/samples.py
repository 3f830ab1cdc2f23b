"""The samples of a stage that autotune computes itself, and a model's answers for them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path

import onnx

from autotune.data.dataset import Dataset
from autotune.inference.steps import entering
from autotune.model import onnx_file
from autotune.model.graph import Graph, fold
from autotune.model.inputs import InputSpec
from autotune.model.runtime import Runner
from autotune.stages.stage import Request, Stored
from autotune.tasks.base import Prediction, TaskSpec, Tensors, View
from autotune.tasks.registry import task_for

DATA, MODEL = "data.zip", "model.onnx"
# It gets all samples as a stream, so that it may work on several at once, or replay stored outputs.
StreamedModel = Callable[[Iterable[Tensors]], Iterable[Tensors]]


class HostRequest(Request):
    """A stage that autotune computes itself, on the samples at one resolution."""

    inputs: list[InputSpec]
    samples: tuple[int, int] | None = None  # the part of the held-out samples, if not all

    @cached_property
    def dataset(self) -> Dataset:
        dataset = Dataset(Path(DATA))
        dataset.held_out = range(*self.samples) if self.samples else dataset.held_out
        return dataset

    @cached_property
    def graph(self) -> Graph:
        return fold(onnx_file.read_onnx(Path(MODEL)))

    def frames(self, indices: range, view: View | None = None) -> Iterator[Tensors]:
        """Each sample's tensors before the first step."""
        names = [spec.name for spec in self.inputs]
        for sample in self.dataset.samples(indices, self.inputs, view):
            yield entering(self.inputs, dict(zip(names, sample, strict=True)))

    def run(self) -> Stored:
        raise NotImplementedError


def streamed(model: onnx.ModelProto) -> StreamedModel:
    return partial(map, Runner(model))


def preprocessed(dataset: Dataset, indices: range, inputs: Sequence[InputSpec]) -> Iterator[Tensors]:
    """The samples as the float model takes them."""
    for sample in dataset.samples(indices, inputs):
        yield {spec.name: spec.for_model(array) for spec, array in zip(inputs, sample, strict=True)}


def decoded(
    task: TaskSpec,
    outputs: Iterable[Tensors],
    dataset: Dataset,
    taken: InputSpec,
    indices: range | None = None,
    view: View | None = None,
) -> Iterator[Prediction]:
    """The answers for these samples, or else for the held-out ones. `taken` is the model's first input."""
    decoder = task_for(task)
    for tensors, place in zip(outputs, dataset.placements(taken, indices, view), strict=True):
        yield decoder.decode(tensors, taken.size, place)
