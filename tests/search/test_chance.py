"""Unknown scores and failures that need not repeat, on the simulated compiler."""

import itertools
from dataclasses import replace

import pytest

from autotune.builder.config.schema import Goal
from autotune.builder.recipe.knobs import END_NODES, MAX_UTILIZATION, OPTIMIZATION_LEVEL, RESOLUTION
from autotune.builder.scoring.score import Score
from autotune.search.results.ranking import rank
from autotune.search.study import outdated
from autotune.search.study.outdated import mark_outdated
from tests.search.test_rules import EASY, failing, search_of
from tests.simulation.compiler import SPACE

INACCURATE = replace(EASY, level_0_loss=0.2)
NMS = "nms_postprocess(meta_arch=yolov8)\n"


def the_first(count):
    calls = itertools.count()
    return lambda params: next(calls) < count


def ran(search, stage):
    return [params for name, params in search.executor.ran if name == stage]


def test_a_killed_emulation_is_tried_again_and_its_true_score_counts():
    search = failing(search_of(INACCURATE, varying={}), "emulate", "killed_silently", the_first(1))

    search.run()

    [result] = search.trials
    assert (result.score.agreement < 0.95, rank(search.study).winner) == (True, None)


def test_a_variant_that_cannot_be_scored_is_built_but_never_wins():
    search = failing(search_of(varying={}), "emulate", "killed_silently", lambda params: True)

    search.run()

    [row] = rank(search.study).rows
    assert (row.status, row.is_verified, row.meets_goal, len(ran(search, "emulate"))) == (
        "ok",
        False,
        False,
        3,
    )


@pytest.mark.parametrize("minimum", [None, 0.99999])
def test_an_unverified_variant_ranks_below_a_slower_verified_one(minimum):
    search = search_of(varying={RESOLUTION: ["640x640", "480x640"]}, goal={"min_agreement": None})
    failing(search, "emulate", "killed_silently", lambda params: params[RESOLUTION] == "480x640").run()

    first, second = rank(
        search.study, search.study.spec.goal.model_copy(update={"min_agreement": minimum})
    ).rows

    assert (first.is_verified, second.is_verified, first.fps < second.fps) == (True, False, True)


def test_resuming_scores_an_unverified_trial_under_its_own_number(monkeypatch):
    search = failing(search_of(varying={}), "emulate", "killed_silently", the_first(3))
    search.run()
    monkeypatch.setattr(type(search.study), "files", search.cache.root)

    mark_outdated(search.study, 1)
    search.run()

    assert (rank(search.study).winner.result.trial, len(ran(search, "compile"))) == (0, 1)


@pytest.mark.parametrize("stage", ["prepare", "data", "parse", "optimize", "score", "compile"])
def test_one_kill_from_outside_costs_no_trial(stage):
    search = failing(search_of(varying={}), stage, "killed_silently", the_first(1))

    stop_reason = search.run()

    assert ([result.status for result in search.trials], stop_reason.ruled_out) == (["ok"], [])
    assert rank(search.study).winner


def test_a_graph_whose_parse_was_killed_in_every_try_of_one_trial_is_not_banned():
    search = failing(search_of(varying={}), "parse", "killed_silently", the_first(3))

    search.run()

    assert [result.status for result in search.trials] == ["failed", "ok"]


def test_kills_that_never_end_are_given_up():
    search = failing(
        search_of(varying={MAX_UTILIZATION: SPACE[MAX_UTILIZATION]}), "parse", "killed_silently", bool
    )

    assert search.run(hours=100).code == "space"

    assert len(search.trials) <= 3


@pytest.mark.parametrize("level", SPACE[OPTIMIZATION_LEVEL])
def test_a_kill_in_the_noise_analysis_is_repaired_at_every_level(level):
    search = search_of(varying={OPTIMIZATION_LEVEL: [level], MAX_UTILIZATION: ["default", "0.8"]}, script=NMS)

    failing(search, "optimize", "killed_in_noise_analysis", lambda params: not params["repair"]).run(
        hours=100
    )

    assert [(result.status, result.repairs) for result in search.trials] == [
        ("failed", []),
        ("ok", ["no_noise_analysis"]),
        ("ok", ["no_noise_analysis"]),
    ]
    assert len(ran(search, "optimize")) == 2


@pytest.mark.parametrize("seed", range(3))
def test_after_a_crash_another_graph_is_tried_first(seed):
    varying = {END_NODES: ["heads", "activated"], MAX_UTILIZATION: SPACE[MAX_UTILIZATION]}
    search = search_of(varying=varying, seed=seed, trials=3)

    failing(search, "compile", "compiler_crash", lambda params: params[END_NODES] == "heads").run(hours=100)

    assert [result.params[END_NODES] for result in search.trials[:2]] == ["heads", "activated"]


@pytest.mark.parametrize(("new_score", "shown"), [(0.3, 0.3), (0.99, None)])
def test_a_skipped_resolution_shows_no_score_of_an_older_score_command(monkeypatch, new_score, shown):
    search = search_of(replace(EASY, float_loss=0.5), varying={RESOLUTION: ["640x640", "320x320"]})
    search.study.spec = search.study.spec.model_copy(
        update={"goal": Goal(score_command="score", min_agreement=0.95)}
    )
    search.run()
    monkeypatch.setattr(type(search.study), "files", search.cache.root)
    monkeypatch.setattr(outdated, "score_files", lambda command, folder: {"score.py": "edited"})
    mark_outdated(search.study, 1)
    search.study.spec = search.study.spec.model_copy(update={"score_files": {}})
    search.study.float_scores["320x320"] = Score(metrics={"agreement": new_score})

    search.run()

    assert [each.score.agreement for each in search.study.trials.values() if each.role == "screen"] == [shown]
