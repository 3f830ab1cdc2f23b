"""A variant's score: expected improvement, times the chance of meeting the goal, per expected second."""

from __future__ import annotations

import math

import numpy as np

from autotune.recipe import knobs
from autotune.samplers.acquisition import chance_above, expected_improvement, marked_down
from autotune.samplers.gaussian_process import Floats
from autotune.samplers.space import Points
from autotune.search.forecast import Surrogate
from autotune.search.history import History
from autotune.search.state import SearchState

_SLIM_CHANCE = 1e-9  # keeps hopeless variants in order among themselves


def acquisition_score(state: SearchState, pool: Points) -> Floats:
    history, durations, goal = state.history, state.durations, state.history.goal
    forecast, skips = Surrogate(history), state.skips_compile(pool)
    mean, std = forecast.log_fps(pool)
    usable, accurate = forecast.chance_usable(pool), forecast.chance_accurate(pool)
    seconds = durations.weights(pool, np.where(skips, accurate, 1), 1 - usable)
    usable = marked_down(usable)
    if goal.min_fps and goal.min_fps > 0 and history.known_log_fps:
        usable = usable * (chance_above(mean, std, math.log(goal.min_fps)) + _SLIM_CHANCE)
    to_beat = _log_fps_to_beat(history, forecast, mean)
    faster = expected_improvement(mean, std, to_beat)
    gain = faster if goal.maximize == "fps" else _accuracy_gain(history, forecast, pool) + 1e-6 * faster
    value = gain * (accurate + _SLIM_CHANCE) / seconds
    if state.trials_left > 1 and goal.maximize == "fps" and not skips.all():
        upgraded = state.at_best_level(pool)
        # A cheap variant that misses the goal still finds a speed, which a better level can then claim.
        # Speed that is already forecast on a proven graph is no news: that level could claim it now.
        news = faster - np.maximum(mean - to_beat, 0) * pool.matches(history.built_points, knobs.GRAPH)
        curable = np.maximum(forecast.chance_accurate(upgraded) - accurate, 0) * ~skips
        value = value + news * curable / (
            seconds + durations.weights(upgraded) * chance_above(mean, std, to_beat)
        )
    return np.asarray(value * usable)


def _log_fps_to_beat(history: History, forecast: Surrogate, forecasts: Floats) -> float:
    meeting = [row.result for row in history.built if row.meets_goal]
    if known := [
        history.known_log_fps[result.trial] for result in meeting if result.trial in history.known_log_fps
    ]:
        return max(known)
    if meeting:
        return float(forecast.log_fps(history.space.coded(result.params for result in meeting))[0].max())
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
