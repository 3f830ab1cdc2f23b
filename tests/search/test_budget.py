import time
from datetime import datetime

import pytest

from autotune.builder.config.flags import Flags
from autotune.builder.config.schema import Budget, Device, Limits
from autotune.errors import AutotuneError
from autotune.search.budget import changed_settings, choose_machines, next_moment, seconds_of_batch, shares
from autotune.search.study.spec import RunSettings


@pytest.fixture
def in_paris():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("now", "until", "expected"),
    [
        ("2026-01-10T06:59:30+01:00", "07:00", "2026-01-10T07:00+01:00"),
        ("2026-01-10T07:00:00+01:00", "07:00", "2026-01-11T07:00+01:00"),
        ("2026-12-31T23:00:00+01:00", "00:00", "2027-01-01T00:00+01:00"),
        ("2026-03-28T23:00:00+01:00", "07:00", "2026-03-29T07:00+02:00"),
        ("2026-10-24T23:00:00+02:00", "07:00", "2026-10-25T07:00+01:00"),
        # 02:30 is skipped in March, and comes twice in October.
        ("2026-03-28T23:00:00+01:00", "02:30", "2026-03-29T03:00+02:00"),
        ("2026-03-29T00:30:00+01:00", "02:30", "2026-03-29T03:00+02:00"),
        ("2026-03-28T23:00:00+01:00", "03:01", "2026-03-29T03:01+02:00"),
        ("2026-10-24T23:00:00+02:00", "02:30", "2026-10-25T02:30+02:00"),
        ("2026-10-25T02:45:00+02:00", "02:30", "2026-10-25T02:30+01:00"),
    ],
)
def test_until_follows_the_wall_clock(in_paris, now, until, expected):
    moment = next_moment(until, datetime.fromisoformat(now).timestamp())
    assert moment == datetime.fromisoformat(expected).timestamp()


def settings(hours=8, **more):
    return RunSettings(budget=Budget(hours=hours, trials=5), limits=Limits(), device=Device(), **more)


def resumed(old, jobs=None, scheduler=None, **flags):
    new = changed_settings(old, Flags(**flags))
    choose_machines(new, jobs, scheduler)
    return new


def test_a_resume_keeps_what_it_is_not_told():
    old = settings(spent=3600, jobs=2)

    assert resumed(old) == old
    assert resumed(old, trials=9).seconds_left() == 7 * 3600


def test_a_resume_restarts_the_clock_for_new_time():
    old = settings(spent=3600, jobs=2)

    assert resumed(old, hours="90min").seconds_left() == 1.5 * 3600
    by_morning = resumed(old, until="07:00")
    assert (by_morning.budget.hours, by_morning.budget.trials, by_morning.jobs) == (None, 5, 2)
    assert time.localtime(by_morning.until)[3:5] == (7, 0)
    assert resumed(by_morning, hours=1).until is None
    assert resumed(by_morning, until="none").seconds_left() == 8 * 3600


def test_jobs_do_not_carry_over_between_one_machine_and_a_cluster():
    on_cluster = resumed(settings(jobs=2), scheduler="tcp://127.0.0.1:1")
    assert on_cluster.jobs is None
    capped = resumed(on_cluster, jobs=20)
    assert resumed(capped, scheduler="tcp://127.0.0.1:2").jobs == 20
    at_home = resumed(capped, scheduler="None")
    assert (at_home.scheduler, at_home.jobs) == (None, None)


@pytest.mark.parametrize(
    "flags", [{"jobs": 0}, {"jobs": 65}, {"hours": 0}, {"until": "25:00"}, {"trials": -1}]
)
def test_a_bad_budget_names_its_flag(flags):
    with pytest.raises(AutotuneError, match=f"--{next(iter(flags))}"):
        resumed(settings(), **flags)


def test_a_resumed_batch_evens_out_what_its_members_have_had():
    left = seconds_of_batch([settings(spent=3 * 3600), settings()]) / 3600

    assert shares(left, [3, 0], [1, 1]) == [1, 4]
    assert shares(2, [9, 0, 0], [1, 1, 3]) == [0, 0.5, 1.5]
