"""Equivalents for a ConvTranspose whose kernel equals its stride, and for a shuffle of channels."""

from collections.abc import Iterable

import numpy as np
import onnx
from onnx import NodeProto, TensorProto

from autotune.model import support
from autotune.model.cuts import LAYOUT_OPS
from autotune.model.graph import Graph, attribute, label
from autotune.model.rewrites.editing import Patch, patched
from autotune.model.runner import Runner
from autotune.runtime.tasks.base import Array

_MOVING_OPS = (*LAYOUT_OPS, "Gather", "GatherElements", "Slice", "Split")
_MOST_SLICES = 4  # that every DFC is said to join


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
        f"ConvTranspose has a kernel equal to its stride ({found[0]}{more}). A few chips get such a layer "
        "wrong. A search with --device notices that, and then tries the repair deconv_as_conv by itself."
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


def as_channel_picks(graph: Graph, node: NodeProto) -> Patch | None:
    """Replace the last node of a shuffle by strided Slices, or by a 1x1 Conv if it would take many."""
    patch = Patch(graph, node)
    for index, result in enumerate(node.output):
        if result not in graph.shapes:
            continue  # nothing reads it
        source = _source(graph, result)
        if source is None or (channels := _channels(graph, source, result)) is None:
            return None
        runs = _runs(channels)
        slices = [[np.array([n]) for n in (run.start, run.stop, 1, run.step)] for run in runs]
        if runs == [range(graph.shapes[source][1])]:
            patch.end("Identity", source, output=index)
        elif len(runs) > _MOST_SLICES or patch.opset < 10:  # before it, Slice had no steps
            weights = np.eye(graph.shapes[source][1], dtype=np.float32)[channels, :, None, None]
            patch.end("Conv", source, weights, output=index, kernel_shape=[1, 1])
        elif len(runs) == 1:
            patch.end("Slice", source, *slices[0], output=index)
        else:
            patch.end("Concat", *(patch.add("Slice", source, *each) for each in slices), output=index, axis=1)
    return patch if patch.nodes else None


def _source(graph: Graph, result: str) -> str | None:
    """Return the nearest map of the same size, if its values only move, and in a way that the DFC refuses."""
    shape, tensor, is_refused = graph.shapes[result], result, False
    if len(shape) != 4 or shape[0] != 1 or graph.types.get(result, TensorProto.FLOAT) != TensorProto.FLOAT:
        return None
    while (node := graph.producers.get(tensor)) and node.op_type in _MOVING_OPS:
        if tensor in graph.variable or any(name and name not in graph.constants for name in node.input[1:]):
            break
        tensor = node.input[0]
        before = graph.shapes[tensor]
        is_refused |= before[:1] != (1,) or support.is_refused(graph, node)
        if before[:1] == (1,) and before[2:] == shape[2:]:
            return tensor if is_refused else None
    return None


def _channels(graph: Graph, source: str, result: str) -> list[int] | None:
    """Follow numbered values through the nodes. Return None unless whole channels move."""
    run = Runner(graph.between([source], [result]), optimize=False, light=True)
    shape = graph.shapes[source]
    cell = np.arange(shape[2] * shape[3]).reshape(shape[2:])
    cells, channels = (
        run({source: np.broadcast_to(numbers, shape)})[result][0]
        for numbers in (cell, np.arange(shape[1])[:, None, None])
    )
    firsts: Array = channels[:, :1, :1]
    return (
        firsts.ravel().astype(int).tolist() if (cells == cell).all() and (channels == firsts).all() else None
    )


def _runs(channels: list[int]) -> list[range]:
    """Split the channels into runs that rise in equal steps."""
    runs: list[range] = []
    for channel in channels:
        last = runs[-1] if runs else range(0)
        if last and channel > last[-1] and (len(last) == 1 or channel - last[-1] == last.step):
            runs[-1] = range(last.start, channel + 1, channel - last[-1])
        else:
            runs.append(range(channel, channel + 1))
    return runs
