"""Reading the boxes that a model proposes: from decoded tables, and from undecoded heads."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from autotune.runtime.chip import Quantized, real
from autotune.runtime.tasks import boxes
from autotune.runtime.tasks.base import Array, Layout, sigmoid, softmax
from autotune.values import Size

TOP_K = "top_k"
TABLE_KINDS = ("yolov8", "yolov5", "boxes_and_scores", "detr", "yunet")
YUNET_STRIDES = (8, 16, 32)
YOLOV5_RAW = "yolov5_raw"
_MOST_EXPONENT = 10
_HUGE = 1e6


def read_table(arrays: Sequence[Array], layout: Layout, size: Size) -> Proposals:
    if layout.kind == "yunet":
        return _yunet(arrays, size)
    table = arrays[0][0].T if layout.kind == "yolov8" and layout.channels_first else arrays[0][0]
    first_extra = 4 + layout.classes + (layout.kind == "yolov5")
    scores = table[:, 4:first_extra]
    if layout.kind == "yolov5":
        scores = scores[:, :1] * scores[:, 1:]
    elif layout.kind == "detr":  # its background is the last class
        scores = softmax(arrays[1][0])[:, :-1] if layout.background else sigmoid(arrays[1][0])
    elif layout.kind == "boxes_and_scores":
        scores = arrays[1][0] if len(arrays[1][0]) == len(table) else arrays[1][0].T
        scores = scores[:, int(layout.background) :]
    return Proposals(_in_pixels(table[:, :4], layout, size), scores, table[:, first_extra:])


def side_by_side(arrays: Sequence[Array]) -> Array:
    """The outputs that describe chosen boxes as one table. The first has several values for a box."""
    first = arrays[0].reshape(-1, arrays[0].shape[-1])
    return np.column_stack([first, *(array.ravel() for array in arrays[1:])])


def read_chosen(arrays: Sequence[Array], layout: Layout, size: Size) -> tuple[Array, Array]:
    """The boxes that a model has chosen itself, as `boxes.candidates` gives them, and their extras."""
    table = side_by_side(arrays[:-1])[: int(arrays[-1].sum())] if layout.counted else side_by_side(arrays)
    rows = table[:, list(layout.columns)] if layout.columns else table
    places, classes = _in_pixels(rows[:, :4], layout, size), rows[:, 5].round()
    found = np.column_stack([places, rows[:, 4], classes, np.arange(len(rows))])
    return found[classes >= 0], rows[:, 6:]


def _in_pixels(places: Array, layout: Layout, size: Size) -> Array:
    places = boxes.corners(places) if layout.centred else places
    return places * ([size.width, size.height] * 2 if layout.fractions else 1)


def _yunet(arrays: Sequence[Array], size: Size) -> Proposals:
    places, scores = [], []
    for level, stride in enumerate(YUNET_STRIDES):
        offsets, faces, objects = (array[0] for array in arrays[3 * level : 3 * level + 3])
        cells = np.indices((size.height // stride, size.width // stride))[::-1].reshape(2, -1).T
        places.append(np.column_stack([cells + offsets[:, :2], np.exp(offsets[:, 2:].clip(max=10))]) * stride)
        scores.append(np.sqrt(faces.clip(0, 1) * objects.clip(0, 1)))
    centred = np.concatenate(places)
    return Proposals(boxes.corners(centred), np.concatenate(scores), centred[:, :0])


class Proposals(NamedTuple):
    """All that a detector proposes, with a row for each box."""

    places: Array  # x1, y1, x2, y2 in the input's pixels
    scores: Array  # a column for each class
    extras: Array  # mask weights, keypoints or an angle


class Cells(NamedTuple):
    """The cell that each row of a head belongs to."""

    at: Array  # column and row
    strides: Array
    anchors: Array  # the number of the row's anchor, counted over all strides


def grid_of(size: Size, stride: int) -> tuple[int, int]:
    return math.ceil(size.height / stride), math.ceil(size.width / stride)


@lru_cache(maxsize=8)
def cells_of(layout: Layout, size: Size) -> Cells:
    levels = []
    for level, stride in enumerate(layout.strides):
        slot, row, column = np.indices((layout.per_cell, *grid_of(size, stride)))
        table = np.stack([column, row, np.full_like(row, stride), slot + level * layout.per_cell], axis=-1)
        levels.append((table if layout.kind == YOLOV5_RAW else table.transpose(1, 2, 0, 3)).reshape(-1, 4))
    table = np.concatenate(levels)
    return Cells(table[:, :2], table[:, 2:3], table[:, 3])


def rows_of(array: Array, layout: Layout) -> Array:
    """One output, as a map or a table, with a row for each box."""
    if array.ndim == 4:
        maps = array[0] if layout.channels_first else array[0].transpose(2, 0, 1)
        maps = maps.reshape(layout.per_cell, len(maps) // layout.per_cell, -1)
        array = maps.transpose(0, 2, 1) if layout.kind == YOLOV5_RAW else maps.transpose(2, 0, 1)
    elif array.ndim < 4 and layout.channels_first:
        array = array.swapaxes(-1, -2)
    return array.reshape(-1, array.shape[-1])


def table_of(arrays: Sequence[Array], layout: Layout) -> Array:
    """All outputs as one table: strides below each other, and boxes, scores and extras side by side."""
    rows = [rows_of(array, layout) for array in arrays]
    return np.hstack([np.vstack(rows[at : at + layout.pieces]) for at in range(0, len(rows), layout.pieces)])


def finite(array: Array) -> Array:
    values = np.asarray(real(array), np.float32)
    is_finite = isinstance(array, Quantized) or np.isfinite(values).all()
    return values if is_finite else np.nan_to_num(values, posinf=_HUGE, neginf=-_HUGE)


def read_grid(arrays: Sequence[Array], layout: Layout, size: Size, least_score: float = 0) -> Proposals:
    """Only the cells that can reach `least_score` are converted and decoded."""
    if layout.kind == "ssd":
        return _ssd(list(map(finite, arrays)), layout, size)
    rows = [rows_of(array, layout) for array in arrays]
    groups = [rows[at : at + layout.pieces] for at in range(0, len(rows), layout.pieces)]
    chosen = _passing(groups, layout, least_score)
    table = np.hstack(
        [np.vstack([finite(piece[at]) for piece, at in zip(each, chosen, strict=True)]) for each in groups]
    )
    starts = itertools.accumulate(map(len, groups[0]), initial=0)
    places = np.concatenate([start + at for start, at in zip(starts, chosen, strict=False)])
    return _READERS[layout.kind](
        table, Cells(*(each[places] for each in cells_of(layout, size))), layout, size
    )


def _passing(groups: list[list[Array]], layout: Layout, least_score: float) -> list[Array]:
    """For each stride, the rows in which a class's score, or else the objectness, is high enough."""
    start, count = {"distances": (4 * layout.bins, layout.classes), "nanodet": (0, layout.classes)}.get(
        layout.kind, (4, 1)
    )
    if layout.kind == "fastestdet" or not 0 < least_score < 1:
        return [np.arange(len(piece)) for piece in groups[0]]
    for pieces in groups:
        if start < pieces[0].shape[1]:
            break
        start -= pieces[0].shape[1]
    least, chosen = (math.log(least_score / (1 - least_score)) if layout.logits else least_score) - 1e-4, []
    for piece in pieces:
        bound = math.floor(least / piece.scale + piece.zero) if isinstance(piece, Quantized) else least
        passes = np.flatnonzero(np.asarray(piece)[:, start : start + count] >= bound)
        chosen.append(np.unique(passes // count))
    return chosen


def _chances(values: Array, layout: Layout) -> Array:
    return sigmoid(values) if layout.logits else values


def _with_objectness(centres: Array, sides: Array, table: Array, layout: Layout) -> Proposals:
    scores = _chances(table[:, 4 : 5 + layout.classes], layout)
    places = boxes.corners(np.hstack([centres, sides]))
    return Proposals(places, scores[:, :1] * scores[:, 1:], table[:, 5 + layout.classes :])


def _yolox(table: Array, cells: Cells, layout: Layout, size: Size) -> Proposals:
    sides = np.exp(table[:, 2:4].clip(max=_MOST_EXPONENT)) * cells.strides
    return _with_objectness((cells.at + table[:, :2]) * cells.strides, sides, table, layout)


def _yolov5(table: Array, cells: Cells, layout: Layout, size: Size) -> Proposals:
    doubled = 2 * _chances(table[:, :4], layout)
    sides = doubled[:, 2:] ** 2 * np.reshape(layout.anchors, (-1, 2))[cells.anchors]
    return _with_objectness((cells.at + doubled[:, :2] - 0.5) * cells.strides, sides, table, layout)


def _distances(table: Array, cells: Cells, layout: Layout, size: Size) -> Proposals:
    """The distances from a point in the cell to the box's four edges come first, then the scores."""
    reach, scores, extras = np.split(table, [4 * layout.bins, 4 * layout.bins + layout.classes], axis=1)
    if layout.bins > 1:
        distances = np.array(layout.bin_values or range(layout.bins), np.float32)
        reach = softmax(reach.reshape(len(reach), 4, layout.bins)) @ distances
    if layout.keypoints:
        points = extras.reshape(len(extras), layout.keypoints, extras.shape[1] // layout.keypoints)
        places = (points[..., :2] * 2 + cells.at[:, None]) * cells.strides[:, None]
        extras = np.concatenate([places, sigmoid(points[..., 2:])], axis=2).reshape(extras.shape)
    start = cells.at + layout.offset
    places = np.hstack([start - reach[:, :2], start + reach[:, 2:]]) * cells.strides
    return Proposals(places, _chances(scores, layout), extras)


def _nanodet(table: Array, cells: Cells, layout: Layout, size: Size) -> Proposals:
    return _distances(np.roll(table, -layout.classes, axis=1), cells, layout, size)


def _fastestdet(table: Array, cells: Cells, layout: Layout, size: Size) -> Proposals:
    centres = (cells.at + np.tanh(table[:, 1:3])) * cells.strides
    sides = sigmoid(table[:, 3:5]) * layout.anchors[0]
    objects, classes = table[:, :1].clip(0, 1), table[:, 5:].clip(0, 1)
    scores = objects**0.6 * classes**0.4 * (classes == classes.max(axis=1, keepdims=True))
    return Proposals(boxes.corners(np.hstack([centres, sides])), scores, table[:, :0])


def _ssd(arrays: Sequence[Array], layout: Layout, size: Size) -> Proposals:
    """The priors' centres are spread evenly over the input, also where a stride does not divide it."""
    levels = []
    for stride, anchors in zip(layout.strides, layout.anchors, strict=True):
        grid, sides = grid_of(size, stride), np.reshape(anchors, (-1, 2))
        centres = (np.indices(grid).reshape(2, -1).T + 0.5) / grid * size
        levels.append(np.hstack([centres[:, ::-1].repeat(len(sides), 0), np.tile(sides, (len(centres), 1))]))
    priors, offsets, scores = np.concatenate(levels), arrays[0][0], arrays[1][0]
    centres = priors[:, :2] + offsets[:, :2] * layout.variances[0] * priors[:, 2:]
    sides = priors[:, 2:] * np.exp((offsets[:, 2:] * layout.variances[1]).clip(max=_MOST_EXPONENT))
    scores = softmax(scores) if layout.logits and layout.background else _chances(scores, layout)
    return Proposals(
        boxes.corners(np.hstack([centres, sides])), scores[:, int(layout.background) :], priors[:, :0]
    )


_READERS: dict[str, Callable[[Array, Cells, Layout, Size], Proposals]] = {
    "yolox": _yolox,
    YOLOV5_RAW: _yolov5,
    "distances": _distances,
    "nanodet": _nanodet,
    "fastestdet": _fastestdet,
}
CELL_KINDS = tuple(_READERS)
GRID_KINDS = (*CELL_KINDS, "ssd")
