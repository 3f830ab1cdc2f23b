"""Detection. A prediction has a row for each box: x1, y1, x2, y2 in fractions, score and class."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np

from autotune.tasks import boxes
from autotune.tasks.base import AGREEMENT, Array, Layout, Placement, Prediction, TaskSpec, Tensors
from autotune.tasks.box_layouts import YUNET_STRIDES, box_layout
from autotune.values import Size

CONFIDENT = 0.25
MAP_50_95 = "map_50_95"
NMS_OUTPUT = "nms"  # the layout of the DFC's own NMS, and the name of that one output


def confident(detections: Array) -> Array:
    return np.asarray(detections[detections[:, 4] > CONFIDENT])


class Detection:
    kinds: ClassVar[tuple[str, ...]] = ("yolov8", "yolov5", "top_k", "boxes_and_scores", "yunet", NMS_OUTPUT)
    metrics: ClassVar[Mapping[str, str]] = {
        AGREEMENT: "AP50 against the float model's boxes",
        MAP_50_95: "mAP50-95 against the float model's boxes",
    }
    compares_resolutions: ClassVar[bool] = True

    def __init__(self, spec: TaskSpec) -> None:
        self.layout, self.least_score, self.iou = spec.layout, spec.least_score, spec.iou

    @staticmethod
    def recognize(
        outputs: Tensors, input_shape: tuple[int, ...], metadata: Mapping[str, str]
    ) -> Layout | None:
        return box_layout(outputs, metadata) if len(input_shape) == 3 else None

    def decode(self, outputs: Tensors, size: Size | None, placement: Placement) -> Prediction:
        assert size, "only a model that takes an image is recognized as a detector"
        arrays = [np.nan_to_num(np.asarray(outputs[name], np.float32)) for name in self.layout.outputs]
        decode = self._behind_nms if self.layout.kind == NMS_OUTPUT else self._detections
        return Prediction(_in_photo(decode(arrays, size), placement))

    def score(self, predictions: Sequence[Prediction], truth: Sequence[Prediction]) -> dict[str, float]:
        found, wanted = [each.values for each in predictions], [confident(each.values) for each in truth]
        precisions = [boxes.average_precision(found, wanted, iou) for iou in boxes.IOU_STEPS]
        return {AGREEMENT: round(precisions[0], 5), MAP_50_95: round(float(np.mean(precisions)), 5)}

    def _behind_nms(self, arrays: list[Array], size: Size) -> Array:
        """The output is (classes, 5, proposals), with y before x in fractions of the input."""
        classes, slots = np.nonzero(arrays[0][:, 4] >= max(self.least_score, 1e-9))
        scale = [size.width, size.height, size.width, size.height, 1]
        return np.column_stack([arrays[0][classes, :, slots][:, [1, 0, 3, 2, 4]] * scale, classes])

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
