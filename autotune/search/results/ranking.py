"""The order of a study's trials under a goal, and the resolutions that their float scores rule out."""

from __future__ import annotations

import math
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from autotune import values
from autotune.builder.config.flags import NO_FLAGS, Flags
from autotune.builder.config.schema import Goal
from autotune.builder.result import ChipCheck
from autotune.builder.scoring.score import Score
from autotune.search.results.goal import (
    Speed,
    Verdict,
    at_best_batch,
    check_goal,
    context_misses,
    doubt_unchecked,
    goal_with,
    metric_name,
    minimums,
    safest_first,
    speeds,
)
from autotune.search.study.reader import Study, read_study
from autotune.search.study.spec import StudySpec
from autotune.search.study.trial import TrialResult
from autotune.values import rounded_down

SMALLEST_LOSS = 0.002  # smaller ones are noise
_CLEAR_MISS = 0.02  # of a minimum, for a value that has no interval
NEAR_TIE = 0.005  # of an estimated FPS; a measured one has its own spread
SAME_PACE = 0.97  # for a figure that has no spread of its own
_SAME_ACCURACY = 0.001
_STATUS_ORDER = ("ok", "failed", "pruned", "interrupted")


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


@dataclass
class RankedTrial(Verdict):
    result: TrialResult
    rank: int | None = None
    pareto: bool = False

    def ties_with(self, other: RankedTrial, aim: str = "fps") -> bool:
        """Whether the two are equally fast, for all that can be told."""
        ours, theirs = self.pace(aim)[0], other.pace(aim)[0]
        if ours or theirs:
            return bool(ours and theirs and min(ours, theirs) >= SAME_PACE * max(ours, theirs))
        if self.fps is None or other.fps is None or self.fps_source != other.fps_source:
            return self.fps is None and other.fps is None
        if self.speed and other.speed:
            return abs(self.fps - other.fps) <= max(self.speed.spread, other.speed.spread)
        return abs(self.fps - other.fps) <= NEAR_TIE * max(self.fps, other.fps)


@dataclass(frozen=True)
class Ranking:
    goal: Goal
    rows: list[RankedTrial]

    @property
    def winner(self) -> RankedTrial | None:
        return self.rows[0] if self.rows and self.rows[0].meets_goal else None

    @property
    def baseline(self) -> RankedTrial | None:
        return next((row for row in self.rows if row.result.role == "baseline"), None)

    @property
    def passed_over(self) -> RankedTrial | None:
        """The fastest trial that meets the goal, if it lost only for the doubt about its accuracy."""
        winner = self.winner
        rivals = (
            row
            for row in self.built
            if winner and row.doubt > winner.doubt and row.fps_source == winner.fps_source
        )
        fastest = _in_order([winner, *rivals], self.goal)[0] if winner else None
        return None if not (fastest and winner) or fastest.ties_with(winner, self.goal.maximize) else fastest

    @property
    def as_fast_in_a_program(self) -> RankedTrial | None:
        """The most accurate trial that a program runs as fast as the winner, if that is another."""
        if not ((winner := self.winner) and winner.app):
            return None
        least = SAME_PACE * winner.app.fps
        best = _by_accuracy(
            [row for row in self.built if row.meets_goal and row.app and row.app.fps >= least]
        )[0]
        return None if _equally_accurate(best.score.main_accuracy, winner.score.main_accuracy) else best

    @property
    def built(self) -> list[RankedTrial]:
        return [row for row in self.rows if row.status == "ok"]

    @property
    def unmeasured_rivals(self) -> list[RankedTrial]:
        """HEFs that could still win, because nobody knows how far an estimate is off."""
        unmeasured = [row for row in self.built if row.result.hef and not row.is_measured]
        rivals = [
            row for row in unmeasured if not (row.accuracy_misses or context_misses(self.goal, row.result))
        ]
        if not self.goal.wants_speed and self.winner:
            least = (self.winner.score.main_accuracy or 0) - _SAME_ACCURACY
            return [row for row in rivals if (row.score.main_accuracy or 0) >= least]
        return rivals

    def row(self, trial: int) -> RankedTrial | None:
        return next((row for row in self.rows if row.result.trial == trial), None)


def check_trial(
    spec: StudySpec,
    goal: Goal,
    result: TrialResult,
    speed: Speed | None = None,
    chip: ChipCheck | None = None,
) -> RankedTrial:
    return RankedTrial(**vars(check_goal(spec, goal, result, speed, chip)))


def rank(study: Study, goal: Goal | None = None, *, marks_front: bool = True) -> Ranking:
    """Marking the Pareto front compares every pair of rows, so a caller that shows none leaves it out."""
    goal, measured = goal or study.spec.goal, speeds(study.measurements)
    finished = (result for result in study.trials.values() if result.status in _STATUS_ORDER)
    # A lower goal reopens a resolution, and the row that ruled it out no longer holds.
    finished = (
        each for each in finished if each.role != "screen" or why_screened_out(study, each.resolution)
    )
    rows = []
    for result in finished:
        speed, profile = measured.get(result.trial), study.profile(result)
        if speed and profile and study.settings.device.batch_size == "auto":
            speed = at_best_batch(speed, profile, goal)
        rows.append(check_trial(study.spec, goal, result, speed, study.chip_checks.get(result.trial)))
        rows[-1].profile = profile
    doubt_unchecked(rows)
    built = [row for row in rows if row.status == "ok"]
    tiers = defaultdict(list)
    for row in built:
        tiers[row.meets_goal, row.is_verified, row.is_measured].append(row)
    groups = (group for tier in sorted(tiers, reverse=True) for group in safest_first(tiers[tier]))
    ordered = [row for group in groups for row in _in_order(group, goal)]
    for place, row in enumerate(ordered, 1):
        row.rank = place
    # A row of unknown FPS can be on a front only when no row's is known.
    for source in ({row.fps_source for row in built} - {None} or {None}) if marks_front else ():
        _mark_front([row for row in built if row.fps_source == source])
    rest = sorted(
        (row for row in rows if row.status != "ok"), key=lambda row: _STATUS_ORDER.index(row.status)
    )
    return Ranking(goal, ordered + rest)


def _known(value: float | None) -> float:
    return -math.inf if value is None else value


def _in_order(rows: list[RankedTrial], goal: Goal) -> list[RankedTrial]:
    rows = sorted(rows, key=lambda row: [-_known(each) for each in row.pace(goal.maximize)])
    if not goal.wants_speed:
        return _by_accuracy(rows)
    groups: list[list[RankedTrial]] = []
    for row in rows:
        if not groups or not groups[-1][0].ties_with(row, goal.maximize):
            groups.append([])
        groups[-1].append(row)
    return [row for group in groups for row in _by_accuracy(sorted(group, key=lambda row: -_known(row.fps)))]


def _by_accuracy(rows: list[RankedTrial]) -> list[RankedTrial]:
    """Scores compare only on the same samples. So each round reorders its rows among their own places."""
    rows = _by_value([(row.score.main_accuracy, row) for row in rows])
    known = {row.result.trial: row.score.accuracy.kept_by_samples for row in rows if row.score.accuracy}
    for count in sorted({count for each in known.values() for count in each}):
        places = [at for at, row in enumerate(rows) if count in known.get(row.result.trial, ())]
        scored = [(known[rows[at].result.trial][count], rows[at]) for at in places]
        for at, row in zip(places, _by_value(scored), strict=True):
            rows[at] = row
    return rows


def _by_value(scored: Sequence[tuple[float | None, RankedTrial]]) -> list[RankedTrial]:
    """SNR compares only within one graph, so it reorders a graph's rows among their own places."""
    groups: list[tuple[float | None, list[RankedTrial]]] = []
    for accuracy, row in sorted(scored, key=lambda pair: -_known(pair[0])):
        if not groups or not _equally_accurate(groups[-1][0], accuracy):
            groups.append((accuracy, []))
        groups[-1][1].append(row)
    ordered = []
    for _, group in groups:
        by_graph: dict[tuple[str, str], list[RankedTrial]] = {}
        for row in sorted(group, key=lambda row: -_known(row.score.snr_db)):
            by_graph.setdefault(row.result.graph, []).append(row)
        ordered += [by_graph[row.result.graph].pop(0) for row in group]
    return ordered


def _equally_accurate(ours: float | None, theirs: float | None) -> bool:
    if ours is None or theirs is None:
        return ours is theirs
    return abs(ours - theirs) <= _SAME_ACCURACY


def _mark_front(rows: list[RankedTrial]) -> None:
    """Among rows of one FPS source. A row is beaten only by one that has every value that it has."""
    points = np.array([[row.fps, row.score.snr_db, row.score.main_accuracy] for row in rows], float)
    for row, point in zip(rows, points, strict=True):
        known = ~np.isnan(point)
        others, own = points[:, known], point[known]
        row.pareto = not ((others >= own).all(axis=1) & (others > own).any(axis=1)).any()


def read_ranking(path: str | os.PathLike[str], flags: Flags = NO_FLAGS) -> tuple[Study, Ranking]:
    """A stored study, ranked under its own goal with any goal flags applied."""
    study = read_study(path)
    return study, rank(study, goal_with(study.spec, flags)[0])
