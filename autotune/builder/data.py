"""The data stage: samples as the chip takes them. They are NHWC, and raw if the script normalizes."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from autotune.data.dataset import Sample, save_samples
from autotune.data.pixel_formats import before_conversion
from autotune.evaluation.evaluator import HostRequest
from autotune.evaluation.pipeline import host_step, preprocessed
from autotune.model.runtime import Array
from autotune.stages.stage import Stored

Shapes = list[list[int] | None]


class Data(HostRequest):
    stage = "data"
    front: list[str] | None  # the chip's inputs, if the host computes them
    conversions: list[str]
    counts: tuple[int, int] | None = None  # of calibration and held-out samples, if not all
    outer_size: list[int] | None = None  # of a packed input that the script resizes
    shapes: Shapes | None = None  # as parsed, of the inputs that are not images

    def run(self) -> Stored:
        parts = {"calibration": self.dataset.calibration, "held_out": self.dataset.held_out}
        for (part, indices), count in zip(parts.items(), self.counts or (None, None), strict=True):
            if indices := indices[:count]:
                paths = [Path(f"{part}.{index}.npy") for index in range(len(self.front or self.inputs))]
                save_samples(self.frames(indices), len(indices), paths)
        return Stored()

    def frames(self, indices: range) -> Iterator[Sample]:
        return map(self._as_parsed, self._for_chip(indices))

    def _for_chip(self, indices: range) -> Iterator[Sample]:
        if self.front:
            front = host_step(self.graph.between(self.graph.inputs, self.front))
            for tensors in front(preprocessed(self.dataset, indices, self.inputs)):
                yield [channels_last(array[0]) for array in tensors.values()]
            return
        for sample in self.dataset.samples(indices, self.inputs):
            arrays = [
                array
                if spec.normalized_on_chip
                else channels_last(spec.for_model(array)[0], spec.channels_first).astype(np.float32)
                for array, spec in zip(sample, self.inputs, strict=True)
            ]
            yield [before_conversion(arrays[0], self.conversions, self.outer_size), *arrays[1:]]

    def _as_parsed(self, sample: Sample) -> Sample:
        return [
            arranged(array, shape)
            for array, shape in zip(sample, self.shapes or [None] * len(sample), strict=True)
        ]


def channels_last(sample: Array, channels_first: bool = True) -> Array:
    if sample.ndim == 2:  # (channels, length) is usually one row of an image to the DFC
        return sample.T[None]
    return sample.transpose(1, 2, 0) if sample.ndim == 3 and channels_first else sample


def arranged(sample: Array, parsed: list[int] | None) -> Array:
    if not parsed or np.prod(parsed) != sample.size:
        return sample
    sides = [side for side in parsed if side > 1]
    return (sample if list(sample.squeeze().shape) == sides else sample.squeeze().T).reshape(parsed)
