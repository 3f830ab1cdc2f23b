"""Tasks whose predictions are compared by their cosine: vectors, maps and unknown outputs."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np

from autotune.runtime.tasks.base import (
    AGREEMENT,
    Array,
    Layout,
    Placement,
    Prediction,
    TaskSpec,
    Tensors,
    are_chances,
    are_whole,
    sums_to_one,
)
from autotune.values import Size

_MOST_VALUES = 150_000  # kept of one sample's maps or raw outputs
_PIXELS_KEPT = 127  # a side. It is prime, so it favours no place within an enlarged pixel
_MOST_CLASS_CELLS = 256  # a side
_LEAST_CLASSES, _LONGEST_TEXT = 5, 256
_EMBEDDING_LENGTHS = (128, 192, 256, 384, 512, 768, 1024, 1280, 1536, 2048, 4096)


def is_map(sides: tuple[int, ...], image: tuple[int, ...]) -> bool:
    return len(image) == 3 and min(sides) >= 4 and abs(sides[0] * image[1] / image[0] - sides[1]) <= 1


def photo_grid(placement: Placement, cells: int) -> Size:
    """A grid in the photo's shape, with `cells` along its longer side."""
    width, height = placement[2:]
    return Size(*(max(1, round(side * cells / max(width, height))) for side in (height, width)))


def over_photo(maps: Array, size: Size, placement: Placement, grid: Size, *, nearest: bool = False) -> Array:
    """Bilinear samples on a grid over the photo, so that padding and input size drop out."""
    left, top, width, height = placement
    for axis, start, extent in ((1, top, height), (2, left, width)):
        cells, steps, side = maps.shape[axis], grid[axis - 1], size[axis - 1]
        at = ((start + (np.arange(steps) + 0.5) / steps * extent) / side * cells - 0.5).clip(0, cells - 1)
        at = at.round() if nearest else at
        weight = (at % 1).reshape([-1] + [1] * (2 - axis)).astype(np.float32)
        below, above = (maps.take(rounded(at).astype(int), axis) for rounded in (np.floor, np.ceil))
        maps = below * (1 - weight) + above * weight
    return maps


def is_vector(shape: tuple[int, ...]) -> bool:
    return sum(side > 1 for side in shape) <= 1


class Unknown:
    name: ClassVar[str] = "unknown"
    kinds: ClassVar[tuple[str, ...]] = ("unknown",)
    metrics: ClassVar[Mapping[str, str]] = {AGREEMENT: "mean-removed cosine of raw outputs"}
    compares_resolutions: ClassVar[bool] = False
    shrinks_with_input: ClassVar[bool] = False

    def __init__(self, spec: TaskSpec) -> None:
        self.layout = spec.layout

    @staticmethod
    def recognize(
        outputs: Tensors, input_shape: tuple[int, ...], metadata: Mapping[str, str]
    ) -> Layout | None:
        return Unknown.layout_for(outputs)

    @staticmethod
    def layout_for(outputs: Tensors) -> Layout:
        axes = tuple(map(_class_axis, outputs.values()))
        return Layout("unknown", tuple(outputs), class_axes=axes if set(axes) != {None} else ())

    def decode(self, outputs: Tensors, size: Size | None, placement: Placement) -> Prediction:
        arrays = self._arrays(outputs)
        values = np.concatenate([array.ravel() for array in arrays])
        scored = zip(arrays, self.layout.class_axes, strict=False)
        best = [array.argmax(axis).ravel() for array, axis in scored if axis is not None]
        kept = values[:: math.ceil(len(values) / _MOST_VALUES) or 1]
        return Prediction(kept, {"best": np.concatenate(best)} if best else {})

    def score(self, predictions: Sequence[Prediction], truth: Sequence[Prediction]) -> dict[str, float]:
        if [each.values.shape for each in predictions] != [each.values.shape for each in truth]:
            return {}
        return {AGREEMENT: min(_cosine(predictions, truth), _same_classes(predictions, truth))}

    def _arrays(self, outputs: Tensors) -> list[Array]:
        return [np.nan_to_num(np.asarray(outputs[name], np.float32)) for name in self.layout.outputs]


def _class_axis(array: Array) -> int | None:
    """Find the axis that has had a softmax, or else one along which a class clearly wins."""
    if array.dtype.kind != "f" or not array.size or not np.isfinite(array).all():
        return None
    leads = {}
    for axis in reversed(range(array.ndim)):
        if sums_to_one(array, axis) or (array.max() <= 0 and sums_to_one(np.exp(array), axis)):
            return axis
        if (count := array.shape[axis]) >= _LEAST_CLASSES:
            ranked = np.sort(np.moveaxis(array, axis, -1).reshape(-1, count))
            gaps = ranked[:, -1] - ranked[:, -2]
            # Among mere noise, this lead is about 0.8, and less sure with few rows.
            lead = np.median(gaps / (ranked.std(axis=1) + 1e-9)) * math.sqrt(2 * math.log(count))
            if np.median(gaps) > 1 and lead > 1.2 + 2 / len(gaps):
                leads[axis] = float(lead)
    return max(leads, key=leads.__getitem__, default=None)


def _same_classes(answers: Sequence[Prediction], reference: Sequence[Prediction]) -> float:
    """One wrong letter spoils a whole text. In anything longer than a line, each place counts alone."""
    shares = []
    for answer, wanted in zip(answers, reference, strict=True):
        if "best" not in answer.parts or "best" not in wanted.parts:
            return 1.0
        same = answer.parts["best"] == wanted.parts["best"]
        shares.append(same.all() if len(same) <= _LONGEST_TEXT else same.mean())
    return round(float(np.mean(shares)), 5)


class Vector(Unknown):
    """A classifier's scores."""

    name: ClassVar[str] = "classification"
    kinds: ClassVar[tuple[str, ...]] = ("vector",)
    metrics: ClassVar[Mapping[str, str]] = {AGREEMENT: "mean-removed cosine"}
    compares_resolutions: ClassVar[bool] = True

    @staticmethod
    def recognize(
        outputs: Tensors, input_shape: tuple[int, ...], metadata: Mapping[str, str]
    ) -> Layout | None:
        vectors = all(array.size and is_vector(array.shape) for array in outputs.values())
        if not vectors:
            return None
        values = next(iter(outputs.values())).ravel()
        if len(outputs) > 1 or len(values) == 1:
            return replace(Unknown.layout_for(outputs), kind="vector", task=OtherVectors.name)
        if "names" not in metadata and _is_embedding(values):
            return Layout("vector", tuple(outputs), task=Embedding.name)
        return Layout("vector", tuple(outputs), len(values))


class Embedding(Vector):
    name: ClassVar[str] = "embedding"


class OtherVectors(Vector):
    """Several vectors, or one number. They are comparable at every resolution, whatever they mean."""

    name: ClassVar[str] = "unknown"


def _is_embedding(values: Array) -> bool:
    if sums_to_one(values, 0):
        return False
    has_unit_length = abs(np.linalg.norm(values) - 1) < 1e-3
    is_pooled = values.min() >= 0 and values.max() > 1
    return bool(has_unit_length or (is_pooled and len(values) >= 64) or len(values) in _EMBEDDING_LENGTHS)


class Dense(Unknown):
    """Maps with a value for each place in the photo."""

    name: ClassVar[str] = "dense"
    shrinks_with_input: ClassVar[bool] = True
    kinds: ClassVar[tuple[str, ...]] = ("dense",)
    metrics: ClassVar[Mapping[str, str]] = {AGREEMENT: "mean-removed cosine of resampled maps"}
    compares_resolutions: ClassVar[bool] = True

    @staticmethod
    def recognize(
        outputs: Tensors, input_shape: tuple[int, ...], metadata: Mapping[str, str]
    ) -> Layout | None:
        layout = Dense.layout_of_maps(outputs, input_shape)
        if not layout or len({_maps(each, layout).shape[1:] for each in outputs.values()}) > 2:
            return None  # a pyramid of maps is the head of some detector
        is_semantic = metadata.get("task") == Semantic.name or _holds_classes(
            _maps(outputs[layout.outputs[0]], layout)
        )
        return Semantic.layout_of(layout, outputs) if is_semantic else layout

    @staticmethod
    def layout_of_maps(outputs: Tensors, input_shape: tuple[int, ...]) -> Layout | None:
        for channels_first, axes in ((True, slice(-2, None)), (False, slice(1, 3))):
            if all(
                each.ndim in (3, 4) and is_map(each.shape[axes], input_shape) for each in outputs.values()
            ):
                return Layout("dense", tuple(outputs), channels_first=channels_first)
        return None

    def decode(self, outputs: Tensors, size: Size | None, placement: Placement) -> Prediction:
        assert size, "only a model that takes an image gives maps"
        arrays, values = self._arrays(outputs), []
        for maps in (_maps(array, self.layout) for array in arrays):
            steps = max(4, min(192, int(math.sqrt(_MOST_VALUES / len(arrays) / len(maps)))))
            maps = over_photo(maps, size, placement, Size(steps, steps))
            values.append(np.asarray(maps - maps.mean(axis=(1, 2), keepdims=True), np.float32).ravel())
        first = _maps(arrays[0], self.layout)
        if len(first) not in (1, 3):
            return Prediction(np.concatenate(values))
        # It may be a picture, whose finest detail is what the model adds.
        parts = {"pixels": some_pixels(first, size, placement), "shape": np.array(first.shape[1:])}
        return Prediction(np.concatenate(values), parts)


def some_pixels(maps: Array, size: Size, placement: Placement) -> Array:
    return over_photo(maps, size, placement, Size(_PIXELS_KEPT, _PIXELS_KEPT), nearest=True)


class Semantic(Dense):
    """A class for each place in the photo. The first output holds the classes' scores, or their numbers."""

    name: ClassVar[str] = "semantic"
    shrinks_with_input: ClassVar[bool] = False

    @staticmethod
    def layout_of(dense: Layout, outputs: Tensors) -> Layout:
        maps = _maps(outputs[dense.outputs[0]], dense)
        if len(maps) > 1:
            return replace(dense, task=Semantic.name, classes=len(maps))
        if maps.dtype.kind in "iub" or (maps.max() > 1 and are_whole(maps)):  # class numbers
            return replace(dense, task=Semantic.name)
        return replace(dense, task=Semantic.name, classes=2, logits=not are_chances(maps))

    def decode(self, outputs: Tensors, size: Size | None, placement: Placement) -> Prediction:
        assert size, "only a model that takes an image gives maps"
        maps, grid = _maps(self._arrays(outputs)[0], self.layout), photo_grid(placement, _MOST_CLASS_CELLS)
        are_numbers = len(maps) == 1 and not self.layout.classes
        maps = over_photo(maps, size, placement, grid, nearest=are_numbers)
        if len(maps) > 1:
            classes = maps.argmax(axis=0)
        else:
            classes = maps[0].round() if are_numbers else maps[0] > (0 if self.layout.logits else 0.5)
        values = super().decode(outputs, size, placement).values
        return Prediction(values, {"classes": classes.clip(0, 2**15 - 1).astype(np.int16)})


def _maps(array: Array, layout: Layout) -> Array:
    if array.ndim == 3:
        return array
    return np.asarray(array[0] if layout.channels_first else array[0].transpose(2, 0, 1))


def _holds_classes(maps: Array) -> bool:
    """Whether one channel clearly wins over whole regions, as it does in no picture or heat map."""
    if len(maps) == 1:
        return maps.dtype.kind in "ib"
    if sums_to_one(maps, 0):
        return True
    # Two or three channels may as well be a flow or a picture. A softmax's inputs pull against each other.
    if maps.min() >= 0 or (
        len(maps) <= 3 and np.abs(maps.sum(axis=0)).mean() > np.ptp(maps, axis=0).mean() / 2
    ):
        return False
    winners, ranked = maps.argmax(axis=0), np.sort(maps[:, ::2, ::2], axis=0)
    return bool((winners[:, 1:] == winners[:, :-1]).mean() > 0.9 and np.median(ranked[-1] - ranked[-2]) > 1)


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
