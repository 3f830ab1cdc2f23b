"""The default sampler: CandidateSampler, given the Hailo forecast and the variants that are worth it."""

from __future__ import annotations

import numpy as np

from autotune.alls import settings
from autotune.recipe import knobs
from autotune.recipe.knobs import COMPILER_EFFORT, OPTIMIZATION_LEVEL
from autotune.samplers.candidate import ScoredSampler
from autotune.samplers.gaussian_process import Array, Mask
from autotune.samplers.space import Points
from autotune.search.acquisition_score import acquisition_score
from autotune.search.state import SearchState

_FINAL_TRIALS = 2
_JITTER = 0.05  # lets the seed choose among variants with nearly equal scores


def default_sampler(state: SearchState, candidates: Points) -> ScoredSampler:
    def score(points: Points) -> Array:
        upgraded = state.at_best_level(points) if state.trials_left > 1 else None
        jitter = state.random().uniform(1 - _JITTER, 1, len(points))
        return acquisition_score(state.history, state.durations, points, upgraded) * jitter

    return ScoredSampler(candidates, score)


def is_cheap(state: SearchState, points: Points) -> Mask:
    """Which variants cost little enough to be the first build of their graph."""
    quick = set(state.space.choices[COMPILER_EFFORT]) - set(settings.EXHAUSTIVE_EFFORTS)
    cheapest = points.has(OPTIMIZATION_LEVEL, [state.space.cheapest_level])
    return cheapest & points.has(COMPILER_EFFORT, quick or settings.EFFORTS)


def preferred(state: SearchState, allowed: Points) -> Points:
    """The allowed variants that risk little. There are none while it is better to wait for a trial."""
    history = state.history
    # A graph that has failed and never built is unlikely to build with other settings.
    doubted = (
        row.result for row in history.failures if row.failure and row.failure.meaning.depends_on == "graph"
    )
    unbuilt = state.space.coded(
        result.params for result in doubted if result.graph not in history.built_graphs
    )
    if (others := ~allowed.matches(unbuilt, knobs.GRAPH)).any():
        allowed = allowed[others]
    safe = allowed[allowed.matches(history.built_points, knobs.GRAPH) | is_cheap(state, allowed)]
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
    pressing = varying and state.is_down_to(len(varying) + _FINAL_TRIALS)
    return points[np.asarray(np.any(varying, axis=0))] if pressing else points
