"""Warnings about nodes that the DFC's parser is reported to refuse or to translate wrongly."""

from onnx import NodeProto, TensorProto

from autotune.model import onnx_file
from autotune.model.graph import Graph, attribute, label
from autotune.values import ARCHS_OF_DFC_3

_REFUSED = {
    *("TopK", "GatherElements", "Mod", "Round", "NonMaxSuppression", "NonZero", "If", "Loop", "Scan"),
    "GridSample",
    *("Unique", "Compress"),  # shapes must be static
}
_FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16)
_MOST_NAMED = 4


def is_refused(graph: Graph, node: NodeProto) -> bool:
    followers = {follower.op_type for follower in graph.consumers[node.output[0]]}
    if node.op_type == "Erf":
        return followers != {"Add"}  # inside GELU it is accepted
    if node.op_type == "Where":
        return followers != {"Softmax"}  # an attention mask may be
    return node.op_type in _REFUSED or _joins_batches(graph, node)


def is_silently_dropped(graph: Graph, node: NodeProto) -> bool:
    if node.op_type == "Cast":
        return (
            graph.types.get(node.input[0], TensorProto.FLOAT) in _FLOATS
            and attribute(node, "to") not in _FLOATS
        )
    return bool(node.op_type == "Floor")


def is_doubtful(graph: Graph, node: NodeProto) -> bool:
    """Return whether the node needs a warning, although the parser may accept it."""
    return is_silently_dropped(graph, node) or _moves_batch(node)


def _joins_batches(graph: Graph, node: NodeProto) -> bool:
    if node.op_type not in ("Concat", "Tile") or node.output[0] in graph.variable:
        return False
    before, after = graph.shapes[node.input[0]], graph.shapes[node.output[0]]
    return len(after) > 1 and after[0] != before[0]


def _moves_batch(node: NodeProto) -> bool:
    order = attribute(node, "perm", [1, 0])
    return bool(node.op_type == "Transpose" and order[0] != 0 and len(order) < 5)  # rank 5 is attention


def _named(nodes: list[NodeProto]) -> str:
    more = f" and {len(nodes) - _MOST_NAMED} more" if len(nodes) > _MOST_NAMED else ""
    return ", ".join(label(node) for node in nodes[:_MOST_NAMED]) + more


def node_warnings(graph: Graph, nodes: list[NodeProto]) -> list[str]:
    warnings, groups = [], dict[tuple[str, str], list[NodeProto]]()
    for node in nodes:
        if _joins_batches(graph, node) or _moves_batch(node):
            feeders = [
                label(graph.producers[n]) if n in graph.producers else n
                for n in node.input
                if n not in graph.constants
            ]
            followers = _named(graph.consumers[node.output[0]])
            restart = f", and start the other at {followers}" if followers else ""
            warnings.append(
                f"{node.op_type} {label(node)} works over the batch axis, which the DFC refuses. Split the "
                f"model around it: end one part at {', '.join(dict.fromkeys(feeders))}, do this step on the "
                f"host{restart}."
            )
        elif is_refused(graph, node):
            groups.setdefault((node.op_type, "is refused by the DFC's parser"), []).append(node)
        elif is_silently_dropped(graph, node):
            groups.setdefault(
                (node.op_type, "is dropped silently by the DFC, so the outputs are wrong"), []
            ).append(node)
    listed = [f"{op} {problem} ({_named(found)}). End before it." for (op, problem), found in groups.items()]
    return listed + warnings[: 2 * _MOST_NAMED]


def format_warnings(graph: Graph, arch: str | None = None) -> list[str]:
    """Warn about the opset and IR version. Without `arch`, the range of DFC 3.x applies."""
    warnings, opset = [], onnx_file.opset(graph.origin)
    low, high = (11, 17) if arch is None or arch in ARCHS_OF_DFC_3 else (15, 21)
    if not low <= opset <= high:
        warnings.append(
            f"The model has opset {opset}. DFC 3.x lists 11 to 17 and 5.x lists 15 to 21; others often "
            "parse, but if this one does not, export with opset 17."
        )
    return warnings
