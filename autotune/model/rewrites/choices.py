"""Equivalents for the nodes that choose between values: Where, If and TopK."""

import copy

import numpy as np
from onnx import NodeProto, TensorProto

from autotune.model import support
from autotune.model.graph import Graph, attribute, is_resizable_as_exported, label
from autotune.model.rewrites.editing import Patch

_ZERO = np.zeros((), np.float32)


def without_nan_guard(graph: Graph, node: NodeProto) -> Patch | None:
    """Remove a Where that acts only on NaN or infinity. The chip's integers can hold neither."""
    if node.op_type != "Where" or (truth := _if_finite(graph, node.input[0])) is None:
        return None
    taken = node.input[1 if truth else 2]
    is_whole = taken not in graph.constants and graph.shapes[taken] == graph.shapes[node.output[0]]
    return Patch(graph, node).end("Identity", taken) if is_whole else None


def _if_finite(graph: Graph, condition: str) -> bool | None:
    """Return the value that a condition has for all finite numbers, if it has one."""
    node = graph.producers.get(condition, NodeProto())
    if node.op_type in ("IsNaN", "IsInf"):
        return False
    if node.op_type == "Equal":
        return node.input[0] == node.input[1] or None
    if node.op_type not in ("Not", "And", "Or", "Cast", "Identity"):
        return None
    known = [_if_finite(graph, name) for name in node.input]
    if node.op_type in ("And", "Or") and (decisive := node.op_type == "Or") in known:
        return decisive
    return None if None in known else known[0] != (node.op_type == "Not")


def _is_refused_where(graph: Graph, node: NodeProto) -> bool:
    if node.op_type != "Where" or not support.is_refused(graph, node):
        return False
    kinds = (
        graph.constants[name].data_type if name in graph.constants else graph.types.get(name)
        for name in node.input[1:]
    )
    return set(kinds) <= {None, TensorProto.FLOAT}


def mask_as_product(graph: Graph, node: NodeProto) -> Patch | None:
    """Turn a Where with a constant condition into Mul and Add."""
    if not _is_refused_where(graph, node) or node.input[0] not in graph.constants:
        return None
    # The factors stay nodes, since a dynamic model computes its mask from the resolution.
    patch, mask, terms = Patch(graph, node), node.input[0], []
    for name, place in zip(node.input[1:], (1, -1), strict=True):
        if name in graph.constants:
            terms.append(patch.add("Where", mask, *(name, _ZERO)[::place]))
        else:
            terms.append(patch.add("Mul", name, patch.add("Where", mask, *(_ZERO + 1, _ZERO)[::place])))
    return patch.end("Add", *terms)


def where_as_activation(graph: Graph, node: NodeProto) -> Patch | None:
    """Turn a Where that is a maximum, a minimum or a leaky Relu into activations."""
    test = graph.producers.get(node.input[0]) if _is_refused_where(graph, node) else None
    if test is None or not test.op_type.startswith(("Greater", "Less")):
        return None
    larger, smaller = test.input if test.op_type.startswith("Greater") else test.input[::-1]
    patch, (_, then, otherwise) = Patch(graph, node), node.input

    def same(*pairs: tuple[str, str]) -> bool:
        return all(a == b or _number(graph, a) == _number(graph, b) is not None for a, b in pairs)

    is_maximum = same((then, larger), (otherwise, smaller))
    if is_maximum or same((then, smaller), (otherwise, larger)):
        for source, other in ((larger, smaller), (smaller, larger)):
            if (bound := _number(graph, other)) is not None:
                return patch.end_in_clip(source, *((bound, None) if is_maximum else (None, bound)))
        excess = patch.add("Relu", patch.add("Sub", larger, smaller))
        return patch.end("Add", smaller, excess) if is_maximum else patch.end("Sub", larger, excess)
    for source, zero, above, below in (
        (larger, smaller, then, otherwise),
        (smaller, larger, otherwise, then),
    ):
        product = graph.producers.get(below, NodeProto())
        factors = [_number(graph, name) for name in product.input if name != source]
        is_scaled = product.op_type == "Mul" and len(factors) == 1 and None not in factors
        if is_scaled and above == source and _number(graph, zero) == 0:
            return patch.end("LeakyRelu", source, alpha=factors[0])
    return None


def _number(graph: Graph, name: str) -> float | None:
    """Return the value of a constant whose entries are all equal."""
    value = graph.value(name)
    return float(value.flat[0]) if value is not None and len(np.unique(value)) == 1 else None


def taken_branch(graph: Graph, node: NodeProto) -> Patch | None:
    """Replace an If by the branch that it always takes. In a dynamic model, the size may choose it."""
    if node.op_type != "If" or is_resizable_as_exported(graph.origin):
        return None
    if (condition := graph.value(node.input[0])) is None:
        return None
    wanted, patch = "then_branch" if condition.all() else "else_branch", Patch(graph, node)
    branch = copy.deepcopy(next(entry.g for entry in node.attribute if entry.name == wanted))
    if any(entry.HasField("g") for inner in branch.node for entry in inner.attribute):
        return None
    # Two branches may use the same names.
    own = [*(name for inner in branch.node for name in inner.output), *(t.name for t in branch.initializer)]
    names = {name: f"{label(node)}/{name}" for name in own if name}
    for tensor in branch.initializer:
        tensor.name = names[tensor.name]
    for inner in branch.node:
        inner.name = f"{label(node)}/{label(inner)}"
        for side in (inner.input, inner.output):
            side[:] = [names.get(name, name) for name in side]
    patch.nodes, patch.constants = list(branch.node), list(branch.initializer)
    for index, value in enumerate(branch.output):
        patch.end("Identity", names.get(value.name, value.name), output=index)
    return patch


def top_1_as_maximum(graph: Graph, node: NodeProto) -> Patch | None:
    """Turn a TopK that gives only the largest channel's value into ReduceMax."""
    if node.op_type != "TopK" or not attribute(node, "largest", 1) or node.output[0] not in graph.shapes:
        return None
    shape, patch = graph.shapes[node.output[0]], Patch(graph, node)
    if node.output[1] in graph.shapes or attribute(node, "axis", -1) % len(shape) != 1 or shape[1] != 1:
        return None
    if patch.opset < 18:
        return patch.end("ReduceMax", node.input[0], axes=[1])
    return patch.end("ReduceMax", node.input[0], np.array([1]))
