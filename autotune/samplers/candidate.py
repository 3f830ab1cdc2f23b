"""An Optuna sampler for a listed set of costly candidates."""

import math
import threading
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NoReturn

import numpy as np
import optuna
import pandas as pd
from numpy.typing import NDArray
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.study import Study, StudyDirection
from optuna.trial import FrozenTrial, TrialState

from autotune.samplers.acquisition import Observations
from autotune.samplers.gaussian_process import Floats, Indices, Mask
from autotune.samplers.space import CodedSpace, Column, Points, plain

ParamValue = bool | int | float | str | None
_RANDOM_ROWS = 500
_ROWS_ONE_CHANGE_AWAY = 100
_ROWS_TWO_CHANGES_AWAY = 30
# The whole row is written to the trial at its first suggestion, so that other trials can avoid it at once.
_CLAIM = "candidate_sampler:params"
_ENQUEUED = "fixed_params"
# The number of best trials whose neighbours are always considered.
_LEADERS = 3
# Shorter durations are mostly scheduling noise, which would make a seeded search unrepeatable.
_MEANINGFUL_SECONDS = 2.0
# Shared by all samplers, because one that held a lock could not be pickled.
_CLAIM_LOCK = threading.Lock()


def distinct_rows(frame: pd.DataFrame) -> Points:
    _check_frame(frame)
    columns, codes = zip(*(_code_column(name, frame[name]) for name in frame.columns), strict=True)
    rows = Points(CodedSpace(columns), np.stack(codes).T)
    return Points(rows.space, np.asfortranarray(rows.codes[~rows.hashes.duplicated()]))  # read by column


def other_than(candidates: Points, tried: Points) -> Mask:
    rows = candidates.hashes.get_indexer(tried.hashes)
    others = np.ones(len(candidates), dtype=bool)
    others[rows[rows >= 0]] = False
    return others


def shortlist(candidates: Points, allowed: Mask, leaders: Points, rng: np.random.Generator) -> Indices:
    """Return a bounded number of allowed rows, shuffled: some at random, and some near each leader."""

    def some(rows: Mask, count: int) -> Indices:
        found = np.flatnonzero(rows)
        return found if len(found) <= count else rng.choice(found, count, replace=False)

    groups = [some(allowed, _RANDOM_ROWS)]
    for leader in leaders.codes.astype(candidates.codes.dtype):
        changes = (leader[:, None] != candidates.codes.T).sum(axis=0, dtype=np.uint16)
        groups.append(some(allowed & (changes == 1), _ROWS_ONE_CHANGE_AWAY))
        groups.append(some(allowed & (changes == 2), _ROWS_TWO_CHANGES_AWAY))
    return rng.permutation(np.unique(np.concatenate(groups)))


def _check_frame(frame: pd.DataFrame) -> None:
    if not isinstance(frame, pd.DataFrame):
        raise ValueError(f"candidates must be a pandas DataFrame, not {type(frame).__name__}.")
    if frame.empty:
        raise ValueError(f"candidates is empty: it has {len(frame)} rows and {frame.shape[1]} columns.")
    for name in frame.columns:
        if not isinstance(name, str):
            raise ValueError(f"Column names must be strings, as parameter names are, but one is {name!r}.")
    if frame.columns.has_duplicates:
        raise ValueError(
            f"candidates has two columns named {frame.columns[frame.columns.duplicated()][0]!r}."
        )


def _code_column(name: str, cells: "pd.Series[Any]") -> tuple[Column, NDArray[np.signedinteger[Any]]]:
    unsuitable = f"Column {name!r} may hold only numbers, booleans, strings and None"
    try:
        codes, distinct = pd.factorize(cells, use_na_sentinel=False)
    except TypeError as error:
        raise ValueError(f"{unsuitable} ({error}).") from None
    values = [plain(value) for value in distinct]
    for value in values:
        if not isinstance(value, ParamValue):
            raise ValueError(f"{unsuitable}, not {value!r}.")
    column = Column(name, values, may_be_ordered=not isinstance(cells.dtype, pd.CategoricalDtype))
    return column, codes.astype(np.min_scalar_type(-len(values)))


class CandidateSampler(optuna.samplers.BaseSampler):
    """Proposes rows of `candidates`, never one twice, in a study that suggests each column as a categorical.

    Each proposal has the highest expected improvement, times the chance of building and of meeting the
    constraints, per expected second. Numeric columns are ordered; strings and pandas categories are not.

    - A PRUNED trial means "did not build". A FAIL teaches nothing, and its row returns only if enqueued.
    - Minimums are set with `trial.set_constraint`.
    - A trial's cost is its user attribute "seconds", else its duration if trials last seconds or more.
    - An enqueued trial may fix some of the columns; the sampler chooses the rest.
    - All state is in the study, so a resumed search proposes what an unbroken one would. Threads may share
      a study, but only one process should ask at a time.
    - When no row is left, `study.optimize` stops, and a suggestion outside it raises `RuntimeError`.

    Example:
        >>> rows = pd.DataFrame({"size": [320, 320, 640], "effort": ["low", "max", "low"]})
        >>> def objective(trial):
        ...     size = trial.suggest_categorical("size", [320, 640])
        ...     return size + len(trial.suggest_categorical("effort", ["low", "max"]))
        >>> study = optuna.create_study(sampler=CandidateSampler(rows))
        >>> study.optimize(objective)
        >>> len(study.trials)
        3
    """

    def __init__(self, candidates: pd.DataFrame, seed: int = 0) -> None:
        if not isinstance(seed, int | np.integer) or seed < 0:
            raise ValueError(f"seed must be a whole number, zero or more, not {seed!r}.")
        self._candidates = distinct_rows(candidates)
        self._seed = int(seed)

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        # The order of each parameter's choices is unknown until it is suggested.
        return {}

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        return {}

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        columns = self._candidates.space.columns
        if param_name not in columns:
            raise ValueError(f"Parameter {param_name!r} is not a column of the candidates: {list(columns)}.")
        choices = _choices_by_value(columns[param_name], param_distribution)
        claim = trial.system_attrs.get(_CLAIM) or self._claim_row(study, trial)
        return choices[claim[param_name]]

    def before_trial(self, study: Study, trial: FrozenTrial) -> None:
        # Optuna fills in a parameter that has one choice by itself, so a lone row would repeat unnoticed.
        lone_row_is_taken = len(self._candidates) == 1 and trial.number > 0
        if lone_row_is_taken and _ENQUEUED not in trial.system_attrs:
            raise RuntimeError("The only candidate has been proposed; none is left.")

    def after_trial(
        self, study: Study, trial: FrozenTrial, state: TrialState, values: Sequence[float] | None
    ) -> None:
        trials = _all_trials(study)
        if len(trials) < len(self._candidates) or any(t.state == TrialState.WAITING for t in trials):
            return
        points, located = self._candidates.space.locate([_setting(t) for t in trials])
        if not other_than(self._candidates, points[located]).any():
            _stop_optimizing(study)

    def _claim_row(self, study: Study, trial: FrozenTrial) -> dict[str, ParamValue]:
        with _CLAIM_LOCK:
            claim = self._candidates.params(self._choose_row(study, trial))
            study._storage.set_trial_system_attr(trial._trial_id, _CLAIM, claim)
        return claim

    def _choose_row(self, study: Study, trial: FrozenTrial) -> int:
        candidates = self._candidates
        others = [other for other in _all_trials(study) if other.number != trial.number]
        points, located = candidates.space.locate([_setting(other) for other in others])
        others, points = [others[index] for index in np.flatnonzero(located)], points[located]

        untried = other_than(candidates, points)
        if not untried.any():
            self._end_search(study)
        fixed = _setting(trial)
        allowed = untried & candidates.matching(fixed)
        if not allowed.any():
            raise ValueError(f"No untried candidate has the values that this trial fixes: {fixed}.")
        if allowed.sum() == 1:
            return int(allowed.argmax())

        informative = [index for index, other in enumerate(others) if other.state != TrialState.FAIL]
        others, points = [others[index] for index in informative], points[np.array(informative, np.intp)]
        seen = self._observations(others, points, study.directions)
        rng = np.random.default_rng([self._seed, trial.number])
        ranking = seen.ranking(rng)
        rows = shortlist(candidates, allowed, points[ranking[:_LEADERS]], rng)
        scores = seen.abridged(ranking).acquisition_score(candidates[rows].features(), rng)
        return int(rows[scores.argmax()])

    def _observations(
        self, trials: list[FrozenTrial], points: Points, directions: list[StudyDirection]
    ) -> Observations:
        return Observations(
            features=points.features(),
            ordered=points.space.ordered,
            hints=points.space.hints,
            finished=np.array([trial.state.is_finished() for trial in trials], dtype=bool),
            gains=_gains(trials, directions),
            violations=_violations(trials),
            seconds=_seconds(trials),
        )

    def _end_search(self, study: Study) -> NoReturn:
        message = f"All {len(self._candidates)} candidates have been proposed; none is left."
        # Only this exception lets `study.optimize` drop a trial that it has started and return normally.
        raise optuna.TrialPruned(message) if _stop_optimizing(study) else RuntimeError(message)


class ChosenSampler(CandidateSampler):
    """Suggests one point, which the caller has chosen."""

    def __init__(self, point: Points) -> None:
        self._candidates = point

    # The caller has left out what was tried, and decides when the search ends.
    before_trial = optuna.samplers.BaseSampler.before_trial
    after_trial = optuna.samplers.BaseSampler.after_trial

    def _choose_row(self, study: Study, trial: FrozenTrial) -> int:
        return 0


def _all_trials(study: Study) -> list[FrozenTrial]:
    # `study.get_trials` would show only one bracket under a Hyperband pruner.
    return study._storage.get_all_trials(study._study_id, deepcopy=False)


def _stop_optimizing(study: Study) -> bool:
    """Stop `study.optimize`, and return whether this thread was inside it."""
    try:
        study.stop()
    except RuntimeError:
        return False
    return True


def _setting(trial: FrozenTrial) -> Mapping[str, Any]:
    """Return the parameters that a trial has, or will have once they are all suggested."""
    attributes = trial.system_attrs
    return {**attributes.get(_CLAIM, {}), **attributes.get(_ENQUEUED, {}), **trial.params}


def _choices_by_value(column: Column, distribution: BaseDistribution) -> dict[ParamValue, Any]:
    if not isinstance(distribution, CategoricalDistribution):
        raise ValueError(f"Parameter {column.name!r} must be suggested as a categorical, not {distribution}.")
    choices = {plain(choice): choice for choice in distribution.choices}
    for value in column.values:
        if value not in choices:
            raise ValueError(f"The choices for {column.name!r} lack {value!r}, which a candidate has.")
    return choices


def _gains(trials: list[FrozenTrial], directions: list[StudyDirection]) -> Floats:
    signs = [1.0 if direction == StudyDirection.MAXIMIZE else -1.0 for direction in directions]
    unknown = [math.nan] * len(signs)
    values = [trial.values if trial.state == TrialState.COMPLETE else unknown for trial in trials]
    gains: Floats = np.array(values, dtype=float).reshape(len(trials), len(signs)) * np.array(signs)
    return gains


def _violations(trials: list[FrozenTrial]) -> Floats:
    constraints = [trial.constraints if trial.state.is_finished() else {} for trial in trials]
    names = sorted({name for by_name in constraints for name in by_name})
    violations = [[by_name.get(name, math.nan) for name in names] for by_name in constraints]
    return np.array(violations, dtype=float).reshape(len(trials), len(names))


def _seconds(trials: list[FrozenTrial]) -> Floats:
    """Return what each trial cost, or NaN where that is unknown."""
    stated = np.array([_stated_seconds(trial) for trial in trials])
    # A trial that was added, not run, has a duration of zero.
    durations = np.array([trial.duration.total_seconds() if trial.duration else np.nan for trial in trials])
    timed = np.isnan(stated) & (durations > 0)
    if timed.any() and np.quantile(durations[timed], 0.75) >= _MEANINGFUL_SECONDS:
        return np.where(timed, durations, stated)
    return stated


def _stated_seconds(trial: FrozenTrial) -> float:
    seconds = trial.user_attrs.get("seconds")
    if trial.state.is_finished() and isinstance(seconds, Real) and 0 <= float(seconds) < math.inf:
        return float(seconds)
    return math.nan
