"""The default sampler's scores: expected improvement, times the chance of meeting the goal, per second."""

import math
import statistics

import numpy as np

from autotune.builder.recipe import knobs
from autotune.builder.recipe.knobs import COMPILER_EFFORT, EXTRA, OPTIMIZATION_LEVEL, Params
from autotune.hailo.alls import settings
from autotune.samplers.acquisition import Observations, chance_above, expected_improvement, marked_down
from autotune.samplers.gaussian_process import Floats, Mask
from autotune.samplers.space import Points
from autotune.search.rules.history import History
from autotune.search.rules.state import SearchState
from autotune.search.rules.surrogate import Surrogate, features_of

_SLIM_CHANCE = 1e-9  # keeps hopeless variants in order among themselves
_ON_THE_LEADER = 2  # the last trials: its best level, and its exhaustive compile
_JITTER = 0.05  # lets the seed choose among variants with nearly equal scores
_MOST_FOR_THE_FORECAST = 8  # combinations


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
    gain = faster if goal.wants_speed else _accuracy_gain(history, forecast, pool) + 1e-6 * faster
    value = gain * (accurate + _SLIM_CHANCE) / seconds
    if state.trials_left > 1 and goal.wants_speed and not skips.all():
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
    doubt = history.leader.doubt if history.leader else 0
    meeting = [row.result for row in history.built if row.meets_goal and row.doubt <= doubt]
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


# The forecast's fixed scales suit effects of a few percent. Here the scales are fitted to the trials.


def has_many_extras(history: History) -> bool:
    counts = (len(labels) for knob, labels in history.space.choices.items() if knob.startswith(EXTRA))
    return history.goal.wants_speed and math.prod(counts) > _MOST_FOR_THE_FORECAST


def _choices(history: History, params: Params) -> tuple[str, ...]:
    return tuple(params[knob] for knob in history.space.choices)


def _speeds(history: History) -> list[tuple[Params, float, bool]]:
    """Each trial, oldest first, with its FPS or NaN, and whether it has ended."""
    known = history.known_log_fps
    earlier = (each for each in history.spec.earlier_trials if each.has_failed or each.log_fps is not None)
    ended = (row.result for row in history.ended if row.status == "failed" or row.result.trial in known)
    ours = {_choices(history, history.study.trials[trial].params): value for trial, value in known.items()}
    # The earlier study may have had a device, or a model with other classes.
    gaps = [
        ours[key] - each.log_fps
        for each in history.spec.earlier_trials
        if each.log_fps is not None and (key := _choices(history, each.params)) in ours
    ]
    shift = statistics.fmean(gaps or [0])
    return [
        *(
            (each.params, math.nan if each.log_fps is None else math.exp(each.log_fps + shift), True)
            for each in earlier
        ),
        *((each.params, math.exp(known.get(each.trial, math.nan)), True) for each in ended),
        *((each.params, math.nan, False) for each in history.running),
    ]


def extras_score(state: SearchState, pool: Points) -> Floats:
    history, random, choices = state.history, state.random(), state.space.choices
    extras = {knob: labels for knob, labels in choices.items() if knob.startswith(EXTRA)}
    # The baseline has none of the lines, so it says nothing about their numbers.
    trials = [each for each in _speeds(history) if all(each[0][knob] in extras[knob] for knob in extras)]
    known = state.space.coded(params for params, _, _ in trials)
    features = [
        (knob.name, feature)
        for knob in state.space.knobs
        for feature, _ in features_of(history, knob, extras.get(knob.name, state.space.labels[knob.name]))
    ]

    def located(points: Points) -> Floats:
        return np.column_stack([feature.coordinates[points.of(knob)] for knob, feature in features])

    seen = Observations(
        features=located(known),
        ordered=np.array([feature.ordered for _, feature in features]),
        hints=np.array([feature.hint for _, feature in features]),
        finished=np.array([has_ended for _, _, has_ended in trials], bool),
        gains=np.array([fps for _, fps, _ in trials]).reshape(-1, 1),
        violations=np.zeros((len(trials), 0)),
        seconds=np.full(len(trials), math.nan),
    )
    faster = seen.abridged(seen.ranking(random)).acquisition_score(located(pool), random)
    accurate = Surrogate(history).chance_accurate(pool)
    # Equal scores are common in the first trials, and the seed chooses among them.
    return np.asarray(faster * accurate / state.durations.weights(pool) * random.uniform(0.999, 1, len(pool)))
