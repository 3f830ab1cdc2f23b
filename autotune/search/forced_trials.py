"""The trials that rules ask for. They are enqueued, so no sampler is asked."""

from __future__ import annotations

import math
from collections.abc import Iterator

from autotune.recipe.knobs import COMPILER_EFFORT, KNOBS, OPTIMIZATION_LEVEL
from autotune.search.allowed import why_forbidden
from autotune.search.forecast import Surrogate
from autotune.search.history import LOWER_GOAL, History, is_exhaustive
from autotune.search.ladder import next_remedy
from autotune.search.repairs import repairs_to_try
from autotune.search.state import SearchState
from autotune.study.trial import Proposal

FINAL_TRIALS = 3  # at most
_BASELINE_WAITS = 4  # until the search has taken this many times as long as the baseline will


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
    if reopened and (leader is None or history.goal.maximize == "fps"):
        to_beat = history.known_log_fps.get(leader.result.trial, -math.inf) if leader else -math.inf
        expected = Surrogate(history).log_fps(history.space.coded(each.params for each in reopened))[0]
        yield from (reopened[index] for index in (-expected).argsort() if expected[index] > to_beat)


def _baseline_can_wait(state: SearchState) -> bool:
    """Once an accurate HEF exists, the baseline serves only for comparing. A user's script may win."""
    history = state.history
    if not state.baseline_is_due or history.spec.script_file or history.fastest_accurate is None:
        return False
    worth = _BASELINE_WAITS * state.durations.of(state.space.coded([history.spec.baseline]))[0]
    has_trials = not state.is_short and not state.is_down_to(FINAL_TRIALS)
    return bool(has_trials and sum(each.seconds for each in history.attempts) < worth < state.seconds_left)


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


def final_trials(state: SearchState) -> list[Proposal]:
    """A baseline that has waited. Then the leader, at the best level and with an exhaustive compile."""
    history, moves = state.history, []
    waiting = [_baseline(history)] if _baseline_can_wait(state) else []
    if history.leader is None:
        return waiting
    leader = history.leader.result
    params, level = history.space.nearest(leader.params), state.best_level(leader.params)
    if int(level) > int(leader.params[OPTIMIZATION_LEVEL]):
        moves.append(
            Proposal(params={**params, OPTIMIZATION_LEVEL: level}, role="polish", reason="best_level")
        )
    if not any(
        r.role == "max" or (is_exhaustive(r.params) and r.graph == leader.graph) for r in history.attempts
    ):
        with_max = {**params, COMPILER_EFFORT: "max", **KNOBS[COMPILER_EFFORT].requires["max"]}
        moves.append(Proposal(params=with_max, role="max", reason="exhaustive_effort"))
    return waiting + [move for move in moves if not why_forbidden(state, move.params)]
