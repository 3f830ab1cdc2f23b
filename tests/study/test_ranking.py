import operator
import random

import pytest

from autotune.builder.scoring.score import Accuracy
from autotune.search.results.ranking import rank
from autotune.search.rules.history import History
from autotune.search.rules.more_samples import undecided
from tests.studies import built, failed, make_study, measured


def order(*trials, **settings):
    return [row.result.trial for row in rank(make_study(*trials, **settings)).rows]


def front(*trials, **settings):
    return {row.result.trial for row in rank(make_study(*trials, **settings)).rows if row.pareto}


def test_those_that_meet_the_goal_come_first_and_only_built_trials_have_a_rank():
    study = make_study(
        built(100),
        built(status="interrupted"),
        failed("below_floor", status="pruned"),
        failed(),
        built(900, agreement=0.5),
        built(200),
        built(status="running"),
    )
    ranking = rank(study)
    places = [(row.result.trial, row.rank) for row in ranking.rows]
    assert places == [(5, 1), (0, 2), (4, 3), (3, None), (2, None), (1, None)]
    assert (ranking.winner.result.trial, ranking.baseline.result.trial) == (5, 0)


def test_a_trial_that_misses_the_goal_is_never_the_winner():
    assert rank(make_study(built(agreement=0.9), failed())).winner is None
    assert rank(make_study()).winner is None


def test_maximizing_accuracy_keeps_the_fps_floor():
    trials = built(100, 0.97), built(20, 1.0), built(60, 0.99)
    assert order(*trials, goal={"maximize": "accuracy", "min_fps": 50}) == [2, 0, 1]


def test_a_near_tie_goes_to_agreement():
    assert order(built(100.4, 0.96), built(100, 0.99)) == [1, 0]
    assert order(built(101, 0.96), built(100, 0.99)) == [0, 1]


def test_near_ties_do_not_chain():
    assert order(built(100.8, 0.96), built(100.4, 0.97), built(100, 0.98)) == [1, 0, 2]


def test_snr_breaks_a_tie_only_within_one_size_and_cut():
    assert order(built(snr=20), built(snr=30, comp=1)) == [1, 0]
    assert order(built(snr=20), built(snr=30, size="320x320")) == [0, 1]
    assert order(built(snr=20), built(snr=30, cut="outputs")) == [0, 1]


def test_a_measured_difference_within_the_spread_is_a_tie():
    trials = built(agreement=0.96), built(agreement=0.99)
    assert order(*trials, measurements=[measured(0, 99, 103, 104), measured(1, 100)]) == [1, 0]
    assert order(*trials, measurements=[measured(0, 102, 103, 104), measured(1, 100)]) == [0, 1]


def test_measurements_stand_above_estimates_and_have_a_front_of_their_own():
    study = make_study(built(900), built(100), built(500, 0.98), measurements=[measured(1, 40)])
    rows = [(row.result.trial, row.fps, row.fps_source, row.pareto) for row in rank(study).rows]
    assert rows == [(1, 40, "device", True), (0, 900, "compiler", True), (2, 500, "compiler", False)]


def test_the_front_is_over_fps_snr_and_agreement():
    best_at_one = built(200, 0.96, 20), built(100, 1.0, 20), built(100, 0.96, 40)
    assert front(*best_at_one, built(100, 0.96, 20), failed()) == {0, 1, 2}


def test_the_front_matches_the_definition_on_random_figures():
    dice = random.Random(0)
    points = [(dice.randint(1, 6), dice.randint(1, 6) / 6, dice.randint(1, 6)) for _ in range(60)]

    def is_beaten(point):
        return any(other != point and all(map(operator.ge, other, point)) for other in points)

    expected = {at for at, point in enumerate(points) if not is_beaten(point)}
    assert front(*(built(*point) for point in points)) == expected


def test_an_unknown_figure_beats_nothing():
    assert front(built(100, 0.99, 30), built(200, None, 31)) == {0, 1}
    assert front(built(100, 0.99, 30), built(90, None, 29)) == {0}
    assert front(built(100), built(None, 0.96)) == {0}
    assert front(built(None, 0.99), built(None, 0.96)) == {0}


def test_unknown_fps_goes_last_and_is_not_zero():
    rows = rank(make_study(built(None, 1.0), built(1))).rows
    assert [(row.fps, row.fps_source) for row in rows] == [(1, "compiler"), (None, None)]


@pytest.mark.parametrize(
    ("goal", "trial", "misses"),
    [
        ({}, built(snr=5), []),
        ({"min_agreement": None}, built(agreement=None, snr=5), ["SNR 5.0 dB is under 10"]),
        ({}, built(agreement=None), ["agreement is unknown"]),
        ({"min_snr_db": 12}, built(snr=None), ["SNR is unknown"]),
        ({"min_snr_db": 35}, built(), ["SNR 30.0 dB is under 35"]),
        ({}, built(agreement=None, size="320x320"), ["agreement is unknown"]),
        ({"min_fps": 100}, built(100), []),
        ({"min_fps": 100}, built(99.996), ["FPS 99.996 is under 100"]),
        ({"min_fps": 30}, built(None), ["FPS is unknown"]),
        ({"max_latency_ms": 9}, built(), ["latency is unknown"]),
        ({"max_contexts": 2}, built(contexts=3), ["the context count 3 is over 2"]),
    ],
)
def test_each_bound_says_how_it_is_missed(goal, trial, misses):
    assert rank(make_study(trial, goal=goal)).rows[0].misses == misses


def test_a_hef_that_the_device_rejects_has_failed():
    ranking = rank(make_study(built(900), built(100), measurements=[measured(0, rejection="No memory.")]))
    rejected = ranking.row(0)
    assert (rejected.status, rejected.failure.kind, rejected.rank) == ("failed", "device_rejected", None)
    assert ranking.winner.result.trial == 1


def test_a_rival_is_an_unmeasured_hef_that_no_measurement_could_rule_out():
    trials = built(), built(1), built(agreement=0.5), built(contexts=4), failed()
    study = make_study(*trials, measurements=[measured(0, 50)], goal={"max_contexts": 2, "min_fps": 10})
    assert [row.result.trial for row in rank(study).unmeasured_rivals] == [1]


def test_when_accuracy_is_maximized_a_less_accurate_hef_is_no_rival():
    trials = built(agreement=0.98), built(agreement=0.97), built(agreement=0.99)
    study = make_study(*trials, measurements=[measured(0, 50)], goal={"maximize": "accuracy"})
    assert [row.result.trial for row in rank(study).unmeasured_rivals] == [2]


def test_accuracy_is_compared_only_on_the_same_samples():
    def trial(fps, **kept):
        (samples, last), *earlier = ((int(count[1:]), value) for count, value in kept.items())
        accuracy = Accuracy(
            kept=last, interval=(last - 0.03, last + 0.03), samples=samples, kept_so_far=dict(earlier)
        )
        return built(fps, accuracy=accuracy, stops=sorted(accuracy.kept_by_samples))

    trials = trial(100, n600=0.993, n128=0.97), trial(90, n128=0.981), trial(80, n128=0.9)
    study = make_study(*trials, goal={"maximize": "accuracy"}, held_out_count=600)

    assert [row.result.trial for row in rank(study).rows] == [1, 0, 2]
    due, stops = undecided(History(study), ())
    assert (due.trial, stops) == (1, [128, 600])
