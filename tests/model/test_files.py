import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from autotune.errors import AutotuneError
from autotune.model.cuts import propose_cuts
from autotune.model.graph import fold
from autotune.model.onnx_file import read_onnx
from autotune.model.runner import Runner
from autotune.model.tflite import read_tflite
from autotune.values import Size
from tests import graphs
from tests.shared import DATA, needs_data


def logits(model):
    return Runner(model)({"input": np.random.default_rng(0).random((1, 3, 32, 32))})["logits"]


def one_step(shape, kind=TensorProto.FLOAT, op="Abs", metadata=None):
    net = graphs.Net()
    return net.model(net.op(op, net.input("input", shape, kind)), metadata)


def test_external_weights_are_taken_in_and_missed_when_absent(tmp_path):
    path, weights = tmp_path / "model.onnx", tmp_path / "model.data"
    onnx.save(graphs.classifier(), path, save_as_external_data=True, location=weights.name, size_threshold=0)
    whole = fold(read_onnx(path)).whole()
    weights.write_bytes(weights.read_bytes()[:100])
    with pytest.raises(AutotuneError, match="weights in another file"):
        read_onnx(path)
    weights.unlink()
    with pytest.raises(AutotuneError, match=r"weights in another file.*model\.data"):
        read_onnx(path)
    np.testing.assert_array_equal(logits(whole), logits(graphs.classifier()))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("best.pt", b"PK", r"yolo export model=\S*best.pt format=onnx"),
        ("my best.PT", b"PK", r"model='.*my best.PT' format"),
        ("model.hef", b"", "already compiled"),
        ("empty.onnx", b"", "not a whole ONNX model"),
        ("pointer.onnx", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("half.onnx", graphs.classifier().SerializeToString()[:3000], "truncated"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_file_that_is_no_graph_gets_its_fix(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(AutotuneError, match=message):
        read_onnx(tmp_path / name)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("channels_last", [False, True])
def test_size_is_height_by_width_in_any_layout(channels, channels_last):
    graph = fold(graphs.classifier((24, 32), channels=channels, channels_last=channels_last))
    assert graph.size == Size(24, 32)
    assert propose_cuts(graph) == {"heads": ["fc"]}


def test_several_inputs_keep_their_order():
    assert fold(graphs.two_inputs()).inputs == ["image", "depth"]


def test_an_input_that_is_no_image_has_no_size():
    assert fold(one_step(["batch", 40])).size is None


def test_a_dynamic_size_comes_from_the_caller_or_else_the_metadata():
    model = one_step(["batch", 3, "height", "width"], metadata={"imgsz": "[48, 64]"})
    assert fold(model).size == Size(48, 64)
    assert fold(model, Size(32, 96)).size == Size(32, 96)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (one_step([1, 3, "height", "width"]), "--resolution"),
        (one_step([8, 3, 32, 32]), "batch of 8"),
        (one_step([1, 3, 32, 32], op="Shape"), "do not depend on its input"),
        (one_step([1, 3, 32, 32], op="Unheard"), "onnxruntime cannot run.*Unheard"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unusable_graph_is_refused(model, message):
    with pytest.raises(AutotuneError, match=message):
        fold(model)


def test_a_half_precision_input_is_read_as_float32(tmp_path):
    onnx.save(one_step([1, 3, 32, 32], TensorProto.FLOAT16), tmp_path / "half.onnx")
    [declared] = fold(read_onnx(tmp_path / "half.onnx")).whole().graph.input
    assert declared.type.tensor_type.elem_type == TensorProto.FLOAT


def test_weights_that_an_old_export_lists_as_inputs_are_no_inputs():
    model = graphs.classifier()
    model.graph.input.extend(
        helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in model.graph.initializer
    )
    graph = fold(model)
    assert graph.inputs == ["input"]
    np.testing.assert_array_equal(logits(graph.whole()), logits(graphs.classifier()))


def test_nodes_may_be_out_of_order():
    model = graphs.classifier()
    model.graph.node.reverse()
    graph = fold(model)
    assert graph.inputs == ["input"]
    np.testing.assert_array_equal(logits(graph.whole()), logits(graphs.classifier()))


def test_layers_inside_a_function_are_found():
    net = graphs.Net()
    features = graphs.backbone(net, net.input("input", [1, 3, 32, 32]))
    model = net.model(net.op("Sigmoid", net.op("Head", features, net.weights(2, 16, 1, 1), domain="local")))
    conv = helper.make_node("Conv", ["x", "w"], ["y"])
    model.functions.append(
        helper.make_function("local", "Head", ["x", "w"], ["y"], [conv], model.opset_import)
    )
    model.opset_import.append(helper.make_opsetid("local", 1))
    graph = fold(model)
    assert [graph.node(name).op_type for name in propose_cuts(graph)["heads"]] == ["Conv"]


def test_tflite_inputs_and_names_are_read(tmp_path):
    (path := tmp_path / "model.tflite").write_bytes(graphs.tflite_bytes((1, 24, 32, 3)))
    model = read_tflite(path)
    assert (model.inputs, model.outputs) == ({"input": (1, 24, 32, 3)}, ["output"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (graphs.tflite_bytes(quantized=True), "is quantized"),
        (graphs.tflite_bytes()[:100], "not a complete"),
        (b"", "not a complete"),
    ],
    ids=["quantized", "truncated", "empty"],
)
def test_unusable_tflite_is_refused(tmp_path, content, message):
    (path := tmp_path / "model.tflite").write_bytes(content)
    with pytest.raises(AutotuneError, match=message):
        read_tflite(path)


def test_any_damaged_tflite_byte_gives_a_model_or_a_message(tmp_path):
    data, path = graphs.tflite_bytes(), tmp_path / "model.tflite"
    for at in range(len(data)):
        for byte in (b"\0", b"\x7f", b"\xff"):
            path.unlink(missing_ok=True)
            path.write_bytes(data[:at] + byte + data[at + 1 :])
            try:
                assert read_tflite(path).inputs
            except AutotuneError as error:
                assert "model.tflite" in str(error)


@needs_data
def test_a_real_tflite_file_is_read():
    model = read_tflite(DATA / "models" / "ultraface-slim-320.tflite")
    assert list(model.inputs.values()) == [(1, 240, 320, 3)]
    assert set(model.outputs) < set(model.tensors)
