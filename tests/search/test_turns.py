"""A batch's time, on the simulated compiler's virtual clock."""

import itertools
import threading
from dataclasses import replace
from pathlib import Path

import pytest

from autotune.builder.result import FloatScore
from autotune.search.loop import SearchLoop
from autotune.search.prospects import prospect
from autotune.search.budget import Turns
from autotune.search.results.comparison import compare
from autotune.runtime.tasks.base import Layout
from autotune.runtime.tasks.base import TaskSpec
from tests.simulation.compiler import HOUR, SEVERAL_CONTEXTS, Kind, Model, simulated_study
from tests.simulation.search import Search
from tests.studies import measured, model_study, scored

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


def with_floats(study, **by_side):
    for side, (value, of_float) in by_side.items():
        accuracy = scored(0, value, of_float)["accuracy"]
        study.float_scores[f"{side[1:]}x{side[1:]}"] = FloatScore(agreement=1, accuracy=accuracy)
    return study


def why_paused(study, leader):
    [comparison] = compare([study, leader])
    return prospect(comparison, comparison.models[0]).why_it_cannot_win


@pytest.mark.parametrize(
    ("fps", "floats", "is_paused"),
    [
        (40, {"_640": (0.39, 0.39)}, True),
        (40, {"_640": (0.41, 0.41)}, False),  # within the intervals
        (8, {"_640": (0.5, 0.5)}, False),  # a smaller input has no score yet, and may be fast enough
        (8, {"_640": (0.5, 0.5), "_512": (0.4, 0.5), "_320": (0.3, 0.5)}, True),
        (1, {"_640": (0.5, 0.5)}, True),
        (40, {}, False),
    ],
)
def test_for_accuracy_the_float_model_bounds_the_sizes_that_may_be_fast_enough(fps, floats, is_paused):
    goal = {"maximize": "accuracy", "min_fps": 30}
    leader = model_study("leader", scored(35, 0.42, 0.46), goal=goal)
    study = model_study("other", scored(fps, 0.38, floats.get("_640", [0.39])[0]), goal=goal)

    assert bool(why_paused(with_floats(study, **floats), leader)) is is_paused


def test_an_estimate_is_never_held_against_a_measurement():
    leader = model_study("leader", scored(900, 0.4, 0.4), measurements=[measured(0, 900)])
    slow = model_study("slow", scored(10, 0.4, 0.4))

    assert why_paused(slow, leader) is None
    assert "leader has 900.0" in why_paused(slow, replace(leader, measurements=[]))


def test_search_files_without_labels_do_not_compete():
    searches = [member("fast", 1), member("slow", 0.05)]
    for search in searches:
        search.study.spec = search.study.spec.model_copy(update={"is_one_of_several": False})

    assert not play(searches)[1]
    assert len(searches[1].trials) > 4
