"""What to try next for a variant that quantization makes too inaccurate."""

import math
from collections import Counter
from collections.abc import Iterator

from autotune.builder.compilers.registry import COMPILERS
from autotune.builder.recipe.knobs import COMPRESSION_LEVEL, END_NODES, OPTIMIZATION_LEVEL, Params
from autotune.builder.recipe.repairs import LONGER_TUNING, MORE_CALIBRATION, TRANSFORMER_LINES, WIDE_OUTPUTS
from autotune.builder.scoring.score import on_same_samples
from autotune.search.results.goal import shortfall
from autotune.search.rules.history import History, QuantizationGroup
from autotune.search.rules.rehearsal import ALL_CLIPPED, Analysis, best_rehearsed, can_16_bits_help
from autotune.search.rules.state import MARGIN, SearchState
from autotune.search.study.spec import LayerRanking
from autotune.search.study.trial import (
    ALL_16BIT,
    COST_SPEED,
    LAYERS_4BIT,
    LAYERS_16BIT,
    LAYERS_CLIPPED,
    LEVELS,
    SLOW,
    Proposal,
    TrialResult,
    name_of,
    nodes_of,
    nodes_with,
    remedies_of,
    remedy_for,
    with_remedies,
)

TAKE_BACK = "take_back"
CARRIED_OVER = "carried_over"
COMPILERS_LAYERS = "compilers_layers"
HIGHER_LEVEL = "higher_level"
REHEARSED = "rehearsed"
_TRIES_IN_VAIN = 2  # after which a step is left out for every variant
_WORTH_RESCUING = 0.03  # more speed than the leader's, as a logarithm
_MOST_OF_THE_BUDGET = 0.5  # for rescuing faster variants, while one already meets the minimums
_MOST_OF_THE_ERROR = 0.5  # such a layer's remedy is needed more than the others
_LIKELY_TO_FIT = 0.5
_FIRST_GROUPS, _CLIPPED = 3, 4


Attempt = tuple[str, Params] | Analysis  # a reason and the parameters to try


def next_remedy(state: SearchState) -> Proposal | Analysis | None:
    history = state.history
    if not history.spec.remedies or state.trials_left <= 0:
        return None
    tried = [each for each in history.attempts if each.role == "remedy" and each.status != "running"]
    in_vain = [each for each in tried if not history.families.of(each).helped(each)]
    counts = Counter(each.reason for each in in_vain)
    for family, base, steps in _ladders(state):
        if any(result.status == "running" for result in family.trials):
            continue
        failed = {each.reason for each in in_vain if history.families.of(each) is family}
        for step in steps:
            if isinstance(step, Analysis):
                if _has_time(state, base):
                    return step
                break
            reason, params = step
            proposal = Proposal(params=dict(params), role="remedy", reason=reason, parent=base.trial)
            is_new = all(set(each.remedies) != set(proposal.remedies) for each in family.at_level(params))
            may_help = reason in (TAKE_BACK, CARRIED_OVER, LAYERS_4BIT) or (
                reason not in failed and counts[reason] < _TRIES_IN_VAIN
            )
            if is_new and may_help and _has_time(state, proposal):
                return proposal
    return None


def _ladders(state: SearchState) -> Iterator[tuple[QuantizationGroup, TrialResult, Iterator[Attempt]]]:
    """Each family that is worth a step, with the trial to start from and the steps in their order."""
    history = state.history
    if (leader := history.fastest_accurate) is None:
        if (family := history.most_accurate) and not family.accurate:
            yield family, family.best, _sparing_one_context(state, family)
        return
    family = history.families.of(leader)
    base = min(
        (each for each in family.at_level(leader.params) if each in family.accurate),
        key=lambda each: (len(each.remedies), each is not leader),
        default=leader,
    )
    if history.goal.wants_speed:
        yield family, base, _remove_remedies(history, family, base)
        narrow = QuantizationGroup(family.aim, [each for each in family.trials if not _is_wide(each.params)])
        has_lost_it = (leader.contexts or 1) > 1 and _is_wide(leader.params)
        if has_lost_it and narrow.shortfalls and not narrow.accurate and _fits(history, narrow.best.params):
            steps = _add_remedies(state, narrow)
            yield family, narrow.best, (s for s in steps if isinstance(s, Analysis) or not _is_wide(s[1]))
    elif history.leader and _has_budget_for_rescues(state):
        yield from (
            (each, each.best, _add_remedies(state, each)) for each in _with_accuracy_to_gain(history, leader)
        )
    is_wanted = len(history.space.choices[COMPRESSION_LEVEL]) > 1 or not history.goal.wants_speed
    if is_wanted and not any(
        _lost_accuracy(history, each) for each in history.attempts if each.reason == LAYERS_4BIT
    ):
        yield family, leader, _least_sensitive_in_4_bits(history, leader)
    if _has_budget_for_rescues(state) and (history.goal.wants_speed or not history.leader):
        missed = (row.result for row in history.ended if row.accuracy_misses or row.status == "pruned")
        families = dict.fromkeys(map(history.families.of, missed))
        rivals = [
            each
            for each in families
            if each.shortfalls and not each.accurate and _could_win(history, each, leader)
        ]
        for family in sorted(rivals, key=lambda each: each.shortfalls[each.best.trial]):
            yield family, family.best, _sparing_one_context(state, family)


def _is_wide(params: Params) -> bool:
    return any(name_of(remedy) in COST_SPEED for remedy in remedies_of(params))


def _fits(history: History, params: Params) -> bool:
    return history.contexts.chance_of(params, remedies_of(params)) > _LIKELY_TO_FIT


def _sparing_one_context(state: SearchState, family: QuantizationGroup) -> Iterator[Attempt]:
    """16 bits that may cost the single context cost two thirds of the speed, so those steps come last."""
    history, costly = state.history, []
    is_single = _fits(history, family.best.params)
    for step in _add_remedies(state, family):
        if is_single and not isinstance(step, Analysis) and not _fits(history, step[1]):
            costly.append(step)
        else:
            yield step
    yield from costly


def _with_accuracy_to_gain(history: History, leader: TrialResult) -> list[QuantizationGroup]:
    """The families whose float model beats the leader, and that may be fast enough. The best come first."""

    def may_be_fast_enough(family: QuantizationGroup) -> bool:
        speeds = [history.known_log_fps.get(each.trial) for each in family.trials]
        fastest = max((each for each in speeds if each is not None), default=math.inf)
        return math.exp(fastest) >= (history.goal.min_fps or 0)

    def promise(family: QuantizationGroup) -> tuple[float, float]:
        return history.float_accuracy(family.best.resolution), family.best.score.main_accuracy or 0

    lossy = (each for each in history.families.scored if not each.accurate and may_be_fast_enough(each))
    better = (each for each in lossy if promise(each)[0] > (leader.score.main_accuracy or 0))
    return sorted(better, key=promise, reverse=True)


def _lost_accuracy(history: History, result: TrialResult) -> bool:
    before, after = on_same_samples(history.study.trials[result.parent or 0].score, result.score)
    return (after or 0) <= (before or 0)


def _has_budget_for_rescues(state: SearchState) -> bool:
    attempts = state.history.attempts
    remedied = [each for each in attempts if each.role == "remedy"]
    seconds = sum(each.seconds for each in attempts) + state.seconds_left
    has_trials = len(remedied) < _MOST_OF_THE_BUDGET * (len(attempts) + state.trials_left)
    return has_trials and sum(each.seconds for each in remedied) < _MOST_OF_THE_BUDGET * seconds


def _could_win(history: History, family: QuantizationGroup, leader: TrialResult) -> bool:
    speeds, params = history.known_log_fps, family.best.params
    if params[END_NODES] != leader.params[END_NODES]:
        return False
    if known := [speeds[each.trial] for each in family.trials if each.trial in speeds]:
        return max(known) > speeds.get(leader.trial, math.inf) + _WORTH_RESCUING
    ours, theirs = (
        (history.pixel_shares[each.resolution], -int(each.params[COMPRESSION_LEVEL]))
        for each in (family.best, leader)
    )
    return ours < theirs


def _adding(base: TrialResult, reason: str, *remedies: str) -> Attempt:
    return reason, with_remedies(base.params, [*base.remedies, *remedies])


def _ranking(history: History, kind: str, base: TrialResult) -> LayerRanking | Analysis:
    wanted = LayerRanking.model_validate({"kind": kind, "cut": base.params[END_NODES]})
    # The compiler's analysis is of a build that exists, and autotune's own is of the plain variant.
    params = base.params if kind == "compiler" else with_remedies(base.params, [])
    aim = history.families.of(base).aim
    return history.study.layer_rankings.get(wanted.key) or Analysis(wanted, params, aim)


def _add_remedies(state: SearchState, family: QuantizationGroup) -> Iterator[Attempt]:
    """The steps for a family that misses the minimums, cheapest first."""
    history, base = state.history, family.best
    allowed, in_float = history.spec.remedies, history.study.float_scores.get(base.resolution)
    room = -(shortfall(family.aim, in_float) or 0) if in_float else 0
    if room < 0:  # it misses before quantization
        return
    if not any(each.reason == CARRIED_OVER for each in family.trials):
        yield _adding(base, CARRIED_OVER, *history.inherited_remedies(base.params))
    yield from _least_sensitive_in_4_bits(history, base)
    if int(base.params[COMPRESSION_LEVEL]) > min(map(int, history.space.choices[COMPRESSION_LEVEL])):
        return  # less compression is the better remedy, and the search has it
    if LAYERS_16BIT in allowed:
        if isinstance(ranking := _ranking(history, "activations", base), Analysis):
            yield ranking
            return
        if not any(each.reason == REHEARSED for each in family.trials):
            yield _adding(base, REHEARSED, *best_rehearsed(ranking))
    if WIDE_OUTPUTS in allowed:
        yield _adding(base, WIDE_OUTPUTS, WIDE_OUTPUTS)
    found = _ranking(history, "activations", base)
    if isinstance(found, LayerRanking):
        yield from _on_layers(history, family, found, room / (room + family.shortfalls[base.trial]))
    if MORE_CALIBRATION in allowed and base.params[OPTIMIZATION_LEVEL] != "1":  # which keeps each on the disk
        yield _adding(base, MORE_CALIBRATION, MORE_CALIBRATION)
    if TRANSFORMER_LINES in allowed:
        yield _adding(base, TRANSFORMER_LINES, TRANSFORMER_LINES)
    if int(level := state.best_level(base.params)) > int(base.params[OPTIMIZATION_LEVEL]):
        yield HIGHER_LEVEL, {**base.params, OPTIMIZATION_LEVEL: level}
    if isinstance(found, LayerRanking) and found.rehearsed and can_16_bits_help(found):
        yield _adding(base, "all_16bit", ALL_16BIT)
    quick = [remedy for remedy in base.remedies if remedy not in SLOW]
    yield from ((name, with_remedies(base.params, [*quick, name])) for name in SLOW if name in allowed)


def _on_layers(
    history: History, family: QuantizationGroup, ranking: LayerRanking, error_allowed: float
) -> Iterator[Attempt]:
    """16 bits for the worst layers, then for the compiler's suspects, then clipping."""
    base = family.best
    found, wide = ranking.sensitivity, nodes_with(LAYERS_16BIT, base.remedies)
    narrow = [layer for layer in found.layers if layer.node not in wide]
    # At first as many as the ranking says are needed, and then twice as many each time.
    needed = next((n for n, left in enumerate(found.error_left, 1) if left <= error_allowed), _FIRST_GROUPS)
    count = len(found.layers) - len(narrow) or min(needed, _FIRST_GROUPS)
    if can_16_bits_help(ranking) and ALL_16BIT not in base.remedies:
        yield _adding(
            base, LAYERS_16BIT, *(remedy_for(LAYERS_16BIT, layer.group) for layer in narrow[:count])
        )
    helped = any(each.reason == LAYERS_16BIT and family.helped(each) for each in family.trials)
    if not helped and COMPILERS[history.spec.compiler].makes_hef:
        if isinstance(theirs := _ranking(history, "compiler", base), Analysis):
            yield theirs
            return
        nodes = [node for node in theirs.snr_db if node not in wide][:_FIRST_GROUPS]
        yield _adding(base, COMPILERS_LAYERS, *(remedy_for(LAYERS_16BIT, [node]) for node in nodes))
    if LAYERS_CLIPPED in history.spec.remedies:
        yield _adding(base, "all_clipped", ALL_CLIPPED)
    if narrow and not nodes_with(LAYERS_CLIPPED, base.remedies):
        yield _adding(
            base, LAYERS_CLIPPED, remedy_for(LAYERS_CLIPPED, (layer.node for layer in narrow[:_CLIPPED]))
        )


def _least_sensitive_in_4_bits(history: History, base: TrialResult) -> Iterator[Attempt]:
    """The same share of 4-bit weights as the compiler's own choice, on the layers that mind least."""
    share = int(base.params[COMPRESSION_LEVEL]) / 5
    is_tried = any(nodes_with(LAYERS_4BIT, each.remedies) for each in history.families.of(base).trials)
    if not share or base.share_4bit == 0 or is_tried or LAYERS_4BIT not in history.spec.remedies:
        return
    if isinstance(ranking := _ranking(history, "4bit", base), Analysis):
        yield ranking
    elif nodes := ranking.sensitivity.least_sensitive(share):
        yield _adding(base, LAYERS_4BIT, remedy_for(LAYERS_4BIT, nodes))


def _remove_remedies(history: History, family: QuantizationGroup, base: TrialResult) -> Iterator[Attempt]:
    """Leave out each remedy that costs speed, unless the trials show that it is needed."""
    missed = [
        set(each.remedies)
        for each in family.at_level(base.params)
        if family.shortfalls.get(each.trial, 0) > 0
    ]
    needed = Counter(
        remedy
        for each in history.attempts
        if each.reason == TAKE_BACK and each.parent is not None and not history.families.of(each).helped(each)
        for remedy in set(history.study.trials[each.parent].remedies) - set(each.remedies)
    )
    suspects = (
        layer
        for each in history.study.layer_rankings.values()
        if each.kind == "activations"
        for layer in each.sensitivity.layers
    )
    main_culprits = {
        layer.node for layer in suspects if layer.error > _MOST_OF_THE_ERROR and len(base.remedies) > 1
    }
    latest_first = base.remedies[::-1]
    for remedy in sorted(latest_first, key=lambda remedy: remedy != WIDE_OUTPUTS):
        rest = [other for other in base.remedies if other != remedy]
        is_needed = needed[remedy] >= _TRIES_IN_VAIN or any(set(rest) <= each for each in missed)
        if name_of(remedy) in COST_SPEED and not is_needed and main_culprits.isdisjoint(nodes_of(remedy)):
            yield TAKE_BACK, with_remedies(base.params, rest)


def _has_time(state: SearchState, proposal: Proposal) -> bool:
    points, durations = state.space.coded([proposal.params]), state.durations
    level = next((LEVELS.get(each, "2") for each in proposal.remedies if each in SLOW), None)
    seconds = durations.to_optimize(level or proposal.params[OPTIMIZATION_LEVEL], proposal.resolution)
    seconds *= 2 if LONGER_TUNING in proposal.remedies else 1  # twice the usual epochs
    is_allowed = not level or seconds < state.history.study.settings.limits.optimize
    return is_allowed and (seconds + durations.of_stage("compile", points)[0]) * MARGIN < state.seconds_left
