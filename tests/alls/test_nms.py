import json

import pytest

from autotune.hailo.alls import nms
from autotune.hailo.alls.checks import check_nms_file, check_script, is_nms_file
from autotune.hailo.alls.syntax import parse
from autotune.values import Size
from tests.shared import DATA, index, needs_data

COMMAND = "nms_postprocess(meta_arch=yolov8, nms_scores_th=0.05, image_dims=[320, 320], classes=3)  # mine\n"


def test_the_command_wins_over_the_file():
    found = nms.settings_in(parse(COMMAND), {"classes": 80, "nms_iou_th": 0.7})
    assert json.dumps(found, sort_keys=True) == (
        '{"classes": 3, "image_dims": [320, 320], "nms_iou_th": 0.7, "nms_scores_th": 0.05}'
    )


@pytest.mark.parametrize(
    ("text", "config", "changed"),
    [
        (COMMAND, None, None),
        (COMMAND, {"classes": 3}, {"classes": 3}),
        (COMMAND, {"image_dims": [1, 1]}, {"image_dims": [256, 320]}),
        ('nms_postprocess("a.json")', {}, {"image_dims": [256, 320]}),
        ("nms_postprocess(meta_arch=ssd)", None, None),
    ],
)
def test_a_setting_changes_wherever_it_is_written(text, config, changed):
    before = json.dumps(config)
    script, found = nms.with_setting(parse(text), config, "image_dims", Size(256, 320))
    assert (script.text, found) == (text.replace("[320, 320]", "[256, 320]"), changed)
    assert json.dumps(config) == before


@pytest.mark.parametrize(
    ("arguments", "severity", "said"),
    [
        ("meta_arch=yolov8, engine=nn_core", "error", "engine=cpu"),
        ('"a.json", yolov8, engine=nn_core', "error", "engine=cpu"),
        ("meta_arch=yolov5, engine=nn_core", "warning", "IoU"),
        ("nms_iou_th=70", "error", "between 0 and 1"),
        ("nms_scores_th=nan", "error", "must be a number"),
        ("classes=0", "error", "at least 1"),
        ("image_dims=640", "error", "[height, width]"),
    ],
)
def test_mistakes_in_the_command(arguments, severity, said):
    [finding] = check_script(f"nms_postprocess({arguments})", "s", None)
    assert finding.severity == severity and said in finding.message


@pytest.mark.parametrize(
    ("config", "said"),
    [
        ({"nms_iou_th": 0.7, "reg_layers": ["conv1"]}, "'bbox_decoders' is missing"),
        ({"bbox_decoders": [{"cls_layer": "n/output_layer2"}]}, "is an output layer"),
        ({"bbox_decoders": [{"reg_layer": "/head/Conv"}]}, "is an ONNX name"),
        ({"bbox_decoders": [], "nms_scores_th": 25}, "between 0 and 1"),
        ({"bbox_decoders": 1}, "list of objects"),
    ],
)
def test_mistakes_in_the_file_are_found_alone_and_through_the_script(tmp_path, config, said):
    (tmp_path / "a.json").write_text(json.dumps(config))
    for found in (
        check_nms_file(tmp_path / "a.json"),
        check_script('nms_postprocess("a.json")', "s", tmp_path),
    ):
        assert found[-1].severity == "error" and said in found[-1].message


def test_check_tells_an_nms_file_from_a_search_file(project):
    (project.folder / "a.json").write_text('{"bbox_decoders": []}')
    (project.folder / "b.json").write_text('{"model": "image_dims.onnx"}')
    result = project.cli("check", "a.json")
    assert result.code == 0 and "is an NMS file" in result.out
    assert not is_nms_file(project.folder / "b.json")


@needs_data
def test_the_model_zoos_files_pass():
    for path in (DATA / "postprocess_config").glob("*.json"):
        assert is_nms_file(path) and [found.severity for found in check_nms_file(path)] == ["note"], path


@needs_data
@pytest.mark.parametrize(
    "case",
    [case for case in index("reports") if str(case["file"]).endswith((".alls", ".json", ".hef"))],
    ids=lambda case: case["id"],
)
def test_public_reports(project, case):
    result = project.cli(
        "inspect" if case["stage"] == "inspect" else "check", DATA / "reports" / case["file"]
    )
    assert (result.code == 0) == (case["outcome"] == "success")
    assert [word for word in case["must_contain"] if word not in result.out + result.err] == []
    assert ("warning" in result.out) == (case["id"] == "alls-yolov5-nn-core")
