"""Which of the emulator's outputs is which ONNX tensor, and in what layout.

The DFC's layouts are only partly documented, and a script may add an activation, so each reading is tried
against onnxruntime on one sample.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from autotune.model.parts import joined
from autotune.model.runtime import Array, Tensors
from autotune.tasks.scores import logits_of, sigmoid

FAITHFUL_ERROR = 0.05


@dataclass(frozen=True)
class Match:
    index: int  # among the emulator's outputs
    axes: tuple[int, ...]  # the order to put its axes in, once those of length 1 are gone
    shape: tuple[int, ...]
    activation: str
    error: float  # relative, between the DFC's float model and the ONNX

    def arranged(self, emulated: Array) -> Array:
        return np.squeeze(emulated).transpose(self.axes).reshape(self.shape)

    def before_activation(self, emulated: Array) -> Array:
        values = self.arranged(emulated)
        return values if self.activation == "none" else logits_of(values, self.activation)

    @property
    def chip_axes(self) -> list[int] | None:
        """The ONNX axes after the batch, in the chip's order. None if the chip merges or splits some."""
        sides = self.shape[1:]
        long = [axis for axis, side in enumerate(sides) if side > 1]
        if len(long) != len(self.axes):
            return None
        ordered = [long[at] for at in np.argsort(self.axes)]
        return ordered + [axis for axis in range(len(sides)) if axis not in long]


def activated(values: Array, activation: str, axis: int = -1) -> Array:
    if activation == "softmax":
        weights = np.exp(values - values.max(axis, keepdims=True))
        return np.asarray(weights / weights.sum(axis, keepdims=True))
    return sigmoid(values) if activation == "sigmoid" else values


def joined_repeats(matches: Mapping[str, Match], repeats: Iterable[Sequence[Array]]) -> Tensors:
    """Return a part's ONNX tensors for one frame, from the outputs of each of its repeats."""
    return joined(
        [{name: match.arranged(each[match.index]) for name, match in matches.items()} for each in repeats]
    )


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
