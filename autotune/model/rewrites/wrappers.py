"""Removing the steps that exporters for other runtimes put behind a detector's table of boxes."""

from __future__ import annotations

import copy
from dataclasses import replace

import numpy as np
import onnx
from onnx import TensorProto, helper

from autotune.model import onnx_file
from autotune.model.cuts import Cut, head_nodes
from autotune.model.graph import Graph, ancestors, is_resizable_as_exported, reads
from autotune.model.heads import recognize_head
from autotune.model.rewrites.editing import patched
from autotune.model.runtime import Runner
from autotune.tasks.base import Layout
from autotune.tasks.detection import Detection
from autotune.tasks.tables import TABLE_KINDS

_CHOOSING_BOXES = ("TopK", "NonMaxSuppression")
_RARE = -3  # the usual logit of a score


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
