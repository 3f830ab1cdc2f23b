"""Detection. A prediction has a row for each box: x1, y1, x2, y2 in fractions, score and class."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np

from autotune.runtime.tasks import boxes
from autotune.runtime.tasks.base import (
    AGREEMENT,
    Array,
    Layout,
    Placement,
    Prediction,
    Stated,
    TaskSpec,
    Tensors,
)
from autotune.runtime.tasks.box_layouts import box_layouts, lacks_anchors, with_metadata
from autotune.runtime.tasks.reading import (
    GRID_KINDS,
    TABLE_KINDS,
    TOP_K,
    Proposals,
    finite,
    read_chosen,
    read_grid,
    read_table,
)
from autotune.values import Size

CONFIDENT = 0.25
MAP_50_95 = "map_50_95"
NMS_OUTPUT = "nms"  # the layout of the DFC's own NMS, and the name of that one output


def confident(detections: Array) -> Array:
    return np.asarray(detections[detections[:, 4] > CONFIDENT])


def read(outputs: Tensors, layout: Layout, size: Size, least_score: float = 0) -> Proposals:
    """The boxes that a model proposes, but for some weak ones. It must not choose its boxes itself."""
    arrays = [outputs[name] for name in layout.outputs]
    if layout.kind in GRID_KINDS:
        return read_grid(arrays, layout, size, least_score)
    return read_table(list(map(finite, arrays)), layout, size)


def in_fractions(points: Array, placement: Placement) -> Array:
    """Points in the input's pixels, with x and y along the last axis, as fractions of the photo."""
    return np.asarray((points - placement[:2]) / placement[2:])


class Detection:
    name: ClassVar[str] = "detection"
    kinds: ClassVar[tuple[str, ...]] = (*TABLE_KINDS, TOP_K, *GRID_KINDS, NMS_OUTPUT)
    metrics: ClassVar[Mapping[str, str]] = {
        AGREEMENT: "AP50 against the float model's boxes",
        MAP_50_95: "mAP50-95 against the float model's boxes",
    }
    compares_resolutions: ClassVar[bool] = True
    shrinks_with_input: ClassVar[bool] = False

    def __init__(self, spec: TaskSpec) -> None:
        self.layout, self.least_score, self.iou = spec.layout, spec.least_score, spec.iou

    @staticmethod
    def recognize(
        outputs: Tensors, input_shape: tuple[int, ...], metadata: Mapping[str, str]
    ) -> Layout | None:
        if len(input_shape) != 3:
            return None
        layout = next(box_layouts(outputs, Size(*input_shape[:2]), with_metadata(Stated(), metadata)), None)
        return Layout("unknown", tuple(outputs)) if layout and lacks_anchors(layout) else layout

    def decode(self, outputs: Tensors, size: Size | None, placement: Placement) -> Prediction:
        assert size, "only a model that takes an image is recognized as a detector"
        found, extras = self._detections(outputs, size)
        # Boxes are clipped to the photo, and those that lie wholly in the padding go.
        found[:, :4] = in_fractions(found[:, :4].reshape(-1, 2, 2), placement).reshape(-1, 4).clip(0, 1)
        found = found[(found[:, 2:4] > found[:, :2]).all(axis=1)]
        return self._prediction(found[:, :6], extras[found[:, 6].astype(int)], outputs, size, placement)

    def score(self, predictions: Sequence[Prediction], truth: Sequence[Prediction]) -> dict[str, float]:
        found, wanted, shared = [], [], []
        for answer, reference in zip(predictions, truth, strict=True):
            found.append(answer.values)
            wanted.append(confident(reference.values))
            shared.append(self.overlaps(answer, reference)[:, reference.values[:, 4] > CONFIDENT])
        precisions = [boxes.average_precision(found, wanted, iou, shared) for iou in boxes.IOU_STEPS]
        return {AGREEMENT: round(precisions[0], 5), MAP_50_95: round(float(np.mean(precisions)), 5)}

    def overlaps(self, first: Prediction, second: Prediction) -> Array:
        """How alike each pair of objects is, from 0 to 1. Objects of different classes get 0."""
        return boxes.overlaps(first.values, second.values)

    def _prediction(
        self, found: Array, extras: Array, outputs: Tensors, size: Size, placement: Placement
    ) -> Prediction:
        return Prediction(found)

    def _detections(self, outputs: Tensors, size: Size) -> tuple[Array, Array]:
        """The boxes in pixels. A seventh column holds each one's row in the extras, which come second."""
        found, extras = self._candidates(outputs, size)
        return (boxes.suppress(found, self.iou) if self._needs_nms else found), extras

    @property
    def _needs_nms(self) -> bool:
        return self.layout.kind not in (TOP_K, "detr", NMS_OUTPUT)

    def _candidates(self, outputs: Tensors, size: Size) -> tuple[Array, Array]:
        layout = self.layout
        if layout.kind == NMS_OUTPUT:
            return finite(self._behind_nms(outputs[layout.outputs[0]], size)).astype(float), np.zeros((1, 0))
        if layout.kind == TOP_K:
            found, extras = read_chosen([finite(outputs[name]) for name in layout.outputs], layout, size)
            return found[found[:, 4] >= self.least_score], extras
        places, scores, extras = read(outputs, layout, size, self.least_score)
        found = boxes.candidates(places, scores, self.least_score)
        return (found if self._needs_nms else boxes.best_first(found)), extras

    def _behind_nms(self, output: Array, size: Size) -> Array:
        """The output is (classes, 5, proposals), with y before x in fractions of the input."""
        classes, slots = np.nonzero(output[:, 4] >= max(self.least_score, 1e-9))
        scale = [size.width, size.height, size.width, size.height, 1]
        return np.column_stack([output[classes, :, slots][:, [1, 0, 3, 2, 4]] * scale, classes, 0 * classes])
