"""Adjusting labels as they were read: onto the upright photo, and to the same kinds for all."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from autotune.data.labels.folders import resized
from autotune.errors import AutotuneError
from autotune.runtime.tasks.base import Array, Labels
from autotune.values import Size

# These EXIF orientations swap x and y, and then mirror them or not.
_MIRRORS = {5: (False, False), 6: (True, False), 7: (True, True), 8: (False, True)}


@dataclass(frozen=True)
class LabelFrame:
    size: Size  # of the upright photo
    labelled: Size  # of the photo that the labels were drawn on
    mirrors: tuple[bool, bool] | None = None  # if that photo lay on its side

    @classmethod
    def of(cls, photo: Path, size: Size, labelled: Size, source: Path) -> LabelFrame:
        if (size.width - size.height) * (labelled.width - labelled.height) >= 0:
            return cls(size, labelled)
        with Image.open(photo) as image:
            orientation = image.getexif().get(ExifTags.Base.Orientation)
        if orientation not in _MIRRORS:
            raise AutotuneError(
                f"{source} gives {photo.name} a width of {labelled.width} and a height of {labelled.height}, "
                f"but the photo has {size.width} and {size.height}. Fix the entry, or use the original photo."
            )
        return cls(size, labelled, _MIRRORS[orientation])

    def fractions(self, points: Array) -> Array:
        if not np.isfinite(points).all():
            raise ValueError("a coordinate is not a number")
        points = points / np.array(self.labelled[::-1])
        if self.mirrors:
            points = np.where(self.mirrors, 1 - points[:, ::-1], points[:, ::-1])
        return np.asarray(points)

    def mask(self, segmentation: Any) -> Any:
        """Return COCO's polygons or RLE in the upright photo's pixels, or None if there are none."""
        if not segmentation:
            return None
        if isinstance(segmentation, dict):
            return self._rle(segmentation)
        polygons = segmentation if isinstance(segmentation[0], list) else [segmentation]
        outlines = [np.array(polygon, float).reshape(-1, 2) for polygon in polygons]
        moved = [self.fractions(points) * self.size[::-1] for points in outlines if len(points) > 2]
        return [points.round(4).ravel().tolist() for points in moved] or None

    def points_in(self, mask: Any) -> Array:
        """Return points, in fractions, that reach the edges of what `mask` returned."""
        if isinstance(mask, dict):
            pixels = np.argwhere(_decoded(mask).T)
            return np.asarray(np.concatenate([pixels, pixels + 1]) / self.size[::-1])
        return np.asarray(np.concatenate(mask).reshape(-1, 2) / self.size[::-1])

    def _rle(self, rle: dict[str, Any]) -> dict[str, Any]:
        pixels = _decoded(rle)
        if pixels.shape == self.size and not self.mirrors:
            return {"size": list(self.size), "counts": rle["counts"]}
        if self.mirrors:
            pixels = pixels.T[:: -1 if self.mirrors[1] else 1, :: -1 if self.mirrors[0] else 1]
        column = resized(pixels, self.size).ravel("F")
        changes = np.flatnonzero(np.diff(column, prepend=False))
        return {"size": list(self.size), "counts": np.diff([0, *changes, column.size]).tolist()}


def _decoded(rle: dict[str, Any]) -> Array:
    counts = _unpacked(rle["counts"]) if isinstance(rle["counts"], str) else rle["counts"]
    height, width = rle["size"]
    if sum(counts) != height * width or height * width > 1 << 28:
        raise ValueError("the RLE's counts do not add up to its size")
    return np.repeat(np.arange(len(counts)) % 2 == 1, counts).reshape(width, height).T


def _unpacked(text: str) -> list[int]:
    """Read COCO's short form: signed groups of 5 bits, and from the fourth count on a difference."""
    counts: list[int] = []
    value = bits = 0
    for code in (byte - 48 for byte in text.encode()):
        value, bits = value | (code & 31) << bits, bits + 5
        if not code & 32:
            value -= (1 << bits) if code & 16 else 0
            counts.append(value + (counts[-2] if len(counts) > 2 else 0))
            value = bits = 0
    return counts


def made_uniform(samples: Sequence[Labels]) -> tuple[list[Labels], list[str]]:
    """Return the labels, with masks, keypoints and corners on all photos or on none, and warnings."""
    objects = sum(len(labels.classes) for labels in samples)
    outlined = sum(mask is not None for labels in samples for mask in labels.masks or ())
    has_masks = outlined > objects / 2
    has_corners = objects and all(labels.corners is not None for labels in samples)
    points = max((s.keypoints.shape[1] for s in samples if s.keypoints is not None), default=0)
    uniform = []
    for labels in samples:
        keypoints = np.zeros((len(labels.classes), points, 3))
        if labels.keypoints is not None:
            keypoints[:, : labels.keypoints.shape[1]] = labels.keypoints
        uniform.append(
            replace(
                labels,
                masks=_masks_or_boxes(labels) if has_masks else None,
                keypoints=keypoints if points else None,
                corners=labels.corners if has_corners else None,
            )
        )
    if not 0 < outlined < objects:
        return uniform, []
    result = "The others use their box as their mask" if has_masks else "So only boxes are scored"
    return uniform, [f"Only {outlined:,} of the {objects:,} validation objects have a mask. {result}."]


def _masks_or_boxes(labels: Labels) -> list[object]:
    boxes = [] if labels.boxes is None else labels.boxes * (labels.size[::-1] * 2)
    return [
        mask or [box[[0, 1, 2, 1, 2, 3, 0, 3]].tolist()]
        for mask, box in zip(labels.masks or (), boxes, strict=True)
    ]
