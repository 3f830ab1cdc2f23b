"""Starting the next trial: an enqueued one, then one that a rule forces, then the sampler's choice."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import optuna
from optuna.samplers import BaseSampler, RandomSampler
from optuna.trial import FrozenTrial

from autotune.errors import AutotuneError
from autotune.findings import Finding, Notify
from autotune.recipe import knobs
from autotune.recipe.knobs import OPTIMIZATION_LEVEL
from autotune.samplers.candidate import ScoredSampler
from autotune.samplers.gaussian_process import Floats
from autotune.samplers.space import Points
from autotune.search.allowed import allowed_variants, check_variants, why_forbidden
from autotune.search.default_sampler import default_score, is_cheap, preferred
from autotune.search.extra_knobs import extras_score, has_many_extras
from autotune.search.forced_trials import doubtful_baseline, final_trials, forced_trials
from autotune.search.state import SearchState
from autotune.study.optuna_trials import read_enqueued
from autotune.study.remedy import with_remedies
from autotune.study.store import Store
from autotune.study.trial import Proposal, with_repairs

_MOST_REFUSALS = 25  # in a row; then the default sampler chooses that trial
_ALWAYS_COMPILED = ("baseline", "probe", "enqueued")

Asked = tuple[optuna.Trial, Proposal]


@dataclass(frozen=True)
class Proposer:
    store: Store
    sampler: BaseSampler | None = None  # None is the default
    notify: Notify = lambda finding: None

    def next_trial(self, state: SearchState) -> Asked | None:
        """None when nothing can start now."""
        if asked := self._from_queue(state):
            return asked
        # What the user enqueued is run even when the study has its number of trials.
        due = (each for each in forced_trials(state) if state.trials_left > 0 or each.role == "enqueued")
        if forced := next((each for each in due if state.fits(state.space.coded([each.params]))[0]), None):
            return self._forced(state, forced)
        if state.trials_left <= (1 if state.baseline_is_due and state.history.running else 0):
            return None
        finals = final_trials(state)
        reserved = float(state.durations.of(state.space.coded(each.params for each in finals)).sum())
        allowed = allowed_variants(state, reserved).variants
        if finals and (state.is_down_to(len(finals)) or not len(allowed)):
            return self._forced(
                state, finals[0] if finals[0].role == "baseline" else _with_inherited(state, finals[0])
            )
        if len(allowed):
            return self._sampled(state, allowed, reserved)
        last = next(
            (each for each in doubtful_baseline(state) if state.fits(state.space.coded([each.params]))[0]),
            None,
        )
        return self._forced(state, last) if last else None

    def _forced(self, state: SearchState, proposal: Proposal) -> Asked | None:
        if not state.can_begin(state.space.coded([proposal.params]))[0]:
            return None
        if proposal.role == "baseline" and (baseline := self.store.baseline()):
            return baseline, proposal
        self.store.enqueue(_with_skip_rule(state, proposal))
        return self._from_queue(state)

    def _from_queue(self, state: SearchState) -> Asked | None:
        while waiting := self.store.next_enqueued():
            trial, proposal = waiting
            if proposal:
                return self.store.ask(RandomSampler()), proposal
            try:
                fixed, candidates = _completions(state, trial)
            except ValueError as error:
                self.store.refuse(self.store.ask(RandomSampler(), with_params=False), str(error))
                self.notify(Finding("warning", f"The enqueued trial {trial.number} is not run. {error}"))
                continue
            self.store.fix(trial, fixed)
            asked = self.store.ask(ScoredSampler(candidates, partial(default_score, state)))
            return asked, Proposal(params=_knobs_of(state, asked) | fixed, role="enqueued")
        return None

    def _sampled(self, state: SearchState, allowed: Points, reserved: float) -> Asked | None:
        for _ in range(_MOST_REFUSALS):
            if self.sampler is None:
                break
            try:
                trial = self.store.ask(self.sampler)
            except (ValueError, RuntimeError, ImportError) as error:
                raise AutotuneError(f"The sampler failed: {error}. Resume with another one.") from error
            if not (why := why_forbidden(state, trial.params, reserved)):
                return trial, _chosen(state, trial)
            self.store.refuse(trial, why)
        if not len(candidates := preferred(state, allowed)):
            return None
        score = partial(default_score, state)
        if has_many_extras(state.history):
            candidates, score = (
                _with_any_extras(state, _best(candidates, score), reserved),
                partial(extras_score, state),
            )
        if state.is_overlapping and not state.can_begin(candidates := _best(candidates, score))[0]:
            return None
        trial = self.store.ask(ScoredSampler(candidates, score))
        return trial, _chosen(state, trial)


def _best(points: Points, score: Callable[[Points], Floats]) -> Points:
    return points[np.array([score(points).argmax()])]


def _with_any_extras(state: SearchState, point: Points, reserved: float) -> Points:
    """The allowed variants that differ from `point` only in the user's own knobs."""
    fixed = {knob: label for knob, label in point.params(0).items() if not knob.startswith(knobs.EXTRA)}
    others = allowed_variants(state, reserved, fixed).variants
    return others if len(others) else point


def _knobs_of(state: SearchState, trial: optuna.Trial) -> dict[str, str]:
    params = trial.params
    return {knob: params[knob] for knob in state.space.choices}


def _completions(state: SearchState, enqueued: FrozenTrial) -> tuple[dict[str, str], Points]:
    """What the user fixed, and the variants that have it. Exclusions only steer the knobs left open."""
    fixed = read_enqueued(state.history.spec, enqueued)
    points = next(state.space.parts([], state.random(), fixed))
    if not len(points):
        raise ValueError(knobs.conflict(fixed) or "No variant with these choices can be built.")
    return fixed, next(filter(len, (check_variants(state, points).variants, points)))


def _chosen(state: SearchState, trial: optuna.Trial) -> Proposal:
    proposal = Proposal(params=_knobs_of(state, trial))
    point = state.space.coded([proposal.params])
    is_first = not state.history.is_proven(point)[0] and len(state.space.choices[OPTIMIZATION_LEVEL]) > 1
    if is_first and is_cheap(state, point)[0]:
        proposal = Proposal(
            params=state.history.spec.without_tuning(proposal.params), role="probe", reason="new_graph"
        )
    return _with_skip_rule(state, _with_inherited(state, proposal))


def _with_inherited(state: SearchState, proposal: Proposal) -> Proposal:
    params = with_repairs(proposal.params, state.history.inherited_repairs[proposal.graph])
    params = with_remedies(params, state.history.inherited_remedies(params))
    return proposal.model_copy(update={"params": params})


def _with_skip_rule(state: SearchState, proposal: Proposal) -> Proposal:
    may_skip = bool(state.skips_compile(state.space.coded([proposal.params]))[0])
    skips = proposal.role == "remedy" or (may_skip and proposal.role not in _ALWAYS_COMPILED)
    return proposal.model_copy(update={"skip_compile_if_inaccurate": skips})
