"""The quantizer: rounded weights and activations in an ordinary ONNX graph, after equalization."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper, version_converter

from autotune.model import onnx_file
from autotune.model.graph import attribute
from autotune.model.quantization.layers import Layer, Network, Precision
from autotune.model.quantization.ranges import Statistics
from autotune.runtime.tasks.base import Array

_SCALABLE = ("Conv", "BatchNormalization", "Relu", "LeakyRelu", "PRelu")
_MOST_GAIN = 16  # a channel that is quiet in calibration may be louder later
_FIRST_OPSET_WITH_QUANTIZE, _FIRST_OPSET_WITH_ROUND = 10, 11
Bits = dict[str, int]  # by tensor, for weights and activations; one that is absent stays exact


# It passes only activations with f(sx) = s f(x). No source says that the DFC passes others, such as SiLU.


def channel_gains(network: Network, statistics: Statistics) -> dict[str, Array]:
    """Choose a gain for each channel of each tensor that allows it. No channel leaves the tensor's range."""
    gains = {}
    for name, (lows, highs, _) in statistics.channels.items():
        link = network.link_of.get(name)
        if (
            not link
            or link.movers
            or not link.writers
            or name in network.cut.ends
            or name not in statistics.ranges
        ):
            continue
        scalable = all(node.op_type in _SCALABLE for node in link.writers[0].nodes)
        if scalable and link.writers[0].weights and all(map(_is_conv, link.readers)):
            low, high = statistics.ranges[name]
            used = np.maximum(np.array(highs) / max(high, 1e-12), np.array(lows) / min(low, -1e-12))
            room = 1 / used.clip(1 / _MOST_GAIN, 1)
            # A depthwise conv has a scale for each channel, so a gain costs its weights nothing.
            sizes = [_weight_sizes(network, reader) for reader in link.readers if reader.type != "dw"]
            if sizes:
                balanced = np.sqrt(room * np.max(sizes, axis=0))
                room = (balanced / np.max(balanced / room)).clip(1, room) if balanced.any() else room
            gains[name] = room.astype(np.float32)
    return gains


def along_inputs(node: NodeProto, weights: Array, by_channel: Array) -> Array:
    """Arrange a value for each input channel of a conv so that it broadcasts over the weights."""
    groups = int(attribute(node, "group", 1))
    rows = by_channel.reshape(groups, -1).repeat(len(weights) // groups, axis=0)
    return rows.reshape(*rows.shape, *[1] * (weights.ndim - 2))


def _is_conv(layer: Layer) -> bool:
    return bool(layer.weights) and layer.nodes[0].op_type == "Conv"


def _weight_sizes(network: Network, layer: Layer) -> Array:
    """Find each input channel's largest weight, as a share of the largest in that weight's kernel."""
    weights = np.abs(numpy_helper.to_array(network.graph.constants[layer.nodes[0].input[1]]))
    peaks = weights.reshape(*weights.shape[:2], -1).max(axis=2)
    shares = peaks / np.maximum(peaks.max(axis=1, keepdims=True), 1e-12)
    groups = int(attribute(layer.nodes[0], "group", 1))
    return np.asarray(shares.reshape(groups, -1, shares.shape[1]).max(axis=1).ravel())


# It has no fine-tuning or AdaRound, so it does not tell the higher optimization levels apart.


def bits_for(network: Network, statistics: Statistics, precision: Precision) -> Bits:
    wide = network.named(precision.layers_16bit)
    tensors = network.wide_tensors(wide, precision.outputs_16bit)
    bits = {name: 16 if name in tensors else 8 for name in statistics.ranges if name in network.layer_of}
    counts = network.weight_counts
    bits |= dict.fromkeys(counts, 8)
    bits |= {layer.weights: 4 for layer in network.named(precision.layers_4bit) if layer.weights}
    bits |= {layer.weights: 16 for layer in wide if layer.weights}
    missing = precision.share_4bit * sum(counts.values()) - sum(counts[n] for n in counts if bits[n] == 4)
    # A prefix of one order, so that more compression never spares a layer that less had rounded.
    for name in sorted(counts, key=lambda name: -counts[name]):
        if missing > 0 and bits[name] == 8:
            bits[name], missing = 4, missing - counts[name]
    return bits


class Quantizer:
    def __init__(self, network: Network, statistics: Statistics, precision: Precision) -> None:
        self.network, self.statistics, self.precision = network, statistics, precision
        self.bits = bits_for(network, statistics, precision)
        # The gains are applied around each rounding, so every tensor keeps the float model's scale.
        self._gains = channel_gains(network, statistics) if precision.equalize else {}

    @property
    def share_4bit(self) -> float:
        counts = self.network.weight_counts
        return sum(counts[name] for name in counts if self.bits[name] == 4) / (sum(counts.values()) or 1)

    def body(self) -> onnx.ModelProto:
        cut = self.network.cut
        return self.model(self.network.layers, cut.starts, cut.ends, self.bits)

    def model(
        self, layers: Sequence[Layer], inputs: Sequence[str], outputs: Sequence[str], bits: Bits
    ) -> onnx.ModelProto:
        """Build these layers, with the tensors in `bits` rounded."""
        nodes: list[NodeProto] = []
        constants: list[TensorProto] = []
        for layer in layers:
            if layer.weights in bits:
                nodes += [
                    *self._with_rounded_weights(layer, bits[layer.weights], constants),
                    *layer.nodes[1:],
                ]
            else:
                nodes += layer.nodes
        model = self.network.graph.assemble(nodes, inputs, outputs, *constants)
        rounded = {name: bits[name] for layer in layers for name in layer.tensors if name in bits}
        needed = _FIRST_OPSET_WITH_ROUND if 16 in rounded.values() else _FIRST_OPSET_WITH_QUANTIZE
        if rounded and onnx_file.opset(model) < needed:
            model = version_converter.convert_version(model, needed)
        self._round_activations(model.graph, rounded)
        return model

    def _with_rounded_weights(self, layer: Layer, bits: int, constants: list[TensorProto]) -> list[NodeProto]:
        graph, node = self.network.graph, _copy(layer.nodes[0])
        source, result = node.input[0], node.output[0]
        exact = numpy_helper.to_array(graph.constants[node.input[1]])
        gains = along_inputs(node, exact, self._gains[source]) if source in self._gains else np.float32(1)
        weights = (_rounded(node, exact / gains, bits) * gains).astype(exact.dtype)
        node.input[1] = f"{result}?weights"
        constants.append(numpy_helper.from_array(weights, node.input[1]))
        channels = self.statistics.channels.get(source) if self.precision.correct_bias else None
        shift = _mean_shift(node, weights - exact, np.array(channels[2])) if channels else None
        if shift is None:
            return [node]
        node.output[0] = f"{result}?biased"
        constants.append(numpy_helper.from_array(shift.astype(exact.dtype), f"{result}?shift"))
        return [node, helper.make_node("Sub", [node.output[0], f"{result}?shift"], [result])]

    def _round_activations(self, graph: onnx.GraphProto, bits: Bits) -> None:
        nodes = []
        for original in graph.node:
            nodes.append(node := _copy(original))
            for index, name in enumerate(original.output):
                if name not in bits:
                    continue
                node.output[index] = source = f"{name}?exact"
                steps = self._rounding(name, bits[name])
                for number, (op, *values) in enumerate(steps, 1):
                    result = name if number == len(steps) else f"{name}?{number}"
                    grid = [
                        numpy_helper.from_array(v, f"{name}?{number}.{at}") for at, v in enumerate(values)
                    ]
                    graph.initializer.extend(grid)
                    nodes.append(helper.make_node(op, [source, *(tensor.name for tensor in grid)], [result]))
                    source = result
        del graph.node[:]
        graph.node.extend(nodes)

    def _rounding(self, name: str, bits: int) -> list[tuple[Any, ...]]:
        """List the operators that round a tensor, each with its constants."""
        low, high = min(self.statistics.ranges[name][0], 0), max(self.statistics.ranges[name][1], 0)
        step = max(high - low, 1e-9) / (2**bits - 1)
        size, limits = np.array(step, np.float32), [np.array(end, np.float32) for end in (low, high)]
        if bits == 16:
            return [("Clip", *limits), ("Div", size), ("Round",), ("Mul", size)]
        zero = np.array(round(-low / step), np.uint8)
        steps = [("QuantizeLinear", size, zero), ("DequantizeLinear", size, zero)]
        if name not in self._gains:
            return list(steps)
        gains = self._gains[name].reshape(-1, *[1] * (len(self.network.graph.shapes[name]) - 2))
        return [("Mul", gains), *steps, ("Div", gains)]


def _copy(node: NodeProto) -> NodeProto:
    copy = NodeProto()
    copy.CopyFrom(node)
    return copy


def _output_channel_axis(node: NodeProto, weights: Array) -> int:
    if node.op_type == "Conv" or (node.op_type == "Gemm" and attribute(node, "transB", 0)):
        return 0
    return 1 if node.op_type == "ConvTranspose" else weights.ndim - 1


def _rounded(node: NodeProto, weights: Array, bits: int) -> Array:
    channel = _output_channel_axis(node, weights)
    others = tuple(axis for axis in range(weights.ndim) if axis != channel)
    step = np.maximum(np.abs(weights).max(axis=others, keepdims=True), 1e-12) / (2 ** (bits - 1) - 1)
    return np.asarray((weights / step).round() * step, weights.dtype)


def _mean_shift(node: NodeProto, error: Array, means: Array) -> Array | None:
    """Compute what the weights' error adds to each output channel on average, for bias correction."""
    if node.op_type == "Conv" and len(means) == error.shape[1] * attribute(node, "group", 1):
        shift = (error * along_inputs(node, error, means)).reshape(len(error), -1).sum(axis=1)
        return np.asarray(shift.reshape(-1, *[1] * (error.ndim - 2)))
    matrix = error.T if attribute(node, "transB", 0) else error
    if error.ndim == 2 and len(matrix) == len(means) and not attribute(node, "transA", 0):
        return np.asarray(means @ matrix * attribute(node, "alpha", 1.0))
    return None
