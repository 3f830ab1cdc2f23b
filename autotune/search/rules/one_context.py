"""What one context would take, for a search whose winner has several."""

import itertools

from autotune.builder.recipe.knobs import (
    COMPRESSION_LEVEL,
    MAX_UTILIZATION,
    RESOLUTION,
    Params,
    mean_utilization,
)
from autotune.runtime.tasks.registry import class_count, detects
from autotune.search.results.ranking import why_screened_out
from autotune.search.rules.history import History
from autotune.search.study.spec import OUT_OF_REACH
from autotune.values import rounded_down

_POSSIBLE, _LIKELY = 0.1, 0.6
_NEAR = 1.15  # fewer classes shrink only a detector's last layers


def what_it_takes(history: History) -> str | None:
    leader, choices = history.leader, history.space.choices
    if not leader or (leader.result.contexts or 1) == 1 or not history.goal.wants_speed:
        return None
    ours = history.space.nearest(leader.result.params)
    if fitted := [row for row in history.built if row.result.contexts == 1]:
        best = max(fitted, key=lambda row: row.score.main_accuracy or 0)
        if not best.accuracy_misses or best.score.main_accuracy is None:
            return None
        kept = rounded_down(best.score.main_accuracy, 2)
        return f"One context needs {_changes(ours, best.result.params)}, which keeps {kept}."
    roomiest = {**ours, MAX_UTILIZATION: max(choices[MAX_UTILIZATION], key=mean_utilization)}
    sizes = sorted(choices[RESOLUTION], key=history.pixel_shares.__getitem__, reverse=True)
    pairs = itertools.product(sorted(choices[COMPRESSION_LEVEL], key=int), sizes)
    variants = [{**roomiest, RESOLUTION: size, COMPRESSION_LEVEL: level} for level, size in pairs]
    chances = history.contexts.chance(history.space.coded(variants))
    least = max(_POSSIBLE, _LIKELY * chances.max())
    if likely := [params for params, chance in zip(variants, chances, strict=True) if chance > least]:
        params = max(likely, key=lambda each: history.pixel_shares[each[RESOLUTION]])
        size, keeps = params[RESOLUTION], ""
        if why_screened_out(history.study, size):
            is_scored = size in history.study.float_scores
            keeps = (
                f", which keeps {rounded_down(history.float_accuracy(size), 2)} at best"
                if is_scored
                else ", which misses the goal"
            )
        return f"One context may need {_changes(ours, params)}{keeps}."
    if not (distance := history.contexts.distance(variants[-1])) or distance.load <= 1:
        return None
    task = history.spec.task
    fewer = " --classes may help." * (
        distance.load < _NEAR and detects(task) and (class_count(task) or 0) > 1
    )
    needs = f"about {max(distance.load, 1.1):.1f} times the {distance.resource} units"
    return f"{OUT_OF_REACH}: it needs {needs}.{fewer}"


def _changes(ours: Params, theirs: Params) -> str:
    """The caps cost no accuracy, so they are named only if nothing else differs."""
    size = [theirs[RESOLUTION]] * (theirs[RESOLUTION] != ours[RESOLUTION])
    more = [f"{COMPRESSION_LEVEL} {theirs[COMPRESSION_LEVEL]}"] * (
        theirs[COMPRESSION_LEVEL] > ours[COMPRESSION_LEVEL]
    )
    caps = f"{MAX_UTILIZATION} {theirs[MAX_UTILIZATION]}" * (theirs[MAX_UTILIZATION] != ours[MAX_UTILIZATION])
    return " and ".join(size + more) or caps or "8 bits for all layers"
