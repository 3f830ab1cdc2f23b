"""The hunt for one context, on the simulated compiler."""

from dataclasses import replace

import pytest

from autotune.builder.recipe.knobs import MAX_UTILIZATION, OPTIMIZATION_LEVEL, RESOLUTION
from autotune.builder.recipe.repairs import WIDE_OUTPUTS
from autotune.search.results.ranking import rank
from autotune.search.rules.history import History
from tests.simulation.compiler import KINDS, NO_STEP_KINDS, STEP_KINDS, Model, simulated_study
from tests.simulation.search import Search

SMALLER = replace(STEP_KINDS["one context at a smaller size"], crash_share=0)


def searched(kind, trials, seed=2, **study):
    study = simulated_study(trials=trials, baseline={OPTIMIZATION_LEVEL: "2"}, **study)
    search = Search(Model(kind, seed), study)
    search.stop = search.run()
    return search


@pytest.mark.parametrize("name", list(STEP_KINDS)[:3])
def test_a_few_trials_find_one_context_and_misses_do_not_count(name):
    search = searched(replace(STEP_KINDS[name], crash_share=0), 6)

    assert rank(search.study).winner.result.contexts == 1
    assert sum(trial.counted for trial in search.trials) == 6
    assert search.stop.one_context is None


def test_a_miss_gives_the_distance_and_the_resource_that_binds():
    search = searched(KINDS["nano YOLO"], 3)
    [miss] = History(search.study).misses

    distance = History(search.study).contexts.distance(miss.params)

    assert (miss.stage("compile").seconds < 120, miss.counted) == (True, False)
    assert distance == ("control", pytest.approx(search.executor.model.loads(miss.params)[0], rel=0.05))
    assert "out of reach" in search.stop.one_context


def test_the_hunt_stays_within_the_space():
    space = {MAX_UTILIZATION: ["default", "0.8"], RESOLUTION: ["640x640"]}
    search = searched(SMALLER, 4, space=space)
    assert all(History(search.study).space.holds(trial.params) for trial in search.trials)


def test_a_script_that_sets_the_contexts_is_left_alone():
    search = searched(SMALLER, 4, script="context_switch_param(mode=enabled)\n")
    assert not any("mode=disabled" in trial.script for trial in search.trials)


def test_it_says_what_one_context_would_take_when_the_goal_forbids_it():
    kind = replace(
        SMALLER, float_loss=0.3, needs=((1.1, 1.1), (0.6, 0.6), (0.6, 0.6)), need_exponents=((0.4, 0.4),) * 3
    )
    search = searched(kind, 6, space={RESOLUTION: ["640x640", "416x416"]})

    kept = search.study.float_scores["416x416"].agreement
    assert f"need 416x416, which keeps {int(100 * kept) / 100:.2f}" in search.stop.one_context


def test_the_trials_overrule_the_forecast_where_one_context_is_slower():
    search = searched(replace(NO_STEP_KINDS["one context is no faster"], step=(0.4, 0.4), crash_share=0), 12)
    fastest = max(trial.estimated_fps or 0 for trial in search.trials if trial.score.agreement >= 0.95)
    assert fastest > 0.95 * search.executor.model.best_fps(0.95)


def test_16_bits_lower_the_chance_of_a_variant_that_only_just_fits():
    kind = replace(SMALLER, needs=((0.97, 0.97), (0.5, 0.5), (0.5, 0.5)), need_exponents=((0, 0),) * 3)
    history = History(searched(kind, 6).study)
    params = history.leader.result.params

    assert history.contexts.chance_of(params, []) == 1 > history.contexts.chance_of(params, [WIDE_OUTPUTS])
