"""Replacing nodes in a user's model. All else stays as it is, including names and dynamic axes."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from autotune.model import onnx_file
from autotune.model.graph import Graph, ancestors, in_order, label, reads
from autotune.runtime.tasks.base import Array


class Patch:
    """The nodes and constants that take one node's place. An Identity among them is removed if possible."""

    def __init__(self, graph: Graph, node: NodeProto) -> None:
        self.old, self.opset = node, onnx_file.opset(graph.origin)
        self.nodes, self.constants = list[NodeProto](), list[TensorProto]()

    def add(self, op: str, *inputs: str | Array, **attributes: Any) -> str:
        """Add a node, and return its output."""
        name = f"{label(self.old)}/{op}_{len(self.nodes)}"
        sources = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        self.nodes.append(helper.make_node(op, sources, [f"{name}_output"], name, **attributes))
        return f"{name}_output"

    def end(self, op: str, *inputs: str | Array, output: int = 0, **attributes: Any) -> Patch:
        """Add the node that gives one of the old outputs. The first output's node takes the old name."""
        self.add(op, *inputs, **attributes)
        self.nodes[-1].output[0] = self.old.output[output]
        if not output:
            self.nodes[-1].name = label(self.old)
        return self

    def end_in_clip(self, source: str, low: float | None, high: float | None) -> Patch:
        if (low, high) == (0, None):
            return self.end("Relu", source)
        most = float(np.finfo(np.float32).max)
        bounds = (-most if low is None else low, most if high is None else high)
        if self.opset < 11:
            return self.end("Clip", source, min=bounds[0], max=bounds[1])
        return self.end("Clip", source, *(np.array(bound, np.float32) for bound in bounds))

    def _constant(self, value: Array) -> str:
        name = f"{label(self.old)}/constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(value, name))
        return name


Rule = Callable[[Graph, NodeProto], Patch | None]


def patched(origin: onnx.ModelProto, patches: Iterable[Patch]) -> onnx.ModelProto:
    """Return a copy of the model with the patches in place, and without what they leave unused."""
    by_output, model = {tuple(patch.old.output): patch for patch in patches}, copy.deepcopy(origin)
    graph, nodes, copies = model.graph, list[NodeProto](), list[NodeProto]()
    outputs, inputs = [value.name for value in graph.output], onnx_file.declared_inputs(model)
    for node in in_order(graph.node):
        patch = by_output.get(tuple(node.output))
        nodes += patch.nodes if patch else [node]
        copies += [new for new in patch.nodes if new.op_type == "Identity"] if patch else []
    nodes = ancestors(nodes, outputs)
    for node in copies:
        _bypass(node, nodes, outputs)
    nodes = [copy.deepcopy(node) for node in ancestors(nodes, outputs)]
    made = {name for node in nodes for name in node.output}
    used = {name for node in nodes for name in reads(node)}.union(outputs) - made
    graph.ClearField("node")
    graph.node.extend(nodes)
    graph.initializer.extend(tensor for patch in by_output.values() for tensor in patch.constants)
    for entries, kept in ((graph.initializer, used), (graph.input, inputs), (graph.value_info, made)):
        for index in reversed(range(len(entries))):
            if entries[index].name not in kept:
                del entries[index]
    model.ir_version = max(model.ir_version, 4)  # before it, weights had to be inputs too
    return model


def _bypass(identity: NodeProto, nodes: list[NodeProto], outputs: list[str]) -> None:
    """Join the tensors on both sides of an Identity. The model's outputs keep their names."""
    source, result = identity.input[0], identity.output[0]
    old, new = (source, result) if result in outputs else (result, source)
    producer = next((node for node in nodes if old in node.output), None)
    if producer is None or old in outputs:
        return
    if old == source:
        if any(entry.HasField("g") for node in nodes for entry in node.attribute):
            return  # a branch may read the old name
        producer.name = label(producer)
        producer.output[list(producer.output).index(old)] = new
        identity.output[0] = old
    for node in nodes:
        if old in node.input:
            node.input[:] = [new if name == old else name for name in node.input]
