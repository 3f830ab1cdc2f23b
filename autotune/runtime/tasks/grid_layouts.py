"""The ways in which outputs may be undecoded heads, from their shapes and values on one sample."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from autotune.runtime.tasks.base import Array, Layout, Stated, Tensors, are_chances, are_rare, sums_to_one
from autotune.runtime.tasks.reading import YOLOV5_RAW, cells_of, grid_of, rows_of, table_of
from autotune.values import Size

_STRIDES = (4, 8, 16, 32, 64, 128)
PYRAMIDS = ((8, 16, 32), (8, 16, 32, 64), (16, 32), (4, 8, 16, 32), (8, 16, 32, 64, 128), (4, 8, 16))
_USUAL_BINS = (16, 8, 11, 17, 1)
_LEAST_BINS = 5


def cell_count(size: Size, strides: tuple[int, ...]) -> int:
    return sum(math.prod(grid_of(size, stride)) for stride in strides)


def grid_layouts(outputs: Tensors, size: Size, stated: Stated) -> Iterator[Layout]:
    """Yield each reading that the structure allows, the most usual first."""
    counts = [len(stated.anchors[0]) // 2] if stated.anchors else [3, 1, 2]
    for per_cell, channels_first in itertools.product(counts, (True, False)):
        frame = Layout("", (), channels_first=channels_first, per_cell=per_cell)
        for layout in _arrangements(outputs, size, frame, stated):
            widths = [rows_of(outputs[name], layout).shape[1] for name in layout.outputs[:: layout.pieces]]
            table = table_of([outputs[name] for name in layout.outputs], layout)
            masks = mask_count(outputs[layout.prototypes], size) if layout.prototypes else 0
            if len(layout.strides) == 1:
                yield from _fastestdet(layout, table, widths, size)
                continue
            distances = list(_with_distances(layout, table, widths, masks, stated))
            yield from (each for each in distances if each.bins > 1)
            yield from _with_objectness(layout, table[:, : table.shape[1] - masks], widths, size, stated)
            yield from (each for each in distances if each.bins == 1)


def mask_count(prototypes: Array, size: Size) -> int:
    """The number of mask prototypes, or 0 if this output holds none."""
    if prototypes.ndim == 4:
        for sides, count in (
            (prototypes.shape[2:], prototypes.shape[1]),
            (prototypes.shape[1:3], prototypes.shape[3]),
        ):
            if any(sides == grid_of(size, stride) for stride in (1, 2, 4, 8)):
                return int(count)
    return 0


def _strides_of(array: Array, size: Size, frame: Layout, stated: Stated) -> tuple[int, ...]:
    """The strides whose cells an output holds, or none."""
    single = [(stride,) for stride in stated.strides or _STRIDES]
    if array.ndim in (4, 5):
        first = frame.channels_first or array.ndim == 5
        sides, depth = (array.shape[2:4], array.shape[1]) if first else (array.shape[1:3], array.shape[3])
        fits = (
            depth % frame.per_cell == 0
            if array.ndim == 4
            else depth == frame.per_cell and not frame.channels_first
        )
        return next((each for each in single if fits and grid_of(size, each[0]) == sides), ())
    if array.ndim not in (2, 3):
        return ()
    rows = array.shape[-1 if frame.channels_first else -2]
    choices = [stated.strides] if stated.strides else PYRAMIDS
    return next((each for each in (*single, *choices) if cell_count(size, each) * frame.per_cell == rows), ())


def _arrangements(outputs: Tensors, size: Size, frame: Layout, stated: Stated) -> Iterator[Layout]:
    """Group the outputs by stride, and yield each order of the outputs within a stride."""
    levels: dict[tuple[int, ...], list[str]] = {}
    for name, array in outputs.items():
        levels.setdefault(_strides_of(array, size, frame, stated) if array.size else (), []).append(name)
    finest = levels[min(levels)]
    if (
        len(levels) > 1
        and len(finest) == 1
        and min(levels) in ((), (4,))
        and mask_count(outputs[finest[0]], size)
    ):
        others = {outputs[name].shape[1] for name in levels[max(levels)]}
        if len(others) > 1 or outputs[finest[0]].shape[1] not in others:  # else it is a head at stride 4
            frame = replace(frame, prototypes=levels.pop(min(levels))[0], task="segmentation")
    if () in levels or (len(levels) > 1 and any(len(strides) > 1 for strides in levels)):
        return
    width = {name: rows_of(outputs[name], frame).shape[1] for names in levels.values() for name in names}
    groups = [sorted(levels[strides], key=width.__getitem__) for strides in sorted(levels)]
    if len({tuple(width[name] for name in group) for group in groups}) == 1 and len(groups[0]) <= 3:
        frame = replace(frame, strides=sum(sorted(levels), ()), pieces=len(levels))
        for order in itertools.permutations(zip(*groups, strict=True)):
            yield replace(frame, outputs=sum(order, ()))


def _fastestdet(layout: Layout, table: Array, widths: list[int], size: Size) -> Iterator[Layout]:
    if layout.per_cell > 1 or layout.strides != (16,) or len(widths) > 1 or widths[0] < 6:
        return
    has_softmax = are_chances(table[:, 5:]) and np.allclose(table[:, 5:].sum(axis=1), 1, atol=1e-3)
    if has_softmax and are_chances(table[:, :1]) and not are_chances(table[:, 1:5]):
        # It has learned its sides as fractions of this input, which stays their unit at other resolutions.
        yield replace(layout, kind="fastestdet", classes=widths[0] - 5, anchors=((size.width, size.height),))


def _with_objectness(
    layout: Layout, table: Array, widths: list[int], size: Size, stated: Stated
) -> Iterator[Layout]:
    classes = table.shape[1] - 5
    if classes < 1 or (len(widths) > 1 and widths[:2] != [4, 1]) or len(widths) == 2:
        return
    layout = replace(layout, classes=classes, logits=not are_chances(table[:, 4:]))
    if layout.per_cell == 1 and not stated.anchors:
        # A centre lies near its cell, and a side is a logarithm.
        is_relative = np.abs(np.median(table[:, :2])) < 1.5 and np.abs(table[:, :4]).max() < 20
        if is_relative and table[:, :4].min() < 0 and are_rare(table[:, 4:5]):
            yield replace(layout, kind="yolox")
    elif len(widths) == 1 and (layout.logits or are_chances(table[:, :4])):
        slots = cells_of(layout, size).anchors % layout.per_cell
        logits = table[:, :4] if layout.logits else 4 * table[:, :4] - 2
        is_centred = all(np.abs(np.median(logits[slots == slot], axis=0)).max() < 2 for slot in set(slots))
        if [len(level) for level in stated.anchors] == [2 * layout.per_cell] * len(layout.strides):
            yield replace(layout, kind=YOLOV5_RAW, anchors=stated.anchors)
        elif not stated.anchors and is_centred and (are_rare(table[:, 4:5]) or stated.layout):
            yield replace(layout, kind=YOLOV5_RAW)


def _unevenness(reach: Array) -> float:
    """How much four groups of columns differ in the bins that they favour. A box's sides hardly do."""
    profiles = reach.mean(axis=0).reshape(4, -1)
    profiles -= profiles.mean(axis=1, keepdims=True)
    common = profiles.mean(axis=0)
    return float((profiles - common).std() / (common.std() + 1e-9))


def _with_distances(
    layout: Layout, table: Array, widths: list[int], masks: int, stated: Stated
) -> Iterator[Layout]:
    if len(widths) == 1 and stated.keypoints:  # one output holds the boxes, the scores and the keypoints
        for extras in (3 * stated.keypoints, 2 * stated.keypoints):
            for bins in _USUAL_BINS:
                classes = widths[0] - extras - 4 * bins
                if classes > 0 and stated.classes in (0, classes):
                    yield from _with_distances(layout, table, [4 * bins, classes, extras], masks, stated)
        return
    if len(widths) == 1:
        usual = [(widths[0] - stated.classes) // 4] if stated.classes else _USUAL_BINS
        splits = [(kind, bins, widths[0] - 4 * bins) for bins in usual for kind in ("distances", "nanodet")]
    else:
        splits = [("distances", widths[0] // 4, widths[1])] if widths[0] % 4 == 0 else []
    extras = widths[2] if len(widths) == 3 else 0
    has_landmarks = extras == 10 and widths[:2] == [4, 1] and not stated.keypoints  # as SCRFD, and left out
    if stated.keypoints and extras in (2 * stated.keypoints, 3 * stated.keypoints):
        layout = replace(layout, task="pose", keypoints=stated.keypoints)
    elif extras != masks and not has_landmarks:
        return
    readings = []
    for kind, bins, classes in splits:
        if classes < 1 or not (bins == 1 or (bins >= _LEAST_BINS and layout.per_cell == 1)):
            continue
        rows = np.roll(table, -classes, axis=1) if kind == "nanodet" else table
        reach, scores = rows[:, : 4 * bins], rows[:, 4 * bins : 4 * bins + classes]
        unevenness = _unevenness(reach) if bins > 1 else 1
        if bins == 1:
            is_reach = 0 < np.median(reach) < 16 and reach.max() < 200
        else:  # within one output, the values must show where the boxes end
            is_reach = not are_chances(reach) and (len(widths) > 1 or stated.classes > 0 or unevenness < 0.5)
        if is_reach and are_rare(scores) and not sums_to_one(scores, 1) and (kind, bins) != ("nanodet", 1):
            # SCRFD and NanoDet-Plus measure from a cell's corner, and the others from its centre.
            from_corner = layout.per_cell > 1 or (kind == "nanodet" and layout.pieces == 1)
            found = replace(layout, kind=kind, classes=classes, bins=bins, logits=not are_chances(scores))
            offsets = (0.0, 0.5) if from_corner else (0.5, 0.0)
            readings += [(unevenness, replace(found, offset=offset)) for offset in offsets]
    yield from (reading for _, reading in sorted(readings, key=lambda each: each[0]))
