import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from autotune.model.cuts import propose_cuts
from autotune.model.graph import fold
from autotune.model.onnx_file import read_widened, widen
from autotune.model.runner import Runner
from autotune.search.study.reader import read_study
from tests import graphs
from tests.shared import DATA, needs_data

HALF, FLOAT = TensorProto.FLOAT16, TensorProto.FLOAT
HALVES = np.array([0.1, -65504, 6e-8], np.float16)  # an inexact one, the lowest and a subnormal
X = np.array([1e-4, 1e5, 0], np.float32)  # half precision would lose the first, and overflow on the second


def value(name, kind=HALF):
    return helper.make_tensor_value_info(name, kind, [3])


def model_of(*nodes, weights=(), kind=HALF):
    graph = helper.make_graph(nodes, "half", [value("x", kind)], [value("y", kind)], weights)
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


def constant(name, array=HALVES):
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(array))


def add(output="y"):
    return helper.make_node("Add", ["x", "w"], [output])


def widened_output(model):
    assert widen(model)
    onnx.checker.check_model(model, full_check=True)
    output = Runner(model)({"x": X})["y"]
    assert output.dtype == np.float32
    return output.tolist()


def test_the_declared_types_become_float32():
    model = model_of(helper.make_node("Relu", ["x"], ["inner"]), helper.make_node("Neg", ["inner"], ["y"]))
    model.graph.value_info.append(value("inner"))

    assert widened_output(model) == (-X).tolist()
    assert model.graph.value_info[0].type.tensor_type.elem_type == FLOAT


@pytest.mark.parametrize(
    "weights",
    [numpy_helper.from_array(HALVES, "w"), helper.make_tensor("w", HALF, [3], HALVES)],
    ids=["raw", "listed"],
)
def test_weights_keep_their_values(weights):
    assert widened_output(model_of(add(), weights=[weights])) == (X + HALVES).tolist()


def test_bfloat16_weights_keep_their_values():
    kind, numbers = TensorProto.BFLOAT16, [0.5, -3.0, 2.0**100]
    model = model_of(add(), weights=[helper.make_tensor("w", kind, [3], numbers)], kind=kind)

    assert widened_output(model) == (X + np.float32(numbers)).tolist()


def test_a_constant_node_is_widened():
    assert widened_output(model_of(constant("w"), add())) == (X + HALVES).tolist()


def test_a_cast_to_half_precision_no_longer_rounds():
    casts = helper.make_node("Cast", ["x"], ["a"], to=HALF), helper.make_node("Cast", ["a"], ["y"], to=FLOAT)

    assert widened_output(model_of(*casts, kind=FLOAT)) == X.tolist()


@pytest.mark.parametrize("condition", [True, False])
def test_subgraphs_are_widened(condition):
    with_node = helper.make_graph([constant("w"), add("a")], "then", [], [value("a")])
    with_weights = helper.make_graph(
        [add("b")], "else", [], [value("b")], [numpy_helper.from_array(-HALVES, "w")]
    )
    choice = helper.make_node("If", ["which"], ["y"], then_branch=with_node, else_branch=with_weights)

    output = widened_output(model_of(constant("which", np.array(condition)), choice))

    assert output == (X + HALVES if condition else X - HALVES).tolist()


def test_a_model_without_half_precision_is_left_alone():
    casts = (
        helper.make_node("Cast", ["x"], ["a"], to=TensorProto.INT64),
        helper.make_node("Cast", ["a"], ["y"], to=FLOAT),
    )
    for model in (graphs.yolov8(), model_of(*casts, kind=FLOAT)):
        before = model.SerializeToString()

        assert (widen(model), model.SerializeToString()) == (False, before)


def halved(model):
    for tensor in model.graph.initializer:
        if tensor.data_type == FLOAT:
            tensor.CopyFrom(
                numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float16), tensor.name)
            )
    for each in (*model.graph.input, *model.graph.output):
        each.type.tensor_type.elem_type = HALF
    return model


def test_external_weights_are_widened(tmp_path):
    onnx.save(halved(graphs.classifier()), tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)

    model, was_half = read_widened(tmp_path / "m.onnx")

    assert was_half
    assert HALF not in {tensor.data_type for tensor in model.graph.initializer}


def test_a_half_precision_model_is_searched_in_float32(new_project):
    project = new_project(halved(graphs.classifier()))
    project.write_search(space={"end_nodes": None}, calibration={"data": "photos", "mean": 0, "std": 255})

    ran = project.run()

    assert (ran.code, read_study(project.study).spec.rewrites) == (0, ["half_precision"]), ran.out + ran.err
    assert project.cli("export", project.study, "-o", "winner").code == 0
    assert not widen(onnx.load(project.folder / "winner" / "model.onnx"))


@needs_data
def test_a_real_half_precision_yolo_keeps_its_weights():
    path = DATA / "models" / "yolov5n_fp16.onnx"

    model, was_half = read_widened(path)

    assert was_half
    for ours, stored in zip(model.graph.initializer, onnx.load(path).graph.initializer, strict=True):
        assert ours.data_type != HALF
        np.testing.assert_array_equal(numpy_helper.to_array(ours), numpy_helper.to_array(stored))


@needs_data
def test_a_real_half_precision_yolo_runs():
    graph = fold(read_widened(DATA / "models" / "yolov5n_fp16.onnx")[0])
    [name] = graph.inputs

    outputs = Runner(graph.whole())({name: np.full(graph.shapes[name], 0.5, np.float32)})

    assert {(str(each.dtype), bool(np.isfinite(each).all())) for each in outputs.values()} == {
        ("float32", True)
    }
    assert len(propose_cuts(graph)["heads"]) == 3
