"""A study's settings from its file and flags, and the sharing of the time among several studies."""

from __future__ import annotations

import itertools
import time
from collections.abc import Sequence

from autotune.config.flags import Flags
from autotune.config.loader import override
from autotune.config.schema import SearchFile
from autotune.errors import AutotuneError
from autotune.study.state import RunSettings
from autotune.values import is_unset

DEFAULT_HOURS = 8.0
MOST_JOBS = 64
_MINUTES_A_DAY = 24 * 60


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
