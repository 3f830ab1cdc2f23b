"""The default sampler: CandidateSampler, given the Hailo forecast and the variants that are worth it."""

from __future__ import annotations

import numpy as np

from autotune.alls import settings
from autotune.recipe import knobs
from autotune.recipe.knobs import COMPILER_EFFORT, OPTIMIZATION_LEVEL
from autotune.samplers.gaussian_process import Floats, Mask
from autotune.samplers.space import Points
from autotune.search.acquisition_score import acquisition_score
from autotune.search.state import SearchState

_ON_THE_LEADER = 2  # the last trials: its best level, and its exhaustive compile
_JITTER = 0.05  # lets the seed choose among variants with nearly equal scores


def default_score(state: SearchState, points: Points) -> Floats:
    return acquisition_score(state, points) * state.random().uniform(1 - _JITTER, 1, len(points))


def is_cheap(state: SearchState, points: Points) -> Mask:
    """Which variants cost little enough to be the first build of their graph."""
    quick = set(state.space.choices[COMPILER_EFFORT]) - set(settings.EXHAUSTIVE_EFFORTS)
    cheapest = points.has(OPTIMIZATION_LEVEL, [state.space.cheapest_level])
    return cheapest & points.has(COMPILER_EFFORT, quick or settings.EFFORTS)


def preferred(state: SearchState, allowed: Points) -> Points:
    """The allowed variants that risk little. There are none while it is better to wait for a trial."""
    history = state.history
    # A graph that has failed is unlikely to build with other settings, unless a larger one has.
    doubted = (
        row.result for row in history.failures if row.failure and row.failure.meaning.depends_on == "graph"
    )
    unbuilt = state.space.coded(
        result.params for result in doubted if result.graph not in history.built_graphs
    )
    if (others := ~allowed.matches(unbuilt, knobs.GRAPH) | history.is_proven(allowed)).any():
        allowed = allowed[others]
    is_quick = ~allowed.has(COMPILER_EFFORT, settings.EXHAUSTIVE_EFFORTS)
    is_known = allowed.matches(history.built_points, knobs.GRAPH) | (history.is_proven(allowed) & is_quick)
    safe = allowed[is_known | is_cheap(state, allowed)]
    if not len(safe) and history.running:
        return safe
    points = _varying_every_knob(state, safe if len(safe) else allowed)
    # Where there is a choice, a new graph has one trial at a time, and no FPS target to blame.
    running = state.space.coded(result.params for result in history.running)
    built = points.matches(history.built_points, knobs.GRAPH)
    alone = built | ~points.matches(running, knobs.GRAPH)
    untargeted = built | points.has(knobs.FPS_TARGET, ["none"])
    return next(
        (points[wanted] for wanted in (alone & untargeted, alone, untargeted) if wanted.any()), points
    )


def _varying_every_knob(state: SearchState, points: Points) -> Points:
    """Before the trials run out, keep only variants that change a knob which has never changed."""
    tried = {knob: {result.params[knob] for result in state.history.attempts} for knob in state.space.choices}
    varying = [~points.has(knob, labels) for knob, labels in tried.items() if len(labels) == 1]
    varying = [mask for mask in varying if mask.any()]
    pressing = varying and state.is_down_to(len(varying) + _ON_THE_LEADER + state.baseline_is_due)
    return points[np.asarray(np.any(varying, axis=0))] if pressing else points
