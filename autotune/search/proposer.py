"""Starting the next trial: an enqueued one, then one that a rule forces, then the sampler's choice."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import optuna
from optuna.samplers import BaseSampler, RandomSampler
from optuna.trial import FrozenTrial

from autotune.builder.recipe import knobs
from autotune.builder.recipe.knobs import COMPILER_EFFORT, KNOBS, OPTIMIZATION_LEVEL
from autotune.builder.recipe.repairs import ONE_CONTEXT
from autotune.errors import AutotuneError
from autotune.findings import Finding, Notify
from autotune.samplers.candidate import ChosenSampler
from autotune.samplers.space import Points
from autotune.search.rules.history import LOWER_GOAL, History, is_exhaustive
from autotune.search.rules.remedies import next_remedy
from autotune.search.rules.repairs import repairs_to_try
from autotune.search.rules.sampler import default_scores, is_cheap, preferred
from autotune.search.rules.state import SearchState, allowed_variants, check_variants, why_forbidden
from autotune.search.rules.surrogate import Surrogate
from autotune.search.study.optuna_trials import read_enqueued
from autotune.search.study.store import Store
from autotune.search.study.trial import Proposal, TrialResult, with_remedies, with_repairs

FINAL_TRIALS = 3  # at most
_BASELINE_WAITS = 4  # until the search has taken this many times as long as the baseline will
_ON_THE_TRAIL, _MOST_ON_THE_TRAIL = 0.3, 6  # a chance of one context, and trials
_FAR_FASTER, _MAY_BE_CURED = 0.4, 0.15  # a logarithm of FPS, and a chance
_MOST_REFUSALS = 25  # in a row; then the default sampler chooses that trial
_ALWAYS_COMPILED = ("baseline", "probe", "enqueued", "hunt")
Asked = tuple[optuna.Trial, Proposal]


def forced_trials(state: SearchState) -> Iterator[Proposal]:
    """Interrupted trials, an earlier winner, the baseline, repairs and remedies; the most urgent first."""
    history, due = state.history, state.baseline_is_due and not _baseline_can_wait(state)
    yield from _unfinished(history)
    if (params := history.spec.earlier_winner) and not history.has_tried(params):
        yield Proposal(params=params, role="reused", reason="earlier_winner")
    baseline = _baseline(history)
    probe = _probe_for(baseline, history) if due else None
    possible = due and not state.is_banned(baseline.params)
    has_built = baseline.graph in history.built_graphs
    if (due and (probe is None or has_built)) or (possible and state.trials_left == 1):
        yield baseline
    elif probe and (hunt := _first_hunt(probe, history)):
        yield hunt
    elif probe and not history.has_tried(probe.params):
        yield probe
    yield from repairs_to_try(history)
    if isinstance(remedy := next_remedy(state), Proposal):
        yield remedy
    # What failed its probe may still build as the user wrote it, for example with its placement lines.
    if (has_built or history.spec.script_file) and not _baseline_can_wait(state):
        yield from doubtful_baseline(state)


def _unfinished(history: History) -> Iterator[Proposal]:
    """Of the many that a lower minimum reopens, only those that should lead. The sampler has the rest."""
    reopened = []
    for proposal in history.unfinished():
        if proposal.reason == LOWER_GOAL:
            reopened.append(proposal)
        else:
            yield proposal
    leader = history.leader
    if reopened and (leader is None or history.goal.wants_speed):
        to_beat = history.known_log_fps.get(leader.result.trial, -math.inf) if leader else -math.inf
        expected = Surrogate(history).log_fps(history.space.coded(each.params for each in reopened))
        yield from (reopened[index] for index in (-expected).argsort() if expected[index] > to_beat)


def _baseline_can_wait(state: SearchState) -> bool:
    """Once an accurate HEF exists, the baseline serves only for comparing. A user's script may win."""
    history = state.history
    if not state.baseline_is_due or history.spec.script_file:
        return False
    if history.fastest_accurate is None and not _is_on_the_trail(state):
        return False
    worth = _BASELINE_WAITS * state.durations.of(state.space.coded([history.spec.baseline]))[0]
    has_trials = not state.is_short and not state.is_down_to(FINAL_TRIALS)
    return bool(has_trials and sum(each.seconds for each in history.attempts) < worth < state.seconds_left)


def _is_on_the_trail(state: SearchState) -> bool:
    """Whether a few quick hunts are likely to find one context before several have been compiled."""
    history = state.history
    hunts = [each for each in history.study.trials.values() if each.is_hunt and each.status != "interrupted"]
    if not hunts or history.failures or len(hunts) + len(history.attempts) > _MOST_ON_THE_TRAIL:
        return False
    return bool(history.contexts.chance(allowed_variants(state).variants).max(initial=0) > _ON_THE_TRAIL)


def _first_hunt(probe: Proposal, history: History) -> Proposal | None:
    """A compile that is held to one context says within seconds how far that is, and may be the probe."""
    choices = history.space.choices
    is_first = not (history.attempts or history.misses or history.spec.splits.get(probe.graph[1]))
    if not is_first or history.contexts.least_chance > 1 or "1" not in choices[COMPILER_EFFORT]:
        return None
    roomiest = max(choices[knobs.MAX_UTILIZATION], key=knobs.mean_utilization)
    params = {**probe.params, COMPILER_EFFORT: "1", knobs.MAX_UTILIZATION: roomiest}
    return Proposal(params=params, role="probe", reason=ONE_CONTEXT)


def doubtful_baseline(state: SearchState) -> Iterator[Proposal]:
    """The baseline, after it or its probe failed in a way that need not repeat. Other graphs go first."""
    history, baseline = state.history, _baseline(state.history)
    is_wanted = state.baseline_is_due or any(
        each.role == "baseline" and history.may_retry(each) for each in history.attempts
    )
    if is_wanted and not (state.is_banned(baseline.params) or baseline.graph in history.busy):
        yield baseline


def _baseline(history: History) -> Proposal:
    return Proposal(params=history.spec.with_own_tuning(history.spec.baseline), role="baseline")


def _probe_for(baseline: Proposal, history: History) -> Proposal | None:
    """A cheap build of a costly baseline's graph. It avoids `max`, which would hide a failing layer."""
    spec, space = history.spec, history.space
    params = {
        **spec.baseline,
        OPTIMIZATION_LEVEL: min(space.cheapest_level, spec.baseline[OPTIMIZATION_LEVEL], key=int),
    }
    if is_exhaustive(params):
        quick = (effort for effort in ("1", "0") if effort in space.choices[COMPILER_EFFORT])
        params[COMPILER_EFFORT] = next(quick, params[COMPILER_EFFORT])
    params = spec.without_tuning(params)
    if params != baseline.params and "0" in space.choices[COMPILER_EFFORT]:
        params[COMPILER_EFFORT] = "0"
    return (
        None if params == baseline.params else Proposal(params=params, role="probe", reason="before_baseline")
    )


def _worth_finishing(state: SearchState) -> TrialResult | None:
    """A far faster trial than the leader, such as one with one context, that a better level may cure."""
    history, speeds = state.history, state.history.known_log_fps
    assert history.leader
    least = speeds.get(history.leader.result.trial, math.inf) + _FAR_FASTER
    missed = (row.result for row in history.built if row.accuracy_misses and history.goal.wants_speed)
    for result in sorted(missed, key=lambda each: -speeds.get(each.trial, 0)):
        if speeds.get(result.trial, 0) > least:
            best = state.at_best_level(state.space.coded([history.space.nearest(result.params)]))
            if (
                not why_forbidden(state, best.params(0))
                and Surrogate(history).chance_accurate(best)[0] > _MAY_BE_CURED
            ):
                return result
    return None


def final_trials(state: SearchState) -> list[Proposal]:
    """A baseline that has waited. Then the leader, at the best level and with an exhaustive compile."""
    history, moves = state.history, []
    waiting = [_baseline(history)] if _baseline_can_wait(state) else []
    if history.leader is None:
        return waiting
    leader = _worth_finishing(state) or history.leader.result
    params, level = history.space.nearest(leader.params), state.best_level(leader.params)
    if int(level) > int(leader.params[OPTIMIZATION_LEVEL]):
        moves.append(
            Proposal(params={**params, OPTIMIZATION_LEVEL: level}, role="polish", reason="best_level")
        )
    if leader is not history.leader.result:  # its exhaustive compile waits until it leads
        params = history.space.nearest((leader := history.leader.result).params)
    if not any(
        r.role == "max" or (is_exhaustive(r.params) and r.graph == leader.graph) for r in history.attempts
    ):
        with_max = {**params, COMPILER_EFFORT: "max", **KNOBS[COMPILER_EFFORT].requires["max"]}
        moves.append(Proposal(params=with_max, role="max", reason="exhaustive_effort"))
    return waiting + [move for move in moves if not why_forbidden(state, move.params)]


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
            asked = self.store.ask(ChosenSampler(_best(state, candidates)[0]))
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
        best, is_hunt = _best(state, candidates)
        if not state.can_begin(best)[0]:
            return None
        trial = self.store.ask(ChosenSampler(best))
        return trial, _chosen(state, trial, is_hunt=is_hunt)


def _best(state: SearchState, points: Points) -> tuple[Points, bool]:
    """The default sampler's choice, and whether it is a hunt."""
    scores, hunts = default_scores(state, points)
    return points[np.array([scores.argmax()])], bool(hunts[scores.argmax()])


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


def _chosen(state: SearchState, trial: optuna.Trial, *, is_hunt: bool = False) -> Proposal:
    proposal = Proposal(params=_knobs_of(state, trial))
    point = state.space.coded([proposal.params])
    is_first = not state.history.is_proven(point)[0] and len(state.space.choices[OPTIMIZATION_LEVEL]) > 1
    if is_first and is_cheap(state, point)[0]:
        proposal = Proposal(
            params=state.history.spec.without_tuning(proposal.params), role="probe", reason="new_graph"
        )
    if is_hunt:
        proposal.role, proposal.reason = "hunt", ONE_CONTEXT
    return _with_skip_rule(state, _with_inherited(state, proposal))


def _with_inherited(state: SearchState, proposal: Proposal) -> Proposal:
    params = with_repairs(proposal.params, state.history.inherited_repairs[proposal.graph])
    params = with_remedies(params, state.history.inherited_remedies(params))
    return proposal.model_copy(update={"params": params})


def _with_skip_rule(state: SearchState, proposal: Proposal) -> Proposal:
    may_skip = bool(state.skips_compile(state.space.coded([proposal.params]))[0])
    skips = proposal.role == "remedy" or (may_skip and proposal.role not in _ALWAYS_COMPILED)
    return proposal.model_copy(update={"skip_compile_if_inaccurate": skips})
