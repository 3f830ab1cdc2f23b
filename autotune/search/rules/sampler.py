"""The default sampler's scores: expected improvement, times the chance of meeting the goal, per second."""

import math

import numpy as np

from autotune.builder.recipe import knobs
from autotune.builder.recipe.knobs import COMPILER_EFFORT, OPTIMIZATION_LEVEL
from autotune.hailo.alls import settings
from autotune.samplers.acquisition import chance_above, expected_improvement, marked_down
from autotune.samplers.gaussian_process import Floats, Mask
from autotune.samplers.space import Points
from autotune.search.rules.history import History
from autotune.search.rules.state import SearchState
from autotune.search.rules.surrogate import Surrogate

_SLIM_CHANCE = 1e-9  # keeps hopeless variants in order among themselves
_ON_THE_LEADER = 2  # the last trials: its best level, and its exhaustive compile
SURE_TO_FIT = 0.9  # one context, so that a hunt would save nothing
_JITTER = 0.05  # lets the seed choose among variants with nearly equal scores


def default_scores(state: SearchState, pool: Points) -> tuple[Floats, Mask]:
    """Each variant's score, and whether it gets that as a hunt: a compile that is held to one context."""
    history, goal = state.history, state.history.goal
    forecast = Surrogate(history)
    regimes = forecast.regimes(pool)
    single = regimes[1]
    to_beat = _log_fps_to_beat(history, forecast, np.where(single[0] > 0.5, single[1], regimes[0][1]))
    usable, accurate = forecast.chance_usable(pool), forecast.chance_accurate(pool)
    skips, upgraded = state.skips_compile(pool), state.at_best_level(pool)
    may_upgrade = state.trials_left > 1 and goal.wants_speed and not (skips.all() and not single[0].any())
    curable = np.maximum(forecast.chance_accurate(upgraded) - accurate, 0) if may_upgrade else 0
    of_accuracy = None if goal.wants_speed else _accuracy_gain(history, forecast, pool)
    is_built = pool.matches(history.built_points, knobs.GRAPH)

    def value(regimes: list[tuple[Floats, Floats, Floats]], *, is_hunt: bool) -> Floats:
        is_compiled = ~skips | is_hunt
        seconds = state.durations.weights(
            pool, np.where(is_compiled, 1, accurate), 1 - usable, is_hunt=is_hunt
        )
        gain = news = beats = np.zeros(len(pool))
        for chance, mean, std in regimes:
            if goal.min_fps and goal.min_fps > 0 and history.known_log_fps:
                chance = chance * (chance_above(mean, std, math.log(goal.min_fps)) + _SLIM_CHANCE)
            faster = expected_improvement(mean, std, to_beat)
            gain = gain + chance * (faster if of_accuracy is None else of_accuracy + 1e-6 * faster)
            # A cheap variant that misses the goal still finds a speed, which a better level can then claim.
            # Speed that is already forecast on a proven graph is no news: that level could claim it now.
            news = news + chance * (
                faster - np.maximum(mean - to_beat, 0) * is_built * (chance > SURE_TO_FIT)
            )
            beats = beats + chance * chance_above(mean, std, to_beat)
        later = news * curable * is_compiled / (seconds + state.durations.weights(upgraded) * beats)
        return np.asarray((gain * (accurate + _SLIM_CHANCE) / seconds + later) * marked_down(usable))

    plain, hunting = value(regimes, is_hunt=False), np.zeros(len(pool))
    may_hunt = (single[0] > history.contexts.least_chance) & (single[0] < SURE_TO_FIT)
    if (may_hunt := may_hunt & ~pool.has(COMPILER_EFFORT, settings.EXHAUSTIVE_EFFORTS)).any():
        hunting = value([single], is_hunt=True) * may_hunt
    return np.maximum(plain, hunting) * state.random().uniform(1 - _JITTER, 1, len(pool)), hunting > plain


def _log_fps_to_beat(history: History, forecast: Surrogate, forecasts: Floats) -> float:
    doubt = history.leader.doubt if history.leader else 0
    meeting = [row.result for row in history.built if row.meets_goal and row.doubt <= doubt]
    if known := [
        history.known_log_fps[result.trial] for result in meeting if result.trial in history.known_log_fps
    ]:
        return max(known)
    if meeting:
        return float(forecast.log_fps(history.space.coded(result.params for result in meeting)).max())
    return float(forecasts.min())


def _accuracy_gain(history: History, forecast: Surrogate, pool: Points) -> Floats:
    leader, metric = history.leader, "accuracy_kept" if history.spec.accuracy else "agreement"
    best, best_snr = (leader.score.main_accuracy, leader.score.snr_db) if leader else (0.0, None)
    gain = (
        np.zeros(len(pool))
        if best is None
        else expected_improvement(*forecast.accuracy(pool, metric, 0)[:2], best)
    )
    if leader and best_snr is not None:  # SNR breaks ties, and compares only within one graph
        same_graph = pool.matches(history.space.coded([leader.result.params]), knobs.GRAPH)
        gain = gain + 1e-4 * expected_improvement(*forecast.snr(pool), best_snr) * same_graph
    return gain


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
