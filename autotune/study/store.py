"""Writing a study through Optuna. A trial's `record` attribute is the truth; its state follows it."""

from __future__ import annotations

import math
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.storages import BaseStorage, RDBStorage
from optuna.study import StudyDirection
from optuna.trial import TrialState, create_trial
from sqlalchemy.exc import DBAPIError

from autotune.files import replacing
from autotune.stages.stage import EnvironmentFault
from autotune.study.ranking import judge
from autotune.study.reader import BUSY_SECONDS, STUDY_NAME, Study
from autotune.study.state import FORMAT, Measurement, StopReason
from autotune.study.trial import FloatScore, Proposal, Status, TrialResult

_OBJECTIVES = ("fps", "snr_db", "agreement")
_STATES = {
    "waiting": TrialState.WAITING,
    "running": TrialState.RUNNING,
    "ok": TrialState.COMPLETE,
    "failed": TrialState.PRUNED,
    "pruned": TrialState.PRUNED,
    "interrupted": TrialState.FAIL,
}


@contextmanager
def _sqlite(path: Path) -> Iterator[BaseStorage]:
    def connect() -> sqlite3.Connection:  # a URL would mangle a path with ? or %
        return sqlite3.connect(path, timeout=BUSY_SECONDS, check_same_thread=False)

    with _writing(path):
        storage = RDBStorage("sqlite:///study.db", engine_kwargs={"creator": connect, "max_overflow": -1})
    try:
        yield storage
    finally:
        storage.remove_session()
        storage.engine.dispose()


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (optuna.exceptions.StorageInternalError, DBAPIError) as error:
        reason = getattr(error, "orig", None) or getattr(error.__cause__, "orig", error)
        raise EnvironmentFault(
            f"Cannot write to {path}: {reason}. Free some disk space, and check its permissions."
        ) from None


def create_study(study: Study) -> None:
    # SQLite would roll the journal of a killed and deleted study back into the new one.
    study.path.with_name(f"{study.path.name}-journal").unlink(missing_ok=True)
    with replacing(study.path) as partial, _sqlite(partial) as storage, _writing(study.path):
        Store.create(study, storage)


@contextmanager
def opened(study: Study) -> Iterator[Store]:
    """The caller holds the study's lock, so a running trial is a dead one."""
    with _sqlite(study.path.absolute()) as storage:
        with _writing(study.path):
            store = Store(study, storage)
            store.settle()
        yield store


class Store:
    """Keeps `study` and the file in step. Threads that read `study` hold `lock`."""

    def __init__(self, study: Study, storage: BaseStorage) -> None:
        self.study, self._storage = study, storage
        self.lock = threading.RLock()
        self._id = storage.get_study_id_from_name(STUDY_NAME)
        # Asked once, since Optuna loads every trial for it.
        self._next_number = storage.get_n_trials(self._id)
        spec = study.spec
        labels = {
            knob: list(dict.fromkeys([*choices, spec.baseline[knob]])) for knob, choices in spec.space.items()
        }
        self._distributions: dict[str, BaseDistribution] = {
            knob: CategoricalDistribution(choices) for knob, choices in labels.items()
        }

    @classmethod
    def create(cls, study: Study, storage: BaseStorage) -> Store:
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        number = storage.create_new_study([StudyDirection.MAXIMIZE] * len(_OBJECTIVES), STUDY_NAME)
        optuna.logging.set_verbosity(verbosity)
        storage.set_study_system_attr(number, "study:metric_names", list(_OBJECTIVES))
        store = cls(study, storage)
        store._set("format", FORMAT)
        store._set("plan", study.spec.model_dump(mode="json"))
        store.save_settings()
        # The baseline is trial 0 even when its probe runs before it.
        store.add(Proposal(params=study.spec.baseline, role="baseline"), "waiting", 0)
        return store

    def _set(self, key: str, value: Any) -> None:
        with self.lock, _writing(self.study.path):
            self._storage.set_study_user_attr(self._id, key, value)

    def save_settings(self) -> None:
        self._set("settings", self.study.settings.model_dump(mode="json"))

    def save_float_score(self, size: str, screen: FloatScore) -> None:
        with self.lock:
            self.study.float_scores[size] = screen
            self._set(
                "screens", {size: screen.model_dump() for size, screen in self.study.float_scores.items()}
            )

    def save_ending(self, ending: StopReason | None) -> None:
        self.study.ending = ending
        self._set("ending", ending and ending.model_dump())

    def add_measurement(self, measurement: Measurement) -> None:
        with self.lock:
            self._set(f"measurement.{measurement.number}", measurement.model_dump())
            self.study.measurements.append(measurement)

    def add(self, variant: Proposal, status: Status, now: float) -> TrialResult:
        """Start a trial, and return a copy of its record for the caller to fill in."""
        with self.lock, _writing(self.study.path):
            records = self.study.trials
            reserved = variant.role == "baseline" and 0 in records and records[0].status == "waiting"
            number = 0 if reserved else self._next_number
            record = TrialResult(
                **variant.model_dump(include=set(Proposal.model_fields)),
                trial=number,
                status=status,
                started=now,
            )
            if reserved:
                self._storage.set_trial_user_attr(self._trial_id(0), "record", record.model_dump(mode="json"))
                self._storage.set_trial_state_values(self._trial_id(0), TrialState.RUNNING)
            else:
                template = create_trial(
                    state=_STATES[status],
                    params={knob: variant.params[knob] for knob in self._distributions},
                    distributions=self._distributions,
                    user_attrs={"record": record.model_dump(mode="json")},
                )
                template.datetime_start = None if status == "waiting" else datetime.now()
                self._storage.create_new_trial(self._id, template)
                self._next_number += 1
            records[number] = record
            return record.model_copy(deep=True)

    def finish(self, record: TrialResult) -> None:
        with self.lock, _writing(self.study.path):
            trial_id = self._trial_id(record.trial)
            self._storage.set_trial_user_attr(trial_id, "record", record.model_dump(mode="json"))
            self.study.trials[record.trial] = record
            values = self._publish_figures(trial_id, record) if record.status == "ok" else None
            self._storage.set_trial_state_values(trial_id, _STATES[record.status], values)

    def _publish_figures(self, trial_id: int, record: TrialResult) -> list[float]:
        """Set the goal as an Optuna constraint, and return the objectives. A missing one counts as worst."""
        row = judge(self.study.spec, self.study.spec.goal, record)
        # The storage has no call for constraints, so a throwaway trial shows how Optuna keeps them.
        example = create_trial(value=0, constraints={"goal": float(len(row.misses))})
        for key, value in example.system_attrs.items():
            self._storage.set_trial_system_attr(trial_id, key, value)
        return [-math.inf if value is None else value for value in (row.fps, record.snr_db, record.agreement)]

    def settle(self) -> None:
        """End the trials that a crash left open, some of them between their record and their state."""
        unfinished = self._storage.get_all_trials(
            self._id, deepcopy=False, states=(TrialState.RUNNING, TrialState.WAITING)
        )
        for record in (self.study.trials.get(trial.number) for trial in unfinished):
            if record and record.status == "running":
                self.finish(record.model_copy(update={"status": "interrupted", "counted": False}))
            elif record and record.status != "waiting":
                self.finish(record)

    def _trial_id(self, number: int) -> int:
        return self._storage.get_trial_id_from_study_id_trial_number(self._id, number)
