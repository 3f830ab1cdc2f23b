import numpy as np
import onnx
import pytest
from PIL import Image

from autotune.errors import AutotuneError
from autotune.preflight.space.graphs import default_sizes
from autotune.values import Size
from tests import graphs
from tests.shared import DATA, needs_data

UNIT = "{data: photos, mean: 0, std: 255}"
NORMALIZATION = "n = normalization([127, 127, 127], [128, 128, 128])\n"


def test_a_yolo_needs_nothing_but_photos(draft):
    spec, said = draft()
    image = spec.inputs[0]
    assert (image.mean, image.std, image.fit, image.normalized_on_chip) == (
        (0,) * 3,
        (255,) * 3,
        "letterbox",
        True,
    )
    assert "from its Ultralytics metadata" in said
    assert (spec.calibration_count, spec.held_out_count, spec.task.layout.kind) == (32, 8, "yolov8")
    assert list(spec.heads) == ["heads"]
    assert (spec.baseline["resolution"], spec.baseline["end_nodes"]) == ("64x64", "heads")


def test_a_yolo_without_metadata_is_known_by_its_head(draft):
    model = graphs.yolov5()
    del model.metadata_props[:]
    spec, said = draft("nms: off", model=model)
    assert "from its YOLO head" in said
    assert (spec.task.layout.kind, spec.heads) == ("yolov5", {})


def test_the_script_decides_preprocessing_nms_and_the_baseline(draft):
    script = f"{NORMALIZATION}model_optimization_flavor(optimization_level=1)\nperformance_param(fps=77)\n"
    spec, said = draft(script=script)
    assert (spec.inputs[0].mean, spec.script, spec.heads) == ((127,) * 3, script, {})
    assert "from the script's normalization" in said
    assert (spec.baseline["optimization_level"], spec.baseline["fps_target"]) == ("1", "77")
    assert "77" in spec.space["fps_target"]


def test_a_script_without_normalization_leaves_it_to_the_host(draft):
    spec, said = draft(script="# empty\n")
    assert not spec.inputs[0].normalized_on_chip
    assert "the host must normalize" in said


@pytest.mark.parametrize(
    ("calibration", "script", "said"),
    [
        ("photos", None, "preprocessing is unknown"),
        ("{data: photos, std: 255}", None, "both mean and std"),
        ("{data: photos, mean: 0, std: 0}", None, "above 0"),
        ("{data: photos, mean: 0.5, std: 0.5}", None, "Write mean: [127.5] and std: [127.5]"),
        ("{data: photos, mean: 0.5, std: 1}", None, "Write mean: [127.5] and std: [255]"),
        ("{data: photos, mean: 0, std: [1, 2]}", None, "calibration.std: The std [1.0, 2.0] has 2 values"),
        (UNIT, NORMALIZATION, "the script's normalization has"),
    ],
)
def test_doubtful_preprocessing_is_refused(draft, calibration, script, said):
    with pytest.raises(AutotuneError, match=r"search\.yaml:3: ") as raised:
        draft(model=graphs.classifier(), calibration=calibration, script=script)
    assert said in str(raised.value)


@pytest.mark.parametrize(
    ("options", "shape"), [({"channels": 1}, (48, 48, 1)), ({"channels_last": True}, (48, 48, 3))]
)
def test_grey_and_nhwc_classifiers_keep_to_squares(draft, options, shape):
    spec, _ = draft(model=graphs.classifier((48, 48), **options), calibration=UNIT)
    assert (spec.inputs[0].shape, spec.inputs[0].channels_first) == (shape, "channels" in options)
    assert (spec.task.layout.kind, spec.space["resolution"]) == ("vector", ["48x48", "40x40", "32x32"])


def test_colour_statistics_pass_over_a_depth_input(draft, user):
    random = np.random.default_rng(0)
    image, depth = random.integers(0, 256, (20, 32, 32, 3), np.uint8), random.random((20, 1, 32, 32))
    np.savez(user.folder / "both.npz", image=image, depth=depth)
    spec, said = draft(model=graphs.two_inputs(), calibration="{data: both.npz, mean: [1, 2, 3], std: 58}")
    assert [each.mean for each in spec.inputs] == [(1, 2, 3), None]
    assert "input_layer1" in spec.script and "input_layer2" not in spec.script
    assert "'depth' goes to the model as it is" in said
    with pytest.raises(AutotuneError, match="fit no input"):
        draft(calibration="{data: both.npz, mean: [1, 2], std: 58}")


def test_float_arrays_need_no_preprocessing_and_keep_their_size(draft, user):
    np.save(user.folder / "ready.npy", np.random.default_rng(0).normal(size=(20, 3, 32, 32)))
    spec, _ = draft(model=graphs.classifier(), calibration="ready.npy")
    assert (spec.inputs[0].mean, spec.script, spec.space["resolution"]) == (None, "", ["32x32"])
    with pytest.raises(AutotuneError, match=r":4: space\.resolution: .*raw pixels"):
        draft("space: {resolution: 64}", calibration="ready.npy")


def test_a_detector_that_finds_nothing_blames_the_preprocessing(draft):
    dark = "{data: photos, mean: 0, std: 25500}"
    with pytest.raises(AutotuneError, match=r"detects nothing.*preprocessing is the likely cause"):
        draft(calibration=dark)
    assert "detects nothing" in draft("goal: {score_command: echo 1}", calibration=dark)[1]


def test_few_boxes_draw_a_warning(draft, user):
    graphs.write_photos(user.folder / "few", count=5)
    assert "Agreement rests on only" in draft(calibration="few")[1]


def test_the_layout_comes_from_a_photo_with_boxes(draft, user):
    """Like an export with NMS inside, this model gives zeros for a dark photo."""
    net = graphs.Net()
    light = net.op("ReduceMean", net.conv(net.input("images", [1, 3, 32, 32]), 3, 1), keepdims=0)
    lit = net.op("Sign", net.op("ReduceMax", "images", keepdims=0))
    lit = net.op("Add", net.op("Relu", lit), net.op("Mul", light, 0.0))
    model = net.model({"boxes": net.op("Mul", lit, [[[4.0, 4, 20, 20, 0.9, 1]] * 8])})
    (user.folder / "dark").mkdir()
    for index in range(60):
        Image.new("RGB", (32, 32), (index + (150 if index % 3 == 0 else 0),) * 3).save(
            user.folder / "dark" / f"{index}.png"
        )
    spec, _ = draft("space: {end_nodes: boxes}", model=model, calibration="{data: dark, mean: 99, std: 1}")
    assert spec.task.layout.kind == "top_k"


def test_an_unknown_layout_keeps_its_size_unless_the_user_scores_it(draft):
    net = graphs.Net()
    features = graphs.backbone(net, net.input("input", [1, 3, 64, 64]))
    model = net.model({"odd": net.op("Reshape", features, [1, 16, -1])})
    spec, said = draft(model=model, calibration=UNIT)
    assert spec.space["resolution"] == ["64x64"]
    assert "score_command" in said
    assert "48x64" in draft("goal: {score_command: echo 1}", calibration=UNIT)[0].space["resolution"]


def test_default_sizes_keep_the_stride_and_fit_the_photos():
    found = default_sizes(Size(640, 640), 32, 16 / 9)
    assert found[:2] == [Size(640, 640), Size(384, 640)]
    assert all(side % 32 == 0 for size in found for side in size)


def test_sizes_that_may_be_misread_draw_a_warning(draft):
    assert "Did you mean 64x96?" in draft("space: {resolution: 96x64}")[1]
    assert "For one rectangle, write 64x96" in draft("space: {resolution: [64, 96]}")[1]
    assert "rectangle" not in draft("space: {resolution: [64x64, 96]}")[1]


def test_an_export_serves_its_size(draft, user):
    onnx.save(graphs.yolov8((96, 128)), user.folder / "wide.onnx")
    spec, _ = draft("exports: {96 X 128: wide.onnx}")
    assert (list(spec.exports), spec.space["resolution"][-1]) == (["96x128"], "96x128")
    assert "is not tried" in draft("exports: {96x128: wide.onnx}\nspace: {resolution: native}")[1]
    with pytest.raises(AutotuneError, match=r"takes 96x128 \(height x width\), not 128x96"):
        draft("exports: {128x96: wide.onnx}")


def test_a_dynamic_export_takes_the_largest_size_as_its_own(draft):
    model = graphs.classifier()
    for axis in model.graph.input[0].type.tensor_type.shape.dim[2:]:
        axis.dim_param = "side"
    with pytest.raises(AutotuneError, match="--resolution"):
        draft(model=model, calibration=UNIT)
    spec, _ = draft("space: {resolution: [32x32, 48x64]}", calibration=UNIT)
    assert (spec.native, spec.space["resolution"]) == ("48x64", ["32x32", "48x64"])


def test_start_nodes_leave_the_front_to_the_host(draft):
    spec, _ = draft("start_nodes: conv2", model=graphs.classifier(), calibration=UNIT)
    assert (spec.chip_inputs, spec.has_front, spec.script) == (["relu1_output_0"], True, "")


def test_cuts_are_picked_by_name_or_by_nodes(draft):
    assert list(draft("space: {end_nodes: [outputs, heads]}")[0].cuts) == ["outputs", "heads"]
    cuts = "space: {end_nodes: {early: relu1, whole: fc, again: logits}}"
    spec, said = draft(cuts, model=graphs.classifier(), calibration=UNIT)
    assert spec.cuts == {"early": ["relu1"], "whole": ["fc"]}
    assert "early leaves 2 learned layers" in said and "again is the same as whole" in said


def test_knobs_fit_the_data(draft):
    spec, said = draft("space: {optimization_level: [2, 3, 4], max_utilization: 0.9}")
    assert (spec.space["optimization_level"], spec.baseline["max_utilization"]) == (["2"], "0.9")
    assert "level 3 needs 256" in said and "Level 2 fine-tunes on the 32" in said


def test_knobs_fit_the_compiler(draft):
    searched = {knob for knob, labels in draft(preview=True)[0].space.items() if len(labels) > 1}
    assert searched == {"resolution", "end_nodes", "compression_level"}


def test_script_lines_that_cancel_a_knob_draw_a_warning(draft):
    lines = "post_quantization_optimization(finetune, policy=enabled)\n"
    lines += "quantization_param({*}, precision_mode=a16_w16)"
    said = draft(script=NORMALIZATION + lines)[1]
    assert (
        "cancel the searched optimization_level" in said and "cancels the searched compression_level" in said
    )


def test_tflite_is_for_the_dfc_at_its_own_size(draft, user):
    (user.folder / "m.tflite").write_bytes(graphs.tflite_bytes())
    spec, _ = draft(name="m.tflite", calibration=UNIT)
    assert (spec.is_tflite, spec.space["resolution"], spec.inputs[0].channels_first) == (
        True,
        ["32x32"],
        False,
    )
    with pytest.raises(AutotuneError, match="ONNX only"):
        draft(name="m.tflite", calibration=UNIT, preview=True)
    with pytest.raises(AutotuneError, match="Did you mean 'output'"):
        draft("space: {end_nodes: outptu}", name="m.tflite", calibration=UNIT)


@needs_data
@pytest.mark.parametrize(
    ("name", "statistics", "kind"),
    [
        ("yunet_n_dynamic.onnx", "mean: 0, std: 1, channels: bgr", "yunet"),
        ("ultraface-slim-320.onnx", "mean: 127, std: 128", "boxes_and_scores"),
        ("toy_yolo11n_192x256.onnx", "fit: letterbox", "yolov8"),
    ],
)
def test_real_detectors_are_recognized_and_find_faces(draft, user, name, statistics, kind):
    (user.folder / "scenes").mkdir()
    for scene in sorted((DATA / "images").iterdir())[:25]:
        (user.folder / "scenes" / scene.name).symlink_to(scene)
    lines = f"space: {{resolution: {'256x320' if 'dynamic' in name else 'native'}, end_nodes: heads}}"
    spec, _ = draft(lines, name=DATA / "models" / name, calibration=f"{{data: scenes, {statistics}}}")
    assert spec.task.layout.kind == kind
