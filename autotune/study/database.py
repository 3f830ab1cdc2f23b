"""A study's SQLite file: connecting to it, and replacing it whole."""

from __future__ import annotations

import shutil
import sqlite3
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path

import optuna
from optuna.samplers import RandomSampler
from optuna.storages import BaseStorage, RDBStorage
from optuna.trial import FrozenTrial, TrialState
from sqlalchemy.exc import DBAPIError

from autotune.files import replacing
from autotune.stages.stage import EnvironmentFault
from autotune.study import optuna_trials
from autotune.study.ranking import RankedTrial, rank
from autotune.study.reader import BUSY_SECONDS, STUDY_NAME, Study
from autotune.study.state import FORMAT
from autotune.study.trial import TrialResult

_KEYS_OF_FORMAT_1 = ("plan", "screens", "ending", "record")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (optuna.exceptions.StorageInternalError, DBAPIError) as error:
        reason = getattr(error, "orig", None) or getattr(error.__cause__, "orig", error)
        raise EnvironmentFault(
            f"Cannot write to {path}: {reason}. Free some disk space, and check its permissions."
        ) from None


@contextmanager
def _storage(path: Path, *, durable: bool = True) -> Iterator[BaseStorage]:
    def connect() -> sqlite3.Connection:  # a URL would change a path with ? or %
        connection = sqlite3.connect(path.absolute(), timeout=BUSY_SECONDS, check_same_thread=False)
        if not durable:
            connection.executescript("PRAGMA synchronous = OFF; PRAGMA journal_mode = MEMORY")
        return connection

    with writing(path):
        storage = RDBStorage("sqlite:///study.db", engine_kwargs={"creator": connect, "max_overflow": -1})
    try:
        yield storage
    finally:
        storage.remove_session()
        storage.engine.dispose()


@contextmanager
def connected(path: Path) -> Iterator[optuna.Study]:
    with _storage(path) as storage:
        with writing(path):
            loaded = optuna.load_study(study_name=STUDY_NAME, storage=storage, sampler=RandomSampler())
        yield loaded


def new_optuna_study(study: Study, storage: BaseStorage | None) -> optuna.Study:
    """An Optuna study that holds everything of `study` but its trials."""
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    directions = [optuna.study.StudyDirection.MAXIMIZE] * len(optuna_trials.objectives(study.spec))
    created = optuna.create_study(
        storage=storage, study_name=STUDY_NAME, directions=directions, sampler=RandomSampler()
    )
    optuna.logging.set_verbosity(verbosity)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
        created.set_metric_names(optuna_trials.objectives(study.spec))
    attributes = {
        "format": FORMAT,
        "spec": study.spec.model_dump(mode="json"),
        "settings": study.settings.model_dump(mode="json"),
        "float_scores": {resolution: score.model_dump() for resolution, score in study.float_scores.items()},
        "layer_rankings": {key: each.model_dump() for key, each in study.layer_rankings.items()},
        "stop_reason": study.stop_reason and study.stop_reason.model_dump(),
        **{f"measurement.{each.number}": each.model_dump() for each in study.measurements},
        **{
            f"chip_check.{number}": each.model_dump(mode="json") for number, each in study.chip_checks.items()
        },
    }
    for key, value in attributes.items():
        created.set_user_attr(key, value)
    return created


@contextmanager
def replaced(study: Study) -> Iterator[optuna.Study]:
    """Yield a study without trials. It takes the place of the stored one only if the block finishes."""
    with replacing(study.path.resolve()) as partial:
        with suppress(FileNotFoundError):
            shutil.copy(study.path, partial)  # the file may hold other studies of the user's
        with writing(study.path), _storage(partial, durable=False) as storage:
            with suppress(KeyError):
                optuna.delete_study(study_name=STUDY_NAME, storage=storage)
            yield new_optuna_study(study, storage)


def bring_up_to_date(study: Study) -> None:
    """Write the file again if Optuna's view of it is wrong, since a finished trial cannot be changed.

    That is so for an older format, after a crash, when a trial was built again, and when a new
    goal or a measurement changes a verdict.
    """
    with connected(study.path) as stored, writing(study.path):
        trials, attributes = stored.get_trials(deepcopy=False), stored.user_attrs
    rows = {row.result.trial: row for row in rank(study).rows}
    if study.stored_format == FORMAT and all(
        _is_current(study, each, rows.get(each.number)) for each in trials
    ):
        return
    with replaced(study) as new:
        for key in attributes.keys() - {*_KEYS_OF_FORMAT_1, *new.user_attrs}:
            if not key.startswith(f"{optuna_trials.RESULT}."):
                new.set_user_attr(key, attributes[key])
        new.add_trials(_current(study, each, rows.get(each.number)) for each in trials)
    study.stored_format = FORMAT


def _is_current(study: Study, trial: FrozenTrial, row: RankedTrial | None) -> bool:
    if row and (trial.values, trial.constraints) != (
        optuna_trials.values(row),
        optuna_trials.constraints(row),
    ):
        return False
    if (
        row
        and TrialResult.model_validate({**trial.user_attrs[optuna_trials.RESULT], "trial": trial.number})
        != study.trials[trial.number]
    ):
        return False
    return trial.state != TrialState.RUNNING


def _current(study: Study, old: FrozenTrial, row: RankedTrial | None) -> FrozenTrial:
    trial = old
    if result := study.trials.get(old.number):
        others = {key: value for key, value in old.user_attrs.items() if key not in _KEYS_OF_FORMAT_1}
        trial = optuna_trials.frozen(study.spec, result, row, others)
        trial.system_attrs = {**old.system_attrs, **trial.system_attrs}
    elif old.state == TrialState.RUNNING:  # it was asked for, and never started
        trial.state = TrialState.WAITING if "fixed_params" in old.system_attrs else TrialState.FAIL
    trial.datetime_start = old.datetime_start or trial.datetime_start
    trial.datetime_complete = (old.datetime_complete or datetime.now()) if trial.state.is_finished() else None
    return trial
