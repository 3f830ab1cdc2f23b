import math
import os
import shutil
import sqlite3
from contextlib import closing

import optuna
import pytest
from optuna.samplers import RandomSampler

from autotune.builder.compilers.registry import PREVIEW
from autotune.builder.config.flags import Flags
from autotune.builder.config.loader import load_search
from autotune.builder.config.schema import Goal
from autotune.builder.scoring.score import Score
from autotune.builder.stages.stage import EnvironmentFault
from autotune.errors import AutotuneError
from autotune.preflight.resolve import resolve
from autotune.search.budget import new_settings
from autotune.search.study.reader import Study, holder, locked, read_study
from autotune.search.study.spec import FORMAT, Measurement
from autotune.search.study.store import create_study, opened
from autotune.search.study.trial import Proposal
from tests.runs.support import small_project
from tests.studies import measured


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return small_project(tmp_path_factory.mktemp("store"))


@pytest.fixture(scope="module")
def blank(project):
    search, origin = load_search(project.folder / "search.yaml", Flags(min_agreement=0.9))
    project.study.parent.mkdir()
    spec = resolve(search, origin, project.study.parent, PREVIEW, lambda: PREVIEW.find("", None)).spec
    create_study(Study(project.study, spec, new_settings(search)))
    return project.study


@pytest.fixture
def study(blank, tmp_path):
    return read_study(shutil.copy(blank, tmp_path))


def add(store, agreement=None, **fields):
    store.enqueue(Proposal(params=store.study.spec.baseline))
    proposal = store.next_enqueued()[1]
    result = store.start(store.ask(RandomSampler()), proposal, 0)
    metrics = {} if agreement is None else {"agreement": agreement}
    score = Score(source="preview", metrics=metrics, snr_by_output=fields.pop("snr_by_output", {}))
    if fields:
        store.finish(result.model_copy(update={**fields, "score": score}))


def as_optuna(study):
    return optuna.load_study(study_name="autotune", storage=f"sqlite:///{study.path}")


def test_optuna_loads_a_study_and_sees_its_goal(study):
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

    with pytest.raises(KeyboardInterrupt), opened(study) as store, monkeypatch.context() as patch:
        add(store)
        store.enqueue(Proposal(params=study.spec.baseline))
        store.ask(RandomSampler())
        store.ask(RandomSampler())
        patch.setattr(optuna.Trial, "set_constraint", crash)
        add(store, status="ok", estimated_fps=100.0, agreement=0.5)

    with opened(read_study(study.path)) as store:
        settled = {number: (each.status, each.counted) for number, each in store.study.trials.items()}

    assert settled == {0: ("waiting", True), 1: ("interrupted", False), 4: ("ok", True)}
    states = [trial.state.name for trial in as_optuna(study).trials]
    assert states == ["WAITING", "FAIL", "WAITING", "FAIL", "COMPLETE"]
    assert as_optuna(study).best_trials == []


def test_optuna_follows_a_new_goal_and_a_later_measurement(study):
    optuna.create_study(study_name="the user's own", storage=f"sqlite:///{study.path}")
    with opened(study) as store:
        add(store, status="ok", estimated_fps=100.0, agreement=0.95)
        add(store, status="ok", estimated_fps=200.0, agreement=0.85)

    study.spec = study.spec.model_copy(update={"goal": Goal(min_agreement=0.8, min_fps=150)})
    with opened(study):
        assert [trial.number for trial in as_optuna(study).best_trials] == [2]
    with opened(study) as store:
        store.add_measurement(Measurement(**measured(1, 160.0), number=0))
        store.add_measurement(Measurement(**measured(2, 140.0), number=1))

    [best] = as_optuna(study).best_trials
    assert (best.number, best.values[0], best.user_attrs["fps_source"]) == (1, 160, "device")
    assert len(optuna.get_all_study_names(f"sqlite:///{study.path}")) == 2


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
