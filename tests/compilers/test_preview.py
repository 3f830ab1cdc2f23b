import numpy as np
import pytest
from onnx import numpy_helper

from autotune.builder.scoring.stage import SnrMeter
from autotune.model.cuts import cut_at, propose_cuts
from autotune.model.graph import fold
from autotune.model.quantization.layers import Network, Precision
from autotune.model.quantization.quantizer import Quantizer
from autotune.model.quantization.ranges import measure
from autotune.model.runner import Runner
from tests import graphs


def quantized(model, share, cut_name="heads"):
    """The quantized body, its 4-bit share, its outputs and their worst SNR."""
    graph, random = fold(model), np.random.default_rng(0)
    cut = cut_at(graph, propose_cuts(graph)[cut_name])
    feeds = [{name: random.random(graph.shapes[name]) for name in graph.inputs} for _ in range(4)]
    quantizer = Quantizer(Network(cut), measure(graph, cut.ends, feeds, 4), Precision(share_4bit=share))
    body, real_share = quantizer.body(), quantizer.share_4bit
    exact, rounded, meter = Runner(cut.body())(feeds[0]), Runner(body, optimize=False)(feeds[0]), SnrMeter()
    for name in exact:
        meter.add(name, exact[name], rounded[name])
    return body, real_share, rounded, min(meter.decibels().values())


@pytest.mark.parametrize("build", [graphs.classifier, graphs.segmenter, graphs.two_inputs])
def test_four_bit_weights_cost_snr(build):
    (_, none, _, eight_bit), (_, every, _, four_bit) = quantized(build(), 0), quantized(build(), 1)
    assert (none, every) == (0, 1)
    assert 30 < eight_bit < 60
    assert 5 < four_bit < eight_bit - 10


def test_the_largest_layers_get_four_bits_first_and_each_channel_its_own_scale():
    body, share, _, _ = quantized(graphs.classifier(), 0.2)
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in body.graph.initializer}
    weights = {node.name: constants[node.input[1]] for node in body.graph.node if node.op_type == "Conv"}
    levels = {name: max(len(np.unique(channel)) for channel in array) for name, array in weights.items()}
    assert levels["conv2"] <= 15 < levels["conv1"]
    assert len(np.unique(weights["conv2"])) > 15
    assert share == pytest.approx(1152 / (216 + 1152 + 160))


def test_scores_that_share_a_tensor_with_pixel_boxes_are_ruined_as_on_the_chip():
    [output] = quantized(graphs.yolov8(), 0, "outputs")[2].values()
    assert len(np.unique(output)) <= 256
    assert len(np.unique(output[0, 4:])) <= 5


def test_an_opset_without_quantize_operators_is_raised():
    net = graphs.Net()
    model = net.model(net.conv(net.input("input", [1, 3, 8, 8]), 3, 4), opset=9)
    assert quantized(model, 0)[3] > 30
