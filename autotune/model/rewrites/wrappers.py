"""Removing what exporters for other runtimes add: quantization nodes, and steps after a detector."""

import copy
import re
from dataclasses import replace

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from autotune.errors import AutotuneError
from autotune.model import onnx_file
from autotune.model.cuts import Cut, head_nodes
from autotune.model.graph import WEIGHTED_OPS, Graph, ancestors, in_order, is_resizable_as_exported, reads
from autotune.model.heads import recognize_head
from autotune.model.rewrites.editing import Patch, patched
from autotune.model.runner import Runner
from autotune.runtime.tasks.base import Layout
from autotune.runtime.tasks.detection import Detection
from autotune.runtime.tasks.reading import TABLE_KINDS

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
_CHOOSING_BOXES = ("TopK", "NonMaxSuppression")
_RARE = -3  # the usual logit of a score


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


def without_wrapper(graph: Graph) -> onnx.ModelProto | None:
    """End the model at its table, if that can be read better than what the model makes of it."""
    heads = [node.output[0] for node in head_nodes(graph)]
    cut = Cut(graph, graph.inputs, heads)
    if graph.variable or any(node.op_type in _CHOOSING_BOXES for node in cut.tail_nodes):
        return None
    inner = _earlier_ends(cut)
    if not inner or recognize_head(cut):
        return None
    outer = _layout(cut)
    if outer and recognize_head(cut, outer):
        return None
    for earlier in inner:
        layout = _layout(earlier)
        if layout and layout.kind in TABLE_KINDS and (not outer or recognize_head(earlier, layout)):
            return _ending_at(graph, earlier.graph.outputs)
    return None


def _earlier_ends(cut: Cut) -> list[Cut]:
    """List the graph with each table as its output that holds all that the steps behind it need."""
    graph, found = cut.graph, list[Cut]()
    tail = cut.tail_nodes
    if not graph.size or set(graph.inputs) & {name for node in tail for name in reads(node)}:
        return []
    for table in (node.output[0] for node in tail if node.op_type == "Concat"):
        if len(graph.shapes[table]) != 3 or table in graph.outputs:
            continue
        # Mask prototypes stay an output beside the table.
        maps = [name for name in graph.outputs if name in cut.ends]
        behind = ancestors(tail, graph.outputs, [table])
        if not set(cut.ends) & {name for node in behind for name in reads(node)}:
            found.append(replace(cut, graph=replace(graph, outputs=[table, *maps])))
    return found


def _layout(cut: Cut) -> Layout | None:
    graph, random = cut.graph, np.random.default_rng(0)
    outputs = Runner(cut.tail())({end: random.normal(_RARE, size=graph.shapes[end]) for end in cut.ends})
    return Detection.recognize(outputs, (*(graph.size or ()), 3), onnx_file.metadata(graph.origin))


def _ending_at(graph: Graph, outputs: list[str]) -> onnx.ModelProto:
    model = copy.deepcopy(graph.origin)
    model.graph.ClearField("output")
    for name in outputs:
        shape = graph.shapes[name]
        sides = [None] * len(shape) if is_resizable_as_exported(model) else shape
        model.graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, sides))
    return patched(model, [])
