"""The data stage: samples as the chip takes them. They are NHWC, and raw if the script normalizes."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from autotune.data.dataset import Sample, save_samples
from autotune.evaluation.evaluator import HostRequest
from autotune.evaluation.pipeline import host_step, preprocessed
from autotune.model.runtime import Array
from autotune.stages.stage import Stored

_RGB_TO_YUV = np.array([[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]])


class Data(HostRequest):
    stage = "data"
    front: list[str] | None  # the chip's inputs, if the host computes them
    conversions: list[str]

    def run(self) -> Stored:
        for part, indices in (("calibration", self.dataset.calibration), ("held_out", self.dataset.held_out)):
            paths = [Path(f"{part}.{index}.npy") for index in range(len(self.front or self.inputs))]
            save_samples(self._for_chip(indices), len(indices), paths)
        return Stored()

    def _for_chip(self, indices: range) -> Iterator[Sample]:
        if self.front:
            front = host_step(self.graph.between(self.graph.inputs, self.front))
            for tensors in front(preprocessed(self.dataset, indices, self.inputs)):
                yield [_channels_last(array[0]) for array in tensors.values()]
            return
        for sample in self.dataset.samples(indices, self.inputs):
            arrays = [
                array
                if spec.normalized_on_chip
                else _channels_last(spec.for_model(array)[0], spec.channels_first).astype(np.float32)
                for array, spec in zip(sample, self.inputs, strict=True)
            ]
            yield [_before_conversion(arrays[0], self.conversions), *arrays[1:]]


def _channels_last(sample: Array, channels_first: bool = True) -> Array:
    if sample.ndim == 2:  # (channels, length) is one row of an image to the DFC
        return sample.T[None]
    return sample.transpose(1, 2, 0) if sample.ndim == 3 and channels_first else sample


def _before_conversion(pixels: Array, conversions: list[str]) -> Array:
    """What the script's input_conversion lines turn into these pixels."""
    if "bgr_to_rgb" in conversions:
        pixels = pixels[..., ::-1]
    if {"yuv_to_rgb", "nv12_to_rgb", "yuy2_to_rgb"}.intersection(conversions):
        pixels = (pixels @ _RGB_TO_YUV.T + [0, 128, 128]).round().clip(0, 255).astype(pixels.dtype)
    return pixels
