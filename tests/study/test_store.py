import math
import os
import shutil
import sqlite3
from contextlib import closing

import optuna
import pytest
from optuna.trial import TrialState

from autotune.config.loader import load_search
from autotune.errors import AutotuneError
from autotune.preflight.resolve import resolve
from autotune.search.budget import new_settings
from autotune.stages.stage import EnvironmentFault
from autotune.study.lock import holder, locked
from autotune.study.reader import Study, read_study
from autotune.study.state import FORMAT
from autotune.study.store import create_study, opened
from autotune.study.trial import Proposal
from tests.runs.support import small_project


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return small_project(tmp_path_factory.mktemp("store"))


@pytest.fixture(scope="module")
def blank(project):
    search, origin = load_search(project.folder / "search.yaml", {"min_agreement": 0.9})
    project.study.parent.mkdir()
    spec = resolve(search, origin, project.study.parent, preview=True).spec
    create_study(Study(project.study, spec, new_settings(search, {})))
    return project.study


@pytest.fixture
def study(blank, tmp_path):
    return read_study(shutil.copy(blank, tmp_path))


def add(store, **result):
    record = store.add(Proposal(params=store.study.spec.baseline), "running", 0)
    if result:
        store.finish(record.model_copy(update=result))


def as_optuna(study):
    return optuna.load_study(study_name="autotune", storage=f"sqlite:///{study.path}")


def test_optuna_loads_a_study_and_sees_its_floors(study):
    with opened(study) as store:
        add(store, status="ok", estimated_fps=100.0, agreement=0.95, snr_by_output={"out": 20.0})
        add(store, status="ok", estimated_fps=200.0, agreement=0.5)
        for status in ("failed", "pruned", "interrupted"):
            add(store, status=status)

    loaded = as_optuna(study)

    states = ["WAITING", "COMPLETE", "COMPLETE", "PRUNED", "PRUNED", "FAIL"]
    assert [trial.state.name for trial in loaded.trials] == states
    assert [trial.values for trial in loaded.trials[1:3]] == [[100, 20, 0.95], [200, -math.inf, 0.5]]
    assert [trial.number for trial in loaded.best_trials] == [1]
    assert read_study(study.path).trials == study.trials


def test_a_crash_between_any_two_writes_is_settled(study, monkeypatch):
    def crash(*arguments):
        raise KeyboardInterrupt

    with opened(study) as store, monkeypatch.context() as patch:
        add(store)
        patch.setattr(optuna.storages.RDBStorage, "set_trial_state_values", crash)
        with pytest.raises(KeyboardInterrupt):
            add(store, status="ok", estimated_fps=100.0)
        with pytest.raises(KeyboardInterrupt):
            store.add(Proposal(params=study.spec.baseline, role="baseline"), "running", 0)

    with opened(read_study(study.path)) as store:
        settled = [(record.status, record.counted) for record in store.study.trials.values()]

    assert settled == [("interrupted", False), ("interrupted", False), ("ok", True)]
    states = [trial.state for trial in as_optuna(study).trials]
    assert states == [TrialState.FAIL, TrialState.FAIL, TrialState.COMPLETE]


def test_a_full_disk_is_a_fault_of_the_machine_and_leaves_the_study_whole(study, monkeypatch):
    connect = sqlite3.connect

    def connect_without_room(*arguments, **options):
        database = connect(*arguments, **options)
        database.execute("PRAGMA max_page_count = 1")  # which SQLite raises to the present size
        return database

    with monkeypatch.context() as patch:
        patch.setattr(sqlite3, "connect", connect_without_room)
        with pytest.raises(EnvironmentFault, match="disk is full"), opened(study) as store:
            add(store, status="ok", script="x" * 100_000)

    with opened(read_study(study.path)) as store:
        assert store.study.trials[1].status == "interrupted"


def test_a_half_written_commit_is_rolled_back_but_never_into_a_new_study(study, tmp_path):
    for name in ("killed", "replaced"):
        with closing(sqlite3.connect(study.path)) as database:
            database.execute("PRAGMA cache_size = 1")  # so that the change reaches the file
            database.execute("UPDATE study_user_attributes SET value_json = zeroblob(100000)")
            for suffix in ("", "-journal"):
                shutil.copy(f"{study.path}{suffix}", tmp_path / f"{name}.db{suffix}")

    assert read_study(tmp_path / "killed.db").spec == study.spec

    (tmp_path / "replaced.db").unlink()
    create_study(
        Study(tmp_path / "replaced.db", study.spec.model_copy(update={"name": "new"}), study.settings)
    )
    assert read_study(tmp_path / "replaced.db").spec.name == "new"


@pytest.mark.parametrize("command", ["resume", "rank", "clean", "measure", "report"])
def test_a_newer_format_is_refused_untouched(project, study, command):
    as_optuna(study).set_user_attr("format", FORMAT + 1)
    before = study.path.read_bytes()

    result = project.cli(command, study.path)

    assert (result.code, "newer autotune" in result.err) == (2, True)
    assert (study.path.read_bytes(), os.listdir(study.path.parent)) == (before, ["study.db"])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "Name the .db file"),
        (lambda data: b"model: best.onnx\n" * 20, "Name the .db file"),
        (lambda data: data[: len(data) // 2], "Restore it"),
        (lambda data: data.replace(b'"arch"', b'"arcH"'), "Restore it"),
    ],
)
def test_a_wrong_or_damaged_file_is_named_as_such(study, damage, message):
    study.path.write_bytes(damage(study.path.read_bytes()))

    with pytest.raises(AutotuneError, match=message):
        read_study(study.path)


def test_there_is_one_writer_by_any_name_of_the_study(study, tmp_path):
    (tmp_path / "latest.db").symlink_to(study.path)

    with locked(study.path):
        assert holder(study.path) == str(os.getpid())
        for name in (tmp_path, tmp_path / "latest.db"):
            with pytest.raises(AutotuneError, match=f"process {os.getpid()}"), locked(read_study(name).path):
                pass

    assert holder(study.path) is None
