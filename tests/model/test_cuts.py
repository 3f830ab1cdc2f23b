import json

import numpy as np
import pytest
from onnx import TensorProto

from autotune.errors import AutotuneError
from autotune.model import support
from autotune.model.cuts import cut_at, is_learned, propose_cuts
from autotune.model.graph import fold, label
from autotune.model.heads import recognize_head
from autotune.model.onnx_file import read_onnx
from autotune.model.parts import Division, run_steps
from autotune.model.runner import Runner
from autotune.runtime.tasks.base import sigmoid
from autotune.values import Size
from tests import graphs
from tests.shared import DATA, needs_data

EXPECTED_FILE = DATA / "graphs" / "expected.json"
EXPECTED = json.loads(EXPECTED_FILE.read_text()) if EXPECTED_FILE.exists() else {}
BUILDERS = [graphs.yolov8, graphs.yolov5, graphs.classifier, graphs.segmenter, graphs.two_inputs]
V8_HEADS = {f"/model.22/cv{kind}.{level}/cv{kind}.{level}.2/Conv" for kind in (2, 3) for level in range(3)}


def started():
    net = graphs.Net()
    return net, graphs.backbone(net, net.input("input", [1, 3, 32, 32]))


def assert_parts_make_the_whole(cut):
    random = np.random.default_rng(0)
    tensors = {name: random.random(cut.graph.shapes[name]) for name in cut.graph.inputs}
    wanted = Runner(cut.graph.whole())(tensors)
    starts = [
        node.name for node in cut.body_nodes if set(node.input) & set(cut.starts) - set(cut.graph.inputs)
    ]
    ends = [cut.graph.producers[end].name for end in cut.ends]
    tensors = run_steps(Division(starts, ends, []).steps(cut.graph), tensors)
    for name, value in wanted.items():
        np.testing.assert_allclose(tensors[name], value, rtol=1e-3, atol=1e-3)


@needs_data
@pytest.mark.parametrize("name", EXPECTED)
def test_real_graphs_are_cut_at_the_expected_nodes(name):
    expected = EXPECTED[name]
    graph = fold(read_onnx(DATA / "graphs" / name), Size(*expected["input_shape"][2:]))
    proposed = list(propose_cuts(graph).values())
    assert {n: list(graph.shapes[graph.node(n).output[0]]) for n in proposed[0]} == expected["output_shapes"]
    assert set(proposed[0]) == set(expected["end_nodes"])
    for cut in (cut_at(graph, nodes) for nodes in proposed):
        assert support.node_warnings(graph, cut.body_nodes) == []
        assert not {"TopK", "GatherElements", "Mod"} & {node.op_type for node in cut.body_nodes}
        assert all("dfl" in label(node) for node in cut.tail_nodes if node.op_type in ("Conv", "Gemm"))
    head = recognize_head(cut_at(graph, proposed[0]))
    if name.startswith("yolo") and not any(kind in name for kind in ("v10", "seg", "cls")):
        assert (head.meta_arch, head.classes, head.regression_length) == ("yolov8", 80, 16)
        assert [branch.stride for branch in head.branches] == [8, 16, 32]
    else:
        assert head is None


@pytest.mark.parametrize("build", BUILDERS)
def test_every_proposed_cut_is_complete_and_keeps_the_learned_layers(build):
    graph = fold(build())
    proposed = propose_cuts(graph)
    assert next(iter(proposed)) == "heads"
    for cut in (cut_at(graph, nodes) for nodes in proposed.values()):
        assert not any(is_learned(graph, node) for node in cut.tail_nodes)
        assert_parts_make_the_whole(cut)


def test_cuts_come_from_structure_and_not_from_names():
    model = graphs.yolov8()
    assert set(propose_cuts(fold(model))["heads"]) == V8_HEADS
    for node in model.graph.node:
        node.name = ""
    assert set(propose_cuts(fold(model))["heads"]) == {f"{name}_output_0" for name in V8_HEADS}


@pytest.mark.parametrize(
    "layer",
    [
        lambda net, x: net.op("MatMul", net.weights(4, 16), x, name="last"),
        lambda net, x: net.op("Einsum", x, net.weights(4, 16), equation="bcn,dc->bdn", name="last"),
        lambda net, x: net.op("LayerNormalization", x, net.weights(64), name="last"),
        lambda net, x: net.op(
            "RNN", x, net.weights(1, 4, 64), net.weights(1, 4, 4), hidden_size=4, name="last"
        ),
    ],
    ids=["weights-first", "einsum", "layer-norm", "recurrent"],
)
def test_other_kinds_of_learned_layer_stay_on_the_chip(layer):
    net, features = started()
    graph = fold(net.model(net.op("Tanh", layer(net, net.op("Reshape", features, [1, 16, 64])))))
    assert propose_cuts(graph)["heads"] == ["last"]


def test_a_skip_connection_is_joined_on_the_chip():
    net = graphs.Net()
    image = net.input("input", [1, 3, 8, 8])
    graph = fold(net.model(net.op("Round", net.op("Add", image, net.conv(image, 3, 3), name="join"))))
    assert propose_cuts(graph) == {"heads": ["join"]}


@pytest.mark.parametrize("op", ["Round", "Floor", "Erf", "NonZero"])
def test_no_cut_takes_in_a_troublesome_last_step(op):
    net, features = started()
    assert propose_cuts(fold(net.model(net.op(op, features)))) == {"heads": ["relu2"]}


def test_nothing_is_proposed_when_a_refused_operator_lies_between_layers():
    net, features = started()
    assert propose_cuts(fold(net.model(net.conv(net.op("Round", features), 16, 2)))) == {}


def test_a_user_may_cut_early_and_start_late():
    graph = fold(graphs.classifier())
    cut = cut_at(graph, ["relu2_output_0"], ["conv2"])
    assert list(map(label, cut.body_nodes)) == ["conv2", "relu2"]
    assert graph.cost(cut.body_nodes) == (16 * 8 * 9 + 16, 2 * 16 * 8 * 9 * 64)
    assert_parts_make_the_whole(cut)
    assert all(Division([start], ["fc"], []).steps(graph)[0].on_chip for start in ("conv1", "input"))


@pytest.mark.parametrize(
    ("build", "ends", "starts", "message"),
    [
        (graphs.classifier, ["conv22"], None, "no node 'conv22'. Did you mean 'conv2'"),
        (graphs.classifier, ["fc"], ["relu_1"], "no node 'relu_1'. Did you mean 'relu1'"),
        (graphs.classifier, ["conv1"], ["conv2"], "'conv2' leads to no end node"),
        (graphs.classifier, ["relu1"], ["conv2"], "'conv2' leads to no end node"),
        (graphs.two_inputs, ["fc"], ["image"], "leave out a path"),
        (graphs.yolov8, sorted(V8_HEADS)[1:], None, "not a complete cut.*cv2.0.2/Conv"),
    ],
)
def test_a_wrong_cut_is_refused_with_its_cause(build, ends, starts, message):
    with pytest.raises(AutotuneError, match=message):
        cut_at(fold(build()), ends, starts)


def test_the_tail_undoes_a_sigmoid_without_changing_the_graph():
    graph = fold(graphs.yolov8())
    cut, shapes = cut_at(graph, sorted(V8_HEADS)), dict(graph.shapes)
    raw = {end: np.random.default_rng(0).normal(size=shapes[end]) for end in cut.ends}
    activated = {f"{end}.sigmoid": sigmoid(raw[end]) for end in cut.ends[3:]}
    found = Runner(cut.tail(cut.ends[3:]))({end: raw[end] for end in cut.ends[:3]} | activated)
    np.testing.assert_allclose(found["output0"], Runner(cut.tail())(raw)["output0"], atol=1e-4)
    assert graph.shapes == shapes


@pytest.mark.parametrize(
    ("step", "warning"),
    [
        (lambda net, x: net.op("Round", x, name="odd"), "Round is refused by the DFC's parser (odd)"),
        (lambda net, x: net.op("Floor", x, name="odd"), "Floor is dropped silently"),
        (lambda net, x: net.op("Cast", x, to=TensorProto.INT32), "Cast is dropped silently"),
        (
            lambda net, x: net.op("Concat", x, x, axis=0),
            "end one part at relu2, do this step on the host, and start the other at next.",
        ),
        (
            lambda net, x: net.op("Transpose", x, perm=[1, 0, 2, 3], name="odd"),
            "odd works over the batch axis",
        ),
    ],
)
def test_troublesome_operators_get_one_warning(step, warning):
    net, features = started()
    graph = fold(net.model(net.op("Abs", step(net, features), name="next")))
    [found] = support.node_warnings(graph, graph.nodes)
    assert warning in found


def test_gelu_gets_no_warning():
    net, features = started()
    gate = net.op("Add", net.op("Erf", net.op("Div", features, 2**0.5)), 1.0)
    graph = fold(net.model(net.op("Mul", features, gate)))
    assert support.node_warnings(graph, graph.nodes) == []


def test_a_harmless_cast_gets_no_warning():
    net, features = started()
    graph = fold(net.model(net.op("Cast", features, to=TensorProto.FLOAT)))
    assert support.node_warnings(graph, graph.nodes) == []


def test_the_opset_is_checked_for_the_chip_and_the_ir_version_is_lowered():
    net, features = started()
    model = net.model(features, opset=13)
    assert support.format_warnings(fold(model), "hailo8l") == []
    model.ir_version = 11
    [opset] = support.format_warnings(fold(model), "hailo10h")
    assert "opset 13" in opset
    assert fold(model).whole().ir_version == 10
