"""Tasks whose predictions are compared by their cosine: vectors, dense maps, and unknown outputs."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np

from autotune.tasks.base import AGREEMENT, Array, Layout, Placement, Prediction, TaskSpec, Tensors
from autotune.values import Size

_MOST_VALUES = 150_000  # kept of one sample's maps or raw outputs


def is_vector(shape: tuple[int, ...]) -> bool:
    return sum(side > 1 for side in shape) <= 1


class Unknown:
    kinds: ClassVar[tuple[str, ...]] = ("unknown",)
    metrics: ClassVar[Mapping[str, str]] = {AGREEMENT: "mean-removed cosine of raw outputs"}
    compares_resolutions: ClassVar[bool] = False

    def __init__(self, spec: TaskSpec) -> None:
        self.layout = spec.layout

    @staticmethod
    def recognize(
        outputs: Tensors, input_shape: tuple[int, ...], metadata: Mapping[str, str]
    ) -> Layout | None:
        return Layout("unknown", tuple(outputs))

    def decode(self, outputs: Tensors, size: Size | None, placement: Placement) -> Prediction:
        values = np.concatenate([array.ravel() for array in self._arrays(outputs)])
        return Prediction(values[:: math.ceil(len(values) / _MOST_VALUES) or 1])

    def score(self, predictions: Sequence[Prediction], truth: Sequence[Prediction]) -> dict[str, float]:
        comparable = [each.values.shape for each in predictions] == [each.values.shape for each in truth]
        return {AGREEMENT: _cosine(predictions, truth)} if comparable else {}

    def _arrays(self, outputs: Tensors) -> list[Array]:
        return [np.nan_to_num(np.asarray(outputs[name], np.float32)) for name in self.layout.outputs]


class Vector(Unknown):
    """A classifier's scores, or an embedding."""

    kinds: ClassVar[tuple[str, ...]] = ("vector",)
    metrics: ClassVar[Mapping[str, str]] = {AGREEMENT: "mean-removed cosine"}
    compares_resolutions: ClassVar[bool] = True

    @staticmethod
    def recognize(
        outputs: Tensors, input_shape: tuple[int, ...], metadata: Mapping[str, str]
    ) -> Layout | None:
        vectors = all(array.size and is_vector(array.shape) for array in outputs.values())
        return Layout("vector", tuple(outputs)) if vectors else None


class Dense(Unknown):
    """Maps with a value for each place in the photo."""

    kinds: ClassVar[tuple[str, ...]] = ("dense",)
    metrics: ClassVar[Mapping[str, str]] = {AGREEMENT: "mean-removed cosine of resampled maps"}
    compares_resolutions: ClassVar[bool] = True

    @staticmethod
    def recognize(
        outputs: Tensors, input_shape: tuple[int, ...], metadata: Mapping[str, str]
    ) -> Layout | None:
        for channels_first, axes in ((True, slice(-2, None)), (False, slice(1, 3))):
            if all(
                each.ndim in (3, 4) and _is_map(each.shape[axes], input_shape) for each in outputs.values()
            ):
                return Layout("dense", tuple(outputs), channels_first=channels_first)
        return None

    def decode(self, outputs: Tensors, size: Size | None, placement: Placement) -> Prediction:
        assert size, "only a model that takes an image gives maps"
        arrays = self._arrays(outputs)
        return Prediction(
            np.concatenate([self._resampled(array, size, placement, len(arrays)) for array in arrays])
        )

    def _resampled(self, array: Array, size: Size, placement: Placement, among: int) -> Array:
        """Bilinear samples on one grid over the photo, so that padding and input size drop out."""
        maps = array if array.ndim == 3 else array[0]
        if array.ndim == 4 and not self.layout.channels_first:
            maps = maps.transpose(2, 0, 1)
        steps = max(4, min(192, int(math.sqrt(_MOST_VALUES / among / len(maps)))))
        left, top, width, height = placement
        for axis, start, extent, side in ((1, top, height, size.height), (2, left, width, size.width)):
            cells = maps.shape[axis]
            at = ((start + (np.arange(steps) + 0.5) / steps * extent) / side * cells - 0.5).clip(0, cells - 1)
            weight = (at % 1).reshape([-1] + [1] * (2 - axis))
            below, above = (maps.take(nearest(at).astype(int), axis) for nearest in (np.floor, np.ceil))
            maps = below * (1 - weight) + above * weight
        return np.asarray(maps - maps.mean(axis=(1, 2), keepdims=True), np.float32).ravel()


def _is_map(sides: tuple[int, ...], image: tuple[int, ...]) -> bool:
    return len(image) == 3 and min(sides) >= 4 and abs(sides[0] * image[1] / image[0] - sides[1]) <= 1


def _common_part(reference: Sequence[Prediction]) -> Array:
    """Each value's mean over the samples, or with too few or unlike samples, the mean of all values."""
    first, total, count = reference[0].values, 0.0, 0
    sums, alike, varies = np.zeros(first.shape), True, False
    for sample in (each.values for each in reference):
        total, count = total + float(sample.sum(dtype=np.float64)), count + sample.size
        if alike := alike and sample.shape == first.shape:
            sums += sample
            varies = varies or bool((sample != first).any())
    if alike and varies and len(reference) >= 4:
        return sums / len(reference)
    return np.asarray(total / count if count > 1 else 0.0)


def _cosine(answers: Sequence[Prediction], reference: Sequence[Prediction]) -> float:
    """What every sample has in common says nothing about any of them, so it is removed first."""
    common, products = _common_part(reference), np.zeros((2, 2))
    for pair in zip(answers, reference, strict=True):
        centred = np.array([each.values for each in pair], np.float64) - common
        products += centred @ centred.T
    scale = math.sqrt(products[0, 0] * products[1, 1])
    if not scale:
        return float(not products.any())
    return round(float(np.clip(products[0, 1] / scale, 0, 1)), 5)
