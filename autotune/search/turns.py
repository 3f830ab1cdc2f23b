"""Which study of a batch searches next, and for how long.

It follows from the studies' results and the time that each has spent, so a resumed batch goes on unchanged.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from autotune.search.budget import seconds_of_batch, shares
from autotune.study.comparability import rival_groups
from autotune.study.reader import Study
from autotune.study.state import StopReason

_LEAST_WORTH_A_TURN = 1.0  # seconds
_TURNS_EACH = 3  # of rivals; each switch costs a look at the study's winner


@dataclass
class Turn:
    study: Study
    share: float  # the seconds that it may plan with
    limit: float  # the seconds after which even a running stage is stopped
    length: float = math.inf  # the seconds after which it starts no further trial
    is_for_first_result: bool = False
    is_over: bool = False
    ended_on: StopReason | None = None  # set by whoever runs it

    def seconds_to_plan(self, elapsed: float) -> float:
        """The time that the next trial must fit in. A turn ends only between trials, when this is 0."""
        self.is_over |= elapsed >= self.length or (self.is_for_first_result and _has_result(self.study))
        return 0 if self.is_over else self.share - elapsed


def _has_result(study: Study) -> bool:
    return any(result.status == "ok" for result in study.trials.values())


def _had_finished(study: Study) -> bool:
    return study.stop_reason is not None and study.stop_reason.code in ("space", "trials")


class Turns:
    """Yields turns until the time is used up. The caller runs each, and sets its `ended_on`."""

    def __init__(self, studies: Sequence[Study]) -> None:
        # Those that had finished will likely return their share at once, so they go first.
        self._studies = sorted(studies, key=lambda study: not _had_finished(study))
        self._groups = list(rival_groups(self._studies))
        self._started, self._ended = set[Path](), set[Path]()
        self._stalled = set[Path]()  # no further trial fits in their shares

    def __iter__(self) -> Iterator[Turn]:
        before = list[Path]()
        while True:
            left = seconds_of_batch([study.settings for study in self._studies])
            running = [study for study in self._studies if study.path not in self._ended]
            if left < _LEAST_WORTH_A_TURN:
                running = [study for study in running if study.path not in self._started]
            if not running:
                return
            if before != (before := [study.path for study in running]):  # the others' shares have changed
                self._stalled.clear()
            yield (turn := self._next(running, left))
            self._record(turn, left)

    def _next(self, running: list[Study], left: float) -> Turn:
        total = left + sum(study.settings.spent for study in self._studies)
        length = max(total / len(self._studies) / _TURNS_EACH, _LEAST_WORTH_A_TURN)
        rivals = {study.path: group for group in self._groups for study in group}

        def urgency(study: Study) -> tuple[float, ...]:
            waits = len(rivals[study.path]) > 1 and _has_result(study)
            rounds = study.settings.spent // length
            return study.path in self._stalled, rounds, waits

        study, planned = min(running, key=urgency), self._shares(running, left)
        # What is left of all the shares may still hold one trial.
        share = left if study.path in self._stalled else planned[study.path]
        unstarted = (each for each in running if each is not study and each.path not in self._started)
        # A stage may run over its share, but a hung one must not take the others' chance of a result.
        limit = max(share, left - sum(planned[each.path] for each in unstarted) / 2)
        turn = Turn(study, share, limit)
        if any(each is not study and each.path in planned for each in rivals[study.path]):
            turn.length, turn.is_for_first_result = length, not _has_result(study)
        return turn

    def _shares(self, running: list[Study], left: float) -> dict[Path, float]:
        """A group has time for each of its members. Those that are still running share it."""
        paths = {study.path for study in running}
        groups = [group for group in self._groups if any(study.path in paths for study in group)]
        spent = [sum(study.settings.spent for study in group) for group in groups]
        planned: dict[Path, float] = {}
        for group, seconds in zip(groups, shares(left, spent, [len(each) for each in groups]), strict=True):
            own = {study.path: study.settings.spent for study in group if study.path in paths}
            planned |= zip(own, shares(seconds, list(own.values()), [1] * len(own)), strict=True)
        return planned

    def _record(self, turn: Turn, left: float) -> None:
        path = turn.study.path
        self._started.add(path)
        wants_time = turn.ended_on and turn.ended_on.code == "time"
        if not wants_time or (not turn.is_over and left - turn.share < _LEAST_WORTH_A_TURN):
            self._ended.add(path)
        elif not turn.is_over:
            self._stalled.add(path)
