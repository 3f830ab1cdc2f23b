"""A pipeline: preprocessing, then steps on the host or the chip, then the task's decoder."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import onnx

from autotune.data.dataset import Dataset
from autotune.metrics.measures import View
from autotune.model.cuts import Cut
from autotune.model.inputs import InputSpec
from autotune.model.runtime import Runner, Tensors
from autotune.tasks.base import Prediction, Task

# A step gets all samples as a stream, so that it may work on several at once, or replay stored outputs.
Step = Callable[[Iterable[Tensors]], Iterable[Tensors]]


def host_step(model: onnx.ModelProto) -> Step:
    run = Runner(model)
    return lambda samples: map(run, samples)


def tail_steps(cut: Cut) -> list[Step]:
    return [host_step(cut.tail())] if cut.tail_nodes else []


def preprocessed(
    dataset: Dataset, indices: range, inputs: Sequence[InputSpec], view: View | None = None
) -> Iterator[Tensors]:
    """The samples as the float model takes them."""
    for sample in dataset.samples(indices, inputs, view):
        yield {spec.name: spec.for_model(array) for spec, array in zip(inputs, sample, strict=True)}


@dataclass(frozen=True)
class Pipeline:
    inputs: Sequence[InputSpec]
    steps: Sequence[Step]
    task: Task
    view: View | None = None  # how the photo is placed, if not as usual

    def outputs(self, dataset: Dataset) -> Iterable[Tensors]:
        """The last step's outputs for each held-out sample."""
        stream: Iterable[Tensors] = preprocessed(dataset, dataset.held_out, self.inputs, self.view)
        for step in self.steps:
            stream = step(stream)
        return stream

    def predictions(
        self, dataset: Dataset, outputs: Iterable[Tensors] | None = None, indices: range | None = None
    ) -> Iterator[Prediction]:
        """Decode the `outputs` for `indices`, or else run the steps on the held-out samples."""
        first = self.inputs[0]
        for tensors, place in zip(
            outputs or self.outputs(dataset),
            dataset.placements(first, indices, self.view),
            strict=True,
        ):
            yield self.task.decode(tensors, first.size, place)
