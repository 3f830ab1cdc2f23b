"""Detections as rows of x1, y1, x2, y2, score and class: suppression, and average precision."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from autotune.tasks.base import Array

_MOST_CANDIDATES = 3000
_MOST_DETECTIONS = 300
IOU_STEPS = tuple(step / 100 for step in range(50, 100, 5))


def corners(centred: Array) -> Array:
    centre, half = centred[:, :2], centred[:, 2:4] / 2
    return np.concatenate([centre - half, centre + half], axis=1)


def overlaps(first: Array, second: Array) -> Array:
    """The IoU of every pair, or 0 where the classes differ."""
    a, b = first[:, None], second[None]
    common = (np.minimum(a[..., 2:4], b[..., 2:4]) - np.maximum(a[..., :2], b[..., :2])).clip(0).prod(-1)
    areas = [(boxes[..., 2:4] - boxes[..., :2]).clip(0).prod(-1) for boxes in (a, b)]
    return np.asarray(common / np.maximum(areas[0] + areas[1] - common, 1e-12) * (a[..., 5] == b[..., 5]))


def candidates(boxes: Array, scores: Array, least_score: float) -> Array:
    """One row for each box and class that scores enough, as the chip's NMS counts them."""
    rows, classes = np.nonzero(scores >= least_score)
    return np.column_stack([boxes[rows], scores[rows, classes], classes]).astype(np.float64)


def suppress(found: Array, iou: float) -> Array:
    rest, kept = found[np.argsort(-found[:, 4], kind="stable")[:_MOST_CANDIDATES]], list[Array]()
    while len(rest) and len(kept) < _MOST_DETECTIONS:
        kept.append(rest[0])
        rest = rest[1:][overlaps(rest[:1], rest[1:])[0] <= iou]
    return np.array(kept).reshape(-1, 6)


def average_precision(found: Sequence[Array], truth: Sequence[Array], iou: float) -> float:
    """Over all images and classes at once, so that a class with one box cannot swing the figure."""
    total = sum(map(len, truth))
    scores = np.concatenate([boxes[:, 4] for boxes in found])
    hits = np.concatenate([_hits(boxes, wanted, iou) for boxes, wanted in zip(found, truth, strict=True)])
    if not total or not len(hits):
        return 0.0
    hits = hits[np.argsort(-scores, kind="stable")]
    precision = np.cumsum(hits) / np.arange(1, len(hits) + 1)
    return float(np.maximum.accumulate(precision[::-1])[::-1][hits].sum() / total)


def _hits(found: Array, truth: Array, iou: float) -> Array:
    hits, shared = np.zeros(len(found), bool), overlaps(found, truth)
    near = np.flatnonzero((shared >= iou).any(axis=1))
    for row in near[np.argsort(-found[near, 4], kind="stable")]:
        best = shared[row].argmax()
        if shared[row, best] >= iou:
            hits[row], shared[:, best] = True, 0
    return hits
