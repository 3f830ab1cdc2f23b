"""The ladder of remedies, on a model with one layer that 8 bits wreck."""

import json

import pytest
import yaml

from tests import graphs

GOAL = {"min_agreement": 0.9}


def search(new_project, *flags, space=None, **entries):
    project = new_project(graphs.fragile_classifier())
    calibration = {"data": "photos", "mean": 0, "std": 255}
    space = {"end_nodes": None, **(space or {})}
    project.write_search(calibration=calibration, space=space, **{"goal": GOAL, **entries})
    project.ended = project.run(*flags)
    project.said = " ".join([*project.ended.out.split(), project.in_full()])
    return project


@pytest.fixture(scope="module")
def remedied(new_project):
    return search(new_project)


def test_the_ladder_stops_at_the_goal_and_compiles_nothing_that_misses(remedied):
    baseline, *steps = remedied.results()
    assert baseline.score.agreement < 0.9
    assert [(step.reason, step.status) for step in steps] == [("rehearsed", "ok")]
    assert "16_bit_outputs" not in steps[-1].remedies
    assert len(remedied.calls("compile")) == 2


def test_the_summary_and_the_report_name_the_layer_and_the_gain(remedied):
    assert "hurt most" in remedied.said
    assert "16 bits for fragile" in remedied.said
    page = (remedied.folder / "out" / "report.html").read_text()
    assert 'id="layers"' in page
    assert "16 bits for fragile" in page


def test_the_export_builds_again_with_the_same_layers(remedied):
    assert remedied.cli("export", remedied.study, "-o", "winner").code == 0
    recipe = yaml.safe_load((remedied.folder / "winner" / "recipe.yaml").read_text())
    manifest = json.loads((remedied.folder / "winner" / "manifest.json").read_text())
    assert "fragile" in recipe["layers_16bit"]
    assert manifest["layers_16bit"] == recipe["layers_16bit"]
    flags = ["--calib", "photos", "--dfc-python", remedied.dfc.python, "-o", "next"]
    assert remedied.cli("build", "winner", "model.onnx", *flags).code == 0


def test_a_resumed_search_has_nothing_left_to_do(remedied):
    before = len(remedied.results())
    assert remedied.cli("resume", remedied.study).code == 0
    assert len(remedied.results()) == before


def test_the_search_file_switches_the_ladder_off(new_project):
    project = search(new_project, "--preview", remedies="off")
    assert project.ended.code == 1
    assert not any(result.remedies for result in project.results())


def test_an_unreachable_goal_ends_with_what_is_left_to_try(new_project):
    project = search(new_project, "--preview", goal={"min_agreement": 1})
    assert project.ended.code == 1
    assert "quantization-aware training" in project.said
    assert "fragile" in project.said
