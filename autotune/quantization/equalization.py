"""Cross-layer equalization: a conv scales its small channels up, and the convs that read them scale back.

It passes only activations with f(sx) = s f(x). No source says that the DFC passes others, such as SiLU.
"""

from __future__ import annotations

import numpy as np
from onnx import NodeProto, numpy_helper

from autotune.model.graph import attribute
from autotune.quantization.layers import Layer, Network
from autotune.quantization.ranges import Statistics
from autotune.tasks.base import Array

_SCALABLE = ("Conv", "BatchNormalization", "Relu", "LeakyRelu", "PRelu")
_MOST_GAIN = 16  # a channel that is quiet in calibration may be louder later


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
