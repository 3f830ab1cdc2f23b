"""What the real compiler is known or feared to do, on the stand-in."""

import json

import pytest

from autotune.builder.compilers.dfc.compiler import suspects
from autotune.builder.compilers.dfc.installation import find_dfc, has_private_environment
from autotune.builder.recipe.script import nms_text, write_script
from autotune.hailo.alls.layer_names import ParsedLayer
from autotune.hailo.sandbox.site import Site
from autotune.model.heads import Branch, Head
from autotune.preflight.self_test import head_findings, self_test
from autotune.search.study.recipes import bias_correction_samples, recipe_for
from tests.standins.dfc import StandinDfc
from tests.studies import make_spec

ANCHORED = Head("yolov5", 3, [Branch(8, {"encoded_layer": ""}, {"w": [10.0, 3.27], "h": [13.0, 0.4]})])
YOLOX = Head("yolox", 3, [Branch(64, dict.fromkeys(("reg_layer", "objectness_layer", "cls_layer"), ""))])


@pytest.fixture
def dfc(tmp_path):
    return StandinDfc.create(tmp_path / "dfc")


def test_anchors_are_written_as_whole_numbers():
    config = {"bbox_decoders": [{"encoded_layer": "conv1", **ANCHORED.branches[0].anchors}]}
    [decoder] = json.loads(nms_text(config))["bbox_decoders"]
    assert repr((decoder["w"], decoder["h"])) == "([10, 3], [13, 1])"


@pytest.mark.parametrize("head", [ANCHORED, pytest.param(YOLOX, marks=pytest.mark.slow)])
def test_check_builds_the_models_own_kind_of_head(dfc, head):
    [finding] = head_findings(
        find_dfc(Site(str(dfc.python))).for_arch("hailo8l"), "hailo8l", head, isolate=False
    )
    assert finding.severity == "ok", finding
    assert f"meta_arch={head.meta_arch}" in dfc.calls()[-1]["script"]


def test_the_compiler_does_not_inherit_pythonpath(dfc, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", "/opt/ros/lib")
    assert find_dfc(Site(str(dfc.python))).version == "3.33.1"
    assert has_private_environment(Site(str(dfc.python)))


def test_a_private_environment_that_stops_the_import_is_dropped(dfc):
    dfc.configure(own_environment="import")
    find_dfc(Site(str(dfc.python)))
    assert not has_private_environment(Site(str(dfc.python)))


def test_a_private_environment_that_stops_the_compile_is_dropped_by_the_self_test(dfc, tmp_path):
    dfc.configure(own_environment="compile")
    findings = self_test(
        find_dfc(Site(str(dfc.python))).for_arch("hailo8l"), "hailo8l", [], tmp_path / "r", isolate=False
    )
    assert [next(findings).severity for _ in range(2)] == ["note", "ok"]
    assert not has_private_environment(Site(str(dfc.python)))


@pytest.mark.parametrize(
    ("script", "remedy", "samples"),
    [
        ("", {"remedy": "more_calibration"}, 64),
        ("model_optimization_config(calibration, calibset_size=1024)\n", {}, 64),
        (
            "model_optimization_flavor(optimization_level=1)\n"
            "model_optimization_config(calibration, calibset_size=512)\n",
            {},
            512,
        ),
    ],
)
def test_level_1_keeps_few_samples_unless_the_script_asks_for_that_level(script, remedy, samples):
    spec = make_spec(script=script, calibration_count=2000, script_rules=3)
    recipe = recipe_for(spec, {**spec.baseline, "optimization_level": "1", **remedy})
    assert f"calibset_size={samples})" in write_script(recipe, 2000).script.text
    assert bias_correction_samples(spec) == samples


def test_no_suspect_lies_before_attention():
    layers = {
        "conv1": ParsedLayer("conv", ["query"], []),
        "conv2": ParsedLayer("conv", ["other"], []),
        "matmul1": ParsedLayer("matmul", ["product"], ["conv1"]),
    }
    assert list(suspects(dict.fromkeys(layers, 3.0), layers)) == ["other"]
