"""What a search says at its start about labels, wrappers, NMS and arrays."""

import json

import numpy as np
import pytest
from onnx import helper, numpy_helper
from pydantic import TypeAdapter

from autotune.builder.config.flags import Flags
from autotune.builder.config.loader import load_search
from autotune.builder.scoring.samples import Stacker
from autotune.errors import AutotuneError
from autotune.model.heads import Branch
from autotune.preflight.inspection import inspect_file
from autotune.runtime.tasks.base import TaskSpec
from autotune.runtime.tasks.registry import recognize_layout, task_for
from autotune.values import Size
from tests import graphs, labelled, undecoded
from tests.shared import DATA, needs_data

CORNERS = np.array([[1, 0, 1, 0], [0, 1, 0, 1], [-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5]])


def wrapped(kind):
    model, net = graphs.yolov8(), graphs.Net()
    net.inputs, net.nodes, net.constants = (
        list(getattr(model.graph, part)) for part in ("input", "node", "initializer")
    )
    boxes, scores = net.op("Split", net.op("Transpose", "output0", perm=[0, 2, 1]), [4, 3], axis=2, outputs=2)
    best, number = (
        net.op("ReduceMax", scores, axes=[2]),
        net.op("Cast", net.op("ArgMax", scores, axis=2), to=1),
    )
    corners = net.op("MatMul", boxes, CORNERS)
    outputs = {
        "best class": [boxes, best, number],
        "one table": [net.op("Concat", corners, best, number, axis=2)],
        "extra axis": [net.op("Unsqueeze", net.op("Mul", corners, 1 / 64), [2]), scores],
        "scaled": [net.op("Concat", net.op("Mul", boxes, 2.5), scores, axis=2)],
    }
    return net.model(outputs[kind], {"stride": "32", "names": "{0: 'a', 1: 'b', 2: 'c'}"})


@pytest.mark.parametrize("kind", ["best class", "one table", "extra axis", "scaled"])
def test_a_wrapped_detector_is_judged_at_its_table(draft, kind):
    spec, _ = draft(model=wrapped(kind))
    assert (spec.task.layout.kind, spec.rewrites, list(spec.heads)) == ("yolov8", ["wrapper"], ["heads"])
    assert not draft("outputs: {layout: unknown}")[0].rewrites


def test_a_class_that_the_model_lacks_is_refused(draft, user):
    labelled.write_set(user.folder / "set", names=["bird", "class1", "class0", "unused"])
    with pytest.raises(AutotuneError, match="'bird', which is not among"):
        draft(calibration="set/data.yaml")
    (user.folder / "set/data.yaml").unlink()
    (user.folder / "set/labels/val/0.txt").write_text("15 .5 .5 .2 .2")
    with pytest.raises(AutotuneError, match="class 15, but the model has only classes 0 to 2"):
        draft("validation: set/images/val")


@pytest.mark.parametrize("is_named", [True, False])
def test_a_model_of_one_class_takes_all_labels(draft, user, is_named):
    labelled.write_set(user.folder / "set", names=["a", "b", "c"])
    model = graphs.yolov8(classes=1)
    helper.set_model_props(model, {"names": "{0: 'item'}"} if is_named else {})
    spec, said = draft(model=model, calibration="set/data.yaml")
    assert spec.accuracy.basis == "labels" and "single_cls" in said and "`yolo val`" in said


def with_constants(model, change):
    for tensor in model.graph.initializer:
        tensor.CopyFrom(numpy_helper.from_array(change(numpy_helper.to_array(tensor)), tensor.name))
    return model


def test_a_search_without_nms_says_so_first(draft):
    assert "no NMS" not in draft()[1]
    said = draft(script="norm = normalization([0, 0, 0], [255, 255, 255])\n")[1]
    assert said.startswith("The HEF will have no NMS") and said.count("no NMS") == 1
    rounded = with_constants(
        graphs.yolov8(), lambda a: (a / 0.118).round() * 0.118 if a.shape == (1, 16, 1, 1) else a
    )
    assert draft(model=rounded)[1].startswith(
        "The HEF will have no NMS, since the weights of the model's DFL"
    )


def test_anchors_are_whole_numbers_unless_a_study_stored_floats(draft):
    anchors = [[3.27, 12, 16, 18, 24, 22], [30, 30, 40, 40, 50, 50], [60, 60, 70, 70, 80, 80]]
    spec, said = draft(
        f"outputs: {{anchors: {anchors}}}",
        model=undecoded.yolov5_heads(),
        calibration="{data: photos, mean: 0, std: 255}",
    )
    stored = type(spec).model_validate_json(spec.model_dump_json())
    assert json.dumps(stored.heads["heads"].branches[0].anchors["w"]) == "[3, 16, 24]" and "by 8%" in said
    old = TypeAdapter(Branch).validate_json('{"stride": 8, "nodes": {}, "anchors": {"w": [10.0]}}')
    assert json.dumps(old.anchors) == '{"w": [10.0]}'


def test_a_model_with_integer_layers_is_refused(draft, user):
    from onnxruntime.quantization import QuantType, quantize_dynamic

    quantize_dynamic(user.folder / "model.onnx", user.folder / "int8.onnx", weight_type=QuantType.QUInt8)
    with pytest.raises(AutotuneError, match=r"ConvInteger.*float original"):
        draft(name="int8.onnx")
    with pytest.raises(AutotuneError, match="float original"):
        inspect_file(user.folder / "int8.onnx")


def test_the_range_of_float_arrays_is_stated(draft, user):
    np.save(user.folder / "ready.npy", np.random.default_rng(0).random((20, 3, 32, 32)))
    said = draft(model=graphs.classifier(), calibration="ready.npy")[1]
    assert "values from 0 to 1" in said and "calibration.mean and calibration.std" in said


def test_raw_pixels_need_no_normalization_and_yolox_gets_a_letterbox(draft):
    script = "model_optimization_flavor(optimization_level=0)\n"
    spec, said = draft(
        model=undecoded.yolox(), calibration="{data: photos, mean: 0, std: 255}", script=script
    )
    assert spec.inputs[0].fit == "letterbox" and "host must normalize" in said
    said = draft(model=graphs.classifier(), calibration="{data: photos, mean: 0, std: 1}", script=script)[1]
    assert "host must normalize" not in said and "only the default" in said


def test_two_resolutions_in_a_flag_are_a_list(user):
    flags = Flags(arch="hailo8", calib=user.folder / "photos", resolution="640,320")
    search, origin = load_search(user.folder / "model.onnx", flags)
    assert (search.space.resolution, origin.doubts) == (["640x640", "320x320"], [])


@pytest.mark.parametrize("shape", [(68, 18), (18, 1, 68), (1, 18, 68)])
def test_a_text_reader_must_give_the_same_text(shape):
    random, axis = np.random.default_rng(0), shape.index(68)
    texts = [random.normal(size=(18, 68)) + 8 * np.eye(68)[random.integers(68, size=18)] for _ in range(10)]
    misread = [text.copy() for text in texts]
    for text in misread[:2]:
        text[0, text[0].argmin()] = text[0].max() + 0.1
    floats, variant = (
        [{"y": (t if axis else t.T).reshape(shape)} for t in each] for each in (texts, misread)
    )
    task = task_for(TaskSpec(recognize_layout(floats[0], (24, 94, 3), {}), 0, 0))
    answers = ([task.decode(one, None, (0, 0, 1, 1)) for one in each] for each in (variant, floats))
    assert task.score(*answers) == {"agreement": 0.8}
    assert not recognize_layout({"y": 9 * random.normal(size=shape)}, (24, 94, 3), {}).class_axes


def test_score_command_gets_samples_along_the_first_axis(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Stacker() as stacker:
        list(stacker.passing([{"bare": np.zeros((68, 18)), "usual": np.zeros((1, 5))}] * 3))
        stacker.save(tmp_path / "a.npz", {})
    assert [array.shape for array in np.load("a.npz").values()] == [(3, 68, 18), (3, 5)]


def test_raw_pose_heads_in_one_output_for_each_stride():
    random, outputs = np.random.default_rng(0), {}
    for cells in (16, 8, 4):
        outputs[f"head{cells}"] = maps = random.normal(size=(1, 80, cells, cells))
        maps[:, 64] -= 6
    for names in ({}, {"names": "{0: 'face'}"}):
        layout = recognize_layout(outputs, (128, 128, 3), {"task": "pose", "kpt_shape": "[5, 3]"} | names)
        assert (layout.task, layout.classes, layout.bins, layout.keypoints) == ("pose", 1, 16, 5)
    found = task_for(TaskSpec(layout, 0.001, 0.7)).decode(outputs, Size(128, 128), (0, 0, 128, 128))
    assert found.parts["keypoints"].shape[1:] == (5, 3)


@needs_data
def test_the_reported_models():
    facts = inspect_file(DATA / "cases/tflite-table-outputs.tflite")
    assert sorted(facts["end_nodes"][0]) == ["boxes_16", "boxes_8", "scores_16", "scores_8"]
    assert inspect_file(DATA / "cases/layout-best-class.onnx")["task"] == "detection"
