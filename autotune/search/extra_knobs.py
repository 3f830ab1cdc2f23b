"""Choosing among many combinations of the user's own knobs, of which no usual effect is known.

The forecast's fixed scales suit effects of a few percent. Here the scales are fitted to the trials.
"""

from __future__ import annotations

import math
import statistics

import numpy as np

from autotune.recipe.knobs import EXTRA, Params
from autotune.samplers.acquisition import Observations
from autotune.samplers.gaussian_process import Floats
from autotune.samplers.space import Points
from autotune.search.features import features_of
from autotune.search.forecast import Surrogate
from autotune.search.history import History
from autotune.search.state import SearchState

_MOST_FOR_THE_FORECAST = 8  # combinations


def has_many_extras(history: History) -> bool:
    counts = (len(labels) for knob, labels in history.space.choices.items() if knob.startswith(EXTRA))
    return history.goal.maximize == "fps" and math.prod(counts) > _MOST_FOR_THE_FORECAST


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
