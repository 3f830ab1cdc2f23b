"""Finding end nodes, where the chip's part of a graph can end, from the graph's structure."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx
from onnx import NodeProto, helper, numpy_helper

from autotune.errors import AutotuneError
from autotune.model import support
from autotune.model.graph import WEIGHTED_OPS, Graph, ancestors, label, reads

LAYOUT_OPS = ("Reshape", "Transpose", "Identity", "Flatten", "Squeeze", "Unsqueeze")
_GATHERING_OPS = (*LAYOUT_OPS, "Concat", "Slice")
_PARAMETER_OPS = (
    *WEIGHTED_OPS,
    *("Einsum", "LSTM", "GRU", "RNN", "DeformConv"),
    *("BatchNormalization", "LayerNormalization", "InstanceNormalization"),
    *("GroupNormalization", "RMSNormalization", "PRelu"),
)
_FUSED_OPS = ("BatchNormalization", "Relu", "LeakyRelu", "PRelu", "Clip", "HardSwish", "Elu")
_POINTWISE = (
    *(
        "Add",
        "Sub",
        "Mul",
        "Div",
        "Pow",
        "Min",
        "Max",
        "Neg",
        "Exp",
        "Log",
        "Erf",
        "Relu",
        "LeakyRelu",
        "Elu",
    ),
    *("Clip", "HardSwish", "HardSigmoid", "Sigmoid", "Tanh", "Gelu", "Softplus", "Mish"),
)
AFTER_SIGMOID = ".sigmoid"  # ends the name of a tail's input whose sigmoid the tail undoes


@dataclass(frozen=True)
class Cut:
    """A graph in three parts: a front on the host, the body on the chip, and a tail on the host."""

    graph: Graph
    starts: list[str]  # tensors
    ends: list[str]

    @property
    def body_nodes(self) -> list[NodeProto]:
        return ancestors(self.graph.nodes, self.ends, self.starts)

    @property
    def tail_nodes(self) -> list[NodeProto]:
        return ancestors(self.graph.nodes, self.graph.outputs, self.ends)

    def body(self) -> onnx.ModelProto:
        return self.graph.between(self.starts, self.ends)

    def tail(self, after_sigmoid: Iterable[str] = ()) -> onnx.ModelProto:
        """Build the host's part. It inverts the sigmoid of each end in `after_sigmoid` (`<end>.sigmoid`)."""
        undone = sorted(set(after_sigmoid).intersection(self.ends))
        shapes = self.graph.shapes | {f"{end}{AFTER_SIGMOID}": self.graph.shapes[end] for end in undone}
        graph = replace(self.graph, shapes=shapes)
        nodes = [node for end in undone for node in _logit(f"{end}{AFTER_SIGMOID}", end)]
        inputs = [f"{end}{AFTER_SIGMOID}" if end in undone else end for end in self.ends]
        constants = {"logit.least": 1e-6, "logit.one": 1.0} if undone else {}
        extra = [
            numpy_helper.from_array(np.array(value, np.float32), name) for name, value in constants.items()
        ]
        return graph.assemble([*nodes, *self.tail_nodes], inputs, graph.outputs, *extra)


def _logit(source: str, result: str) -> list[NodeProto]:
    """Build the inverse of a sigmoid. Relu and an offset keep it finite in every opset."""
    steps = [
        ("Sub", ["logit.one", source], "rest"),
        ("Relu", [source], "for"),
        ("Relu", [f"{result}.rest"], "against"),
        ("Add", [f"{result}.for", "logit.least"], "above"),
        ("Add", [f"{result}.against", "logit.least"], "below"),
        ("Div", [f"{result}.above", f"{result}.below"], "odds"),
    ]
    nodes = [helper.make_node(op, inputs, [f"{result}.{name}"]) for op, inputs, name in steps]
    return [*nodes, helper.make_node("Log", [f"{result}.odds"], [result])]


def start_tensors(graph: Graph, start_nodes: Sequence[str] | None) -> list[str]:
    tensors = []
    for name in start_nodes or graph.inputs:
        tensors += (
            [name]
            if name in graph.inputs
            else [t for t in graph.node(name).input if t and t not in graph.constants]
        )
    return list(dict.fromkeys(tensors))


def cut_at(graph: Graph, end_nodes: Sequence[str], start_nodes: Sequence[str] | None = None) -> Cut:
    ends = [output for name in end_nodes for output in graph.node(name).output if output in graph.shapes]
    cut = Cut(graph, start_tensors(graph, start_nodes), list(dict.fromkeys(ends)))
    read = {name for node in cut.body_nodes for name in reads(node)}
    for name in start_nodes or ():
        if not read.intersection(start_tensors(graph, [name])):
            raise AutotuneError(
                f"The start node '{name}' leads to no end node. Name one that comes before them."
            )
    if read.intersection(graph.inputs).difference(cut.starts):
        raise AutotuneError(
            "The start nodes leave out a path from the input to the end nodes. Name one on every path."
        )
    tail = cut.tail_nodes
    if set(graph.inputs) & {name for node in tail for name in reads(node)}:
        missed = ", ".join([label(node) for node in last_layers(graph) if node in tail][:3])
        raise AutotuneError(
            "These end nodes are not a complete cut: the model's outputs also need "
            f"{missed or 'a path that goes through none of them'}. `autotune inspect` lists complete cuts."
        )
    return cut


def is_learned(graph: Graph, node: NodeProto) -> bool:
    """Return whether the node has trained weights. YOLO's box decoding, a Conv after a Softmax, has none."""
    return graph.weights_of(node) is not None and not _decodes_boxes(graph, node)


def inexact_bins(cut: Cut) -> tuple[float, ...]:
    """The weights of YOLO's box decoding, if they are no longer 0, 1, 2 and so on."""
    graph = cut.graph
    for node in cut.tail_nodes:
        if (weights := graph.weights_of(node)) and _is_softmax(graph, node.input[0]):
            values = numpy_helper.to_array(weights).ravel()
            if 0 < np.abs(values - np.arange(len(values))).max() < 0.5:
                return tuple(values.tolist())
    return ()


def _decodes_boxes(graph: Graph, node: NodeProto) -> bool:
    """Return whether a product with a constant takes an expectation, or turns centres into corners."""
    if node.op_type not in WEIGHTED_OPS:
        return False
    source, weights = node.input[:2] if node.input[1] in graph.constants else node.input[1::-1]
    if weights not in graph.constants:
        return False
    kernel = graph.shapes[weights]
    if node.op_type in ("MatMul", "Gemm") and kernel[-2:] == (4, 4):
        return bool(np.isin(np.abs(numpy_helper.to_array(graph.constants[weights])), (0, 0.5, 1)).all())
    return math.prod(kernel) == max(kernel) and _is_softmax(graph, source)


def _is_softmax(graph: Graph, tensor: str) -> bool:
    node = graph.producers.get(tensor, NodeProto())
    if node.op_type in _GATHERING_OPS:
        return all(_is_softmax(graph, name) for name in node.input if name and name not in graph.constants)
    return bool(node.op_type == "Softmax")


def _has_parameters(graph: Graph, node: NodeProto) -> bool:
    """Return whether the node has trained parameters in any of its inputs."""
    has_constants = node.op_type in _PARAMETER_OPS and any(name in graph.constants for name in node.input)
    return has_constants and not _decodes_boxes(graph, node)


def last_layers(graph: Graph) -> list[NodeProto]:
    """Return the layers with parameters that feed no other such layer."""
    layers = [node for node in graph.nodes if _has_parameters(graph, node)]
    feeding = ancestors(graph.nodes, (name for node in layers for name in reads(node)))
    upstream = {tuple(node.output) for node in feeding}
    return [node for node in layers if tuple(node.output) not in upstream]


def pointwise_run(graph: Graph, tensor: str, first: NodeProto | None = None) -> list[NodeProto]:
    """The most nodes that together are one function of each value of a tensor, as an activation is.

    They must be its only readers, unless the `first` of them is named.
    """
    nodes, known, found = list[NodeProto](), [tensor], list[NodeProto]()

    def can_join(node: NodeProto) -> bool:
        others = (name for name in node.input if name and name not in known)
        are_scalars = all(name in graph.constants and math.prod(graph.shapes[name]) == 1 for name in others)
        return node.op_type in _POINTWISE and node.output[0] not in known and are_scalars

    readers = [first] if first else graph.consumers[tensor]
    while node := next(filter(can_join, readers), None):
        nodes.append(node)
        inner, known = known[bool(first) :], [*known, node.output[0]]
        readers = [reader for name in known for reader in graph.consumers[name]]
        if all(
            name not in graph.outputs and all(map(nodes.__contains__, graph.consumers[name]))
            for name in inner
        ):
            found = nodes.copy()
    return found


def with_activation(graph: Graph, node: NodeProto) -> NodeProto:
    """Follow the layer through its bias, batch norm and activation, but not a plain sigmoid or softmax."""
    while node.output[0] not in graph.outputs:
        followers = graph.consumers[node.output[0]]
        if len(followers) > 1 and (gated := pointwise_run(graph, node.output[0])):
            node = gated[-1]
        elif len(followers) == 1 and (followers[0].op_type in _FUSED_OPS or _is_bias(graph, followers[0])):
            node = followers[0]
        else:
            break
    return node


def _is_bias(graph: Graph, node: NodeProto) -> bool:
    constants = [graph.shapes[name] for name in node.input if name in graph.constants]
    return node.op_type in ("Add", "Mul") and any(math.prod(s) == max(s, default=1) for s in constants)


def head_nodes(graph: Graph) -> list[NodeProto]:
    return [with_activation(graph, node) for node in last_layers(graph)]


def _activated(graph: Graph, head: NodeProto) -> NodeProto:
    node = _activation_after(graph, head)
    return head if node is None or _feeds_expectation(graph, node) else node


def _is_scaled_distribution(graph: Graph, head: NodeProto) -> bool:
    """Return whether a box head ends in a factor for its level, as DAMO-YOLO's does."""
    node = _activation_after(graph, head)
    return head.op_type == "Mul" and _is_bias(graph, head) and bool(node and _feeds_expectation(graph, node))


def _activation_after(graph: Graph, node: NodeProto) -> NodeProto | None:
    while len(followers := graph.consumers[node.output[0]]) == 1:
        node = followers[0]
        if node.op_type in ("Sigmoid", "Softmax"):
            return node
        if node.op_type not in (*LAYOUT_OPS, "Concat"):
            break
    return None


def _feeds_expectation(graph: Graph, node: NodeProto) -> bool:
    return any(
        graph.weights_of(follower) is not None
        or _decodes_boxes(graph, follower)
        or (_is_bias(graph, follower) and _followed_by(graph, follower) == ["ReduceSum"])
        or (follower.op_type in _GATHERING_OPS and _feeds_expectation(graph, follower))
        for follower in graph.consumers[node.output[0]]
    )


def _followed_by(graph: Graph, node: NodeProto) -> list[str]:
    return [follower.op_type for follower in graph.consumers[node.output[0]]]


def _completed(graph: Graph, ends: list[NodeProto]) -> list[str] | None:
    """Extend the end nodes to cover every path. Return None if that includes a refused node."""
    wanted = {output for node in ends for output in node.output if output}
    while True:
        body = ancestors(graph.nodes, wanted)
        inside = {output for node in body for output in node.output if output}
        tail = [node for node in graph.nodes if inside.isdisjoint(node.output)]
        skips = inside.union(graph.inputs) - wanted
        joining = [node for node in tail if skips.intersection(reads(node))]
        if not joining:
            break
        wanted = (wanted - set(reads(joining[0]))).union(filter(None, joining[0].output))
    if any(support.is_refused(graph, node) for node in body):
        return None
    needed = {name for node in tail for name in reads(node)}.union(graph.outputs)
    return [label(node) for node in body if needed.intersection(node.output)]


def propose_cuts(graph: Graph) -> dict[str, list[str]]:
    """Propose end nodes by name, best first. Each set keeps every learned layer and no refused operator."""
    heads, last = head_nodes(graph), [graph.producers[o] for o in graph.outputs if o in graph.producers]
    candidates = {"heads": heads, "activated": [_activated(graph, head) for head in heads], "outputs": last}
    if any(_is_scaled_distribution(graph, head) for head in heads):  # the Model Zoo ends after the sigmoids
        candidates = {"heads": candidates["activated"], "convs": last_layers(graph), "outputs": last}
    cuts: dict[str, list[str]] = {}
    unavoidable: set[str] = set()
    for name, ends in candidates.items():
        nodes = _completed(graph, ends) if ends else None
        if not nodes or nodes in cuts.values():
            continue
        # A later cut must not add a doubtful node that the first one avoids.
        doubtful = {label(n) for n in cut_at(graph, nodes).body_nodes if support.is_doubtful(graph, n)}
        if not cuts or doubtful <= unavoidable:
            cuts[name], unavoidable = nodes, doubtful
    return cuts
