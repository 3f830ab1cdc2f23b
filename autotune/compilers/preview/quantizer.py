"""The preview's quantizer: rounded weights and activations in an ordinary float graph.

It has no equalization, bias correction or fine-tuning, so it says nothing about optimization levels.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper, version_converter

from autotune.model import onnx_file
from autotune.model.cuts import LAYOUT_OPS, Cut, head_nodes, is_learned
from autotune.model.graph import WEIGHTED_OPS, Graph, ancestors, attribute
from autotune.model.runtime import Array, Runner, Tensors

CALIBRATION_SAMPLES = 64  # as many as the DFC's statistics use by default
_FIRST_OPSET_WITH_QUANTIZE = 10

Ranges = Mapping[str, Sequence[float]]


def _stored_tensors(graph: Graph, cut_ends: Iterable[str]) -> list[str]:
    """What a chip would hold in 8 bits: tensors between layers, not before a fused activation."""
    heads = [node.output[0] for node in head_nodes(graph)]
    network = {node.output[0] for node in ancestors(graph.nodes, heads)}
    names = [*heads, *cut_ends]
    for node in graph.nodes:
        if node.op_type in (*WEIGHTED_OPS, "Add", "Softmax"):
            names += node.input
        if node.output[0] not in network and node.op_type not in LAYOUT_OPS:
            names += node.output
    floats = {
        name for name in graph.producers if graph.types.get(name, TensorProto.FLOAT) == TensorProto.FLOAT
    }
    usable = floats.intersection(graph.shapes) - graph.variable
    return [name for name in dict.fromkeys(names) if name in usable]


def measure_ranges(
    graph: Graph, cut_ends: Iterable[str], samples: Iterable[Tensors]
) -> dict[str, list[float]]:
    """Each stored tensor's least and greatest value. One pass serves every cut and compression."""
    names = _stored_tensors(graph, cut_ends)
    taps = [
        helper.make_node(f"Reduce{end}", [name], [f"{name}?{end}"], keepdims=0)
        for name in names
        for end in ("Min", "Max")
    ]
    run = Runner(graph.assemble([*graph.nodes, *taps], graph.inputs, [tap.output[0] for tap in taps]))
    extremes = [list(run(sample).values()) for sample in samples]
    seen: Array = np.nan_to_num(np.array(extremes)).reshape(-1, len(names), 2)
    lows, highs = seen[..., 0].min(axis=0), seen[..., 1].max(axis=0)
    return {name: [float(low), float(high)] for name, low, high in zip(names, lows, highs, strict=True)}


def quantized_body(cut: Cut, ranges: Ranges, share_4bit: float) -> tuple[onnx.ModelProto, float]:
    """The chip's part with per-channel weights, and the share of them that really has 4 bits."""
    graph, constants = cut.graph, dict(cut.graph.constants)
    learned = [node for node in cut.body_nodes if is_learned(graph, node)]
    readers = {node.input[1]: node for node in learned}  # layers may share their weights
    counts = {name: math.prod(graph.shapes[name]) for name in readers}
    narrow, total = 0, sum(counts.values())
    # A prefix of one order, so that more compression never spares a layer that less had rounded.
    for name in sorted(counts, key=lambda name: -counts[name]):
        bits = 4 if narrow < share_4bit * total else 8
        narrow += counts[name] if bits == 4 else 0
        weights = _rounded(readers[name], numpy_helper.to_array(constants[name]), bits)
        constants[name] = numpy_helper.from_array(weights, name)
    model = replace(graph, constants=constants).between(cut.starts, cut.ends)
    if onnx_file.opset(model) < _FIRST_OPSET_WITH_QUANTIZE:
        model = version_converter.convert_version(model, _FIRST_OPSET_WITH_QUANTIZE)
    _round_activations(model.graph, ranges)
    return model, narrow / total if total else 0.0


def _output_channel_axis(node: NodeProto, weights: Array) -> int:
    if node.op_type == "Conv" or (node.op_type == "Gemm" and attribute(node, "transB", 0)):
        return 0
    return 1 if node.op_type == "ConvTranspose" else weights.ndim - 1


def _rounded(node: NodeProto, weights: Array, bits: int) -> Array:
    channel = _output_channel_axis(node, weights)
    others = tuple(axis for axis in range(weights.ndim) if axis != channel)
    step = np.maximum(np.abs(weights).max(axis=others, keepdims=True), 1e-12) / (2 ** (bits - 1) - 1)
    return np.asarray((weights / step).round() * step, weights.dtype)


def _round_activations(graph: onnx.GraphProto, ranges: Ranges) -> None:
    nodes = []
    for original in graph.node:
        nodes.append(node := NodeProto())
        node.CopyFrom(original)
        for index, name in enumerate(original.output):
            if name not in ranges:
                continue
            low, high = min(ranges[name][0], 0), max(ranges[name][1], 0)
            step = max(high - low, 1e-9) / 255
            grid = [
                numpy_helper.from_array(np.array(step, np.float32), f"{name}?step"),
                numpy_helper.from_array(np.array(round(-low / step), np.uint8), f"{name}?zero"),
            ]
            graph.initializer.extend(grid)
            node.output[index] = f"{name}?exact"
            for op, source, result in (
                ("QuantizeLinear", f"{name}?exact", f"{name}?byte"),
                ("DequantizeLinear", f"{name}?byte", name),
            ):
                nodes.append(helper.make_node(op, [source, *(tensor.name for tensor in grid)], [result]))
    del graph.node[:]
    graph.node.extend(nodes)
