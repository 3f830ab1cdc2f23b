import json

import numpy as np
import onnx
import pytest

from tests import graphs

NORMALIZATION = "n = normalization([0, 0, 0], [255, 255, 255])\n"


def check(project, script, **entries):
    (project.folder / "base.alls").write_text(script)
    return project.cli("check", project.write_search(script="base.alls", **entries), "--preview")


@pytest.mark.parametrize(
    ("script", "code", "said"),
    [
        (
            "n = normalization([0.5, 0.5, 0.5], [0.2, 0.2, 0.2])",
            1,
            "normalization([127.5, 127.5, 127.5], [51, 51, 51])",
        ),
        (NORMALIZATION + NORMALIZATION.replace("n =", "m ="), 1, "normalized twice"),
        (NORMALIZATION + "change_output_activation(conv4, sigmod)", 0, "Did you mean 'sigmoid'"),
        (NORMALIZATION + "quantization_param(conv4, precision_mode=a16w16)", 0, "Did you mean 'a16_w16'"),
    ],
)
def test_slips_that_would_spoil_every_trial_are_named(project, script, code, said):
    result = check(project, script)

    assert result.code == code
    assert said in result.out


def test_an_nms_file_for_other_classes_is_fitted_to_the_head(project):
    decoders = [
        {"name": f"decoder{n}", "stride": stride, "reg_layer": f"conv{n}", "cls_layer": f"conv{n + 1}"}
        for stride, n in ((8, 3), (16, 7), (32, 11))
    ]
    nms = {"classes": 80, "image_dims": [64, 64], "bbox_decoders": decoders}
    (project.folder / "coco.json").write_text(json.dumps(nms))

    result = check(project, NORMALIZATION + 'nms_postprocess("coco.json", meta_arch=yolov8, engine=cpu)')

    assert "have classes 80, but the model's head has 3. The model's value is used" in result.out


def test_an_export_of_another_model_is_refused(project):
    onnx.save(graphs.yolov8((96, 96), classes=1), project.folder / "other.onnx")

    result = check(project, NORMALIZATION, exports={"96x96": "other.onnx"})

    assert (result.code, "another number of weights" in result.out) == (1, True)


@pytest.mark.parametrize(("channels", "code"), [(16, 0), (8, 1)])
def test_the_dense_weights_of_a_model_that_cannot_be_resized_may_differ_by_export(project, channels, code):
    for name, side, width in (("model.onnx", 64, 16), ("small.onnx", 32, channels)):
        net = graphs.Net()
        features = net.op("Flatten", net.conv(net.input("input", [1, 3, side, side]), 3, width, kernel=1))
        weights = np.random.default_rng(0).normal(size=(width * side**2, 4)).astype(np.float32)
        onnx.save(net.model({"logits": net.op("MatMul", features, weights)}), project.folder / name)

    result = check(project, NORMALIZATION, exports={"32x32": "small.onnx"}, space={"end_nodes": None})

    assert (result.code, "another number of weights" in result.out) == (code, bool(code)), result.out
