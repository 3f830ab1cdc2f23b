"""A batch's time, on the simulated compiler's virtual clock."""

import itertools
import threading
from pathlib import Path

import pytest

from autotune.runtime.tasks.base import Layout, TaskSpec
from autotune.search.budget import Turns
from autotune.search.loop import SearchLoop
from tests.simulation.compiler import HOUR, SEVERAL_CONTEXTS, Kind, Model, simulated_study
from tests.simulation.search import Search

SPACE = {"resolution": ["640x640", "512x512"], "end_nodes": ["heads"]}


def member(name, speed, classes=3):
    study = simulated_study(space=SPACE)
    task = TaskSpec(Layout("yolov8", (), classes), 0.2, 0.7)
    study.path, study.spec = (
        Path(name, "study.db"),
        study.spec.model_copy(update={"name": name, "task": task, "is_one_of_several": True}),
    )
    by_cap = {cap: speed * fps for cap, fps in SEVERAL_CONTEXTS.items()}
    return Search(Model(Kind(by_cap=by_cap, crash_share=0), 0), study)


def play(searches, most_turns=None):
    """Returns the names in the order of their turns, and those that end paused."""
    turns, order = Turns([search.study for search in searches]), []
    for turn in itertools.islice(turns, most_turns):
        search = next(each for each in searches if each.study is turn.study)
        run(search, turn)
        order.append(turn.study.spec.name)
    return order, [path.parent.name for path in turns.paused]


def run(search, turn):
    clock, started = search.executor, search.executor.now
    turn.ended_on = SearchLoop(
        search.proposer,
        search.builder(),
        seconds_left=lambda: started + turn.limit - clock.now,
        seconds_to_plan=lambda: turn.seconds_to_plan(clock.now - started),
        stop=threading.Event(),
        clock=lambda: clock.now,
    ).run(lanes=1)
    search.study.settings.spent += clock.now - started


def test_the_time_of_a_model_that_cannot_win_goes_to_its_rivals_also_after_a_restart():
    searches = [member("slow", 0.1), member("fast", 1), member("close", 0.9), member("other job", 0.1, 5)]

    first, _ = play(searches, most_turns=4)
    later, paused = play(searches)

    slow, fast, close, other = hours = [each.study.settings.spent / HOUR for each in searches]
    assert sorted(first) == ["close", "fast", "other job", "slow"]
    assert (paused, "slow" in later, len(searches[0].trials)) == (["slow"], False, 1)
    assert slow < 0.5 < 2.4 < min(fast, close)
    assert other == pytest.approx(2, abs=0.4)
    assert 7.7 < sum(hours) <= 8
    assert "interrupted" not in {result.status for each in searches for result in each.trials}
