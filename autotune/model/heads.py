"""Recognizing the heads that the DFC's NMS can decode on the CPU.

A guess from shapes counts only if decoding random head outputs as the DFC does gives what the model's own
tail gives, or its tail and the decoder of its layout.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from autotune.model.cuts import Cut
from autotune.model.graph import label
from autotune.model.runner import Runner
from autotune.runtime.tasks.base import Array, Layout, Tensors
from autotune.runtime.tasks.detection import Detection, read
from autotune.runtime.tasks.reading import CELL_KINDS, TABLE_KINDS, YOLOV5_RAW, Proposals
from autotune.values import Size

# By the number of layers at a stride: the meta_arch, the layout that it decodes, and its keys for the layers.
_FAMILIES = {
    1: ("yolov8", "nanodet", ("combined_layer",)),
    2: ("yolov8", "distances", ("reg_layer", "cls_layer")),
    3: ("yolox", "yolox", ("reg_layer", "objectness_layer", "cls_layer")),
}


@dataclass(frozen=True)
class Branch:
    stride: int
    nodes: dict[str, str]  # the NMS file's key, such as reg_layer -> ONNX node
    # w and h, for yolov5. A stored study may have floats, and its NMS file must stay as it is.
    anchors: dict[str, list[int | float]] = field(default_factory=dict)
    rounded_by: float = 0  # the largest share by which an anchor differs from the model's


def _anchored_branch(stride: int, nodes: dict[str, str], anchors: Array) -> Branch:
    """A HEF holds only whole anchors. `anchors` has a row of width and height for each."""
    whole = anchors.round().clip(1).astype(int)
    moved = round(float(np.abs(whole / anchors.clip(1e-3) - 1).max()), 3)
    return Branch(stride, nodes, {"w": whole[:, 0].tolist(), "h": whole[:, 1].tolist()}, moved)


@dataclass(frozen=True)
class Head:
    meta_arch: str
    classes: int
    branches: list[Branch]
    regression_length: int | None = None


def recognize_head(cut: Cut, layout: Layout | None = None) -> Head | None:
    """Find the head at a cut. Without the outputs' layout, only YOLOv5's and YOLOv8's are found.

    Only those two say that a model takes RGB from 0 to 1.
    """
    graph, size = cut.graph, cut.graph.size
    if layout and layout.kind in Detection.kinds and layout.task not in ("", Detection.name):
        return None  # NMS would drop the masks, keypoints or angles
    if size is None or any(len(graph.shapes[end]) != 4 for end in cut.ends):
        return None
    if any(graph.producers[end].op_type != "Conv" for end in cut.ends):
        return None
    levels: dict[int, list[str]] = {}
    for end in sorted(cut.ends, key=lambda end: -math.prod(graph.shapes[end][2:])):
        # A size off the stride leaves part of a cell over, which matters least along the longer side.
        pixels, cells = max(zip(size, graph.shapes[end][2:], strict=True))
        levels.setdefault(2 ** max(0, round(math.log2(pixels / cells))), []).append(end)
    tail, random = Runner(cut.tail()) if cut.tail_nodes else dict, np.random.default_rng(0)
    noise = {end: random.normal(size=graph.shapes[end]).astype(np.float32) for end in cut.ends}
    if len({len(ends) for ends in levels.values()}) > 1:
        return None
    outputs, name = tail(noise), graph.outputs[0]
    blank = tail({end: np.zeros_like(values) for end, values in noise.items()})[name]
    for table, raw in _usual_layouts(name, blank, levels, noise):
        if head := _like_decoder(cut, levels, noise, raw, read(outputs, table, size)):
            return head
    if layout and layout.kind in (*TABLE_KINDS, *CELL_KINDS):
        return _like_decoder(cut, levels, noise, layout, read(outputs, layout, size))
    return None


def _usual_layouts(
    name: str, blank: Array, levels: dict[int, list[str]], noise: Tensors
) -> Iterator[tuple[Layout, Layout]]:
    """YOLOv8's or YOLOv5's table, if the output has its shape, with the layout of the layers before it."""
    cells = [math.prod(noise[ends[0]].shape[2:]) for ends in levels.values()]
    layers = len(next(iter(levels.values())))
    if blank.ndim != 3:
        return
    if layers == 2 and sum(cells) in blank.shape[1:]:
        is_by_column = blank.shape[2] == sum(cells)
        if (classes := blank.shape[1 if is_by_column else 2] - 4) > 0:
            table = Layout("yolov8", (name,), classes, channels_first=is_by_column)
            yield table, table
    per_cell, rest = divmod(blank.shape[1], sum(cells))
    if layers == 1 and blank.shape[2] > 5 and not rest:
        # A blank output decodes to the anchors themselves.
        sides = np.split(blank[0, :, 2:4], np.cumsum(cells)[:-1] * per_cell)
        anchors = tuple(tuple(own[::count].ravel()) for own, count in zip(sides, cells, strict=True))
        table = Layout("yolov5", (name,), blank.shape[2] - 5)
        yield (
            table,
            replace(table, kind=YOLOV5_RAW, strides=tuple(levels), anchors=anchors, per_cell=per_cell),
        )


def _like_decoder(
    cut: Cut, levels: dict[int, list[str]], noise: Tensors, layout: Layout, expected: Proposals
) -> Head | None:
    """Try each role for each layer, until the DFC's decoding gives the expected boxes and scores."""
    size, classes, count = cut.graph.size, expected.scores.shape[1], len(next(iter(levels.values())))
    is_anchored = layout.kind == YOLOV5_RAW
    if size is None or count not in _FAMILIES or (is_anchored and tuple(levels) != layout.strides):
        return None
    meta_arch, kind, keys = ("yolov5", YOLOV5_RAW, ("encoded_layer",)) if is_anchored else _FAMILIES[count]
    wanted, branches, at, lengths = np.hstack(expected[:2]), [], 0, set[int]()
    for level, (stride, ends) in enumerate(levels.items()):
        channels, anchors = sum(noise[end].shape[1] for end in ends), layout.anchors[level : level + 1]
        bins = (channels - classes) // 4 if meta_arch == "yolov8" else 1
        values = 4 * bins + classes if meta_arch == "yolov8" else layout.per_cell * (5 + classes)
        if len(ends) != len(keys) or channels != values or (meta_arch == "yolov8" and bins < 2):
            return None
        if len(grids := {noise[end].shape[2:] for end in ends}) > 1:
            return None
        covered = Size(*(cells * stride for cells in grids.pop()))  # a model may drop a part of a cell
        dfc = Layout(kind, (), classes, strides=(stride,), anchors=anchors, bins=bins, logits=True)
        dfc = replace(dfc, per_cell=layout.per_cell if is_anchored else 1)
        for order in itertools.permutations(ends):
            decoded = np.hstack(read(noise, replace(dfc, outputs=order), covered)[:2])
            if _agrees(decoded, wanted[at : at + len(decoded)]):
                break
        else:
            return None
        nodes = {key: label(cut.graph.producers[end]) for key, end in zip(keys, order, strict=True)}
        sides = np.reshape(anchors, (-1, 2))
        branches.append(_anchored_branch(stride, nodes, sides) if anchors else Branch(stride, nodes))
        at, lengths = at + len(decoded), lengths | {bins}
    if at != len(wanted) or len(lengths) > 1:
        return None
    return Head(meta_arch, classes, branches, bins if meta_arch == "yolov8" else None)


def _agrees(decoded: Array, expected: Array) -> bool:
    return decoded.shape == expected.shape and bool(np.allclose(decoded, expected, rtol=1e-3, atol=1e-2))
