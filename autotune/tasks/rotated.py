"""Oriented boxes, as (boxes, 4, 2) corners that all run in the same direction."""

from __future__ import annotations

import numpy as np

from autotune.tasks.base import Array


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
