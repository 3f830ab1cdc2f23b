import json

import pytest

NORMALIZATION = "n = normalization([0, 0, 0], [255, 255, 255])\n"
TUNING = "post_quantization_optimization(finetune, policy=enabled, loss_layer_names=[conv999])"
NMS = 'nms_postprocess("nms.json", meta_arch=yolov8, engine=cpu)'


@pytest.mark.parametrize(("line", "kind"), [(TUNING, "script_invalid_reference"), (NMS, "nms_config")])
def test_a_wrong_name_ends_the_search_before_any_optimization(project, line, kind):
    (project.folder / "base.alls").write_text(f"{NORMALIZATION}\n{line}\n")
    (project.folder / "nms.json").write_text(json.dumps({"bbox_decoders": [{"cls_layer": "conv999"}]}))
    space = {"optimization_level": [0, 2], "compression_level": [0, 1], "resolution": ["native", 32]}
    project.write_search(script="base.alls", space=space, goal={"min_accuracy_kept": None})

    result = project.run()

    [failure] = [trial.failure for trial in project.results() if trial.status == "failed"]
    assert (result.code, failure.kind, failure.layer) == (1, kind, "conv999")
    assert all(part in failure.summary for part in ("line 3 of", "base.alls", line, "nearest names are conv"))
    assert not project.calls("optimize")


def test_a_wrong_name_in_an_extra_line_rules_out_only_that_line(project):
    extra = {"wide": ["", "quantization_param(conv999, precision_mode=a16_w16)"]}
    project.write_search(space={"extra": extra}, goal={"min_accuracy_kept": None})

    project.run()

    assert len(project.calls("optimize")) == 1
    assert sorted(trial.status for trial in project.results()) == ["failed", "ok"]


@pytest.mark.parametrize(
    ("name", "code", "said"), [("conv999", 1, "no layer 'conv999'"), ("conv1", 0, "names fit")]
)
def test_check_parses_the_model_to_check_the_names(project, name, code, said):
    (project.folder / "base.alls").write_text(
        f"{NORMALIZATION}quantization_param({name}, precision_mode=a8_w4)"
    )

    result = project.cli(
        "check", project.write_search(script="base.alls"), "--dfc-python", project.dfc.python
    )

    assert (result.code, said in result.out) == (code, True), result.out


def test_an_inner_layer_in_place_of_an_output_is_found(project):
    (project.folder / "base.alls").write_text(f"{NORMALIZATION}change_output_activation(conv1, sigmoid)")

    result = project.cli(
        "check", project.write_search(script="base.alls"), "--dfc-python", project.dfc.python
    )

    assert (result.code, "no output 'conv1', which is named in line 2" in result.out) == (1, True), result.out


def test_another_models_head_names_are_replaced(project):
    decoders = [
        {"stride": stride, "reg_layer": f"conv{number}", "cls_layer": f"conv{number + 1}"}
        for stride, number in ((8, 41), (16, 52), (32, 62))
    ]
    stock = {"classes": 80, "regression_length": 16, "bbox_decoders": decoders}
    limits = {"nms_scores_th": 0.2, "nms_iou_th": 0.7, "max_proposals_per_class": 100}
    (project.folder / "nms.json").write_text(json.dumps(stock | limits))
    sigmoids = "".join(f"change_output_activation(conv{number}, sigmoid)\n" for number in (42, 53, 63))
    (project.folder / "base.alls").write_text(NORMALIZATION + sigmoids + NMS)

    result = project.cli(
        "check", project.write_search(script="base.alls"), "--dfc-python", project.dfc.python
    )

    assert (result.code, "conv41 is conv3, conv42 is conv4" in result.out) == (0, True), result
