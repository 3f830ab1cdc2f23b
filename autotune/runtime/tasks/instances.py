"""Detectors that give more than a box: a mask, keypoints or an angle."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from autotune.runtime.tasks import boxes
from autotune.runtime.tasks.base import AGREEMENT, Array, Placement, Prediction, Tensors
from autotune.runtime.tasks.detection import MAP_50_95, Detection, in_fractions
from autotune.runtime.tasks.reading import finite
from autotune.runtime.tasks.similarity import is_map, over_photo, photo_grid
from autotune.values import Size

_MOST_MASKS, _MASK_CELLS = 100, 160
_KEYPOINT_SPREAD = 0.1  # of the box's side. COCO allows from 0.04 for an eye to 0.16 for a hip


def _metrics(compared: str) -> dict[str, str]:
    names = {AGREEMENT: "AP50", MAP_50_95: "mAP50-95"}
    return {key: f"{name} against the float model's {compared}" for key, name in names.items()}


class Segmentation(Detection):
    name: ClassVar[str] = "segmentation"
    metrics: ClassVar[Mapping[str, str]] = _metrics("boxes and masks")

    def overlaps(self, first: Prediction, second: Prediction) -> Array:
        shared, ours, theirs = super().overlaps(first, second), first.parts["masks"], second.parts["masks"]
        for axis in (1, 2):  # at another resolution, the grid may differ by a cell
            at = (np.arange(theirs.shape[axis]) + 0.5) * ours.shape[axis] / theirs.shape[axis]
            ours = ours.take(at.astype(int), axis)
        for row, column in np.argwhere(shared > 0):
            either = np.count_nonzero(ours[row] | theirs[column])
            if either:
                shared[row, column] = min(
                    shared[row, column], np.count_nonzero(ours[row] & theirs[column]) / either
                )
        return shared

    def _prediction(
        self, found: Array, extras: Array, outputs: Tensors, size: Size, placement: Placement
    ) -> Prediction:
        best = np.argsort(-found[:, 4], kind="stable")[:_MOST_MASKS]
        found, maps = found[best], finite(outputs[self.layout.prototypes])[0]
        if len(maps) != extras.shape[1] or not is_map(maps.shape[1:], (*size, 3)):
            maps = maps.transpose(2, 0, 1)
        grid = photo_grid(placement, _MASK_CELLS)
        masks = over_photo(np.tensordot(extras[best], maps, 1), size, placement, grid) > 0
        y, x = ((np.arange(cells) + 0.5) / cells for cells in grid)
        masks &= ((found[:, :1] <= x) & (x < found[:, 2:3]))[:, None]
        masks &= ((found[:, 1:2] <= y) & (y < found[:, 3:4]))[:, :, None]
        return Prediction(found, {"masks": masks})


class Pose(Detection):
    name: ClassVar[str] = "pose"
    metrics: ClassVar[Mapping[str, str]] = _metrics("boxes and keypoints")

    def overlaps(self, first: Prediction, second: Prediction) -> Array:
        """The lesser of the boxes' IoU and the similarity of the points that `second` sees."""
        ours, theirs = first.parts["keypoints"], second.parts["keypoints"]
        sides = (second.values[:, 2:4] - second.values[:, :2])[:, None]
        errors = (((ours[:, None, :, :2] - theirs[..., :2]) / sides) ** 2).sum(axis=-1)
        seen = theirs[..., 2] > 0.5
        seen |= ~seen.any(axis=1, keepdims=True)
        similarity = (np.exp(-errors / (2 * _KEYPOINT_SPREAD**2)) * seen).sum(axis=-1) / seen.sum(axis=-1)
        return np.asarray(np.minimum(super().overlaps(first, second), similarity))

    def _prediction(
        self, found: Array, extras: Array, outputs: Tensors, size: Size, placement: Placement
    ) -> Prediction:
        count = self.layout.keypoints
        given = extras.reshape(len(extras), count, extras.shape[1] // count)
        points = np.ones((len(extras), count, 3))
        points[..., : given.shape[2]] = given
        points[..., :2] = in_fractions(
            points[..., :2] * (size[::-1] if self.layout.fractions else 1), placement
        )
        return Prediction(found, {"keypoints": points})


class OrientedBoxes(Detection):
    """A row of the prediction holds the upright box around the oriented one."""

    name: ClassVar[str] = "oriented_boxes"
    metrics: ClassVar[Mapping[str, str]] = _metrics("oriented boxes")

    def overlaps(self, first: Prediction, second: Prediction) -> Array:
        return _turned_overlaps(first.values, second.values, first.parts["corners"], second.parts["corners"])

    def _detections(self, outputs: Tensors, size: Size) -> tuple[Array, Array]:
        found, angles = self._candidates(outputs, size)
        corners = boxes.turned(found, angles[found[:, 6].astype(int), 0])
        found = np.column_stack([corners.min(axis=1), corners.max(axis=1), found[:, 4:6], range(len(found))])

        def overlap(first: Array, second: Array) -> Array:
            return _turned_overlaps(
                first, second, *(corners[each[:, 6].astype(int)] for each in (first, second))
            )

        return (boxes.suppress(found, self.iou, overlap) if self._needs_nms else found), corners

    def _prediction(
        self, found: Array, extras: Array, outputs: Tensors, size: Size, placement: Placement
    ) -> Prediction:
        return Prediction(found, {"corners": in_fractions(extras, placement)})


def _turned_overlaps(first: Array, second: Array, first_corners: Array, second_corners: Array) -> Array:
    shared = boxes.overlaps(first, second)
    rows, columns = np.nonzero(shared)
    shared[rows, columns] = boxes.exact_overlaps(first_corners[rows], second_corners[columns])
    return shared
