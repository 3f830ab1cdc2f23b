"""Widening a half-precision model to float32, which the DFC and onnxruntime's CPU kernels need."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

_HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)


def widen(model: onnx.ModelProto) -> bool:
    """Change the model in place, and return whether it had anything to change. No weight changes value."""
    changed = [_widen_nodes(function.node) for function in model.functions]
    return _widen_graph(model.graph) or any(changed)


def _widen_graph(graph: onnx.GraphProto) -> bool:
    changed = [_widen_nodes(graph.node), *map(_widen_tensor, graph.initializer)]
    for value in (*graph.input, *graph.output, *graph.value_info):
        if value.type.tensor_type.elem_type in _HALVES:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
            changed.append(True)
    return any(changed)


def _widen_nodes(nodes: Iterable[onnx.NodeProto]) -> bool:
    changed = []
    for entry in (entry for node in nodes for entry in node.attribute):
        if entry.name in ("to", "dtype") and entry.i in _HALVES:
            entry.i = TensorProto.FLOAT
            changed.append(True)
        changed += [_widen_tensor(entry.t), entry.HasField("g") and _widen_graph(entry.g)]
    return any(changed)


def _widen_tensor(tensor: TensorProto) -> bool:
    if tensor.data_type not in _HALVES:
        return False
    tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    return True
