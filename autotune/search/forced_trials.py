"""The trials that rules ask for. They are enqueued, so no sampler is asked."""

from __future__ import annotations

from collections.abc import Iterator

from autotune.recipe.knobs import COMPILER_EFFORT, KNOBS, OPTIMIZATION_LEVEL
from autotune.search.allowed import why_forbidden
from autotune.search.history import History, is_exhaustive
from autotune.search.ladder import next_remedy
from autotune.search.repairs import repairs_to_try
from autotune.search.state import SearchState
from autotune.study.trial import Proposal


def forced_trials(state: SearchState) -> Iterator[Proposal]:
    """Interrupted trials, the baseline with its probe, repairs and remedies; the most urgent first."""
    history, due = state.history, state.baseline_is_due
    yield from history.unfinished()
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
    if has_built or history.spec.script_file:
        yield from doubtful_baseline(state)


def doubtful_baseline(state: SearchState) -> Iterator[Proposal]:
    """The baseline, after it or its probe failed in a way that need not repeat. Other graphs go first."""
    history, baseline = state.history, _baseline(state.history)
    if state.is_banned(baseline.params) or baseline.graph in history.busy:
        return
    if state.baseline_is_due or any(
        each.role == "baseline" and history.may_retry(each) for each in history.attempts
    ):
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
    return (
        None if params == baseline.params else Proposal(params=params, role="probe", reason="before_baseline")
    )


def final_trials(state: SearchState) -> list[Proposal]:
    """The leader again: at the best level, and with the compiler's own exhaustive search."""
    history, moves = state.history, []
    if history.leader is None:
        return []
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
    return [move for move in moves if not why_forbidden(state, move.params)]
