"""Stripping QuantizeLinear and DequantizeLinear, since the DFC quantizes a float model itself."""

from __future__ import annotations

import re

import numpy as np
from onnx import NodeProto, TensorProto, numpy_helper

from autotune.errors import AutotuneError
from autotune.model.graph import WEIGHTED_OPS, Graph, ancestors, in_order
from autotune.model.rewrites.editing import Patch
from autotune.model.runtime import Runner

_WIDEST_CLIP = 12.1
_IN_INTEGERS = re.compile(r"Integer|DynamicQuantize|^Q[A-Z]|NBits|Bnb4")  # of ONNX and of onnxruntime
_BEFORE_ACTIVATIONS = (
    *WEIGHTED_OPS,
    "Add",
    "Sub",
    "Mul",
    "Sum",
    "BatchNormalization",
    "InstanceNormalization",
)


def refuse_integers(graph: Graph) -> None:
    """Layers that compute in integers have no float weights to go back to."""
    found = [node.op_type for node in graph.nodes if _IN_INTEGERS.search(node.op_type)]
    if found:
        raise AutotuneError(
            f"The model is already quantized: it has {len(found)} nodes such as {min(found)}. The DFC takes "
            "only float layers, and quantizes them itself. Give the float original."
        )


def without_pair(graph: Graph, node: NodeProto) -> Patch | None:
    """Turn quantized weights into float constants, and take the rounding of activations away."""
    if node.op_type != "DequantizeLinear":
        return None
    patch, quantize = Patch(graph, node), graph.producers.get(node.input[0])
    if node.output[0] not in graph.producers:
        weights = _constant(graph, node.output[0])
        patch.constants += [weights] if weights else []
        return patch
    if quantize is None or quantize.op_type != "QuantizeLinear":
        return None
    source, (low, high) = quantize.input[0], _range(graph, quantize)
    # Quantizers delete a Relu or a Clip where the range does the same, so it must come back.
    if source in graph.producers and graph.producers[source].op_type in _BEFORE_ACTIVATIONS:
        half_step = (high - low) / 500  # by which the rounded zero point moves both ends
        if high - low <= _WIDEST_CLIP and all(abs(end - round(end)) < half_step for end in (low, high)):
            return patch.end_in_clip(source, round(low), round(high))
        if low == 0:
            return patch.end_in_clip(source, 0, None)
    return patch.end("Identity", source)


def _constant(graph: Graph, name: str) -> TensorProto | None:
    """Compute a tensor that pixels do not affect. Return None if no output needs it."""
    if name in graph.constants:
        return graph.constants[name]
    nodes = ancestors(in_order(graph.origin.graph.node), graph.outputs)
    if not any(name in node.output for node in nodes):
        return None
    model = graph.assemble(ancestors(nodes, [name], graph.constants), [], [name])
    return numpy_helper.from_array(Runner(model, optimize=False, light=True)({})[name], name)


def _range(graph: Graph, quantize: NodeProto) -> tuple[float, float]:
    scale, zero, *_ = (*map(graph.value, quantize.input[1:]), None)
    zero = np.zeros(1, np.uint8) if zero is None else zero
    if scale is None or zero.dtype.kind not in "iu":
        return -np.inf, np.inf
    limits, offset = np.iinfo(zero.dtype), zero.astype(float)
    return float(((limits.min - offset) * scale).min()), float(((limits.max - offset) * scale).max())
