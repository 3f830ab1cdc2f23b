"""What a model's outputs mean, judged from their shapes and values on a real sample."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from autotune.model.runtime import Array, Tensors

YUNET_STRIDES = (8, 16, 32)
_DETECTORS = ("yolov8", "yolov5", "top_k", "boxes_and_scores", "yunet")


@dataclass(frozen=True)
class Layout:
    kind: str  # one of _DETECTORS, or vector, dense or unknown
    outputs: tuple[str, ...]  # those that hold the answer; boxes come before scores
    classes: int = 0
    fractions: bool = False  # boxes are in fractions of the input, not pixels
    centred: bool = True  # boxes are a centre and a size, not two corners
    background: bool = False  # class 0 is no object
    channels_first: bool = True  # of a map; of a yolov8 table, that each box is a column

    @property
    def detects(self) -> bool:
        return self.kind in _DETECTORS

    @property
    def measure(self) -> str:
        if self.detects:
            return "AP50 against the float model's boxes"
        subject = {"dense": " of resampled maps", "unknown": " of raw outputs"}.get(self.kind, "")
        return f"mean-removed cosine{subject}"


def is_vector(shape: tuple[int, ...]) -> bool:
    return sum(side > 1 for side in shape) <= 1


def is_blank(outputs: Tensors) -> bool:
    return not any(array.any() for array in outputs.values())


def recognize_layout(outputs: Tensors, input_shape: tuple[int, ...], metadata: Mapping[str, str]) -> Layout:
    """`input_shape` is one sample's, with the channels of an image last."""
    names = tuple(outputs)
    if len(input_shape) == 3 and (detector := _detector(outputs, metadata)):
        return detector
    if all(array.size and is_vector(array.shape) for array in outputs.values()):
        return Layout("vector", names)
    for channels_first, axes in ((True, slice(-2, None)), (False, slice(1, 3))):
        if all(
            array.ndim in (3, 4) and _is_map(array.shape[axes], input_shape) for array in outputs.values()
        ):
            return Layout("dense", names, channels_first=channels_first)
    return Layout("unknown", names)


def _is_map(sides: tuple[int, ...], image: tuple[int, ...]) -> bool:
    return len(image) == 3 and min(sides) >= 4 and abs(sides[0] * image[1] / image[0] - sides[1]) <= 1


def _are_chances(values: Array) -> bool:
    return bool(values.size and values.min() >= -1e-4 and values.max() <= 1 + 1e-4)


def _detector(outputs: Tensors, metadata: Mapping[str, str]) -> Layout | None:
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
