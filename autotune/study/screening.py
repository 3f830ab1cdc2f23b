"""What the scores before quantization say: which resolutions are ruled out, and what quantization took."""

from __future__ import annotations

from autotune import values
from autotune.config.schema import Goal
from autotune.evaluation.score import Score
from autotune.study.goal import metric_name, minimums
from autotune.study.reader import Study
from autotune.study.trial import TrialResult
from autotune.values import rounded_down

SMALLEST_LOSS = 0.002  # smaller ones are noise
_CLEAR_MISS = 0.02  # of a minimum, for a value that has no interval


def why_screened_out(study: Study, resolution: str) -> str | None:
    """A resolution is ruled out if it fails, or if it or a larger one is under the goal in float."""
    score = study.float_scores.get(resolution)
    if score is None:
        larger = _larger_that_misses(study, resolution)
        return larger and f"not scored, since the larger {larger} clearly misses before quantization."
    if score.failure:
        return score.failure.summary
    for metric, minimum in minimums(study.spec.goal).items() if resolution != study.spec.native else ():
        if (value := score.value(metric)) is not None and value < minimum:
            name = metric_name(metric, score)
            return f"{name} is {rounded_down(value, 3)} before quantization, under {minimum:g}."
    return None


def quantization_loss(study: Study, result: TrialResult, metric: str) -> float | None:
    """How far a trial is under the float model at its own resolution."""
    value = result.score.value(metric)
    return (
        None
        if value is None
        else max(in_float(study, result.resolution, metric) - float(value), SMALLEST_LOSS)
    )


def in_float(study: Study, resolution: str, metric: str) -> float:
    value = study.float_scores.get(resolution, Score()).value(metric)
    return 1.0 if value is None else float(value)


def _larger_that_misses(study: Study, resolution: str) -> str | None:
    """Above the native size, a smaller input may well be the more accurate."""
    native = study.spec.native
    for other, score in study.float_scores.items():
        is_between = other != native and fits_in(resolution, other) and fits_in(other, native)
        if is_between and _clearly_misses(study.spec.goal, score):
            return other
    return None


def fits_in(inner: str, outer: str) -> bool:
    """Fewer pixels are not enough: a size that has the photos' shape wastes none of them."""
    ours, theirs = (values.size_or_none(each) or () for each in (inner, outer))
    return all(side <= other for side, other in zip(ours, theirs, strict=True))


def _clearly_misses(goal: Goal, score: Score) -> bool:
    for metric, minimum in minimums(goal).items():
        interval = score.accuracy.interval if score.accuracy and metric == "accuracy_kept" else None
        value = score.value(metric)
        if value is not None and (interval[1] if interval else value + _CLEAR_MISS * abs(minimum)) < minimum:
            return True
    return False
