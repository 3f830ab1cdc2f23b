"""Giving every photo of a set the same kinds of label, so that a metric can trust any one of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from autotune.tasks.base import Labels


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
