"""The data stage: samples as the chip takes them. They are NHWC, and raw if the script normalizes."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from autotune.data.dataset import save_samples
from autotune.data.pixel_formats import before_conversion
from autotune.evaluation.samples import HostRequest
from autotune.evaluation.score import Score
from autotune.evaluation.scoring import ChosenBackend, Unreadable, through
from autotune.inference.steps import RAW
from autotune.model.parts import Part, steps_of
from autotune.model.runtime import Runner
from autotune.stages.stage import Stored
from autotune.tasks.base import Array, Tensors

Shapes = list[list[int] | None]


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
