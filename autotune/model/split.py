"""Planning a split: which nodes run on the chip, and in which part."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from onnx import NodeProto, TensorProto

from autotune.model import support
from autotune.model.cuts import LAYOUT_OPS, cut_at, head_nodes, propose_cuts
from autotune.model.graph import WEIGHTED_OPS, Graph, ancestors, attribute, label, reads
from autotune.model.parts import Part, steps_of

SPLIT = "split"  # its name among the choices of end_nodes
# Each HEF costs a transfer and a switch, so a part needs this share of the model's operations.
_LEAST_SHARE = 0.01
# The parser takes reshapes and tokens only in fixed patterns, so such a part must be worth the risk.
_LEAST_SHARE_IF_DOUBTFUL = 0.25
_BROADCASTING = ("Add", "Sub", "Mul", "Div", "Pow", "Min", "Max", "Sum", "Mean", "PRelu", "MatMul")
_AXIS_0_BY_DEFAULT = ("Gather", "Split")

Nodes = list[NodeProto]


def propose(
    graph: Graph, start_nodes: Sequence[str] = ()
) -> tuple[dict[str, list[str]], dict[str, list[Part]]]:
    """Propose end nodes by name, best first, and the parts of the choice that is a split."""
    cuts = propose_cuts(graph)
    body = cut_at(graph, next(iter(cuts.values()))).body_nodes if cuts else []
    has_batch = any(_batch(graph, node.input[0]) > 1 for node in body if node.op_type == "Conv")
    if cuts and not has_batch and not any(support.is_doubtful(graph, node) for node in body):
        return cuts, {}
    starts = [name for node in start_nodes if node not in graph.inputs for name in graph.node(node).input]
    parts = plan_split(graph, map(label, ancestors(graph.nodes, starts)))
    if not parts:
        return cuts, {}
    split, cuts = {SPLIT: end_nodes_of(parts)}, {} if has_batch else cuts
    is_wrong = any(support.is_silently_dropped(graph, node) for node in body)
    return split | cuts if is_wrong else cuts | split, {SPLIT: parts}


def end_nodes_of(parts: Iterable[Part]) -> list[str]:
    return [node for part in parts for node in part.end_nodes]


def plan_split(graph: Graph, on_host: Iterable[str] = ()) -> list[Part]:
    """Return the parts in order, or none if nothing is worth a HEF. `on_host` names more host nodes."""
    network = _labels(ancestors(graph.nodes, (node.output[0] for node in head_nodes(graph))))
    host = {label(graph.node(name)) for name in on_host}
    host |= _labels(node for node in graph.nodes if label(node) not in network or _needs_host(graph, node))
    total = graph.cost(graph.nodes)[1]
    while True:
        host |= _labels(_batch_movers(graph, host))
        groups = _groups(graph, host)
        moved = [node for nodes in groups for node in _better_on_host(graph, nodes)]
        moved = moved or [node for nodes in groups if _is_sliver(graph, nodes, total) for node in nodes]
        if not moved:
            return [_as_part(graph, nodes) for nodes in groups]
        host |= _labels(moved)


def describe(graph: Graph, parts: Sequence[Part]) -> tuple[str, str | None]:
    """Say how the model is split, and warn if the host keeps most of the work."""
    steps, words = steps_of(graph, parts), []
    for step in steps:
        if step.on_chip:
            words.append("a HEF" + f" that runs {step.repeats} times a frame" * (step.repeats > 1))
        else:
            operators = list(dict.fromkeys(node.op_type for node in step.nodes))
            words.append(f"a host step ({', '.join(operators[:3])}{' and more' * (len(operators) > 3)})")
    on_host = graph.cost(node for step in steps if not step.on_chip for node in step.nodes)[1]
    share = on_host / (graph.cost(graph.nodes)[1] or 1)
    warning = f"{share:.0%} of the model's operations stay on the host, so the chip will not help much."
    return f"The split runs {', then '.join(words)}.", warning if share > 0.5 else None


def _labels(nodes: Iterable[NodeProto]) -> set[str]:
    return set(map(label, nodes))


def _batch(graph: Graph, tensor: str) -> int:
    return next(iter(graph.shapes.get(tensor, ())), 1)


def _sources(graph: Graph, node: NodeProto) -> list[str]:
    return [name for name in reads(node) if name in graph.producers or name in graph.inputs]


def _tensors(graph: Graph, node: NodeProto) -> list[str]:
    return [*_sources(graph, node), *(name for name in node.output if name in graph.shapes)]


def _needs_host(graph: Graph, node: NodeProto) -> bool:
    is_variable = not graph.variable.isdisjoint(node.output)
    return is_variable or support.is_refused(graph, node) or support.is_doubtful(graph, node)


def _batch_movers(graph: Graph, host: set[str]) -> Nodes:
    """Find the nodes that make, mix or end a batch.

    Attention also puts its heads on the first axis. Those tensors never meet a convolution or the host, and
    are left to the parser.
    """
    seeds = (node for node in graph.nodes if label(node) in host or node.op_type.startswith("Conv"))
    waiting = [*graph.inputs, *(name for node in seeds for name in _tensors(graph, node))]
    seen, found = set[str](), []
    while waiting:
        if (tensor := waiting.pop()) in seen or _batch(graph, tensor) == 1:
            continue
        seen.add(tensor)
        for node in filter(None, [graph.producers.get(tensor), *graph.consumers[tensor]]):
            waiting += _tensors(graph, node)
            found += [] if _keeps_slices_apart(graph, node) else [node]
    return found


def _keeps_slices_apart(graph: Graph, node: NodeProto) -> bool:
    tensors = _tensors(graph, node)
    if len({_batch(graph, name) for name in tensors}) > 1 or not set(tensors) <= graph.shapes.keys():
        return False
    rank = len(graph.shapes[tensors[-1]])
    if node.op_type in (*_BROADCASTING, "Concat"):
        constants = [graph.shapes[name] for name in node.input if name in graph.constants]
        is_weight = graph.weights_of(node) is not None and len(constants[0]) == 2
        if any(len(graph.shapes[name]) != rank for name in tensors) or (
            not is_weight and any(len(shape) == rank and shape[0] > 1 for shape in constants)
        ):
            return False
    axis = attribute(node, "axis", 0 if node.op_type in _AXIS_0_BY_DEFAULT else 1)
    return int(axis) not in (0, -rank) and node.op_type not in ("Einsum", "CumSum", "LSTM", "GRU", "RNN")


def _groups(graph: Graph, host: set[str]) -> list[Nodes]:
    """Put each node in the earliest part that can have its inputs, which gives the fewest parts."""
    keys: dict[str, tuple[int, int]] = {}  # by node: the visits to the host before it, and its batch
    groups = defaultdict(list)
    for node in graph.nodes:
        on_host, sources = label(node) in host, _sources(graph, node)
        before = [label(graph.producers[name]) for name in sources if name in graph.producers]
        visits = max((keys[name][0] + (on_host and name not in host) for name in before), default=0)
        inherited = (keys[name][1] for name in before if name not in host)
        keys[label(node)] = visits, next(inherited, _batch(graph, sources[0]))
        if not on_host:
            groups[keys[label(node)]].append(node)
    return [groups[key] for key in sorted(groups)]


def _ports(graph: Graph, nodes: Nodes) -> tuple[list[str], list[str]]:
    """Return the tensors that enter these nodes, and those that leave them."""
    own, made = _labels(nodes), [name for node in nodes for name in node.output if name]
    read = dict.fromkeys(name for node in nodes for name in _sources(graph, node))
    leaving = [name for name in made if name in graph.outputs or not _labels(graph.consumers[name]) <= own]
    return [name for name in read if name not in made], leaving


def _can_travel(graph: Graph, tensor: str) -> bool:
    is_float = graph.types.get(tensor, TensorProto.FLOAT) == TensorProto.FLOAT
    return 2 <= len(graph.shapes.get(tensor, ())) <= 4 and (is_float or tensor in graph.inputs)


def _better_on_host(graph: Graph, nodes: Nodes) -> Iterator[NodeProto]:
    """Yield the nodes at a part's edge that only rearrange values, or that would add to the traffic."""
    entering, leaving = _ports(graph, nodes)
    stuck = {name for name in (*entering, *leaving) if not _can_travel(graph, name)}
    yield from (node for node in nodes if stuck.intersection(_tensors(graph, node)))
    layers = [node for node in nodes if node.op_type in WEIGHTED_OPS]
    feeding = _labels(ancestors(nodes, (node.output[0] for node in layers)))
    fed, from_host = set[str](), set(entering) - set(graph.inputs)
    for node in nodes:
        sources = _sources(graph, node)
        if node.op_type in WEIGHTED_OPS or fed.intersection(sources):
            fed.update(node.output)
        elif from_host.intersection(sources):
            from_host.update(node.output)
        is_last = label(node) not in feeding
        if node.op_type in LAYOUT_OPS and node.op_type != "Identity":
            if is_last or node.output[0] in from_host:
                yield node
        elif is_last and node.output[0] in leaving:
            before, after = (_values(graph, names) for names in (sources, node.output))
            if after > before or node.output[0] not in fed:
                yield node


def _values(graph: Graph, tensors: Iterable[str]) -> int:
    return sum(math.prod(graph.shapes.get(name, ())) for name in tensors)


def _is_sliver(graph: Graph, nodes: Nodes, total: int) -> bool:
    reshapes = sum(node.op_type in LAYOUT_OPS for node in nodes)
    is_reshaping = reshapes > sum(graph.weights_of(node) is not None for node in nodes)
    is_plain = not is_reshaping and any(node.op_type.startswith("Conv") for node in nodes)
    return graph.cost(nodes)[1] <= total * (_LEAST_SHARE if is_plain else _LEAST_SHARE_IF_DOUBTFUL)


def _as_part(graph: Graph, nodes: Nodes) -> Part:
    def names(tensors: list[str]) -> list[str]:
        found = (label(graph.producers[name]) if name in graph.producers else name for name in tensors)
        return list(dict.fromkeys(found))

    return Part(*map(names, _ports(graph, nodes)))
