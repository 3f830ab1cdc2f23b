"""What the default sampler learns from the trials."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from autotune.builder.recipe.knobs import COMPRESSION_LEVEL, OPTIMIZATION_LEVEL, RESOLUTION
from autotune.builder.scoring.score import Score
from autotune.builder.stages.stage import Failure, StageProgress
from autotune.search.results.ranking import rank
from autotune.search.rules.history import History
from autotune.search.rules.state import SearchState
from autotune.search.rules.surrogate import Surrogate, features_of_lines
from autotune.search.study.recipes import recipe_for
from autotune.search.study.trial import TrialResult
from tests.search.test_rules import EASY, search_of
from tests.simulation.compiler import HOUR, SPACE
from tests.simulation.table import TableModel, table_search


def order_of(*choices):
    return [
        np.argsort(each.coordinates).tolist()
        for each in features_of_lines(choices)
        if each.ordered and not each.hint
    ]


@pytest.mark.parametrize(
    "lines",
    [
        ("f(conv1, n=16)", "f(conv1, n=2)", "f(conv1, n=100)"),
        ("f(rate=1e-3)", "f( rate = 0.0001 )  # take 2", "f(rate=.01)\n"),
        ("f(shift=0)", "f(shift=-2)", "f(shift=3)"),
        ("f(a, factors=[4, 1])\ng(n=1)", "f(a, factors=[2, 1])\ng(n=1)", "f(a, factors=[8, 1])\ng(n=1)"),
    ],
)
def test_lines_that_differ_only_in_a_number_are_ordered_by_it(lines):
    assert order_of(*lines) == [[1, 0, 2]]


@pytest.mark.parametrize(
    "lines",
    [("f(conv3)", "f(conv1)", "f(conv2)"), ("f(mode=a8_w8)", "f(mode=a16_w16)", ""), ("f(n=1)", "g(n=2)")],
)
def test_the_digits_of_a_name_give_no_order(lines):
    assert order_of(*lines) == []


def test_each_number_of_a_line_has_its_own_order_and_other_lines_are_told_apart():
    first, second, others = (
        each for each in features_of_lines(("", "f(a=1, b=4)", "f(a=2, b=2)", "g()")) if not each.hint
    )

    assert (first.coordinates[1:3].tolist(), second.coordinates[1:3].tolist()) == ([0, 1], [1, 0])
    assert len(set(others.coordinates)) == 3


@pytest.mark.parametrize("failure", ["no_valid_partition", "layer_infeasible"])
def test_a_peak_beside_the_failures_is_found_among_a_thousand_lines_after_a_failed_baseline(failure):
    choices = [range(1, 33), range(1, 33)]
    speeds = {(a, b): a * (400 - (b - 11) ** 2 / 2) for a, b in itertools.product(*choices) if a <= 24}
    search = table_search(TableModel(["a", "b"], speeds, (32, 32), failure), choices, trials=20)

    search.run(hours=100)

    assert rank(search.study).winner.fps >= 0.9 * max(speeds.values())


def test_one_trial_reverses_the_usual_effect_of_a_smaller_size():
    kind = replace(EASY, float_loss=0, size_exponent=(-0.5, -0.5))
    search = search_of(kind, varying={RESOLUTION: SPACE[RESOLUTION]}, trials=2)

    search.run()

    history, baseline = History(search.study), search.study.spec.baseline
    sizes = history.space.coded(baseline | {RESOLUTION: size} for size in ("640x640", "416x416"))
    native, smaller = Surrogate(history).log_fps(sizes)
    assert search.trials[1].resolution != "416x416"
    assert smaller < native


@pytest.mark.parametrize(("loss_at_2", "is_banned"), [(12, False), (0.3, True)])
def test_a_miss_rules_out_lower_levels_unless_a_higher_level_is_seen_to_hurt(loss_at_2, is_banned):
    kind = replace(EASY, level_0_loss=0.01, loss_by_level={"0": 1, "2": loss_at_2})
    search = search_of(
        kind, varying={OPTIMIZATION_LEVEL: ["0", "2"], COMPRESSION_LEVEL: ["0", "1"]}, trials=1
    )
    search.run()
    baseline, miss = search.study.spec.baseline, Failure(stage="score", kind="below_floor", summary="")
    for compression, ending in (("0", {}), ("1", {"status": "pruned", "failure": miss})):
        params = baseline | {OPTIMIZATION_LEVEL: "2", COMPRESSION_LEVEL: compression}
        built = search.builder().build(recipe_for(search.study.spec, params), StageProgress())
        ending |= {"score": Score(metrics={"agreement": 0.9})} if ending and is_banned else {}
        search.store.add_finished(TrialResult(**dict(built) | ending, params=params, trial=0))

    state = SearchState(History(search.study), HOUR)

    assert state.is_banned(baseline | {COMPRESSION_LEVEL: "1"}) == is_banned
