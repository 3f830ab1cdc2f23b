"""The quantizer and the ranking, on tiny graphs with a planted fault."""

import numpy as np
import pytest

from autotune.model.cuts import cut_at, propose_cuts
from autotune.model.graph import fold, label
from autotune.model.quantization.layers import Network, Precision, can_raise, group_of
from autotune.model.quantization.probe import ErrorProbe, rank_for_4_bits, rank_for_16_bits
from autotune.model.quantization.quantizer import Quantizer
from autotune.model.quantization.ranges import measure
from autotune.model.runner import Runner
from autotune.runtime.tasks.base import Layout, TaskSpec
from autotune.runtime.tasks.registry import recognize_layout
from tests import graphs


class Case:
    def __init__(self, model, cut=None, clipped=()):
        graph, random = fold(model), np.random.default_rng(0)
        ends = propose_cuts(graph)[cut] if cut else [label(graph.producers[name]) for name in graph.outputs]
        self.graph, self.network = graph, Network(cut_at(graph, ends))
        self.samples = [{name: random.random(graph.shapes[name]) for name in graph.inputs} for _ in range(8)]
        self.statistics = measure(graph, self.network.cut.ends, self.samples, 8, layers_clipped=clipped)

    def quantizer(self, **fields):
        return Quantizer(self.network, self.statistics, Precision(**fields))

    def errors(self, **fields):
        exact = Runner(self.network.cut.body())
        rounded = Runner(self.quantizer(**fields).body(), optimize=False)
        [name] = exact.outputs
        return np.concatenate([rounded(sample)[name] - exact(sample)[name] for sample in self.samples])

    def noise(self, **fields):
        return np.mean(self.errors(**fields) ** 2)

    def probed(self, layout=None, **fields):
        task = TaskSpec(layout or Layout("unknown", tuple(self.graph.outputs)), 0.01, 0.6)
        quantizer = self.quantizer(**fields)
        return quantizer, ErrorProbe(quantizer, task, self.graph.size, self.samples)

    def group(self, name, has_nms=False):
        [layer] = self.network.named([name])
        return [each.name for each in group_of(self.network, layer, has_nms)]


def silu(net, source):
    return net.op("Mul", source, net.op("Sigmoid", source))


def relu(net, source):
    return net.op("Relu", source)


def with_loud_channel(activation, opset=17):
    """One channel of `bad` is 300 times too large, and the depthwise conv behind it scales it back."""
    net, loud = graphs.Net(), np.array([300.0, *[1] * 7]).reshape(8, 1, 1, 1)
    x = net.input("input", [1, 8, 12, 12])
    for index in range(10):
        if index == 6:
            x = activation(net, net.op("Conv", x, np.abs(net.weights(8, 8, 1, 1)) * loud, name="bad"))
            x = net.op("Conv", x, net.weights(8, 1, 3, 3) / loud, group=8, pads=[1] * 4, name="dw")
        x = activation(net, net.conv(x, 8, 8, 1, name=f"conv{index}"))
    return net.model(net.conv(x, 8, 4, 1, name="head"), opset=opset)


def with_block():
    net = graphs.Net()
    stem = silu(net, net.conv(net.input("input", [1, 3, 8, 8]), 3, 8, name="stem"))
    left, right = net.op("Split", silu(net, net.conv(stem, 8, 8, 1, name="cv1")), axis=1, outputs=2)
    inner = silu(net, net.conv(silu(net, net.conv(right, 4, 4, name="m1")), 4, 4, name="m2"))
    joined = net.op("Concat", left, right, net.op("Add", right, inner, name="add"), axis=1)
    x = silu(net, net.conv(silu(net, net.conv(joined, 12, 8, 1, name="cv2")), 8, 8, name="neck"))
    other = silu(net, net.conv(x, 8, 8, name="branch"))
    return net.model([net.conv(x, 8, 4, 1, name="head1"), net.conv(other, 8, 4, 1, name="head2")])


@pytest.mark.parametrize("opset", [9, 11, 18])
def test_the_planted_layer_is_ranked_first_and_its_group_cures_the_model(opset):
    case = Case(with_loud_channel(silu, opset))
    ranking = rank_for_16_bits(*case.probed(), has_nms=False)
    worst = ranking.layers[0]

    assert (worst.node, worst.group, worst.weights) == ("bad", ["bad", "dw"], 64)
    assert worst.error > 0.8
    assert ranking.error_left[0] < 0.1
    assert len(ranking.error_left) == len(ranking.layers)
    assert case.noise(layers_16bit=worst.group) < case.noise() / 10
    total = sum(layer.operations for layer in case.network.layers)
    assert worst.cost == pytest.approx(2 * 144 * (64 * 5.5 + 72 * 0.1) / total)


def test_a_layer_that_has_16_bits_is_no_longer_blamed():
    probed = Case(with_loud_channel(silu)).probed(layers_16bit=["bad", "dw"])
    assert "bad" not in [layer.node for layer in rank_for_16_bits(*probed, has_nms=False).layers]


def test_8_bit_weights_are_blamed_too():
    net = graphs.Net()
    x = net.conv(net.input("input", [1, 8, 12, 12]), 8, 8, 1)
    weights = net.weights(8, 9, 1, 1)
    weights[:, 8] = 200  # for a channel that is always zero
    padded = net.op("Pad", x, np.array([0, 0, 0, 0, 0, 1, 0, 0]))
    case = Case(net.model(net.conv(net.op("Conv", padded, weights, name="coarse"), 8, 4, 1)))
    assert rank_for_16_bits(*case.probed(), has_nms=False).layers[0].node == "coarse"


def test_equalization_passes_relu_but_not_silu():
    case = Case(with_loud_channel(relu))
    assert case.noise(equalize=True) < case.noise() / 10
    case = Case(with_loud_channel(silu))
    assert case.noise(equalize=True) > case.noise() / 2


@pytest.mark.parametrize("op", ["Conv", "MatMul", "Gemm"])
def test_bias_correction_removes_the_mean_error(op):
    net = graphs.Net()
    x = net.input("input", [1, 64, 4, 4] if op == "Conv" else [1, 64])
    weights = {"Conv": (8, 32, 1, 1), "MatMul": (64, 8), "Gemm": (8, 64)}[op]
    options = {"Conv": {"group": 2}, "MatMul": {}, "Gemm": {"transB": 1}}[op]
    case = Case(net.model(net.op(op, x, net.weights(*weights), **options)))

    def bias(**fields):
        return np.abs(case.errors(share_4bit=1, **fields).swapaxes(0, 1).reshape(8, -1).mean(axis=1)).mean()

    assert bias(correct_bias=True) < bias() / 5


def test_clipping_takes_the_percentiles_of_only_the_named_layer():
    net = graphs.Net()
    first = net.conv(net.input("input", [1, 3, 32, 32]), 3, 8, name="first")
    second = net.conv(first, 8, 8)
    plain, clipped = (Case(net.model([first, second]), clipped=names) for names in ((), ["first"]))
    values = [Runner(plain.graph.whole())(sample)[first] for sample in plain.samples]

    assert clipped.statistics.ranges[first] == pytest.approx(np.percentile(values, [0.01, 99.99]), rel=0.02)
    assert clipped.statistics.ranges[first][1] < plain.statistics.ranges[first][1]
    assert clipped.statistics.ranges[second] == pytest.approx(plain.statistics.ranges[second])


def test_groups_follow_splits_concats_and_nms():
    case = Case(with_block())
    assert case.group("stem") == ["stem", "cv1"]
    assert case.group("m1") == case.group("m2") == ["cv1", "m1", "m2", "add", "cv2"]
    assert case.group("head1") == ["head1"]
    assert case.group("branch", has_nms=True) == ["branch", "head1", "head2"]


def test_a_concat_has_16_bits_only_if_all_that_write_to_it_have():
    case = Case(with_block())
    [joined] = next(iter(case.network.named(["cv2"]))).inputs
    assert case.quantizer(layers_16bit=["cv2"]).bits[joined] == 8
    assert case.quantizer(layers_16bit=["cv1", "{ew_add*}"]).bits[joined] == 16


def test_nothing_just_before_a_softmax_is_raised():
    net = graphs.Net()
    x = net.conv(net.conv(net.input("input", [1, 3, 8, 8]), 3, 4, name="early"), 4, 4, name="query")
    case = Case(net.model(net.conv(net.op("Softmax", net.op("Transpose", x, perm=[0, 1, 3, 2])), 4, 4)))
    assert not can_raise(case.network, *case.network.named(["query"]))
    assert case.group("early") == ["early"]


def test_16_bit_outputs_round_the_output_finely():
    case = Case(with_loud_channel(relu))
    coarse, fine = (
        Runner(case.quantizer(outputs_16bit=ends).body(), optimize=False) for ends in ([], ["head"])
    )
    assert len(np.unique(*coarse(case.samples[0]).values())) <= 256
    assert len(np.unique(*fine(case.samples[0]).values())) > 256


def test_4_bits_go_first_to_the_layer_that_hardly_counts():
    net = graphs.Net()
    x = net.input("input", [1, 8, 8, 8])
    faint = net.op("Mul", net.conv(x, 8, 8, 1, name="faint"), 0.001)
    depthwise = net.op("Conv", x, net.weights(8, 1, 1, 1), group=8)
    case = Case(net.model(net.op("Add", faint, net.conv(depthwise, 8, 8, name="large"))))
    ranking = rank_for_4_bits(*case.probed())

    assert [layer.node for layer in ranking.layers] == ["faint", "large"]
    assert [ranking.least_sensitive(share) for share in (0, 0.05, 1)] == [[], ["faint"], ["faint", "large"]]
    assert case.quantizer(layers_4bit=["faint"]).share_4bit == pytest.approx(64 / (64 + 8 + 576))


@pytest.mark.parametrize("build", [graphs.yolov8, graphs.classifier, graphs.segmenter, graphs.two_inputs])
def test_the_probe_sees_rounding_through_every_task(build):
    case = Case(build(), "heads")
    shape = case.graph.shapes[case.graph.inputs[0]]
    layout = recognize_layout(Runner(case.graph.whole())(case.samples[0]), (*shape[2:], shape[1]), {})
    quantizer, probe = case.probed(layout)

    assert probe.error({}) < probe.error(quantizer.bits) / 1000
    assert probe.error(quantizer.bits) < probe.error(case.quantizer(share_4bit=1).bits)


def test_a_sequence_between_layers_can_be_probed():
    net = graphs.Net()
    parts = net.op("SplitToSequence", net.conv(net.input("input", [1, 3, 8, 8]), 3, 4), np.array(2), axis=1)
    quantizer, probe = Case(net.model(net.conv(net.op("SequenceAt", parts, np.array(1)), 2, 4))).probed()
    assert 0 < probe.error(quantizer.bits) < 0.01
