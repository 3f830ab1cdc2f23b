"""The ranges stage: what the calibration samples show of each tensor that a chip would store."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from autotune.model import onnx_file
from autotune.model.cuts import LAYOUT_OPS, Cut, head_nodes
from autotune.model.graph import WEIGHTED_OPS, Graph, ancestors
from autotune.model.quantization.layers import PERCENTILES, Network
from autotune.model.runner import Runner
from autotune.runtime.tasks.base import Array, Tensors
from autotune.threads import mapped

CALIBRATION_SAMPLES = 64  # as many as the DFC's statistics use by default
_RANGES, _CHANNELS = "ranges.json", "channels.json"
_FIRST_OPSET_WITH_AXES_INPUT = 18


@dataclass(frozen=True)
class Statistics:
    ranges: dict[str, list[float]]  # each stored tensor's least and greatest value
    # For each input of a weighted layer, three rows: its channels' least, greatest and mean values.
    channels: dict[str, list[list[float]]] = field(default_factory=dict)

    @classmethod
    def read(cls) -> Statistics:
        paths = (Path(name) for name in (_RANGES, _CHANNELS))
        return cls(*(json.loads(path.read_text()) for path in paths))

    def write(self) -> None:
        Path(_RANGES).write_text(json.dumps(self.ranges))
        Path(_CHANNELS).write_text(json.dumps(self.channels))


def measure(
    graph: Graph,
    cut_ends: Iterable[str],
    samples: Iterable[Tensors],
    count: int,
    layers_clipped: Sequence[str] = (),
) -> Statistics:
    """Measure `count` samples. One pass serves every cut and every choice of bits."""
    stored, axes = _stored_tensors(graph, cut_ends), _channel_axes(graph)
    tails = {
        name: _Tails(math.prod(graph.shapes[name]) * count)
        for name in _clipped(graph, layers_clipped, stored)
    }
    wanted = {name: ("Min", "Max", "Mean") if name in axes else ("Min", "Max") for name in (*stored, *axes)}
    constants: list[TensorProto] = []
    taps = [_tap(graph, name, op, axes.get(name), constants) for name, ops in wanted.items() for op in ops]
    results = [*(tap.output[0] for tap in taps), *tails]
    run = Runner(graph.assemble([*graph.nodes, *taps], graph.inputs, results, *constants), for_stream=True)
    seen = []
    for values in mapped(run, samples):
        for name, tail in tails.items():
            tail.add(values.pop(name))
        seen.append(values)
    rows = {
        name: [
            getattr(np.nan_to_num([each[f"{name}?{op}"] for each in seen]), op.lower())(axis=0) for op in ops
        ]
        for name, ops in wanted.items()
    }
    ranges = {name: [float(rows[name][0].min()), float(rows[name][1].max())] for name in stored}
    ranges |= {name: tail.limits for name, tail in tails.items()}
    return Statistics(ranges, {name: np.array(rows[name]).tolist() for name in axes})


def _stored_tensors(graph: Graph, cut_ends: Iterable[str]) -> list[str]:
    """What a chip would hold in 8 bits: tensors between layers, not before a fused activation."""
    heads, cut_ends = [node.output[0] for node in head_nodes(graph)], list(cut_ends)
    network = {node.output[0] for node in ancestors(graph.nodes, heads)}
    names = [*heads, *cut_ends]
    whole = Network(Cut(graph, graph.inputs, graph.outputs))
    activations = {name for layer in whole.layers if layer.type == "activation" for name in layer.tensors}
    for node in graph.nodes:
        if node.op_type in (*WEIGHTED_OPS, "Add", "Softmax") and node.output[0] not in activations:
            names += node.input
        if node.output[0] not in network and node.op_type not in LAYOUT_OPS:
            names += node.output
    floats = {
        name for name in graph.producers if graph.types.get(name, TensorProto.FLOAT) == TensorProto.FLOAT
    }
    inside = {name for layer in whole.layers for name in layer.tensors if name not in layer.outputs}
    usable = floats.intersection(graph.shapes) - graph.variable - (inside - {*heads, *cut_ends})
    return [name for name in dict.fromkeys(names) if name in usable]


def _channel_axes(graph: Graph) -> dict[str, int]:
    weighted = (node for node in graph.nodes if graph.weights_of(node) is not None)
    sources = {node.input[0]: node.op_type for node in weighted if node.input[0] not in graph.variable}
    return {
        name: 1 if op.startswith("Conv") else len(graph.shapes[name]) - 1
        for name, op in sources.items()
        if len(graph.shapes[name]) > 1
    }


def _tap(graph: Graph, name: str, op: str, kept: int | None, constants: list[TensorProto]) -> NodeProto:
    """Build the node that reduces all axes but `kept`."""
    tap = helper.make_node(f"Reduce{op}", [name], [f"{name}?{op}"], keepdims=0)
    axes = [axis for axis in range(len(graph.shapes[name])) if axis != kept]
    if kept is not None and onnx_file.opset(graph.origin) < _FIRST_OPSET_WITH_AXES_INPUT:
        tap.attribute.append(helper.make_attribute("axes", axes))
    elif kept is not None:
        constants.append(numpy_helper.from_array(np.array(axes, np.int64), f"{name}?{op}?axes"))
        tap.input.append(constants[-1].name)
    return tap


def _clipped(graph: Graph, layers: Sequence[str], stored: list[str]) -> list[str]:
    """Find the stored tensors that hold only values of these layers, also behind a concat or a pool."""
    if not layers:
        return []
    network = Network(Cut(graph, graph.inputs, graph.outputs))
    named, found = network.named(layers), set[str]()
    for layer in network.layers:
        if layer in named or (layer.only_moves and found.issuperset(layer.inputs)):
            found.update(layer.tensors)
    return [name for name in stored if name in found]


class _Tails:
    """The values beyond the percentiles, which is all that must be kept to find them."""

    def __init__(self, count: int) -> None:
        self._kept = int(count * PERCENTILES[0] / 100) + 1
        self._values: Array = np.empty(0, np.float32)

    def add(self, values: Array) -> None:
        self._values = np.sort(np.concatenate([self._values, np.nan_to_num(values).ravel()]))
        if len(self._values) > 2 * self._kept:
            self._values = np.concatenate([self._values[: self._kept], self._values[-self._kept :]])

    @property
    def limits(self) -> list[float]:
        return [float(self._values[self._kept - 1]), float(self._values[-self._kept])]
