import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from autotune.model import support
from autotune.model.cuts import propose_cuts
from autotune.model.graph import fold, label
from autotune.model.resize import at_size
from autotune.model.rewrites.layers import can_avoid_deconv, deconv_warnings, without_deconv
from autotune.model.rewrites.rewriting import rewrite
from autotune.model.runner import Runner
from autotune.values import Size
from tests.graphs import Net
from tests.shared import DATA, needs_data


def around(middle, channels=12, opset=17, size=(8, 8)):
    """A model with `middle` between two convolutions. It gets 12 channels, and gives `channels`."""
    net = Net()
    features = net.conv(net.input("x", [1, 3, *size]), 3, 12, name="first")
    return net.model({"y": net.conv(middle(net, features), channels, 4, name="last")}, opset=opset)


def output(model, size=(8, 8)):
    name = model.graph.input[0].name
    return next(iter(Runner(model)({name: np.random.default_rng(1).random((1, 3, *size))}).values()))


def operators(model):
    return [node.op_type for node in model.graph.node]


def shuffle(groups, pick=None, cells=(8, 8)):
    def middle(net, x):
        moved = net.op("Transpose", net.op("Reshape", x, [12 // groups, groups, -1]), perm=[1, 0, 2])
        if pick is None:
            return net.op("Reshape", moved, [1, 12, *cells], name="end")
        return net.op("Gather", net.op("Reshape", moved, [groups, 1, -1, *cells]), pick, axis=0, name="end")

    return middle


def split_shuffle(net, x):
    moved = net.op("Transpose", net.op("Reshape", x, [6, 2, 8, 8]), perm=[1, 0, 2, 3])
    return net.op("Sub", *net.op("Split", moved, axis=0, outputs=2))


def nan_guard(net, x):
    return net.op("Where", net.op("IsNaN", x), 0.0, x, name="guard")


def finite_guard(net, x):
    return net.op("Where", net.op("Not", net.op("Or", net.op("IsNaN", x), net.op("IsInf", x))), x, 0.0)


def fixed_if(net, x):
    def branch(op):
        return helper.make_graph([helper.make_node(op, [x], ["b"])], op, [], [onnx.ValueInfoProto(name="b")])

    condition = net.op("Equal", net.op("Gather", net.op("Shape", x), 0), 1)
    return net.op("If", condition, then_branch=branch("Tanh"), else_branch=branch("Relu"))


def where(test, *sides):
    def middle(net, x):
        values = {"x": x, "tanh": net.op("Tanh", x), "small": net.op("Mul", 0.1, x)}
        left, right, then, otherwise = (values.get(side, side) for side in sides)
        return net.op("Where", net.op(test, left, right), then, otherwise)

    return middle


MASK = (np.arange(12) % 3 == 0).reshape(1, 12, 1, 1)
REVERSED = np.broadcast_to(np.arange(12)[::-1, None, None], (1, 12, 8, 8))
CASES = [
    ("channel_shuffles", around(shuffle(2, 1), 6)),
    ("channel_shuffles", around(shuffle(3, -1), 4, opset=11)),
    ("channel_shuffles", around(shuffle(2, 0), 6, opset=9)),
    ("channel_shuffles", around(shuffle(3))),
    ("channel_shuffles", around(shuffle(6))),
    ("channel_shuffles", around(split_shuffle, 6)),
    ("channel_shuffles", around(lambda net, x: net.op("GatherElements", x, REVERSED, axis=1))),
    ("nan_guards", around(nan_guard)),
    ("nan_guards", around(finite_guard)),
    ("nan_guards", around(lambda net, x: net.op("Where", net.op("Equal", x, x), x, 0.0))),
    ("fixed_branches", around(fixed_if)),
    ("constant_masks", around(lambda net, x: net.op("Where", MASK, 2.0, x))),
    ("constant_masks", around(lambda net, x: net.op("Where", MASK, x, net.op("Tanh", x)))),
    ("where_activations", around(where("Greater", "x", 0.0, "x", 0.0))),
    ("where_activations", around(where("Less", "x", 0.5, "x", 0.5), opset=10)),
    ("where_activations", around(where("Less", 0.5, "x", "x", 0.5))),
    ("where_activations", around(where("LessOrEqual", "x", 0.0, "small", "x"))),
    ("where_activations", around(where("Greater", "x", "tanh", "x", "tanh"))),
    ("where_activations", around(where("Greater", "x", "tanh", "tanh", "x"))),
    ("top_1", around(lambda net, x: net.op("TopK", x, [1], axis=1, outputs=2)[0], 1)),
    ("top_1", around(lambda net, x: net.op("TopK", x, [1], axis=-3, outputs=2)[0], 1, opset=18)),
]


@pytest.mark.parametrize(("name", "model"), CASES, ids=[name for name, _ in CASES])
def test_a_rewrite_is_exact_and_leaves_nothing_refused(name, model):
    result = rewrite(model, fold(model))

    assert (result.names, result.first_differing()) == ([name], None)
    np.testing.assert_allclose(output(result.model), output(model), atol=1e-5)
    assert support.node_warnings(result.graph, result.graph.nodes) == []
    assert propose_cuts(result.graph)["heads"] == ["last"]
    assert "Identity" not in operators(result.model)


def test_a_rewritten_shuffle_keeps_its_name_and_can_be_resized():
    model, larger = (around(shuffle(2, 1, size), 6, size=size) for size in ((8, 8), (16, 24)))

    graph = rewrite(model, fold(model)).graph

    assert [(label(node), node.op_type) for node in graph.nodes][1] == ("end", "Slice")
    resized = at_size(graph, Size(16, 24)).whole()
    np.testing.assert_allclose(output(resized, (16, 24)), output(larger, (16, 24)), atol=1e-5)


def test_a_dynamic_model_stays_dynamic():
    model = around(nan_guard, size=("height", "width"))

    result = rewrite(model, fold(model, Size(8, 8)))

    assert operators(result.model) == ["Conv", "Conv"]
    np.testing.assert_allclose(output(result.model, (5, 7)), output(model, (5, 7)), atol=1e-5)


def mixes_cells(net, x):
    return net.op("Reshape", net.op("Transpose", net.op("Reshape", x, [12, 64]), perm=[1, 0]), [1, 12, 8, 8])


def guard_in_tail():
    net = Net()
    return net.model(nan_guard(net, net.conv(net.input("x", [1, 3, 8, 8]), 3, 4)))


@pytest.mark.parametrize(
    "model", [around(mixes_cells), around(where("Greater", "x", 0.5, "x", 0.0)), guard_in_tail()]
)
def test_a_model_that_no_rewrite_fits_or_helps_is_left_alone(model):
    result = rewrite(model, fold(model))

    assert (result.model is model, result.names, result.left_out) == (True, [], [])


def test_a_rewrite_that_would_remove_a_named_node_is_left_out():
    model = around(nan_guard)

    result = rewrite(model, fold(model), keep=["guard"])

    assert (result.model is model, "'guard'" in result.left_out[0]) == (True, True)


def quantized(scale):
    """As quantizers write it: the range of the first pair takes the place of a Relu."""
    net = Net()

    def pair(x, step, zero):
        return net.op("DequantizeLinear", net.op("QuantizeLinear", x, step, zero), step, zero)

    def weights(*shape):
        return net.op(
            "DequantizeLinear", (net.weights(*shape) * 50).astype(np.int8), [0.02] * shape[0], axis=0
        )

    x = pair(net.input("x", [1, 3, 8, 8]), 1 / 255, np.uint8(0))
    x = pair(net.op("Conv", x, weights(8, 3, 3, 3), name="first"), scale, np.int8(-128))
    x = net.op("Conv", x, net.op("Transpose", weights(8, 4, 1, 1), perm=[1, 0, 2, 3]), name="last")
    return net.model({"y": pair(x, 0.03, np.int8(0))})


@pytest.mark.parametrize(("scale", "activation"), [(0.02, "Relu"), (6 / 255, "Clip"), (1 / 255, "Clip")])
def test_qdq_pairs_are_stripped_and_the_activation_comes_back(scale, activation):
    model = quantized(scale)

    result = rewrite(model, fold(model))

    assert (result.names, operators(result.model)) == (["qdq"], ["Conv", activation, "Transpose", "Conv"])
    assert {tensor.data_type for tensor in result.model.graph.initializer} == {TensorProto.FLOAT}
    np.testing.assert_allclose(output(result.model), output(model), atol=0.06)


@pytest.mark.parametrize(("scale", "differing"), [(0.02, None), (0.0005, "qdq")])
def test_stripping_is_refused_if_the_ranges_cut_most_values_off(scale, differing):
    model, sample = quantized(scale), {"x": np.random.default_rng(0).random((1, 3, 8, 8))}

    assert rewrite(model, fold(model)).first_differing([sample]) == differing


def deconv(side=2, groups=1, stride=None, bias=True):
    def middle(net, x):
        constants = [net.weights(12, 6 // groups, side, side), *[net.weights(6)] * bias]
        return net.op("ConvTranspose", x, *constants, strides=[stride or side] * 2, group=groups, name="up")

    return around(middle, 6)


@pytest.mark.parametrize("model", [deconv(), deconv(3, groups=2), deconv(4, groups=6, bias=False)])
def test_a_deconvolution_is_replaced_only_on_request(model):
    graph = fold(model)

    repaired = without_deconv(graph)

    assert (rewrite(model, graph).names, can_avoid_deconv(graph)) == ([], True)
    assert "(up)" in deconv_warnings(graph, graph.nodes)[0]
    assert fold(repaired).node("up").op_type == "DepthToSpace"
    np.testing.assert_allclose(output(repaired), output(model), atol=1e-5)


def test_an_overlapping_deconvolution_is_no_suspect():
    assert not can_avoid_deconv(fold(deconv(4, stride=2)))


def test_a_head_like_damo_yolos_ends_as_in_the_model_zoo():
    net, scores, boxes = Net(), [], []
    x = net.input("x", [1, 3, 16, 16])
    for n in range(2):
        x = net.conv(x, 3, 3, stride=2)
        score = net.op("Sigmoid", net.conv(x, 3, 2, name=f"cls{n}"), name=f"sigmoid{n}")
        box = net.op("Mul", net.conv(x, 3, 68, name=f"box{n}"), 1.1, name=f"scale{n}")
        box = net.op("Transpose", net.op("Reshape", box, [1, 4, 17, -1]), perm=[0, 3, 1, 2])
        scores.append(net.op("Reshape", score, [1, 2, -1]))
        boxes.append(net.op("Softmax", box, axis=3))
    distances = net.op("MatMul", net.op("Concat", *boxes, axis=1), np.arange(17.0))

    cuts = propose_cuts(fold(net.model([net.op("Concat", *scores, axis=2), distances])))

    assert cuts["heads"] == ["sigmoid0", "scale0", "sigmoid1", "scale1"]
    assert cuts["convs"] == ["cls0", "box0", "cls1", "box1"]


@pytest.mark.parametrize("matrix_first", [False, True])
def test_the_box_conversion_before_nms_is_not_learned(matrix_first):
    net, corners = Net(), np.array([[1, 0, 1, 0], [0, 1, 0, 1], [-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5]])
    x = net.input("x", [1, 3, 8, 8])
    boxes, scores = (
        net.op("Reshape", net.conv(x, 3, n, name=name), [1, n, -1]) for name, n in (("box", 4), ("cls", 2))
    )
    if matrix_first:
        boxes = net.op("Transpose", net.op("MatMul", corners.T, boxes), perm=[0, 2, 1])
    else:
        boxes = net.op("MatMul", net.op("Transpose", boxes, perm=[0, 2, 1]), corners[None])

    graph = fold(net.model(net.op("NonMaxSuppression", boxes, scores, [10], [0.5])))

    assert propose_cuts(graph)["heads"] == ["box", "cls"]


@needs_data
@pytest.mark.parametrize(
    ("file", "name"),
    [("models/fastestdet.onnx", "channel_shuffles"), ("reports/detr-nan-guards.onnx", "nan_guards")],
)
def test_real_models_get_a_cut_without_warnings(file, name):
    model = onnx.load(DATA / file)

    result = rewrite(model, fold(model))

    assert (result.names, result.first_differing()) == ([name], None)
    assert propose_cuts(result.graph)
    assert support.node_warnings(result.graph, result.graph.nodes) == []
