"""Recognizing the heads that the DFC's NMS can decode on the CPU.

A guess from shapes counts only if decoding random head outputs as the DFC does gives what the model's own
tail gives, or its tail and the decoder of its layout.
"""

import itertools
import math
from dataclasses import dataclass, field, replace

import numpy as np

from autotune.model.cuts import Cut
from autotune.model.graph import label
from autotune.model.runner import Runner
from autotune.runtime.tasks.base import Array, Layout, Tensors, sigmoid
from autotune.runtime.tasks.detection import Detection, read
from autotune.runtime.tasks.reading import CELL_KINDS, TABLE_KINDS, YOLOV5_RAW, Proposals, grid_of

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
    per_level, outputs, head = {len(ends) for ends in levels.values()}, tail(noise), None
    if per_level == {2}:
        head = _anchor_free(cut, levels, noise, outputs[graph.outputs[0]])
    if per_level == {1}:
        blank = tail({end: np.zeros_like(values) for end, values in noise.items()})[graph.outputs[0]]
        head = _anchored(cut, levels, noise, outputs[graph.outputs[0]], blank)
    if head is None and layout and layout.kind in (*TABLE_KINDS, *CELL_KINDS) and len(per_level) == 1:
        return _like_decoder(cut, levels, noise, layout, read(outputs, layout, size))
    return head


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
        if any(noise[end].shape[2:] != grid_of(size, stride) for end in ends):
            return None
        dfc = Layout(kind, (), classes, strides=(stride,), anchors=anchors, bins=bins, logits=True)
        dfc = replace(dfc, per_cell=layout.per_cell if is_anchored else 1)
        for order in itertools.permutations(ends):
            decoded = np.hstack(read(noise, replace(dfc, outputs=order), size)[:2])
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


def _anchor_free(cut: Cut, levels: dict[int, list[str]], noise: Tensors, expected: Array) -> Head | None:
    count = sum(math.prod(noise[ends[0]].shape[2:]) for ends in levels.values())
    if expected.ndim != 3 or count not in expected.shape[1:]:
        return None
    expected = expected if expected.shape[2] == count else expected.transpose(0, 2, 1)
    branches, at, channels = [], 0, (0, 0)
    for stride, ends in levels.items():
        cells = math.prod(noise[ends[0]].shape[2:])
        fitting = (
            (boxes, scores)
            for boxes, scores in itertools.permutations(ends)
            if noise[boxes].shape[1] % 4 == 0
            and _agrees(
                _decode_v8(noise[boxes][0], noise[scores][0], stride), expected[0, ..., at : at + cells]
            )
        )
        if (pair := next(fitting, None)) is None:
            return None
        names = [label(cut.graph.producers[end]) for end in pair]
        branches.append(Branch(stride, {"reg_layer": names[0], "cls_layer": names[1]}))
        at, channels = at + cells, (noise[pair[0]].shape[1], noise[pair[1]].shape[1])
    return Head("yolov8", channels[1], branches, channels[0] // 4)


def _decode_v8(boxes: Array, scores: Array, stride: int) -> Array:
    weights = np.exp(boxes.reshape(4, len(boxes) // 4, -1))
    reach = (weights * np.arange(len(boxes) // 4)[:, None]).sum(1) / weights.sum(1)
    centre = np.indices(boxes.shape[1:])[::-1].reshape(2, -1) + 0.5
    geometry = np.concatenate([centre + (reach[2:] - reach[:2]) / 2, reach[:2] + reach[2:]]) * stride
    return np.concatenate([geometry, sigmoid(scores.reshape(len(scores), -1))])


def _anchored(
    cut: Cut, levels: dict[int, list[str]], noise: Tensors, expected: Array, blank: Array
) -> Head | None:
    if expected.ndim != 3 or expected.shape[2] < 6:
        return None
    branches, at, values = [], 0, expected.shape[2]
    for stride, (end,) in levels.items():
        _, channels, height, width = noise[end].shape
        rows = slice(at, at + channels // values * height * width)
        if channels % values or rows.stop > expected.shape[1]:
            return None
        anchors = blank[0, rows, 2:4][:: height * width]  # a blank output decodes to the anchors themselves
        decoded = sigmoid(noise[end].reshape(-1, values, height * width).transpose(0, 2, 1))
        decoded[..., :2] = (
            decoded[..., :2] * 2 - 0.5 + np.indices((height, width))[::-1].reshape(2, -1).T
        ) * stride
        decoded[..., 2:4] = (decoded[..., 2:4] * 2) ** 2 * anchors[:, None]
        if not _agrees(decoded.reshape(-1, values), expected[0, rows]):
            return None
        branches.append(_anchored_branch(stride, {"encoded_layer": label(cut.graph.producers[end])}, anchors))
        at = rows.stop
    return Head("yolov5", values - 5, branches)
