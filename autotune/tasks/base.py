"""A model's final answers in the photo's own coordinates, and how well two sets of them agree."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from autotune.model.runtime import Array, Tensors
from autotune.tasks import boxes
from autotune.tasks.layout import YUNET_STRIDES, Layout
from autotune.values import Size

CONFIDENT = 0.25
_MOST_VALUES = 150_000  # kept of one sample's maps or raw outputs

Placement = tuple[int, int, int, int]  # the photo's left, top, width and height inside the input


@dataclass(frozen=True)
class Judge:
    layout: Layout
    least_score: float
    iou: float

    def answer(self, outputs: Tensors, size: Size | None, placement: Placement) -> Array:
        """Detections in fractions of the photo, or a vector."""
        arrays = [np.nan_to_num(np.asarray(outputs[name], np.float32)) for name in self.layout.outputs]
        if size and self.layout.detects:
            return _in_photo(self._detections(arrays, size), placement)
        if size and self.layout.kind == "dense":
            return np.concatenate([self._resampled(array, size, placement, len(arrays)) for array in arrays])
        values = np.concatenate([array.ravel() for array in arrays])
        return values[:: math.ceil(len(values) / _MOST_VALUES) or 1]

    def answer_behind_nms(self, output: Array, size: Size, placement: Placement) -> Array:
        """`output` is (classes, 5, proposals), with y before x in fractions of the input."""
        classes, slots = np.nonzero(output[:, 4] >= max(self.least_score, 1e-9))
        scale = [size.width, size.height, size.width, size.height, 1]
        found = output[classes, :, slots][:, [1, 0, 3, 2, 4]] * scale
        return _in_photo(np.column_stack([found, classes]), placement)

    def confident(self, detections: Array) -> Array:
        return np.asarray(detections[detections[:, 4] > CONFIDENT])

    def agreement(self, answers: Sequence[Array], reference: Sequence[Array]) -> dict[str, float | None]:
        if not self.layout.detects:
            comparable = [answer.shape for answer in answers] == [answer.shape for answer in reference]
            return {"agreement": _cosine(answers, reference) if comparable else None}
        truth = [self.confident(found) for found in reference]
        precisions = [boxes.average_precision(answers, truth, iou) for iou in boxes.IOU_STEPS]
        return {"agreement": round(precisions[0], 5), "map_50_95": round(float(np.mean(precisions)), 5)}

    def _detections(self, arrays: list[Array], size: Size) -> Array:
        layout, table = self.layout, arrays[0][0]
        if layout.kind == "yunet":
            places, scores = _yunet(arrays, size)
        elif layout.kind == "boxes_and_scores":
            places, scores = table, arrays[1][0][:, int(layout.background) :]
        elif layout.kind == "yolov5":
            places, scores = table[:, :4], table[:, 4:5] * table[:, 5 : 5 + layout.classes]
        elif layout.kind == "yolov8":
            rows = table.T if layout.channels_first else table
            places, scores = rows[:, :4], rows[:, 4 : 4 + layout.classes]
        else:
            places, scores = table[:, :4], table[:, 4:5]
        places = boxes.corners(places) if layout.centred else places
        places = places * ([size.width, size.height] * 2 if layout.fractions else 1)
        if layout.kind == "top_k":  # the model has already chosen its boxes
            return np.column_stack([places, scores, table[:, 5].round()])[scores[:, 0] >= self.least_score]
        return boxes.suppress(boxes.candidates(places, scores, self.least_score), self.iou)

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


def _yunet(arrays: list[Array], size: Size) -> tuple[Array, Array]:
    places, scores = [], []
    for level, stride in enumerate(YUNET_STRIDES):
        offsets, faces, objects = (array[0] for array in arrays[3 * level : 3 * level + 3])
        cells = np.indices((size.height // stride, size.width // stride))[::-1].reshape(2, -1).T
        places.append(np.column_stack([cells + offsets[:, :2], np.exp(offsets[:, 2:].clip(max=10))]) * stride)
        scores.append(np.sqrt(faces.clip(0, 1) * objects.clip(0, 1)))
    return np.concatenate(places), np.concatenate(scores)


def _in_photo(found: Array, placement: Placement) -> Array:
    """Boxes are clipped to the photo, and those that lie wholly in the padding go."""
    left, top, width, height = placement
    found = np.array(found, np.float64)
    found[:, :4] = ((found[:, :4] - [left, top] * 2) / ([width, height] * 2)).clip(0, 1)
    return np.asarray(found[(found[:, 2:4] > found[:, :2]).all(axis=1)])


def _common_part(reference: Sequence[Array]) -> Array:
    """Each value's mean over the samples, or with too few or unlike samples, the mean of all values."""
    alike = len({sample.shape for sample in reference}) == 1
    if alike and len(reference) >= 4 and any((sample != reference[0]).any() for sample in reference):
        return np.asarray(np.mean(reference, axis=0, dtype=np.float64))
    values = np.concatenate(reference)
    return np.asarray(values.mean(dtype=np.float64) if values.size > 1 else 0.0, np.float64)


def _cosine(answers: Sequence[Array], reference: Sequence[Array]) -> float:
    """What every sample has in common says nothing about any of them, so it is removed first."""
    common, products = _common_part(reference), np.zeros((2, 2))
    for pair in zip(answers, reference, strict=True):
        centred = np.array(pair, np.float64) - common
        products += centred @ centred.T
    scale = math.sqrt(products[0, 0] * products[1, 1])
    if not scale:
        return float(not products.any())
    return round(float(np.clip(products[0, 1] / scale, 0, 1)), 5)
