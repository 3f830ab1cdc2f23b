"""Resolutions are scored in float when they are needed, largest first."""

from dataclasses import replace

from autotune.builder.config.schema import Goal
from autotune.builder.recipe.knobs import RESOLUTION
from autotune.search.results.ranking import rank
from tests.search.test_rules import EASY, search_of

SIZES = ["640x640", "256x320", "320x320", "480x480", "384x640", "416x416"]


def prepared(search):
    return [params[RESOLUTION] for stage, params in search.executor.ran if stage == "prepare"]


def steep(sizes=SIZES, **study):
    return search_of(replace(EASY, float_loss=0.5), varying={RESOLUTION: sizes}, **study)


def test_the_first_compile_waits_for_no_other_size_and_then_the_largest_go_first():
    search = search_of(replace(EASY, float_loss=0), varying={RESOLUTION: SIZES}, trials=2)

    search.run()

    stages = [stage for stage, _ in search.executor.ran]
    assert stages[: stages.index("compile")].count("prepare") == 1
    assert prepared(search) == ["640x640", "384x640", "480x480", "416x416", "320x320", "256x320"]


def test_a_search_of_one_trial_scores_one_size():
    search = steep(trials=1)

    search.run()

    assert prepared(search) == ["640x640"]


def test_a_clear_miss_rules_out_the_sizes_that_fit_in_it_and_no_other():
    search = steep([*SIZES, "256x640"])

    search.run()

    assert prepared(search) == ["640x640", "384x640", "480x480", "256x640"]
    rows = {row.result.resolution: row for row in rank(search.study).rows if row.result.role == "screen"}
    assert rows.keys() == {"480x480", "416x416", "320x320", "256x320"}
    assert rows["320x320"].result.score.agreement is None
    assert "not scored, since the larger 480x480" in rows["320x320"].failure.summary


def test_a_narrow_miss_or_one_above_the_native_size_rules_out_no_other():
    search = steep(["640x640", "960x960", "480x480", "416x416"])
    search.executor.model.float_agreement = {
        "640x640": 1,
        "960x960": 0.5,
        "480x480": 0.945,
        "416x416": 0.96,
    }.get

    search.run()

    assert rank(search.study).winner.result.resolution == "416x416"


def test_a_lower_goal_scores_the_sizes_that_were_left_out():
    search = steep()
    search.run()
    search.study.spec = search.study.spec.model_copy(update={"goal": Goal(min_agreement=0.01)})

    search.run()

    assert set(prepared(search)) == set(SIZES)
    assert rank(search.study).winner.result.resolution == "256x320"
    assert "screen" not in {row.result.role for row in rank(search.study).rows}
