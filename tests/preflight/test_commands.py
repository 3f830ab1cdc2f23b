"""`init`, `check` and `inspect`, and the search files that ship with the product."""

import json
import re
import sys
from pathlib import Path

import jsonschema
import numpy as np
import onnx
import pytest
import yaml

from autotune.preflight import self_test
from autotune.preflight.init import search_schema
from tests import graphs
from tests.labelled import write_set
from tests.shared import DATA, index, needs_data

ROOT = Path(__file__).resolve().parents[2]
MANUAL = (ROOT / "docs" / "inputs.md").read_text()
SHIPPED = {
    **{path.name: path.read_text() for path in sorted((ROOT / "search_spaces").glob("*.yaml"))},
    **{f"manual{at}": text for at, text in enumerate(re.findall(r"```yaml\n(.*?)```", MANUAL, re.DOTALL))},
}
[SCORE_SCRIPT] = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)


def schema_faults(text):
    return [
        fault.message
        for fault in jsonschema.Draft202012Validator(search_schema()).iter_errors(yaml.safe_load(text))
    ]


@pytest.mark.parametrize("name", SHIPPED)
def test_shipped_search_files_fit_the_schema_and_pass_check(user, name):
    (user.folder / "model.onnx").rename(user.folder / "best.onnx")
    (user.folder / "score.py").write_text(SCORE_SCRIPT)
    (user.folder / "search.yaml").write_text(SHIPPED[name])
    result = user.cli("check", "search.yaml")
    assert (schema_faults(SHIPPED[name]), result.code) == ([], 0), result.out
    assert "The space has" in result.out and "There is time for about" in result.out


def test_the_schema_takes_what_the_loader_takes():
    jsonschema.Draft202012Validator.check_schema(search_schema())
    least = "model: a.onnx\narch: hailo8\n"
    assert not schema_faults(
        f"{least}calibration: a\nnms: off\ndevice: pi\nscript:\ngoal:\nspace: {{end_nodes: , extra: }}"
    )


def test_the_schema_refuses_what_the_loader_refuses():
    least = "model: a.onnx\narch: hailo8\n"
    assert schema_faults(f"{least}calibration: a\nspace: {{resolutoin: 64}}")
    assert schema_faults(least)


def test_what_init_writes_passes_check_and_runs_with_the_manuals_metric(user):
    (user.folder / "model.onnx").rename(user.folder / "my: modèle #1.onnx")
    assert user.cli("init", "my: modèle #1.onnx", "--calib", "photos", "-o", "a b/s.yaml").code == 0
    path = user.folder / "a b" / "s.yaml"
    assert json.loads(path.with_name("search.schema.json").read_text()) == search_schema()
    assert (schema_faults(path.read_text()), user.cli("check", path).code) == ([], 0)
    path.with_name("score.py").write_text(SCORE_SCRIPT)
    path.write_text(
        path.read_text().replace("goal:\n", f"goal:\n  score_command: {sys.executable} score.py\n")
    )
    result = user.cli(
        "run", path, "--preview", "--trials", 1, "--resolution", "native", "--study", user.study
    )
    assert result.code == 0, result.out + result.err
    assert [(result.status, result.score.agreement) for result in user.results()] == [("ok", 1)]


def test_init_asks_for_what_the_model_does_not_say(user):
    onnx.save(graphs.segmenter(), user.folder / "model.onnx")
    said = user.cli("init", "model.onnx").out
    assert all(f"Set {key}" in said for key in ("arch", "calibration.data", "calibration.mean"))
    assert user.cli("check", "search.yaml").code == 1
    path = user.folder / "search.yaml"
    path.write_text(re.sub("# (mean|std|channels|fit):", r"\1:", path.read_text()))
    assert user.cli("check", "search.yaml").code == 0


@pytest.mark.parametrize("channels", [3, 5])
def test_init_keeps_the_size_of_ready_arrays(user, channels):
    onnx.save(graphs.classifier((64, 64), channels=channels), user.folder / "model.onnx")
    np.save(user.folder / "ready.npy", np.random.default_rng(0).normal(size=(10, channels, 64, 64)))
    assert "mean" not in user.cli("init", "model.onnx", "--calib", "ready.npy").out
    assert user.cli("check", "search.yaml").code == 0


def test_init_takes_any_values_of_a_script(user):
    (user.folder / "base.alls").write_text(
        "model_optimization_flavor(optimization_level=-100)\n"
        "resources_param(max_control_utilization=0.7, max_memory_utilization=0.6)\n"
    )
    assert user.cli("init", "model.onnx", "--calib", "photos", "--script", "base.alls").code == 0
    result = user.cli("check", "search.yaml")
    assert result.code == 0 and "control=0.7,memory=0.6" in result.out


def test_check_reports_on_every_file(user):
    (user.folder / "bad.alls").write_text("resources_param(max_utilization=75%)\n")
    (user.folder / "GOOD.ALLS").write_text("allocator_param(newer_argument=1)\n")
    result = user.cli("check", "bad.alls", "GOOD.ALLS")
    assert result.code == 1
    assert [line.partition(":")[0] for line in result.out.splitlines()] == ["error", "warning", "ok"]
    assert "bad.alls:1:" in result.out and "0.75" in result.out


def test_check_of_a_machine_without_a_usable_dfc(project):
    assert project.cli("check", "--preview").code == 0
    wrong = project.cli("check", "--dfc-python", project.dfc.python, "--arch", "hailo10h")
    assert wrong.code == 1 and "RAM" in wrong.out
    assert project.dfc.calls() == []


def test_the_self_test_builds_through_every_call(project, monkeypatch):
    monkeypatch.setattr(self_test, "_QUESTIONS", self_test._QUESTIONS[-1:])
    result = project.cli("check", "--dfc-python", project.dfc.python)
    assert result.code == 0, result.out
    assert {call["call"] for call in project.dfc.calls()} == {"translate", "optimize", "infer", "compile"}
    [report] = (project.folder / "results").iterdir()
    assert all(
        part in report.read_text() for part in ("with NMS: it builds", "An unknown keyword", "--- compile")
    )


def test_a_failed_self_test_leaves_a_report(project):
    project.dfc.configure(faults=[{"stage": "parse", "kind": "parse_unsupported_op"}])
    result = project.cli("check", "--dfc-python", project.dfc.python)
    [report] = (project.folder / "results").iterdir()
    assert result.code == 1 and "failed at parse" in report.read_text()


def test_inspect_shows_a_model_at_any_size(user):
    facts = json.loads(user.cli("inspect", "model.onnx", "--json", "--resolution", "96 X 128").out)
    assert facts["inputs"] == [{"name": "images", "shape": [1, 3, 96, 128]}]
    assert (len(facts["end_nodes"][0]), facts["stride"], facts["warnings"]) == (6, 32, [])
    assert facts["ops"] > facts["parameters"] > 0
    assert "64x64 (height x width)" in user.cli("inspect", "model.onnx", "--resolution", "Native").out
    (user.folder / "m.tflite").write_bytes(graphs.tflite_bytes())
    assert "1 x 32 x 32 x 3" in user.cli("inspect", "m.tflite").out


@needs_data
def test_inspect_reads_real_hefs(user):
    found = [
        json.loads(user.cli("inspect", DATA / "hefs" / hef["file"], "--json").out) for hef in index("hefs")
    ]
    assert [facts["arch"] for facts in found] == [hef["hw_arch"] for hef in index("hefs")]


def test_init_writes_the_preprocessing_that_the_labels_choose(user):
    model = graphs.yolov8()
    del model.metadata_props[:]
    onnx.save(model, user.folder / "model.onnx")
    said = user.cli("init", "model.onnx", "--calib", write_set(user.folder / "set", val=8))
    written = (user.folder / "search.yaml").read_text()
    assert (said.code, "calibration.mean" in said.out) == (0, False), said
    assert "\n  std: [255, 255, 255]\n" in written and "on the labels" in written
