"""A study's time from its file and flags, and which study of a batch searches next, for how long."""

import itertools
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from autotune.builder.config.flags import Flags
from autotune.builder.config.loader import override
from autotune.builder.config.schema import SearchFile
from autotune.errors import AutotuneError
from autotune.search.results.comparison import rival_groups
from autotune.search.study.reader import Study
from autotune.search.study.spec import RunSettings, StopReason
from autotune.values import is_unset

DEFAULT_HOURS = 8.0
MOST_JOBS = 64
_MINUTES_A_DAY = 24 * 60
_LEAST_WORTH_A_TURN = 1.0  # seconds
_TURNS_EACH = 3  # of rivals; each switch costs a look at the study's winner


def next_moment(clock_time: str, now: float) -> float:
    """When the wall clock next shows this time, or jumps over it on a change to summer time."""
    hour, minute = map(int, clock_time.split(":"))

    def minutes_to_go(moment: int) -> int:
        shown = time.localtime(moment)
        return (60 * (hour - shown.tm_hour) + minute - shown.tm_min) % _MINUTES_A_DAY

    def reaches(moment: int) -> bool:
        jump = (time.localtime(moment).tm_gmtoff - time.localtime(moment - 60).tm_gmtoff) // 60
        return minutes_to_go(moment) == 0 or 0 < minutes_to_go(moment - 60) <= jump

    next_minute = (int(now) // 60 + 1) * 60
    return next(filter(reaches, itertools.count(next_minute, 60)))


def new_settings(search: SearchFile) -> RunSettings:
    settings = RunSettings(budget=search.budget, limits=search.limits, device=search.device)
    _start_the_clock(settings)
    return settings


def changed_settings(old: RunSettings, flags: Flags) -> RunSettings:
    """New hours or a new end replace the old, and count from now."""
    sections = {name: override(getattr(old, name), name, flags) for name in ("budget", "limits", "device")}
    settings = old.model_copy(update=sections)
    if flags.sets_the_clock:
        _start_the_clock(settings)
    return settings


def _start_the_clock(settings: RunSettings) -> None:
    budget = settings.budget
    if not (budget.hours or budget.until):
        settings.budget = budget.model_copy(update={"hours": DEFAULT_HOURS})
    settings.spent = 0
    settings.until = next_moment(budget.until, time.time()) if budget.until else None


def choose_machines(settings: RunSettings, jobs: int | None, scheduler: str | None) -> None:
    if jobs is not None and not (isinstance(jobs, int) and 1 <= jobs <= MOST_JOBS):
        raise AutotuneError(f"--jobs must be a whole number from 1 to {MOST_JOBS}, not {jobs}.")
    if scheduler is not None:
        scheduler = None if is_unset(scheduler) else scheduler.strip()
        if bool(scheduler) != bool(settings.scheduler):
            settings.jobs = None  # a number that suits one machine does not suit a cluster, nor the reverse
        settings.scheduler = scheduler
    settings.jobs = jobs or settings.jobs


def seconds_of_batch(batch: Sequence[RunSettings]) -> float:
    """What is left of the longest budget in the batch. What any member spends comes out of it."""
    spent = sum(member.spent for member in batch)
    return max((member.model_copy(update={"spent": spent}).seconds_left() for member in batch), default=0)


def shares(seconds: float, spent: Sequence[float], weights: Sequence[float]) -> list[float]:
    """Divide the seconds so that each total comes as near to its weight as it can."""
    by_need = sorted(zip(spent, weights, strict=True), key=lambda pair: pair[0] / pair[1])
    level = min(
        (seconds + sum(had for had, _ in by_need[:count])) / sum(weight for _, weight in by_need[:count])
        for count in range(1, len(by_need) + 1)
    )
    return [max(0, level * weight - had) for had, weight in zip(spent, weights, strict=True)]


# It follows from the studies' results and the time that each has spent, so a resumed batch goes on unchanged.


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
