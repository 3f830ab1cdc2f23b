"""Studies and search files of every format must open whole. Never make a released format's files again.

They were made with the stand-in compiler and device, so their values and HEFs are not real.
"""

import json
import shutil
from pathlib import Path

import optuna
import pytest
import yaml

from autotune.builder.config.loader import load_search
from autotune.files import file_hash
from autotune.search.study import store
from autotune.search.study.reader import read_study
from autotune.search.study.spec import FORMAT
from autotune.search.study.store import opened

STORED = Path(__file__).parent.parent / "stored"
KILLED = ["format-1-killed", "format-2"]
WITH_DFC = ["format-2-chip", "format-2-split", "format-2-command"]
ALL = ["format-1", *KILLED, *WITH_DFC, "format-2-preview", "format-3-chip"]


def copied(project, name):
    return Path(shutil.copytree(STORED / name, project.study.parent))


def resume(project, *more):
    return project.cli("resume", project.study, "--device", "none", "--dfc-python", project.dfc.python, *more)


def ranked(project):
    return json.loads(project.cli("rank", project.study, "--json").out)


def test_every_format_has_a_stored_study():
    assert {read_study(STORED / name).stored_format for name in ALL} == set(range(1, FORMAT + 1))


@pytest.mark.parametrize("name", ALL)
def test_a_stored_study_is_read_whole_and_left_unchanged(project, name):
    folder = copied(project, name)
    expected = json.loads((folder / "rank.json").read_text())
    for row in expected:
        row["hef"] = row["hef"] and str(folder / row["hef"])
        row |= {"hefs": [str(folder / hef) for hef in row["hefs"]]} if "hefs" in row else {}
    before = {file: file_hash(file) for file in folder.rglob("*") if file.is_file()}

    rows = ranked(project)
    commands = [["export"], ["status"], ["show", 0], ["report", "-o", "report.html"]]
    codes = [project.cli(command, project.study, *more).code for command, *more in commands]

    for row, old in zip(rows, expected, strict=True):
        assert old.pop("params").items() <= row["params"].items()
        assert old.items() <= row.items()
    assert codes == [0] * len(commands)
    assert {file: file_hash(file) for file in folder.rglob("*") if file.is_file()} == before
    assert load_search(folder / "search.yaml")[0].arch == rows[0]["arch"]


def test_a_stored_batch_is_read_whole(project):
    folder = copied(project, "format-2-batch")
    rows = json.loads(project.cli("rank", folder, "--json").out.replace(f"{folder}/", ""))

    for row, old in zip(rows, json.loads((folder / "rank.json").read_text()), strict=True):
        assert old.items() <= row.items()


@pytest.mark.parametrize("name", [*WITH_DFC, "format-2-preview"])
def test_a_stored_study_gives_the_manifest_and_the_recipe_that_it_gave(project, name):
    old = copied(project, name) / "export"
    assert project.cli("export", project.study, "--with-data").code == 0

    def recipe(folder):
        return {**yaml.safe_load((folder / "recipe.yaml").read_text()), "score_folder": None}

    before, after = (
        json.loads((each / "manifest.json").read_text()) for each in (old, project.folder / "winner")
    )
    assert [key for key in before.keys() - {"files", "note"} if not holds(after[key], before[key])] == []
    new = recipe(project.folder / "winner")
    assert new["preprocessing"].pop("resampling") == "antialiased"
    assert new == recipe(old)


def holds(new, old):
    """Whether a JSON value is the old one, with perhaps more keys."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


@pytest.mark.parametrize("name", WITH_DFC)
def test_a_stored_trial_is_built_again_without_parsing_optimizing_or_compiling(project, name):
    copied(project, name)
    study = read_study(project.study)
    study.spec = study.spec.model_copy(update={"score_folder": str(project.folder)})
    with opened(study) as store:
        store.save_spec()
        store.revise(study.trials[0].model_copy(update={"outdated": True}))
    assert resume(project, "--trials", 1, "--trust").code == 0

    assert not read_study(project.study).trials[0].outdated
    assert {call["call"] for call in project.dfc.calls()} <= {"infer"}


def test_resuming_format_1_migrates_it_and_keeps_every_result(project):
    copied(project, "format-1")
    before, measurements = ranked(project), read_study(project.study).measurements

    assert resume(project, "--trials", 6).code == 0

    study, after = read_study(project.study), {row["trial"]: row for row in ranked(project)}
    assert (study.stored_format, len(study.trials), study.measurements) == (
        FORMAT,
        len(before) + 1,
        measurements,
    )
    for row in before:
        assert {**after[row["trial"]], "rank": 0, "pareto": 0} == {**row, "rank": 0, "pareto": 0}
    loaded = optuna.load_study(study_name="autotune", storage=f"sqlite:///{project.study}")
    assert all(after[trial.number]["meets_goal"] for trial in loaded.best_trials)
    assert "plan" not in loaded.user_attrs


@pytest.mark.parametrize("name", KILLED)
def test_resuming_repeats_no_finished_stage(project, name):
    copied(project, name)
    [killed] = [result for result in read_study(project.study).trials.values() if result.status == "running"]
    finished = sum(row["status"] == "ok" for row in ranked(project))

    assert resume(project, "--trials", finished + 1).code == 0

    again = project.results()[-1]
    assert (again.params, again.status) == (killed.params, "ok")
    assert {call["call"] for call in project.dfc.calls()}.isdisjoint({"translate_onnx_model", "optimize"})
    assert [again.stage(name).cached for name in ("parse", "optimize", "compile")] == [True, True, False]


@pytest.mark.parametrize("name", KILLED)
def test_a_stored_trials_recipe_gives_the_script_that_it_was_built_with(project, name):
    copied(project, name)
    for row in (row for row in ranked(project) if row["status"] == "ok"):
        project.cli("export", project.study, "--trial", row["trial"], "--force")
        arguments = ["winner", "winner/model.onnx", "--calib", "photos", "-o", "next", "--force"]
        project.cli("build", *arguments, "--dfc-python", project.dfc.python)

        old, new = (
            [
                line
                for line in (project.folder / folder / "model.alls").open()
                if "#" not in line and "calibset" not in line
            ]
            for folder in ("winner", "next")
        )
        assert new == old


def test_a_migration_that_is_cut_short_leaves_format_1_as_it_was(project, monkeypatch):
    def crash(*arguments):
        raise KeyboardInterrupt

    copied(project, "format-1")
    before = project.study.read_bytes()
    monkeypatch.setattr(store, "_current", crash)

    assert resume(project).code == 130
    assert project.study.read_bytes() == before
