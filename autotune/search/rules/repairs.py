"""Which repair to try after a failure. It stays inside the space, so a fixed knob is never changed."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from autotune.builder.recipe import repairs
from autotune.builder.recipe.knobs import (
    COMPILER_EFFORT,
    END_NODES,
    MAX_UTILIZATION,
    RESOLUTION,
    Params,
    mean_utilization,
    read_settings,
)
from autotune.builder.stages.stage import Failure
from autotune.hailo.alls import settings
from autotune.hailo.alls.commands import placements
from autotune.hailo.alls.proposals import proposed_in
from autotune.hailo.alls.syntax import parse
from autotune.hailo.diagnosis.causes import NOISE_ANALYSIS
from autotune.hailo.diagnosis.explanation import LOW_SNR_DB
from autotune.search.results.goal import CHIP_MISMATCH, shortfall
from autotune.search.results.ranking import RankedTrial
from autotune.search.rules.history import TIMEOUTS, History, is_exhaustive
from autotune.search.study.trial import OWN_TUNING, Proposal, TrialResult, with_remedies, with_repairs

_TRIES_OF_A_REPAIR = 2
_PROPOSALS_FOR_A_LAYER = 3
_BEST_UTILIZATION = 0.9
_TIMEOUTS_TO_REPAIR = 2  # on a graph that builds with other settings


class _ScriptFacts(NamedTuple):
    has_placements: bool
    noise_analysis: str | None
    context_mode: str


@lru_cache(maxsize=4096)  # every failure is looked at again before each trial
def _facts_of(text: str) -> _ScriptFacts:
    script = parse(text)
    mode = settings.context_mode(script)
    return _ScriptFacts(bool(placements(script)), settings.noise_analysis_policy(script), mode)


@dataclass(frozen=True)
class _Change:
    """New choices for some knobs, or else the script repair that `reason` names."""

    reason: str
    choices: Params = field(default_factory=dict)
    layer: str | None = None
    lines: list[str] = field(default_factory=list)  # the repairs for PROPOSED_LINES


def _as_proposed(history: History, result: TrialResult, failure: Failure) -> _Change | None:
    """Add the compiler's own lines. Its second range for a layer is hardly wider, so that one is doubled."""
    if not proposed_in(failure.lines):
        return None
    repeats, earlier = 0, result
    while earlier.reason == repairs.PROPOSED_LINES and earlier.parent is not None:
        earlier = history.study.trials[earlier.parent]
        repeats += bool(earlier.failure and earlier.failure.layer == failure.layer)
    knobs, lines = read_settings(parse(result.script)), []
    for line in proposed_in(failure.lines, 2 if repeats else 1):
        changes_a_knob = read_settings(parse(f"{result.script}\n{line}")) != knobs
        if not changes_a_knob and (repair := repairs.of_line(line)):
            lines.append(repair)
    if repeats >= _PROPOSALS_FOR_A_LAYER or set(lines) <= set(result.repairs):
        return None
    return _Change(repairs.PROPOSED_LINES, lines=lines)


def _repairs_after(result: TrialResult, change: _Change) -> list[str]:
    if change.choices:
        return result.repairs
    if not change.lines:
        return [*result.repairs, repairs.with_layer(change.reason, change.layer)]
    layers = set(map(repairs.layer_of, change.lines)) - {""}  # their earlier lines are replaced
    kept = [old for old in result.repairs if not (repairs.line_of(old) and repairs.layer_of(old) in layers)]
    return kept + change.lines


def _split_around(history: History, result: TrialResult, failure: Failure) -> _Change | None:
    """Put the node on the host, once no other cut is left. A layer that is too large must shrink first."""
    if not failure.node or history.built_graphs or failure.node in repairs.host_nodes(result.repairs):
        return None
    choices, failed = history.space.choices, {row.result.graph for row in history.failures}
    size, first_cut = result.resolution, choices[END_NODES][0]
    if failure.kind == "layer_infeasible":
        size = min(choices[RESOLUTION], key=history.spec.pixel_share)
    tried = {cut for resolution, cut in failed if resolution == size or failure.kind != "layer_infeasible"}
    # A split does not depend on the cut, so one of them is enough.
    if not tried.issuperset(choices[END_NODES]) or result.graph != (size, first_cut):
        return None
    return _Change(repairs.ON_HOST, layer=repairs.layer_of(repairs.on_host(failure.node)))


def _after_failure(history: History, result: TrialResult, failure: Failure) -> _Change | None:
    choices, kind, script = history.space.choices, failure.kind, _facts_of(result.script)
    if kind == CHIP_MISMATCH:
        return next((_Change(each) for each in history.spec.chip_repairs if each not in result.repairs), None)
    if proposed := _as_proposed(history, result, failure):
        return proposed
    if kind in ("compiler_crash", "script_invalid_reference", "unknown") and script.has_placements:
        return _Change(repairs.NO_PLACEMENTS)
    if split := _split_around(history, result, failure):
        return split
    if failure.stage == "parse" and not failure.is_from_outside:
        unparsed = (row for row in history.failures if row.failure and row.failure.stage == "parse")
        failed = {row.result.params[END_NODES] for row in unparsed}
        cut = next((cut for cut in choices[END_NODES] if cut not in failed), None)
        return _Change("next_end_nodes", {END_NODES: cut}) if cut and not history.built_graphs else None
    # A crash may leave no sign of its step, and the noise analysis is the least tried one.
    unexplained = kind in ("compiler_crash", "unknown", "script_syntax") and not result.stage("emulate")
    policy, asked = script.noise_analysis, _facts_of(history.spec.script).noise_analysis
    if (
        asked is None
        and policy != "disabled"
        and (failure.cause == NOISE_ANALYSIS or (unexplained and policy))
    ):
        return _Change(repairs.NO_NOISE_ANALYSIS)
    if kind == "gpu_out_of_memory":
        return _Change(repairs.SMALL_BATCH)
    if kind == "quant_shift_delta" and failure.layer and "pool" in failure.layer:
        return _Change(repairs.POOL_REDUCTION, layer=failure.layer.rpartition("/")[2])
    keeps_timing_out = kind in TIMEOUTS and history.timeouts[result.graph] >= _TIMEOUTS_TO_REPAIR
    is_avoidable = result.graph in history.built_graphs and result.role != "baseline" and not keeps_timing_out
    if failure.stage != "compile" or is_avoidable:
        return None  # where the graph builds with other settings, this failure is cheaper to avoid
    if is_exhaustive(result.params):
        return None
    if kind in TIMEOUTS and script.context_mode == "allowed":
        return _Change(repairs.FORCED_CONTEXTS)
    if kind in TIMEOUTS:
        return _Change("lower_effort", {COMPILER_EFFORT: "0"})
    own = mean_utilization(result.params[MAX_UTILIZATION])
    higher = [label for label in choices[MAX_UTILIZATION] if mean_utilization(label) > own]
    if kind in ("context_io_overflow", "no_valid_partition") and higher:
        best = min(higher, key=lambda label: abs(mean_utilization(label) - _BEST_UTILIZATION))
        return _Change("higher_utilization", {MAX_UTILIZATION: best})
    return None


def _after_weak_output(history: History, row: RankedTrial) -> _Change | None:
    result, leader = row.result, history.leader
    if not result.weakest_layer:
        return None
    weak = result.score.snr_db is not None and result.score.snr_db < max(
        LOW_SNR_DB, history.goal.min_snr_db or 0
    )
    contends = (
        leader is None or leader is row or (result.estimated_fps or 0) > (leader.result.estimated_fps or 0)
    )
    is_remedied = history.spec.remedies and (shortfall(history.goal, result.score) or 0) > 0
    if weak and contends and not is_remedied:
        return _Change(repairs.SIXTEEN_BITS, layer=result.weakest_layer)
    return None


def repairs_to_try(history: History) -> Iterator[Proposal]:
    repaired = {result.parent for result in history.attempts}
    tried = [row for row in history.ended if row.result.role == "repair"]
    in_vain = Counter(row.result.reason for row in tried if not history.repair_helped(row))
    for row in history.ended:
        result = row.result
        failure = row.failure if row.status == "failed" else None
        # A failure whose repair was the next cut may still need a split.
        may_split = failure and _split_around(history, result, failure)
        # A HEF may reach the chip long after another one has shown which repair its graph needs.
        is_current = history.is_current(result) or row.chip_check == "failed"
        if (result.trial in repaired and not may_split) or not is_current:
            continue
        change = _after_failure(history, result, failure) if failure else _after_weak_output(history, row)
        # Each of these gets one step further, so it is not given up.
        goes_on = change and (END_NODES in change.choices or change.lines or change.reason == repairs.ON_HOST)
        if change and (goes_on or in_vain[change.reason] < _TRIES_OF_A_REPAIR):
            params = with_repairs(
                {**history.space.nearest(result.params), **change.choices}, _repairs_after(result, change)
            )
            params = with_remedies(params, result.remedies)
            params = history.spec.with_own_tuning(params) if OWN_TUNING in result.params else params
            if history.space.holds(params) and not history.has_tried(params):
                yield Proposal(params=params, role="repair", reason=change.reason, parent=result.trial)
