"""The ways in which outputs may hold boxes, from their shapes and values on one sample."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from autotune.runtime.tasks.base import (
    Array,
    Layout,
    Stated,
    Tensors,
    are_chances,
    are_rare,
    are_whole,
    sums_to_one,
)
from autotune.runtime.tasks.grid_layouts import PYRAMIDS, cell_count, grid_layouts, mask_count
from autotune.runtime.tasks.reading import TOP_K, YOLOV5_RAW, YUNET_STRIDES, cells_of, side_by_side
from autotune.values import Size

_ULTRALYTICS_TASKS = {"segment": "segmentation", "pose": "pose", "obb": "oriented_boxes"}
_MOST_QUERIES = 1000
# Where exporters put x1, y1, x2, y2, score and class, by the table's width. A seventh column is the batch.
_COLUMNS = {
    6: ((0, 1, 2, 3, 4, 5), (2, 3, 4, 5, 1, 0), (0, 1, 2, 3, 5, 4)),
    7: ((1, 2, 3, 4, 6, 5), (3, 4, 5, 6, 2, 1), (1, 2, 3, 4, 5, 6)),
}


def with_metadata(stated: Stated, metadata: Mapping[str, str]) -> Stated:
    """Fill in what an Ultralytics export says about itself."""
    named = len(re.findall(r"(?:^\{|, )\d+: ['\"]", metadata.get("names", "")))
    points = re.findall(r"\d{1,4}", metadata.get("kpt_shape", "")) or ["0"]
    return replace(
        stated,
        task=stated.task or _ULTRALYTICS_TASKS.get(metadata.get("task", ""), ""),
        classes=stated.classes or named,
        keypoints=stated.keypoints or int(points[0]),
    )


def box_layouts(outputs: Tensors, size: Size, stated: Stated) -> Iterator[Layout]:
    """Yield each reading that the structure allows, the most usual first. It may lack its anchors."""
    yunet = tuple(f"{part}_{stride}" for stride in YUNET_STRIDES for part in ("bbox", "cls", "obj"))
    if set(yunet) <= set(outputs):
        yield Layout("yunet", yunet, 1)
        return
    tables = {name: array[0] for name, array in outputs.items() if array.ndim == 3 and array.size}
    single = list(_one_table(*next(iter(tables.items())), outputs, size, stated)) if len(tables) == 1 else []
    is_top_k = bool(single) and single[0].kind == TOP_K
    decoded = single if is_top_k else [*_behind_nms(outputs, stated), *single]
    if decoded and not stated.layout:
        yield from (layout for layout in decoded if layout.kind == decoded[0].kind)
        return
    pairs = list(_boxes_and_scores(tables, size, stated)) if len(tables) == 2 else []
    yield from (*decoded, *(layout for layout in pairs if not lacks_anchors(layout)))
    yield from grid_layouts(outputs, size, stated)
    yield from filter(lacks_anchors, pairs)


def lacks_anchors(layout: Layout) -> bool:
    return layout.kind in (YOLOV5_RAW, "ssd") and not layout.anchors


def _one_table(name: str, table: Array, outputs: Tensors, size: Size, stated: Stated) -> Iterator[Layout]:
    if not table.any() or (not stated.layout and (sums_to_one(table, 0) or sums_to_one(table, 1))):
        return  # a softmax over the whole table is a text or a sequence
    maps = [other for other, array in outputs.items() if array.ndim == 4]
    masks = mask_count(outputs[maps[0]], size) if len(maps) == 1 else 0
    frame = Layout("", (name,), prototypes=maps[0] if masks else "")
    if _is_top_k(table):
        layout = _with_extras(replace(frame, kind=TOP_K, classes=stated.classes), table[:, 6:], masks, stated)
        yield replace(layout, centred=layout.task == "oriented_boxes")
    # Each reading has a row for a box. The last is a transposed v8 table, and RT-DETR's.
    for kind, rows, by_columns in (
        ("yolov8", table.T, True),
        ("yolov5", table, True),
        ("yolov8", table, False),
    ):
        first_class = 5 if kind == "yolov5" else 4
        room = rows.shape[1] - first_class - masks - (stated.task == "oriented_boxes")
        if room < 1 or (not stated.classes and len(rows) < rows.shape[1]) or rows[:, 2:4].min() < 0:
            continue
        leading = next((at for at in range(room) if not are_chances(rows[:, first_class + at])), room)
        classes = stated.classes or leading
        if not 0 < classes <= leading or not are_chances(rows[:, 4]):
            continue
        is_guess = not (stated.layout or stated.classes)
        if kind == "yolov5" and is_guess and _lacks_objectness(rows[:, 4 : 5 + classes]):
            continue
        fractions = bool(rows[:, :2].max() < 2)
        if not _span_the_input(rows, size) or (fractions and not stated.layout and rows[:, 4].mean() >= 0.1):
            continue  # these may be any probabilities
        layout = replace(frame, kind=kind, classes=classes, fractions=fractions, channels_first=by_columns)
        layout = _with_extras(layout, rows[:, first_class + classes :], masks, stated)
        if layout.task or classes == room or (stated.classes and leading < room):
            yield layout


def _lacks_objectness(scores: Array) -> bool:
    """Behind an objectness, some class scores well even where there is no object."""
    return bool(np.median(scores, axis=0).max() < 0.1 and np.median(scores[:, 1:].max(axis=1)) < 0.005)


def _span_the_input(rows: Array, size: Size) -> bool:
    """With a row for each cell, decoded centres follow their cells. Offsets within a cell do not."""
    if rows[:, :4].max() > max(size) / 2:
        return True
    frames = [
        Layout(kind, (), strides=order, per_cell=len(rows) // cell_count(size, strides))
        for strides in PYRAMIDS
        if len(rows) / cell_count(size, strides) in (1, 2, 3)
        for order in (strides, strides[::-1])
        for kind in (YOLOV5_RAW, "")
    ]
    heights = [(cells.at * cells.strides)[:, 1] for cells in (cells_of(frame, size) for frame in frames)]
    return not frames or bool(
        rows[:, 1].std() and any(np.corrcoef(each, rows[:, 1])[0, 1] > 0.8 for each in heights)
    )


def _with_extras(layout: Layout, extras: Array, masks: int, stated: Stated) -> Layout:
    """Say what the columns behind the scores are. Without a task, they are left out."""
    count = extras.shape[1]
    if masks and count == masks:
        return replace(layout, task="segmentation")
    layout = replace(layout, prototypes="")
    if count == 1 and (
        stated.task == "oriented_boxes" or (np.abs(extras).max() <= np.pi and not are_whole(extras))
    ):
        return replace(layout, task="oriented_boxes")
    if stated.keypoints and count in (2 * stated.keypoints, 3 * stated.keypoints):
        return replace(layout, task="pose", keypoints=stated.keypoints)
    if count % 3 == 0 and are_chances(extras[:, 2::3]) and not are_chances(extras):
        return replace(layout, task="pose", keypoints=count // 3)
    return layout


def _are_corners(boxes: Array) -> bool:
    return bool((boxes[:, 2:4] >= boxes[:, :2]).mean() > 0.98)


def _is_top_k(table: Array) -> bool:
    """Rows of a box in pixels, its score and its class's number."""
    if table.shape[1] < 6 or not are_chances(table[:, 4]) or not are_whole(table[:, 5]):
        return False
    if are_whole(table[:, 4]):  # YOLOv6 has an objectness of 1
        return False
    best_first = bool((np.diff(table[:, 4]) <= 0).all())
    return bool(table[:, :4].max() > 2) and (best_first or _are_corners(table))


def _behind_nms(outputs: Tensors, stated: Stated) -> Iterator[Layout]:
    """One table, or boxes, scores and classes apart, with or without a count."""
    names = sorted(outputs, key=lambda name: -outputs[name].size)
    first, last = outputs[names[0]], outputs[names[-1]]
    width = first.shape[-1] if first.ndim > 1 and first.size else 0
    wanted = {4: 3, 5: 2, 6: 1, 7: 1}.get(width, 0)
    counted = len(names) == wanted + 1 and last.size == 1
    if not wanted or len(names) != wanted + counted:
        return
    if any(outputs[name].size != first.size // width for name in names[1:wanted]):
        return
    for others in itertools.permutations(names[1:]):
        order = (names[0], *others)
        if counted and not (outputs[order[-1]].size == 1 and are_whole(outputs[order[-1]])):
            continue
        table = side_by_side([outputs[name] for name in order[:wanted]])
        table = table[: int(outputs[order[-1]].sum())] if counted else table
        if width == 7 and table[:, 0].clip(0).any():
            continue
        for columns in _COLUMNS[table.shape[1]]:
            rows = table[:, list(columns)]
            rows = rows[rows[:, 4] > 0]
            if not are_chances(rows[:, 4]) or are_whole(rows[:, 4]) or not are_whole(rows[:, 5]):
                continue
            fractions, centred = bool(rows[:, :4].max() <= 2), not _are_corners(rows)
            best_first = bool((np.diff(rows[:, 4]) <= 0).all())
            if not centred or (best_first and columns == _COLUMNS[6][0] and rows[:, 2:4].min() >= 0):
                layout = Layout(
                    TOP_K, order, stated.classes, fractions, centred, columns=columns, counted=counted
                )
                yield layout
                yield replace(layout, columns=tuple(columns[at] for at in (1, 0, 3, 2, 4, 5)))  # TensorFlow


def _boxes_and_scores(tables: Mapping[str, Array], size: Size, stated: Stated) -> Iterator[Layout]:
    names = sorted(tables, key=lambda name: ("box" not in name.lower(), are_chances(tables[name])))
    for pair in (tuple(names), tuple(names[::-1])):
        boxes, scores = (tables[name] for name in pair)
        scores = scores if len(scores) == len(boxes) else scores.T
        if boxes.shape != (len(scores), 4):
            continue
        ordered, logits = _are_corners(boxes), not are_chances(scores)
        background = (
            bool(np.median(scores.argmax(axis=1)) == 0 and scores.shape[1] > 1)
            if logits
            else sums_to_one(scores, 1)
        )
        layout = Layout("boxes_and_scores", pair, scores.shape[1], background=background)
        if not ordered and boxes[:, 2:].min() < 0:  # offsets from priors that the model does not hold
            layout = replace(layout, kind="ssd", logits=logits, variances=stated.variances)
            priors = sum(
                cell_count(size, (stride,)) * len(level) // 2
                for stride, level in zip(stated.strides, stated.anchors, strict=False)
            )
            fits = priors == len(boxes) and len(stated.strides) == len(stated.anchors)
            yield replace(layout, strides=stated.strides, anchors=stated.anchors) if fits else layout
        elif not logits and np.median(boxes[:, 2:], axis=0).min() >= 0 and _span_the_input(boxes, size):
            yield replace(layout, fractions=bool(np.median(np.abs(boxes)) < 2), centred=not ordered)
        elif logits and are_chances(boxes) and len(boxes) <= _MOST_QUERIES:
            has_no_object = bool(
                (scores.argmax(axis=1) == scores.shape[1] - 1).mean() > 0.5 and np.median(scores[:, -1]) > 0
            )
            if has_no_object or are_rare(scores) or stated.layout:
                yield replace(layout, kind="detr", fractions=True, background=has_no_object)
