"""Whether a model can still beat its rivals. Every bound errs in the model's favour."""

from __future__ import annotations

import math
from dataclasses import dataclass

from autotune.recipe.knobs import FPS_TARGET, RESOLUTION
from autotune.study.comparison import Comparison, Model
from autotune.study.reader import Study
from autotune.study.screening import fits_in, why_screened_out

# In real logs, the best script ran one graph 1.7 times as fast as the default one.
_GAIN_OF_SETTINGS, _GAIN_OF_SETTINGS_AT_FIRST, _FEW_TRIALS = 2.0, 3.0, 4
_PIXEL_EXPONENT = 1.2  # a smaller input may also save contexts
_LUCK = 1.02  # a quantized model can score a little above its float model


@dataclass(frozen=True)
class Prospect:
    at_most: float = math.inf  # of what the goal maximizes
    why_it_cannot_win: str | None = None


def prospect(comparison: Comparison, model: Model) -> Prospect:
    leader, study, goal = comparison.winner, model.study, model.ranking.goal
    if not (leader and model.ranking.built) or any(each.outdated for each in study.trials.values()):
        return Prospect()
    speeds = {size: _most_fps(model, size, leader.trial.fps_source) for size in _open_resolutions(model)}
    fastest, rival = max(speeds.values()), leader.model.name
    if goal.maximize == "fps":
        at_most, to_beat = fastest, leader.trial.fps or 0
        why = f"it is unlikely to pass {at_most:.1f} FPS, and {rival} has {to_beat:.1f}"
    elif fast_enough := [size for size, fps in speeds.items() if fps >= (goal.min_fps or 0)]:
        at_most = max(_most_accuracy(comparison, model, size) for size in fast_enough)
        to_beat = min(comparison.interval(leader.model, leader.trial.result.accuracy) or [0])
        metric = study.spec.accuracy.metric if study.spec.accuracy else "accuracy"
        where = f" at {goal.min_fps:g} FPS" if goal.min_fps else ""
        why = (
            f"its float model lets it reach {metric} {at_most:.3f} at most{where}, "
            f"and {rival} has at least {to_beat:.3f}"
        )
    else:
        at_most, to_beat = 0, math.inf
        why = f"it is unlikely to pass {fastest:.1f} FPS, and {rival} meets the goal"
    # The device may yet overrule the leader's estimate.
    is_firm = leader.trial.fps_source != "compiler" or not leader.model.study.settings.device.host
    has_lost = is_firm and leader.model is not model and at_most < to_beat
    return Prospect(at_most, why if has_lost else None)


def _open_resolutions(model: Model) -> list[str]:
    study, built = model.study, {row.result.resolution for row in model.ranking.built}
    return [*built, *(size for size in study.spec.space[RESOLUTION] if not why_screened_out(study, size))]


def _most_fps(model: Model, resolution: str, source: str | None) -> float:
    """From the model's own trials, as far as their FPS has the leader's source and was not capped."""
    share = model.study.spec.pixel_share
    scaled = [
        row.fps * max(1, share(row.result.resolution) / share(resolution)) ** _PIXEL_EXPONENT
        for row in model.ranking.built
        if row.fps and row.fps_source == source and row.result.params[FPS_TARGET] == "none"
    ]
    gain = _GAIN_OF_SETTINGS if len(scaled) >= _FEW_TRIALS else _GAIN_OF_SETTINGS_AT_FIRST
    return float(gain * max(scaled, default=math.inf))


def _most_accuracy(comparison: Comparison, model: Model, resolution: str) -> float:
    score = model.study.float_scores.get(_scored_in_place_of(model.study, resolution))
    if not (in_float := comparison.interval(model, score.accuracy if score else None)):
        return math.inf
    built = (row.result.accuracy for row in model.ranking.built if row.result.resolution == resolution)
    return _LUCK * max([in_float[1], *(comparison.value(model, each) or 0 for each in built)])


def _scored_in_place_of(study: Study, resolution: str) -> str:
    """A resolution that has no score yet is taken to be as good as the native one, unless it is larger."""
    stands_in = resolution not in study.float_scores and fits_in(resolution, study.spec.native)
    return study.spec.native if stands_in else resolution
