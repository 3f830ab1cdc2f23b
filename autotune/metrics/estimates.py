"""Accuracy without labels: the float model labels another view of each photo."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from autotune.metrics.base import Details, View
from autotune.metrics.labelled import MeanAveragePrecision, MeanIoU, TopClass, mean
from autotune.metrics.precision import curves_of
from autotune.metrics.shapes import run_lengths
from autotune.metrics.tally import Tally
from autotune.tasks.base import Array, Labels, Prediction
from autotune.tasks.boxes import IOU_STEPS
from autotune.values import Size

_VIEWS = (View(scale=0.97),)
_SURE_SCORE = 0.45
# IoU 0.5 alone misses boxes that are badly placed. Above 0.7, a box that only differs counts as worse.
_STEPS = slice(IOU_STEPS.index(0.7) + 1)
_SEEN_KEYPOINT = 0.5


class EstimatedPrecision(MeanAveragePrecision):
    """The classes are pooled, so that a class with one box cannot swing the figure."""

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
        return mean(curves_of(tally, self.kinds[0], True).areas(weights)[_STEPS])

    def details(self, tally: Tally) -> Details:
        if not len(tally):
            return Details({}, {})
        curves = curves_of(tally, self.kinds[0], False)
        by_class = curves.areas(np.ones(len(tally)))[_STEPS].mean(axis=0).tolist()
        return Details(
            {self.name: self.value(tally)}, dict(zip(curves.classes.tolist(), by_class, strict=True))
        )


class EstimatedTopClass(TopClass):
    views = _VIEWS

    def reference(self, predictions: Sequence[Prediction], size: Size) -> Labels:
        return Labels(size, np.array([predictions[0].values.argmax()]))


class EstimatedIoU(MeanIoU):
    views = _VIEWS

    def reference(self, predictions: Sequence[Prediction], size: Size) -> Labels:
        class_map = predictions[0].parts["classes"]
        return Labels(size, np.unique(class_map), class_map=class_map)
