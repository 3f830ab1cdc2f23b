"""A batch's time, on the simulated compiler's virtual clock."""

import itertools
from pathlib import Path

import pytest

from autotune.runtime.tasks.base import Layout, TaskSpec
from autotune.search.budget import Turns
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
    """Returns the names in the order of their turns."""
    order = []
    for turn in itertools.islice(Turns([search.study for search in searches]), most_turns):
        run(next(each for each in searches if each.study is turn.study), turn)
        order.append(turn.study.spec.name)
    return order


def run(search, turn):
    clock, started = search.executor, search.executor.now
    turn.ended_on = search.run(
        turn.limit / HOUR, seconds_to_plan=lambda: turn.seconds_to_plan(clock.now - started)
    )
    search.study.settings.spent += clock.now - started


def test_each_model_gets_a_first_result_and_then_an_equal_share_also_after_a_restart():
    searches = [member("slow", 0.1), member("fast", 1), member("close", 0.9), member("other job", 0.1, 5)]

    first = play(searches, most_turns=4)
    play(searches)

    hours = [each.study.settings.spent / HOUR for each in searches]
    assert sorted(first) == ["close", "fast", "other job", "slow"]
    assert hours == pytest.approx([2] * 4, abs=0.5)
    assert 7.7 < sum(hours) < 8.1  # a simulated stage is not stopped at the deadline
    assert "interrupted" not in {result.status for each in searches for result in each.trials}
