"""Writing a study to SQLite through Optuna: trials start with `ask`, and end with `tell`."""

from __future__ import annotations

import shutil
import sqlite3
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import optuna
from optuna.samplers import BaseSampler, RandomSampler
from optuna.storages import BaseStorage, RDBStorage
from optuna.trial import FrozenTrial, TrialState
from sqlalchemy.exc import DBAPIError

from autotune.builder.recipe.knobs import Params
from autotune.builder.recipe.repairs import ONE_CONTEXT
from autotune.builder.result import ChipCheck
from autotune.builder.stages.stage import EnvironmentFault
from autotune.files import replacing
from autotune.search.results.ranking import RankedTrial, check_trial, rank
from autotune.search.study import optuna_trials
from autotune.search.study.optuna_trials import RESULT
from autotune.search.study.reader import BUSY_SECONDS, STUDY_NAME, Study
from autotune.search.study.recipes import recipe_for
from autotune.search.study.spec import FORMAT, LayerRanking, Measurement, Profile, StopReason
from autotune.search.study.trial import Proposal, TrialResult

_KEYS_OF_FORMAT_1 = ("plan", "screens", "ending", "record")
_PROPOSAL = "proposal"  # the user attribute of a trial that autotune enqueued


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
        **{f"profile.{number}": each.model_dump() for number, each in study.profiles.items()},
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


def create_study(study: Study) -> None:
    # SQLite would roll the journal of a killed and deleted study back into the new one.
    study.path.with_name(f"{study.path.name}-journal").unlink(missing_ok=True)
    with replaced(study) as optuna_study:
        Store.create(study, optuna_study)


@contextmanager
def opened(study: Study) -> Iterator[Store]:
    """Open a study for writing. The caller holds its lock, so a trial that is running is a dead one."""
    for number, result in study.trials.items():
        if result.status == "running":
            study.trials[number] = result.model_copy(update={"status": "interrupted", "counted": False})
    bring_up_to_date(study)
    with connected(study.path) as optuna_study:
        yield Store(study, optuna_study)
    with suppress(EnvironmentFault):  # the results are whole without it, and the next writer tries again
        bring_up_to_date(study)


class Store:
    """Keeps `study` and Optuna's in step. Only one thread uses it."""

    def __init__(self, study: Study, optuna_study: optuna.Study) -> None:
        self.study, self._optuna = study, optuna_study
        self._knobs = optuna_trials.knob_distributions(study.spec)
        self.changes = 0  # so that a reader knows whether what it derived from `study` still holds
        self._open: dict[int, optuna.Trial] = {}

    @classmethod
    def create(cls, study: Study, optuna_study: optuna.Study) -> Store:
        params = study.spec.with_own_tuning(study.spec.baseline)
        study.trials[0] = baseline = TrialResult(params=params, role="baseline", trial=0, status="waiting")
        fixed = optuna_trials.parameters(study.spec, params)[0]
        optuna_study.enqueue_trial(fixed, {RESULT: baseline.model_dump(mode="json")})
        return cls(study, optuna_study)

    def _writing(self) -> AbstractContextManager[None]:
        return writing(self.study.path)

    def _set(self, key: str, value: Any) -> None:
        with self._writing():
            self.changes += 1
            self._optuna.set_user_attr(key, value)

    def save_spec(self) -> None:
        self._set("spec", self.study.spec.model_dump(mode="json"))

    def save_settings(self) -> None:
        self._set("settings", self.study.settings.model_dump(mode="json"))

    def save_float_scores(self) -> None:
        self._set("float_scores", {key: each.model_dump() for key, each in self.study.float_scores.items()})

    def add_layer_ranking(self, ranking: LayerRanking) -> None:
        rankings = self.study.layer_rankings
        rankings[ranking.key] = ranking
        self._set("layer_rankings", {key: each.model_dump() for key, each in rankings.items()})

    def save_stop_reason(self, stop_reason: StopReason | None) -> None:
        self.study.stop_reason = stop_reason
        self._set("stop_reason", stop_reason and stop_reason.model_dump())

    def add_measurement(self, measurement: Measurement) -> None:
        self._set(f"measurement.{measurement.number}", measurement.model_dump())
        self.study.measurements.append(measurement)

    def add_profile(self, profile: Profile) -> None:
        self._set(f"profile.{profile.trial}", profile.model_dump())
        self.study.profiles[profile.trial] = profile

    def add_chip_check(self, check: ChipCheck) -> None:
        self._set(f"chip_check.{check.trial}", check.model_dump(mode="json"))
        self.study.chip_checks[check.trial] = check

    def trial_count(self) -> int:
        """It includes the proposals that were refused, which have no result."""
        with self._writing():
            return len(self._optuna.get_trials(deepcopy=False))

    def baseline(self) -> optuna.Trial | None:
        """Trial 0, until it starts. It leaves the queue at once, so that its probe can run before it."""
        if self.study.trials[0].status == "waiting" and 0 not in self._open:
            self._open[0] = self.ask(RandomSampler())
        return self._open[0] if self.study.trials[0].status == "waiting" else None

    def enqueue(self, proposal: Proposal) -> None:
        with self._writing():
            fixed = optuna_trials.parameters(self.study.spec, proposal.params)[0]
            self._optuna.enqueue_trial(fixed, {_PROPOSAL: proposal.model_dump()})

    def next_enqueued(self) -> tuple[FrozenTrial, Proposal | None] | None:
        """The trial that `ask` will return, if one waits. A trial of the user's has no proposal."""
        self.baseline()
        with self._writing():
            for trial in self._optuna.get_trials(deepcopy=False, states=(TrialState.WAITING,)):
                stored = trial.user_attrs.get(_PROPOSAL)
                return trial, Proposal.model_validate(stored) if stored else None
        return None

    def fix(self, waiting: FrozenTrial, params: Params) -> None:
        """Set a waiting trial's parameters in the spelling of the space, which the user's may lack."""
        fixed, distributions = optuna_trials.parameters(self.study.spec, params)
        with self._writing():
            for name, value in fixed.items():
                internal = distributions[name].to_internal_repr(value)
                self._optuna._storage.set_trial_param(waiting._trial_id, name, internal, distributions[name])

    def ask(self, sampler: BaseSampler, *, with_params: bool = True) -> optuna.Trial:
        with self._writing():
            self._optuna.sampler = sampler
            return self._optuna.ask(self._knobs if with_params else None)

    def refuse(self, trial: optuna.Trial, why: str) -> None:
        """End a trial that may not start. It has no result, and does not count."""
        with self._writing():
            trial.set_user_attr("refused", why)
            self._tell(trial, TrialState.PRUNED)

    def start(self, trial: optuna.Trial, proposal: Proposal, now: float) -> TrialResult:
        result = TrialResult(**dict(proposal), trial=trial.number, status="running", started=now)
        # A second try keeps the first one's recipe, and with it the stages that had finished.
        tried = (each.recipe for each in self.study.trials.values() if each.params == proposal.params)
        recipe = next(filter(None, tried), None) or recipe_for(self.study.spec, proposal.params)
        repairs = [each for each in recipe.repairs if each != ONE_CONTEXT or each in proposal.repairs]
        result.recipe = recipe.model_copy(update={"repairs": repairs + [ONE_CONTEXT] * proposal.is_hunt})
        with self._writing():
            for name, place in optuna_trials.parameters(self.study.spec, proposal.params)[0].items():
                if name not in self._knobs:
                    trial.suggest_int(name, place, place)
            trial.set_user_attr(RESULT, result.model_dump(mode="json"))
            self._open[trial.number] = trial
            self._keep(result)
        return result

    def finish(self, result: TrialResult) -> None:
        """The result is written first. If a crash follows, the next writer ends the trial by it."""
        row = check_trial(self.study.spec, self.study.spec.goal, result)
        with self._writing():
            trial = self._open.pop(result.trial)
            for key, value in optuna_trials.user_attrs(result, row).items():
                trial.set_user_attr(key, value)
            self._keep(result)
            for key, violation in optuna_trials.constraints(row).items():
                trial.set_constraint(key, violation)
            self._tell(trial, optuna_trials.STATES[result.status], optuna_trials.values(row))

    def revise(self, result: TrialResult) -> None:
        """Replace a finished trial's result. It is kept beside the trial until the file is written again."""
        if result.hef_hashes != self.study.trials[result.trial].hef_hashes:
            for each in self.study.measurements:  # which were those of another HEF
                if each.trial == result.trial:
                    each.fps, each.purpose = [], "replaced"
                    self._set(f"measurement.{each.number}", each.model_dump())
        self._set(f"{RESULT}.{result.trial}", result.model_dump(mode="json"))
        self._keep(result)

    def add_finished(self, result: TrialResult) -> TrialResult:
        """Store a trial that a rule ended before it could be proposed."""
        with self._writing():
            result = result.model_copy(update={"trial": self.trial_count()})
            row = check_trial(self.study.spec, self.study.spec.goal, result)
            self._optuna.add_trial(optuna_trials.frozen(self.study.spec, result, row))
            self._keep(result)
        return result

    def _keep(self, result: TrialResult) -> None:
        self.study.trials[result.trial] = result
        self.changes += 1

    def _tell(self, trial: optuna.Trial, state: TrialState, values: list[float] | None = None) -> None:
        # A sampler that has nothing left calls study.stop(), which raises after the trial is stored.
        with suppress(RuntimeError):
            self._optuna.tell(trial, values, state)
