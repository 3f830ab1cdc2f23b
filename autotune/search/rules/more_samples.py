"""Which finished trial is scored on more samples next. Most trials need only the first few."""

import math
from collections.abc import Collection

from autotune.builder.scoring.score import Stops
from autotune.search.rules.history import History
from autotune.search.study.trial import TrialResult

_MEASURED_MAY_DIFFER = 0.1  # from an estimate, as a logarithm


def undecided(history: History, skipped: Collection[int | str]) -> tuple[TrialResult, Stops] | None:
    """The fastest trial whose interval still holds the minimum, and that could win with all the samples."""
    goal, speeds, leader = history.goal, history.known_log_fps, history.leader
    to_beat = speeds.get(leader.result.trial, -math.inf) if leader and goal.wants_speed else -math.inf
    margin = _MEASURED_MAY_DIFFER if history.study.settings.device.host else 0
    for row in sorted(history.built, key=lambda row: -speeds.get(row.result.trial, math.inf)):
        result, speed = row.result, speeds.get(row.result.trial, math.inf)
        stops, accuracy = history.spec.more_samples(result.score), result.score.accuracy
        if not (stops and accuracy and accuracy.interval) or result.trial in skipped:
            continue
        if leader is None or row is leader or not goal.wants_speed:
            return result, stops
        at_best = accuracy.interval[1] - accuracy.margin(history.spec.held_out_count)
        if at_best >= history.lower_end_to_win and (leader.doubt or speed > to_beat - margin):
            return result, stops
    return _rival_on_fewer_samples(history, skipped) if not goal.wants_speed else None


def _rival_on_fewer_samples(
    history: History, skipped: Collection[int | str]
) -> tuple[TrialResult, Stops] | None:
    """A trial whose interval reaches the leader's value gets the leader's samples, and the reverse."""
    scored = [row.result for row in history.built if row.meets_goal and row.score.accuracy]
    for rival in scored[1:]:
        leader = scored[0]
        fewer, more = sorted((leader, rival), key=lambda each: each.score.stops[-1])
        assert fewer.score.accuracy and more.score.accuracy
        if (
            fewer.score.stops[-1] == more.score.stops[-1]
            or fewer.trial in skipped
            or not fewer.score.accuracy.interval
        ):
            continue
        if fewer is leader or fewer.score.accuracy.interval[1] >= more.score.accuracy.kept:
            own = history.study.trials[fewer.trial]
            return own, [*own.score.stops, more.score.stops[-1]]
    return None


def unconfirmed(history: History, skipped: Collection[int | str]) -> tuple[TrialResult, Stops] | None:
    """The winner, if some samples did not choose it. The best of many trials is partly the luckiest."""
    winner, count = history.ranking.winner, history.spec.held_out_count
    if (
        winner
        and winner.score.accuracy
        and winner.result.trial not in skipped
        and winner.score.stops[-1] < count
    ):
        return winner.result, [*winner.score.stops, count]
    return None


def seconds_to_confirm(history: History) -> float:
    """How long the winner's remaining samples will take, by those that it has had."""
    if not (due := unconfirmed(history, ())):
        return 0
    (result, stops), scoring = due, ("emulate", "score")
    return sum(run.seconds for run in result.stages if run.name in scoring) * (stops[-1] / stops[-2] - 1)
