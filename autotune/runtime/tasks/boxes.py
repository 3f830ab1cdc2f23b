"""Upright boxes as rows of x1, y1, x2, y2, score and class, and oriented ones as (boxes, 4, 2) corners."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from autotune.runtime.tasks.base import Array

_MOST_CANDIDATES = 3000
_MOST_DETECTIONS = 300
_BLOCK = 128
IOU_STEPS = tuple(step / 100 for step in range(50, 100, 5))


def corners(centred: Array) -> Array:
    centre, half = centred[:, :2], centred[:, 2:4] / 2
    return np.concatenate([centre - half, centre + half], axis=1)


def overlaps(first: Array, second: Array) -> Array:
    """The IoU of every pair, or 0 where the classes differ."""
    shared = np.zeros((len(first), len(second)))
    rows, columns = np.nonzero(first[:, 5, None] == second[:, 5])
    shared[rows, columns] = paired_overlaps(first[rows], second[columns])
    return shared


def paired_overlaps(first: Array, second: Array) -> Array:
    """The IoU of each box with the one in the same row."""
    common = _areas(np.maximum(first[:, :2], second[:, :2]), np.minimum(first[:, 2:4], second[:, 2:4]))
    both = _areas(first[:, :2], first[:, 2:4]) + _areas(second[:, :2], second[:, 2:4])
    return np.asarray(common / np.maximum(both - common, 1e-12))


def _areas(near: Array, far: Array) -> Array:
    sides = np.maximum(far - near, 0)
    return np.asarray(sides[:, 0] * sides[:, 1])


def candidates(boxes: Array, scores: Array, least_score: float) -> Array:
    """One row for each box and class that scores enough, as the chip's NMS counts them.

    A seventh column holds the box's row in `boxes`.
    """
    rows, classes = np.unravel_index(np.flatnonzero(scores >= least_score), scores.shape)
    return np.column_stack([boxes[rows], scores[rows, classes], classes, rows]).astype(np.float64)


def best_first(found: Array, most: int = _MOST_DETECTIONS) -> Array:
    return found[np.argsort(-found[:, 4], kind="stable")[:most]]


def suppress(found: Array, iou: float, overlap: Callable[[Array, Array], Array] = overlaps) -> Array:
    """Greedy NMS. It takes a block of boxes at a time, so that one array holds their overlaps."""
    found = best_first(found, _MOST_CANDIDATES)
    kept = found[:0]
    for start in range(0, len(found), _BLOCK):
        block = found[start : start + _BLOCK]
        block = block[(overlap(block, kept) <= iou).all(axis=1)]
        beats, alive = np.triu(overlap(block, block) > iou, 1), np.ones(len(block), bool)
        for row in np.flatnonzero(beats.any(axis=1)):
            if alive[row]:
                alive &= ~beats[row]
        kept = np.concatenate([kept, block[alive]])
        if len(kept) >= _MOST_DETECTIONS:
            break
    return kept[:_MOST_DETECTIONS]


def average_precision(
    found: Sequence[Array], truth: Sequence[Array], iou: float, shared: Sequence[Array] | None = None
) -> float:
    """Over all images and classes at once, so that a class with one box cannot swing the figure.

    `shared` holds each image's overlaps, if they are not those of the boxes.
    """
    shared = shared or [overlaps(*pair) for pair in zip(found, truth, strict=True)]
    total = sum(map(len, truth))
    scores = np.concatenate([boxes[:, 4] for boxes in found])
    hits = np.concatenate([_hits(boxes, each.copy(), iou) for boxes, each in zip(found, shared, strict=True)])
    if not total or not len(hits):
        return 0.0
    hits = hits[np.argsort(-scores, kind="stable")]
    precision = np.cumsum(hits) / np.arange(1, len(hits) + 1)
    return float(np.maximum.accumulate(precision[::-1])[::-1][hits].sum() / total)


def _hits(found: Array, shared: Array, iou: float) -> Array:
    hits = np.zeros(len(found), bool)
    near = np.flatnonzero((shared >= iou).any(axis=1))
    for row in near[np.argsort(-found[near, 4], kind="stable")]:
        best = shared[row].argmax()
        if shared[row, best] >= iou:
            hits[row], shared[:, best] = True, 0
    return hits


def turned(boxes: Array, angles: Array) -> Array:
    """The corners of upright boxes, each turned about its centre by an angle in radians."""
    boxes = boxes.astype(np.float64)
    centres, halves = (boxes[:, :2] + boxes[:, 2:4]) / 2, np.abs(boxes[:, 2:4] - boxes[:, :2]) / 2
    x, y = (halves[:, None] * [[-1, -1], [1, -1], [1, 1], [-1, 1]]).transpose(2, 0, 1)
    cos, sin = np.cos(angles)[:, None], np.sin(angles)[:, None]
    return np.asarray(centres[:, None] + np.stack([x * cos - y * sin, x * sin + y * cos], axis=-1))


def exact_overlaps(first: Array, second: Array, of_first: Array | bool = False) -> Array:
    """The IoU of each oriented box with the one in the same row, or the share of the first that it covers."""
    centres = second.mean(axis=1, keepdims=True)
    # An edge that both boxes share would count twice, so one box shrinks a little.
    first, second = _clockwise(first - centres), _clockwise((second - centres) * (1 - 1e-7))
    areas = _area(first), _area(second)
    common = (_area_inside(first, second) + _area_inside(second, first)).clip(0, np.minimum(*areas))
    whole = np.where(of_first, areas[0], areas[0] + areas[1] - common)
    return np.asarray(common / np.maximum(whole, 1e-12))


def _area(corners: Array) -> Array:
    return np.asarray(_cross(corners, np.roll(corners, -1, axis=1)).sum(axis=1) / 2)


def _clockwise(corners: Array) -> Array:
    return np.where(_area(corners)[:, None, None] < 0, corners[:, ::-1], corners)


def _cross(first: Array, second: Array) -> Array:
    return np.asarray(first[..., 0] * second[..., 1] - first[..., 1] * second[..., 0])


def _area_inside(box: Array, other: Array) -> Array:
    """The shoelace sum over the pieces of a box's edges that lie inside the other box."""
    edges, walls = (np.roll(each, -1, axis=1) - each for each in (box, other))
    depth = _cross(walls[:, None], box[:, :, None] - other[:, None])
    slope = _cross(walls[:, None], edges[:, :, None])
    crossing = -depth / np.where(slope == 0, 1, slope)
    enters = np.where(slope > 0, crossing, 0).max(axis=2).clip(0)
    leaves = np.where(slope < 0, crossing, 1).min(axis=2).clip(max=1)
    outside = ((slope == 0) & (depth < 0)).any(axis=2)
    return np.asarray((_cross(box, edges) * (leaves - enters).clip(0) * ~outside).sum(axis=1) / 2)
