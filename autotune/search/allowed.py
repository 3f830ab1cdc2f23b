"""Which variants may start now, and why the rest may not. These functions change nothing."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from autotune.recipe import knobs
from autotune.samplers.space import Points
from autotune.search.state import SearchState
from autotune.values import format_seconds


@dataclass(frozen=True)
class Allowed:
    variants: Points
    reasons: list[str]  # each rule that left some out
    too_slow: dict[str, float]  # by stage, the longest forecast that is over its limit
    short_of_time: bool


def check_variants(state: SearchState, points: Points, reserved: float = 0) -> Allowed:
    tried = points.matches(state.history.taken, state.space.choices)
    reasons = ["It has been tried."] * bool(tried.any())
    points = points[~tried]
    banned = np.zeros(len(points), bool)
    for exclusion in state.exclusions:
        if (covered := exclusion.covers(points)).any():
            banned |= covered
            reasons.append(exclusion.why)
    points = points[~banned]
    over = state.durations.over_limits(points)
    too_slow = {stage: float(seconds.max()) for stage, seconds in over.items() if seconds.any()}
    points = points[np.asarray(sum(over.values()) == 0)]
    fits = state.fits(points, reserved)
    reasons += [*slow_stages(too_slow), *["It cannot finish in the time left."] * (not fits.all())]
    return Allowed(points[fits], reasons, too_slow, not fits.all())


def slow_stages(too_slow: dict[str, float]) -> list[str]:
    return [
        f"Variants that are expected to {stage} for longer than limits.{stage}, "
        f"up to {format_seconds(seconds)}."
        for stage, seconds in too_slow.items()
    ]


def why_forbidden(state: SearchState, params: knobs.Params, reserved: float = 0) -> str | None:
    if not state.space.holds(params):
        return knobs.conflict(params) or "Only the baseline has this choice."
    return next(iter(check_variants(state, state.space.coded([params]), reserved).reasons), None)


def allowed_variants(state: SearchState, reserved: float = 0, fixed: knobs.Params | None = None) -> Allowed:
    """Those of the whole space, or those with the `fixed` choices. Of a large space, a sample is enough."""
    history, refused = state.history, list[Allowed]()
    leaders = [*(row.result.params for row in history.built[:3]), history.spec.baseline]
    for part in state.space.parts(leaders, state.random(), fixed or {}):
        allowed = check_variants(state, part, reserved)
        if len(allowed.variants):
            return allowed
        refused.append(allowed)
    return Allowed(
        state.space.coded([]),
        list(dict.fromkeys(reason for each in refused for reason in each.reasons)),
        dict(sorted(item for each in refused for item in each.too_slow.items())),
        any(each.short_of_time for each in refused),
    )
