import json
import shutil
from types import SimpleNamespace

import onnx
import pytest

from autotune.search.study.reader import read_study
from tests import graphs
from tests.runs.support import write_search


@pytest.fixture(scope="module")
def project(first_trial):
    """Tests change only copies of its study."""
    return first_trial


@pytest.fixture
def study(project, tmp_path):
    yield shutil.copytree(project.study.parent, tmp_path / "nuit d'été? 100%41 #[1]") / "study.db"
    project.dfc.configure()


def statuses(study):
    return [result.status for result in read_study(study).trials.values()]


def stages_run(result):
    return [run.name for run in result.stages if not run.cached]


def test_a_copied_study_takes_more_trials_more_time_and_a_higher_limit(project, study):
    project.dfc.configure(faults=[{"stage": "compile", "kind": "hang"}])
    assert project.cli("resume", study.parent, "--trials", 2, "--limit", "compile=1s").code == 0
    timed_out = read_study(study).trials[1]
    assert (timed_out.failure.kind, read_study(study).stop_reason.code) == ("timeout", "trials")

    project.dfc.configure()
    project.cli("resume", study, "--trials", 3, "--limit", "compile=1h", "--hours", 1e-9)
    assert (statuses(study), read_study(study).stop_reason.code) == (["ok", "failed"], "time")

    assert project.cli("resume", study, "--hours", 1).code == 0
    retry = read_study(study).trials[2]
    assert (retry.params, retry.status, stages_run(retry)) == (timed_out.params, "ok", ["compile"])
    hefs = [row["hef"] for row in json.loads(project.cli("rank", study, "--json").out) if row["hef"]]
    assert [hef.startswith(str(study.parent)) for hef in hefs] == [True, True]
    assert statuses(project.study) == ["ok"]


def test_the_hours_hold_against_a_running_stage(project, study):
    project.dfc.configure(faults=[{"stage": "compile", "kind": "hang"}])
    # Enough for the proposer to expect that a compile fits.
    seconds = 2 * read_study(study).trials[0].stage("compile").seconds + 1

    assert project.cli("resume", study, "--trials", 3, "--hours", seconds / 3600).code == 0

    assert read_study(study).stop_reason.code == "time"
    assert set(statuses(study)[1:]) <= {"interrupted"}


def test_results_of_another_compiler_are_never_mixed_in(project, study):
    project.dfc.configure(version="3.30.0")
    refused = project.cli("resume", study, "--trials", 2)
    assert (refused.code, "3.33.1" in refused.err, "3.30.0" in refused.err) == (2, True, True)
    assert statuses(study) == ["ok"]


def test_changed_originals_draw_a_warning(project, study):
    model, photo = project.folder / "model.onnx", project.folder / "photos" / "added.png"
    original = model.read_bytes()
    try:
        onnx.save(graphs.classifier(classes=5), model)
        photo.write_bytes(b"new")
        warned = project.cli("resume", study)
    finally:
        model.write_bytes(original)
        photo.unlink()
    assert (warned.code, warned.out.count("has changed since this study began")) == (0, 2)
    assert statuses(study) == ["ok"]


def test_a_damaged_copy_of_the_data_is_refused(project, study):
    (read_study(study).files / "inputs" / "data.zip").write_bytes(b"cut short")
    refused = project.cli("resume", study, "--trials", 2)
    assert (refused.code, "calibration data" in refused.err) == (2, True)
    assert statuses(study) == ["ok"]


def test_a_full_disk_stops_the_search_until_there_is_room(project, study, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1 << 20))
        stopped = project.cli("resume", study, "--trials", 2)
    assert (stopped.code, "Free some space" in stopped.err) == (2, True)
    assert statuses(study) == ["ok", "interrupted"]

    assert project.cli("resume", study).code == 0
    assert statuses(study) == ["ok", "interrupted", "ok"]


def test_a_cleaned_study_carries_on(project, study):
    files = read_study(study).files
    assert len(list(files.glob("stages/*/*.har"))) == 2
    assert project.cli("clean", study).code == 0
    kept = {path.suffix for path in files.glob("stages/*/*")}
    assert kept >= {".hef", ".log"}
    assert not kept & {".har", ".npy", ".onnx"}

    assert project.cli("resume", study, "--trials", 2, "--limit", "disk=0.001MB").code == 0
    assert statuses(study) == ["ok", "ok"]
    assert [len(list(files.glob(f"stages/*/*.{kind}"))) for kind in ("har", "hef")] == [0, 2]


def test_a_wider_space_reuses_the_stages_of_an_older_study(project, study, tmp_path):
    write_search(project, "wider.yaml", max_utilization=["default", 0.7])
    wider = tmp_path / "wider.db"
    arguments = ["run", "wider.yaml", "--dfc-python", project.dfc.python, "--reuse", study]

    assert project.cli(*arguments, "--study", wider).code == 0

    assert [stages_run(result) for result in read_study(wider).trials.values()] == [[], ["compile"]]
    for taken, reason in ((wider, "already exists"), (tmp_path / "wider.2", "would share wider.files")):
        refused = project.cli(*arguments, "--study", taken)
        assert (refused.code, reason in refused.err) == (2, True)


def test_an_export_starts_the_search_of_a_retrained_model_with_its_recipe(project, study, tmp_path):
    assert project.cli("export", study, "-o", "winner").code == 0
    recipe = project.folder / "winner" / "recipe.yaml"
    recipe.write_text(recipe.read_text().replace("max_utilization: default", "max_utilization: 0.9"))
    model = onnx.load(project.folder / "model.onnx")
    model.doc_string = "retrained"
    onnx.save(model, project.folder / "model.onnx")
    arguments = ["run", "search.yaml", "--dfc-python", project.dfc.python, "--trials", 1]

    assert project.cli(*arguments, "--reuse", "winner", "--study", tmp_path / "next.db").code == 0

    [row] = json.loads(project.cli("rank", tmp_path / "next.db", "--json").out)
    assert (row["role"], row["params"]["max_utilization"]) == ("reused", 0.9)
    refused = project.cli(*arguments, "--reuse", "search.yaml")
    assert (refused.code, "is not a recipe" in refused.err) == (2, True)
