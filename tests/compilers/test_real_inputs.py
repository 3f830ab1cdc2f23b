"""Models and scripts as users have them, through the stand-in DFC."""

import numpy as np
import onnx
import pytest

from autotune.search.study.reader import read_study
from tests import graphs
from tests.runs.support import PLAIN_PHOTOS

NORMALIZATION = "scale = normalization([0, 0, 0], [255, 255, 255])\n"


@pytest.fixture(scope="module")
def resized(new_project):
    """A new export on an old DFC, with a name that starts with a digit and NMS settings in the command."""
    project, model = new_project(), graphs.yolov8()
    model.ir_version = 10
    onnx.save(model, project.folder / "9conv.onnx")
    (project.folder / "base.alls").write_text(
        f"{NORMALIZATION}nms_postprocess(meta_arch=yolov8, engine=cpu, classes=3, nms_scores_th=0.1, "
        "nms_iou_th=0.6, image_dims=[64, 64])\n"
        "pre_quantization_optimization(dead_layers_removal, policy=disabled)\nset_input_mask_to_softmax()\n"
    )
    project.dfc.configure(version="3.28.0")
    project.write_search(
        model="9conv.onnx", script="base.alls", space={"resolution": "64x96"}, goal={"min_agreement": 0.3}
    )
    ran = project.run()
    assert ran.code == 0, ran.out + ran.err
    return project


def prepared(project):
    return [onnx.load(path) for path in read_study(project.study).files.glob("stages/*/model.onnx")]


def test_image_dims_in_the_command_follow_the_resolution(resized):
    assert "image_dims=[64, 96]" in resized.results()[0].script


def test_thresholds_in_the_command_are_used_for_scoring(resized):
    task = read_study(resized.study).spec.task
    assert (task.least_score, task.iou) == (0.1, 0.6)


def test_snr_is_read_under_the_name_that_the_parser_gave_the_network(resized):
    [result] = resized.results()
    log = read_study(resized.study).files / result.stage("parse").folder / "console.log"
    assert "model net_9conv" in log.read_text()
    assert (len(result.score.snr_by_output), result.score.snr_source) == (6, "noise analysis (statistics)")


def test_a_prepared_model_has_an_ir_version_that_every_dfc_reads(resized):
    assert [model.ir_version for model in prepared(resized)] == [8, 8]


def test_a_resized_model_keeps_the_shapes_of_its_tensors(resized):
    model = max(
        prepared(resized), key=lambda each: each.graph.input[0].type.tensor_type.shape.dim[3].dim_value
    )
    shapes = {each.name: each.type.tensor_type.shape.dim for each in model.graph.value_info}
    assert [side.dim_value for side in shapes["/model.0/conv/Conv_output_0"]] == [1, 3, 32, 48]


@pytest.mark.parametrize(
    ("lines", "shape"),
    [
        (
            "big = resize(resize_shapes=[64, 128])\nrgb = input_conversion(yuv_to_rgb)\n"
            "yuv = input_conversion(input_layer1, nv12_to_hailo_yuv, emulator_support=True)",
            [32, 128, 3],
        ),
        ("yuv, rgb = input_conversion(input_layer1, yuy2_to_rgb, emulator_support=True)", [32, 32, 2]),
        ("rgb = input_conversion(input_layer1, tf_rgbx_to_hailo_rgb, emulator_support=True)", [32, 32, 4]),
    ],
    ids=["nv12", "yuy2", "rgbx"],
)
@pytest.mark.slow
def test_a_packed_input_is_fed_as_the_script_means_it(new_project, lines, shape):
    project = new_project(graphs.classifier())
    (project.folder / "base.alls").write_text(NORMALIZATION + lines)
    project.write_search(script="base.alls", space={"end_nodes": None}, calibration=PLAIN_PHOTOS)

    project.run()

    [result], [call] = project.results(), project.calls("optimize")
    assert (result.status, call["calibration_shape"][1:]) == ("ok", shape)
    assert result.score.agreement > 0.8, result.notes


@pytest.mark.parametrize(
    ("conversion", "fix"),
    [("nv12_to_hailo_yuv", "emulator_support=True"), ("i420_to_hailo_yuv, emulator_support=True", "Remove")],
)
def test_a_conversion_whose_data_is_unknown_is_refused_before_the_search(project, conversion, fix):
    (project.folder / "base.alls").write_text(f"{NORMALIZATION}yuv = input_conversion({conversion})")
    project.write_search(script="base.alls")

    refused = project.run()

    assert (refused.code, fix in refused.err, project.study.exists()) == (2, True, False)


def test_a_row_of_tokens_is_arranged_as_the_parse_states(new_project):
    net = graphs.Net()
    hidden = net.op("Relu", net.op("MatMul", net.input("tokens", [1, 6, 16]), net.weights(16, 12)))
    project = new_project(net.model({"mixed": net.op("MatMul", hidden, net.weights(12, 8))}))
    np.save(project.folder / "tokens.npy", net.random.normal(size=(40, 6, 16)).astype(np.float32))
    project.write_search(space={"end_nodes": None}, calibration="tokens.npy")

    ran = project.run()

    assert ran.code == 0, ran.out + ran.err
    assert project.calls("optimize")[0]["calibration_shape"][1:] == [1, 6, 16]
    assert project.results()[0].score.agreement > 0.95
