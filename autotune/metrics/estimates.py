"""Accuracy without labels: the float model labels another view of each photo."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from autotune.metrics.base import View
from autotune.metrics.labelled import MeanAveragePrecision, MeanIoU, TopClass, mean
from autotune.metrics.precision import curves_of
from autotune.metrics.shapes import run_lengths
from autotune.metrics.tally import Tally
from autotune.tasks.base import Array, Labels, Prediction
from autotune.values import Size

_VIEWS = (View(scale=0.97),)
_SURE_SCORE = 0.4
_SEEN_KEYPOINT = 0.5


class EstimatedPrecision(MeanAveragePrecision):
    views = _VIEWS

    def reference(self, predictions: Sequence[Prediction], size: Size) -> Labels:
        values = predictions[0].values.reshape(-1, 6)
        sure = values[:, 4] >= _SURE_SCORE
        parts = {name: part[sure] for name, part in predictions[0].parts.items()}
        if (keypoints := parts.get("keypoints")) is not None:
            keypoints[..., 2] = keypoints[..., 2] >= _SEEN_KEYPOINT
        return Labels(
            size,
            classes=values[sure, 5].astype(np.int64),
            boxes=values[sure, :4],
            masks=[run_lengths(mask, size) for mask in parts["masks"]] if "masks" in parts else None,
            keypoints=keypoints,
            corners=parts.get("corners"),
        )

    def _value(self, tally: Tally, weights: Array) -> float:
        return mean(curves_of(tally, self.kinds[0], True).areas(weights)[0])


class EstimatedTopClass(TopClass):
    views = _VIEWS

    def reference(self, predictions: Sequence[Prediction], size: Size) -> Labels:
        return Labels(size, np.array([predictions[0].values.argmax()]))


class EstimatedIoU(MeanIoU):
    views = _VIEWS

    def reference(self, predictions: Sequence[Prediction], size: Size) -> Labels:
        class_map = predictions[0].parts["classes"]
        return Labels(size, np.unique(class_map), class_map=class_map)
