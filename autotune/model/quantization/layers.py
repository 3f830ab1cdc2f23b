"""A model's layers, how many bits each gets, and which of them that hurts."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from onnx import NodeProto

from autotune.model.cuts import LAYOUT_OPS, Cut, is_learned, pointwise_run, with_activation
from autotune.model.graph import Graph, ancestors, attribute, label, reads

PERCENTILES = (0.01, 99.99)
# The DFC's names for the types. A glob in a script matches these.
_TYPES = {
    **dict.fromkeys((*LAYOUT_OPS, "DepthToSpace", "SpaceToDepth"), "format_conversion"),
    **dict.fromkeys(("AveragePool", "GlobalAveragePool"), "avgpool"),
    **dict.fromkeys(("Slice", "Gather"), "slice"),
    "Add": "ew_add",
    "Sub": "ew_sub",
    "Mul": "ew_mult",
    "ConvTranspose": "deconv",
    "Gemm": "fc",
    "Split": "feature_splitter",
}
FIXED_WIDTH = ("concat", "feature_splitter", "slice")  # cannot change the number of bits
_MOVING = (*FIXED_WIDTH, "format_conversion", "maxpool", "resize", "pad")
# Compute in 16 bits against 8, from one public measurement. A type that it lacks counts as a 1x1 conv.
_COST_OF_KERNEL, _COST_OF_1X1 = 18.0, 6.5
_COSTS = {"dw": 1.1, "ew_mult": 7.0, "ew_add": 2.5, **dict.fromkeys(_MOVING, 2.0)}
_RAISED_BY_THE_ZOO = ("conv", "dw", "ew_add")
EVERY_LAYER, ALL_THAT_CAN_BE_RAISED = "{*}", [f"{{{kind}*}}" for kind in _RAISED_BY_THE_ZOO]
ATTENTION = ("matmul", "softmax")  # 16 bits next to these have crashed the DFC


def is_glob(name: str) -> bool:
    return name.startswith("{") and name.endswith("*}")


@dataclass(frozen=True)
class Precision:
    """A layer is named by one of its ONNX nodes. A glob such as `{conv*}` names every layer of a type."""

    layers_16bit: tuple[str, ...] = ()
    layers_4bit: tuple[str, ...] = ()
    share_4bit: float = 0  # the largest layers fill what the named ones leave of it
    layers_clipped: tuple[str, ...] = ()
    outputs_16bit: tuple[str, ...] = ()  # end nodes
    equalize: bool = False
    correct_bias: bool = False


@dataclass(frozen=True)
class Suspect:
    node: str
    group: list[str]  # all nodes that must change with it, and itself
    error: float  # its share of the error of the task's answers
    cost: float  # the compute that its group adds in 16 bits, as a share of the whole model's
    weights: int


@dataclass(frozen=True)
class Sensitivity:
    layers: list[Suspect] = field(default_factory=list)
    error_left: list[float] = field(
        default_factory=list
    )  # the share that remains with the first 1, 2, ... groups in 16 bits
    total_weights: int = 0

    def least_sensitive(self, share: float) -> list[str]:
        """List the first layers of a ranking for 4 bits that hold this share of all weights."""
        chosen, missing = [], share * self.total_weights
        for layer in self.layers:
            if missing > 0:
                chosen.append(layer.node)
                missing -= layer.weights
        return chosen


@dataclass(frozen=True, eq=False)
class Layer:
    """A node with its fused bias, batch norm and activation."""

    name: str
    type: str
    nodes: list[NodeProto]
    inputs: list[str]
    outputs: list[str]
    weights: str | None  # the learned tensor
    operations: int
    cost_16bit: float

    @property
    def only_moves(self) -> bool:
        return self.type in _MOVING

    @property
    def tensors(self) -> list[str]:
        return [name for node in self.nodes for name in node.output if name]

    @property
    def extra_operations(self) -> float:
        """What 16 bits add."""
        return self.operations * (self.cost_16bit - 1)


@dataclass(eq=False)
class Link:
    """Tensors that have one width, because only layers that move values lie between them."""

    tensors: list[str]
    movers: list[Layer] = field(default_factory=list)
    writers: list[Layer] = field(default_factory=list)
    readers: list[Layer] = field(default_factory=list)


class Network:
    def __init__(self, cut: Cut) -> None:
        self.cut, self.graph = cut, cut.graph
        body = replace(cut.graph, nodes=cut.body_nodes, outputs=cut.ends)
        self.layers: list[Layer] = []  # each after those that it reads
        self.layer_of: dict[str, Layer] = {}  # by the tensors that it computes
        for node in body.nodes:
            if node.output[0] not in self.layer_of:
                self.layers.append(layer := _layer(body, node))
                self.layer_of |= dict.fromkeys(layer.tensors, layer)
        self.link_of = _links(self.layers, cut.starts)
        self.weight_counts = {  # layers may share their weights
            layer.weights: math.prod(body.shapes[layer.weights]) for layer in self.layers if layer.weights
        }

    def named(self, names: Iterable[str]) -> set[Layer]:
        """Find the layers for nodes and globs. A node that runs on the host has none."""
        found: set[Layer] = set()
        for name in names:
            if is_glob(name):
                found.update(layer for layer in self.layers if layer.type.startswith(name[1:-2]))
            elif layer := self.layer_of.get(self.graph.node(name).output[0]):
                found.add(layer)
        return found

    def wide_tensors(self, wide: set[Layer], end_nodes: Iterable[str] = ()) -> set[str]:
        """Find the tensors that have 16 bits when these layers and outputs have."""
        ends = {name for node in end_nodes for name in self.graph.node(node).output}
        found = {name for layer in wide for name in layer.tensors if name not in layer.outputs}
        for link in set(self.link_of.values()):
            if ends.intersection(link.tensors):
                found.update(link.tensors, *(layer.tensors for layer in link.writers))
            elif (
                wide.issuperset(link.writers)
                if len(link.writers) > 1
                else wide & {*link.writers, *link.readers}
            ):
                found.update(link.tensors)
        return found

    def extra_operations(self, wide: set[Layer], tensors: set[str]) -> float:
        """Sum what 16 bits add in these layers, and in those that move these tensors."""
        return sum(
            layer.extra_operations
            for layer in self.layers
            if layer in wide or (layer.only_moves and tensors.intersection(layer.outputs))
        )


def _layer(graph: Graph, first: NodeProto) -> Layer:
    kind, last = _type(graph, first), first
    inputs = [name for name in dict.fromkeys(reads(first)) if name not in graph.constants]
    if len(inputs) == 1 and (nodes := pointwise_run(graph, inputs[0], first)):
        kind = "activation" if len(nodes) > 1 or kind != "normalization" else kind
    else:
        if kind not in _MOVING:
            last = with_activation(graph, first)
            last = (pointwise_run(graph, last.output[0]) or [last])[-1]
        nodes = [first] if last is first else [first, *ancestors(graph.nodes, last.output, first.output)]
    outputs = [
        name
        for node in nodes
        for name in filter(None, node.output)
        if name in graph.outputs or any(reader not in nodes for reader in graph.consumers[name])
    ]
    weights = first.input[1] if is_learned(graph, first) else None
    operations = graph.cost([first])[1] or sum(math.prod(graph.shapes.get(name, ())) for name in outputs)
    has_kernel = first.op_type.startswith("Conv") and math.prod(graph.shapes[first.input[1]][2:]) > 1
    cost = _COSTS.get(kind, _COST_OF_KERNEL if has_kernel else _COST_OF_1X1)
    return Layer(label(first), kind, nodes, inputs, outputs, weights, operations, cost)


def _type(graph: Graph, node: NodeProto) -> str:
    if node.op_type == "Conv":
        return "dw" if attribute(node, "group", 1) > 1 and graph.shapes[node.input[1]][1] == 1 else "conv"
    if node.op_type == "MatMul" and is_learned(graph, node):
        return "conv" if len(graph.shapes[node.output[0]]) > 2 else "fc"
    if node.op_type in ("Add", "Sub", "Mul") and any(name in graph.constants for name in node.input):
        return "normalization"
    return _TYPES.get(node.op_type, node.op_type.lower())


def _links(layers: list[Layer], starts: list[str]) -> dict[str, Link]:
    link_of = {name: Link([name]) for name in starts}
    for layer in layers:
        sources = list(dict.fromkeys(link_of[name] for name in layer.inputs if name in link_of))
        if layer.only_moves:
            link = Link([*layer.outputs], movers=[layer])
            for source in sources:
                link.tensors += source.tensors
                link.movers += source.movers
                link.writers += source.writers
                link.readers += source.readers
        else:
            link = Link([*layer.outputs], writers=[layer])
            for source in sources:
                source.readers.append(layer)
        link_of |= dict.fromkeys(link.tensors, link)
    return link_of


def can_raise(network: Network, layer: Layer) -> bool:
    readers = (reader for name in layer.outputs for reader in network.link_of[name].readers)
    return layer.type in _RAISED_BY_THE_ZOO and not any(reader.type in ATTENTION for reader in readers)


def at_fault(network: Network, layer: Layer) -> Layer | None:
    """Find the layer to raise against the rounding in this one: itself, or else a neighbour."""
    links = [network.link_of[name] for name in layer.outputs]
    near = [layer, *(each for link in links for each in (*link.writers, *link.readers))]
    return next((each for each in near if can_raise(network, each)), None)


def group_of(network: Network, layer: Layer, has_nms: bool) -> list[Layer]:
    """List the layer with all that must be raised with it. The list is empty if that is not legal.

    The DFC changes the width itself at the group's edge, so the neighbours' own neighbours stay out.
    """
    written = [network.link_of[name] for name in layer.outputs]
    group = {layer, *(reader for link in written for reader in link.readers)}
    touched = [
        *layer.inputs,
        *layer.outputs,
        *(name for each in group if each.type == "ew_add" for name in each.outputs),
    ]
    for link in (network.link_of[name] for name in touched if name in network.link_of):
        if _has_fixed_width(link):
            group.update(link.writers, link.readers)
    group.update([each for each in network.layers if _lies_inside(network, each, group)])
    group = {each for each in group if can_raise(network, each)}
    heads = {head for name in network.cut.ends for head in network.link_of[name].writers}
    if has_nms and group & heads:  # HailoRT refuses NMS over heads of mixed widths
        if not all(can_raise(network, head) for head in heads):
            return []
        group |= heads
    return [each for each in network.layers if each in group]


def _has_fixed_width(link: Link) -> bool:
    return any(mover.type in FIXED_WIDTH for mover in link.movers)


def _lies_inside(network: Network, layer: Layer, group: set[Layer]) -> bool:
    before = [
        each for name in layer.inputs if name in network.link_of for each in network.link_of[name].writers
    ]
    after = [each for name in layer.outputs for each in network.link_of[name].readers]
    return bool(before and after) and group.issuperset(before + after)
