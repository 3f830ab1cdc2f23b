"""What a network asks of a chip: its size, and its kind, as far as that bears on its speed."""

from collections.abc import Sequence
from dataclasses import dataclass

from onnx import NodeProto

from autotune.model.graph import Graph

_BINNED_BOX = (64, 68)  # channels of a box map with DFL
_FEW_CONVOLUTIONS = 3  # a transformer has them only to cut its patches
_MANY_GATES = 3
_SHARE_DEPTHWISE = 0.2


@dataclass(frozen=True)
class Workload:
    kind: str
    parameters: float
    operations: float
    inputs: float  # values a frame


def kind_of(graph: Graph, nodes: Sequence[NodeProto], ends: Sequence[str], *, has_attention: bool) -> str:
    """One of the kinds in zoo_fps.csv."""
    maps = [shape for end in ends if len(shape := graph.shapes.get(end, ())) == 4]
    is_detector = len({shape[2:] for shape in maps}) > 1
    convolutions = [node for node in nodes if node.op_type == "Conv"]
    if has_attention:
        is_pure = len(convolutions) <= _FEW_CONVOLUTIONS
        return "detector_with_attention" if is_detector else "transformer" if is_pure else "hybrid"
    if is_detector and sum(shape[1] in _BINNED_BOX for shape in maps) > 1:
        return "detector_with_bins"
    if sum(node.op_type in ("GlobalAveragePool", "ReduceMean") for node in nodes) >= _MANY_GATES:
        return "gated"
    depthwise = [node for node in convolutions if graph.shapes.get(node.input[1], ())[1:2] == (1,)]
    if len(depthwise) > max(1, _SHARE_DEPTHWISE * len(convolutions)):
        return "depthwise"
    return "detector" if is_detector else "plain"
