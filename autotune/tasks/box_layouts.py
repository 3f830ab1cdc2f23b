"""Recognizing a detector from the shapes and values of its outputs on a real sample."""

from __future__ import annotations

import re
from collections.abc import Mapping

import numpy as np

from autotune.tasks.base import Array, Layout, Tensors

YUNET_STRIDES = (8, 16, 32)


def _are_chances(values: Array) -> bool:
    return bool(values.size and values.min() >= -1e-4 and values.max() <= 1 + 1e-4)


def box_layout(outputs: Tensors, metadata: Mapping[str, str]) -> Layout | None:
    yunet = tuple(f"{part}_{stride}" for stride in YUNET_STRIDES for part in ("bbox", "cls", "obj"))
    if set(yunet) <= set(outputs):
        return Layout("yunet", yunet, 1)
    tables = {name: array[0] for name, array in outputs.items() if array.ndim == 3 and array.size}
    if len(tables) == 2:
        return _boxes_and_scores(tables)
    if len(tables) != 1:
        return None
    [(name, table)] = tables.items()
    if not table.any():
        return None
    if _is_top_k(table):
        return Layout("top_k", (name,), centred=metadata.get("task") == "obb")
    masks = sum(array.shape[1] for array in outputs.values() if array.ndim == 4)
    named = len(re.findall(r"(?:^\{|, )\d+: ['\"]", metadata.get("names", "")))
    # Each reading has a row for a box. The last is a transposed v8 table, and RT-DETR's.
    for kind, rows, by_columns in (
        ("yolov8", table.T, True),
        ("yolov5", table, True),
        ("yolov8", table, False),
    ):
        first_class = 5 if kind == "yolov5" else 4
        room = rows.shape[1] - first_class - masks
        classes = named or room  # a pose model's keypoints follow its named classes
        if not 0 < classes <= room or (not named and len(rows) < rows.shape[1]):
            continue
        if _are_chances(rows[:, 4 : first_class + classes]) and rows[:, 2:4].min() >= 0:
            fractions = bool(rows[:, :2].max() < 2)
            if not fractions or rows[:, 4].mean() < 0.1:  # else these may be any probabilities
                return Layout(kind, (name,), classes, fractions, channels_first=by_columns)
    return None


def _are_corners(boxes: Array) -> bool:
    return bool((boxes[:, 2:4] >= boxes[:, :2]).mean() > 0.98)


def _is_top_k(table: Array) -> bool:
    """Rows of a box in pixels, its score and its class's number."""
    if table.shape[1] < 6 or not _are_chances(table[:, 4]) or (table[:, 5] % 1).any():
        return False
    best_first = bool((np.diff(table[:, 4]) <= 0).all())
    return bool(table[:, :4].max() > 2) and (best_first or _are_corners(table))


def _boxes_and_scores(tables: Mapping[str, Array]) -> Layout | None:
    names = sorted(tables, key=lambda name: ("box" not in name.lower(), _are_chances(tables[name])))
    for box_name, score_name in (names, names[::-1]):
        boxes, scores = tables[box_name], tables[score_name]
        if boxes.shape != (len(scores), 4) or not _are_chances(scores):
            continue
        ordered = _are_corners(boxes)
        if not ordered and boxes[:, 2:].min() < 0:
            return None  # offsets from priors that the model does not hold
        background = scores.shape[1] > 1 and np.allclose(scores.sum(axis=1), 1, atol=1e-3)
        fractions = bool(np.median(np.abs(boxes)) < 2)
        return Layout(
            "boxes_and_scores",
            (box_name, score_name),
            classes=scores.shape[1],
            fractions=fractions,
            centred=not ordered,
            background=bool(background),
        )
    return None
