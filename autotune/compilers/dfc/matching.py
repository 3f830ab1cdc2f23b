"""Which of the emulator's outputs is which ONNX tensor, and in what layout.

The DFC's layouts are only partly documented, and a script may add an activation, so each reading is tried
against onnxruntime on one sample.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from autotune.tasks.base import Array, Tensors
from autotune.tasks.scores import activated

FAITHFUL_ERROR = 0.05


@dataclass(frozen=True)
class Match:
    index: int  # among the emulator's outputs
    axes: tuple[int, ...]  # the order to put its axes in, once those of length 1 are gone
    shape: tuple[int, ...]
    activation: str
    error: float  # relative, between the DFC's float model and the ONNX

    @staticmethod
    def as_it_is(index: int, shape: tuple[int, ...]) -> Match:
        return Match(index, tuple(range(sum(side != 1 for side in shape))), shape, "none", 0)

    def arranged(self, emulated: Array) -> Array:
        return np.squeeze(emulated).transpose(self.axes).reshape(self.shape)

    @property
    def chip_axes(self) -> list[int] | None:
        """The ONNX axes after the batch, in the chip's order. None if the chip merges or splits some."""
        sides = self.shape[1:]
        long = [axis for axis, side in enumerate(sides) if side > 1]
        if len(long) != len(self.axes):
            return None
        ordered = [long[at] for at in np.argsort(self.axes)]
        return ordered + [axis for axis in range(len(sides)) if axis not in long]


def match_outputs(emulated: Sequence[Array], expected: Tensors) -> dict[str, Match] | None:
    """Both hold one sample. None if some tensor has no output of its size."""
    matches: dict[str, Match] = {}
    for position, (name, values) in enumerate(expected.items()):
        free = set(range(len(emulated))) - {match.index for match in matches.values()}
        readings = [match for index in sorted(free) for match in _readings(index, emulated[index], values)]
        if not readings:
            return None
        # The documented reading comes first, and stands unless another is clearly right.
        readings.sort(key=lambda match: match.index != position)
        best = min(readings, key=lambda match: match.error)
        matches[name] = best if best.error < min(0.5, readings[0].error / 2) else readings[0]
    return matches


def _readings(index: int, emulated: Array, expected: Array) -> Iterator[Match]:
    source, wanted = np.squeeze(emulated), np.squeeze(expected)
    if source.size != wanted.size:
        return
    channels_first = (source.ndim - 1, *range(source.ndim - 1)) if source.ndim else ()
    for axes in dict.fromkeys([channels_first, *itertools.permutations(range(source.ndim))]):
        if source.ndim == wanted.ndim and source.transpose(axes).shape != wanted.shape:
            continue
        values = source.transpose(axes).reshape(expected.shape)
        for activation in ("none", "sigmoid", "softmax"):
            target = activated(expected.astype(np.float32), activation, 1 if expected.ndim == 4 else -1)
            error = float(np.linalg.norm(values - target) / (np.linalg.norm(target) + 1e-12))
            yield Match(index, axes, expected.shape, activation, error if math.isfinite(error) else math.inf)
