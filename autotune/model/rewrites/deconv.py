"""A ConvTranspose whose kernel equals its stride. One user found it wrong on a chip, and right emulated."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import onnx
from onnx import NodeProto

from autotune.model.graph import Graph, attribute, label
from autotune.model.rewrites.editing import Patch, patched


def _block(graph: Graph, node: NodeProto) -> int | None:
    """Return the side of the square that each cell becomes, if those squares tile the output."""
    if node.op_type != "ConvTranspose" or not graph.constants.keys() >= set(filter(None, node.input[1:])):
        return None
    kernel, before, after = (graph.shapes[name][2:] for name in (node.input[1], node.input[0], *node.output))
    side = kernel[0]
    tiles = kernel == (side, side) == tuple(attribute(node, "strides", [1, 1]))
    is_plain = not attribute(node, "pads", [0]).any() and attribute(node, "dilations", [1]).max() == 1
    return side if side > 1 and tiles and is_plain and after == tuple(side * n for n in before) else None


def can_avoid_deconv(graph: Graph) -> bool:
    return any(_block(graph, node) for node in graph.nodes)


def deconv_warnings(graph: Graph, nodes: Iterable[NodeProto]) -> list[str]:
    found = [label(node) for node in nodes if _block(graph, node)]
    if not found:
        return []
    more = f" and {len(found) - 1} more" * (len(found) > 1)
    return [
        f"ConvTranspose has a kernel equal to its stride ({found[0]}{more}). One user reports that such a "
        "layer is right in the emulator and wrong on the chip; most are fine. If your chip's outputs are "
        "wrong, the repair deconv_as_conv replaces it by an equal 1x1 Conv with DepthToSpace."
    ]


def without_deconv(graph: Graph) -> onnx.ModelProto:
    """Return the graph's model with a 1x1 Conv and DepthToSpace in place of each such layer."""
    blocks = ((node, _block(graph, node)) for node in graph.nodes)
    return patched(graph.origin, [_as_conv(graph, node, side) for node, side in blocks if side])


def _as_conv(graph: Graph, node: NodeProto, side: int) -> Patch:
    kernel, *bias = (value for name in node.input[1:] if (value := graph.value(name)) is not None)
    groups, patch = int(attribute(node, "group", 1)), Patch(graph, node)
    grouped = kernel.reshape(groups, -1, *kernel.shape[1:])
    # DepthToSpace reads its channels as row, column, output channel.
    weights = np.einsum("gioyx,gh->yxgohi", grouped, np.eye(groups, dtype=kernel.dtype))
    constants = [weights.reshape(-1, len(kernel), 1, 1), *(np.tile(each, side * side) for each in bias)]
    cells = patch.add("Conv", node.input[0], *constants, kernel_shape=[1, 1])
    return patch.end("DepthToSpace", cells, blocksize=side)
