"""The winner is chosen on evidence, and the search aims at that winner."""

import pytest

from autotune.builder.scoring.score import Accuracy, few_classes
from autotune.output.text import closing, summary
from autotune.output.text.table import json_row
from autotune.search.results.comparison import compare
from autotune.search.results.ranking import rank
from autotune.search.rules.history import History
from autotune.search.rules.more_samples import undecided
from autotune.search.rules.surrogate import Surrogate
from autotune.search.study.outdated import mark_outdated
from tests.studies import built, measured, model_study

MAP = {"mAP50-95": (0.3, 0.31)}


def trial(fps, kept, low, *, samples=256, scenes=None, metrics=MAP, **fields):
    interval = (low, 2 * kept - low)
    accuracy = Accuracy(kept=kept, interval=interval, samples=samples, scenes=scenes, metrics=metrics)
    return built(fps, accuracy=accuracy, stops=[samples], **fields)


def study_of(*trials, **fields):
    return model_study("best", *trials, **{"held_out_count": 256, **fields})


def order(*trials, **fields):
    return [row.result.trial for row in rank(study_of(*trials, **fields)).rows]


def test_those_whose_interval_meets_the_minimum_come_first_and_the_fastest_of_them_wins():
    assert order(trial(100, 0.99, 0.98), trial(300, 0.97, 0.949), trial(150, 0.96, 0.95)) == [2, 0, 1]


def test_without_one_the_highest_lower_end_wins_and_speed_decides_among_near_ones():
    trials = trial(100, 0.96, 0.94), trial(120, 0.96, 0.936), trial(300, 0.99, 0.934), trial(400, 0.94, 0.939)

    assert order(*trials) == [1, 0, 2, 3]


def test_a_measurement_still_comes_before_an_estimate():
    assert order(trial(100, 0.99, 0.98), trial(90, 0.96, 0.9), measurements=[measured(1, 80)]) == [1, 0]


@pytest.mark.parametrize("goal", [{"maximize": "accuracy"}, {"min_accuracy_kept": None}])
def test_the_interval_has_no_say_for_the_best_accuracy_or_without_a_minimum(goal):
    assert order(trial(100, 0.97, 0.96), trial(200, 0.98, 0.9), goal=goal) == [1, 0]


def test_the_rule_holds_across_the_models_of_a_batch():
    models = model_study("a", trial(300, 0.96, 0.9)), model_study("b", trial(100, 0.99, 0.97))

    assert compare(models)[0].winner.model.name == "b"


@pytest.mark.parametrize(
    ("fields", "goal", "proven"),
    [
        ({}, {}, True),
        ({"samples": 127}, {}, False),
        ({"scenes": 127}, {}, False),
        ({"metrics": {}}, {}, False),
        ({}, {"min_accuracy_kept": 0.98}, False),
        ({}, {"min_accuracy_kept": None}, None),
    ],
)
def test_only_labels_on_enough_different_samples_prove(fields, goal, proven):
    study = study_of(trial(100, 0.99, 0.97, **fields), goal=goal)
    row = json_row(study, rank(study).winner)

    assert (row["accuracy_proven"], row["samples"]) == (proven, fields.get("samples", 256))


def test_the_summary_names_the_faster_trial_and_the_photos_that_would_settle_it():
    study = study_of(trial(100, 0.99, 0.97), trial(200, 0.97, 0.93, size="512x512"))
    said = " ".join(summary.caveats(study, rank(study)))

    assert "Proven: on 256 labelled samples" in said
    assert "Trial 1 is faster, at 200.0 FPS" in said and "About 800 more labelled photos" in said


def test_samples_go_only_to_a_trial_that_could_still_win():
    def next_scored(*rivals):
        found = undecided(History(study_of(trial(100, 0.99, 0.97), *rivals)), ())
        return found and (found[0].trial, found[1])

    assert next_scored(trial(200, 0.97, 0.94, samples=128)) == (1, [128, 256])
    assert next_scored(trial(50, 0.97, 0.94, samples=128)) is None
    assert next_scored(trial(200, 0.92, 0.88, samples=128)) is None


def test_compile_knobs_are_still_tuned_on_the_leader_when_nothing_is_proven():
    history = History(study_of(trial(100, 0.97, 0.93), trial(200, 0.96, 0.89, size="512x512")))
    pool = history.space.coded(
        {**each.params, "max_utilization": "0.9"} for each in history.study.trials.values()
    )

    assert Surrogate(history).chance_accurate(pool).tolist() == [1, 0]


def test_resume_scores_the_estimates_of_an_earlier_release_again():
    study = study_of(
        trial(100, 0.99, 0.97, metrics={}, fps_doubt=2),
        trial(100, 0.99, 0.97, metrics={}, scenes=256, fps_doubt=2),
        compiler="preview",
    )

    mark_outdated(study, 1)

    assert [(each.outdated, each.score.accuracy_kept) for each in study.trials.values()] == [
        (True, 0.99),
        (False, 0.99),
    ]


@pytest.mark.parametrize(
    ("seen", "classes", "is_warned"), [(3, 1000, True), (100, 1000, False), (2, 3, False)]
)
def test_samples_of_few_classes_get_a_warning(seen, classes, is_warned):
    accuracy = Accuracy(kept=1, samples=128, samples_by_class=dict.fromkeys(range(seen), 1))

    assert bool(few_classes(accuracy, classes)) is is_warned


def test_another_trial_than_the_winner_gets_its_own_proof():
    study = study_of(trial(100, 0.99, 0.98), trial(300, 0.97, 0.9496))
    ranking = rank(study)

    said = closing.accuracy(study.spec, ranking.goal, ranking.row(1))

    assert "not proven" in said
    assert "(0.949 to" in str(ranking.row(1).score.accuracy)
