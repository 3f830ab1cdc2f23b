"""The self-test's model: random convolutions that end in heads of a given kind."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from autotune.model.heads import Branch, Head

SIDE = 128
_WIDTH = 16
YOLOV8 = Head("yolov8", 2, [Branch(stride, {"reg_layer": "", "cls_layer": ""}) for stride in (8, 16, 32)], 16)


def tiny_head(like: Head) -> Head:
    """The same head, on the tiny model's nodes."""
    branches = [
        replace(branch, nodes={key: f"{key}{branch.stride}" for key in branch.nodes})
        for branch in like.branches
    ]
    return replace(like, branches=branches)


def _channels(head: Head, branch: Branch, key: str) -> int:
    boxes = 4 * (head.regression_length or 1)
    return {
        "reg_layer": boxes,
        "cls_layer": head.classes,
        "objectness_layer": 1,
        "combined_layer": head.classes + boxes,
        "encoded_layer": len(branch.anchors.get("w", ())) * (5 + head.classes),
    }[key]


def tiny_model(like: Head) -> onnx.ModelProto:
    random, head = np.random.default_rng(0), tiny_head(like)
    nodes, weights, outputs = [], [], []

    def conv(name: str, source: str, shape: tuple[int, int, int, int], stride: int) -> str:
        kernel = random.normal(0, (2 / np.prod(shape[1:])) ** 0.5, shape).astype(np.float32)
        weights.append(numpy_helper.from_array(kernel, f"{name}.w"))
        weights.append(numpy_helper.from_array(np.full(shape[0], 0.01, np.float32), f"{name}.b"))
        window: dict[str, Any] = {
            "kernel_shape": shape[2:],
            "strides": [stride] * 2,
            "pads": [shape[2] // 2] * 4,
            "dilations": [1, 1],
            "group": 1,
        }
        sources = [source, f"{name}.w", f"{name}.b"]
        nodes.append(helper.make_node("Conv", sources, [f"{name}_out"], name, **window))
        return f"{name}_out"

    features, depth = "images", 3
    for stride in (2**power for power in range(1, max(each.stride for each in head.branches).bit_length())):
        halved = conv(f"down{stride}", features, (_WIDTH, depth, 3, 3), 2)
        features, depth = f"features{stride}", _WIDTH
        nodes.append(helper.make_node("Relu", [halved], [features], f"relu{stride}"))
        for branch in (each for each in head.branches if each.stride == stride):
            for key, node in branch.nodes.items():
                channels = _channels(head, branch, key)
                result = conv(node, features, (channels, _WIDTH, 1, 1), 1)
                shape = [1, channels, SIDE // stride, SIDE // stride]
                outputs.append(helper.make_tensor_value_info(result, TensorProto.FLOAT, shape))
    images = helper.make_tensor_value_info("images", TensorProto.FLOAT, [1, 3, SIDE, SIDE])
    graph = helper.make_graph(nodes, "tiny", [images], outputs, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 15)], ir_version=8)
