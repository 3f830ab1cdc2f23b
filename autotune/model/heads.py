"""Recognizing the heads that the DFC's NMS can decode on the CPU.

A guess from shapes counts only if decoding random head outputs as the DFC does gives what the model's own
tail gives, or its tail and the decoder of its layout.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from autotune.model.cuts import Cut, inexact_bins
from autotune.model.graph import label
from autotune.model.runner import Runner
from autotune.runtime.tasks.base import Array, Layout, Tensors
from autotune.runtime.tasks.detection import Detection, read
from autotune.runtime.tasks.reading import CELL_KINDS, TABLE_KINDS, YOLOV5_RAW, Proposals
from autotune.values import Size

# By the layout and its number of layers at a stride: the meta_arch, and its keys for those layers.
_FAMILIES = {
    (YOLOV5_RAW, 1): ("yolov5", ("encoded_layer",)),
    ("nanodet", 1): ("yolov8", ("combined_layer",)),
    ("distances", 2): ("yolov8", ("reg_layer", "cls_layer")),
    ("yolox", 3): ("yolox", ("reg_layer", "objectness_layer", "cls_layer")),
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
    if layout and layout.kind in Detection.kinds and layout.task not in ("", Detection.name):
        return None  # NMS would drop the masks, keypoints or angles
    raw = raw_layout(cut, layout)
    family = _FAMILIES.get((raw.kind, len(raw.outputs) // raw.pieces)) if raw else None
    if not (raw and family) or (
        family[0] == "yolov8" and (raw.bins < 2 or raw.bin_values or raw.offset != 0.5)
    ):
        return None
    branches = []
    for level, stride in enumerate(raw.strides):
        ends = raw.outputs[level :: raw.pieces]
        nodes = {key: label(cut.graph.producers[end]) for key, end in zip(family[1], ends, strict=True)}
        sides = np.reshape(raw.anchors[level : level + 1], (-1, 2))
        branches.append(_anchored_branch(stride, nodes, sides) if raw.anchors else Branch(stride, nodes))
    return Head(family[0], raw.classes, branches, raw.bins if family[0] == "yolov8" else None)


def raw_layout(cut: Cut, layout: Layout | None = None) -> Layout | None:
    """How to read a detector's boxes from the ends of a cut, so that they equal those of the whole model."""
    graph, size = cut.graph, cut.graph.size
    ends = [end for end in cut.ends if not (layout and end == layout.prototypes)]
    if size is None or any(
        len(graph.shapes[end]) != 4 or graph.producers[end].op_type != "Conv" for end in ends
    ):
        return None
    levels: dict[int, list[str]] = {}
    for end in sorted(ends, key=lambda end: -math.prod(graph.shapes[end][2:])):
        # A size off the stride leaves part of a cell over, which matters least along the longer side.
        pixels, cells = max(zip(size, graph.shapes[end][2:], strict=True))
        levels.setdefault(2 ** max(0, round(math.log2(pixels / cells))), []).append(end)
    tail, random = Runner(cut.tail()) if cut.tail_nodes else dict, np.random.default_rng(0)
    noise = {end: random.normal(size=graph.shapes[end]).astype(np.float32) for end in cut.ends}
    if len({len(own) for own in levels.values()}) != 1:
        return None
    outputs, name = tail(noise), graph.outputs[0]
    blank = tail({end: np.zeros_like(values) for end, values in noise.items()})[name]
    tried = list(_usual_layouts(name, blank, levels, noise))
    tried += [(layout, layout)] if layout and layout.kind in (*TABLE_KINDS, *CELL_KINDS) else []
    for (whole, hint), bins in itertools.product(tried, dict.fromkeys([(), inexact_bins(cut)])):
        expected = read(outputs, whole, size)
        for raw in _readings(replace(hint, bin_values=bins), expected, levels, noise):
            if found := _with_roles(raw, expected, levels, noise):
                return found
    return None


def _width(raw: Layout) -> int:
    return raw.per_cell * (raw.classes + (5 if raw.kind in ("yolox", YOLOV5_RAW) else 4 * raw.bins))


def _readings(
    hint: Layout, expected: Proposals, levels: dict[int, list[str]], noise: Tensors
) -> Iterator[Layout]:
    """The layouts that the number of channels allows."""
    classes, extras = expected.scores.shape[1], expected.extras.shape[1]
    [channels, *others] = {sum(noise[end].shape[1] for end in own) for own in levels.values()}
    usual = replace(hint, classes=classes, strides=tuple(levels), pieces=len(levels), logits=True)
    usual = replace(
        usual, channels_first=True, fractions=False, bins=max((channels - classes - extras) // 4, 1)
    )
    is_anchored = hint.kind == YOLOV5_RAW and hint.strides == usual.strides
    for kind in [YOLOV5_RAW] if is_anchored else ["distances", "nanodet", "yolox"]:
        raw = replace(usual, kind=kind) if is_anchored else replace(usual, kind=kind, per_cell=1, anchors=())
        if not others and channels == _width(raw) + raw.per_cell * extras:
            yield raw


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
        anchors = tuple(tuple(own[::count].ravel().tolist()) for own, count in zip(sides, cells, strict=True))
        table = Layout("yolov5", (name,), blank.shape[2] - 5)
        yield (
            table,
            replace(table, kind=YOLOV5_RAW, strides=tuple(levels), anchors=anchors, per_cell=per_cell),
        )


def _with_roles(
    raw: Layout,
    expected: Proposals,
    levels: dict[int, list[str]],
    noise: Tensors,
) -> Layout | None:
    """Try each role for each layer, until the decoding gives what is expected."""
    wanted, orders, at = np.hstack(expected), [], 0
    for level, (stride, ends) in enumerate(levels.items()):
        if len(grids := {noise[end].shape[2:] for end in ends}) > 1:
            return None
        covered = Size(*(cells * stride for cells in grids.pop()))  # a model may drop a part of a cell
        one = replace(raw, strides=(stride,), pieces=1, anchors=raw.anchors[level : level + 1])
        for order in itertools.permutations(ends):
            decoded = np.hstack(read(noise, replace(one, outputs=order), covered))
            own = wanted[at : at + len(decoded)]
            if decoded.shape == own.shape and np.allclose(decoded, own, rtol=1e-3, atol=1e-2):
                break
        else:
            return None
        orders.append(order)
        at += len(decoded)
    by_role = tuple(end for role in zip(*orders, strict=True) for end in role)
    return replace(raw, outputs=by_role) if at == len(wanted) else None
