"""Reading outputs in which the model has decoded its boxes itself."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from autotune.tasks import boxes
from autotune.tasks.base import Array, Layout
from autotune.tasks.grids import Proposals
from autotune.tasks.scores import sigmoid, softmax
from autotune.values import Size

TOP_K = "top_k"
TABLE_KINDS = ("yolov8", "yolov5", "boxes_and_scores", "detr", "yunet")
YUNET_STRIDES = (8, 16, 32)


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
