import itertools
import math
import pickle
from datetime import timedelta

import numpy as np
import optuna
import pandas as pd
import pytest
from optuna.distributions import CategoricalDistribution
from optuna.trial import TrialState, create_trial

from autotune.samplers import acquisition, gaussian_process
from autotune.samplers.candidate import CandidateSampler
from scripts import benchmark_sampler
from tests.shared import DATA, needs_data

SEEDS = range(5)


def grid(**knobs):
    return pd.DataFrame(itertools.product(*knobs.values()), columns=list(knobs))


SQUARE = grid(x=range(15), y=range(15))


def space(rows):
    return {name: CategoricalDistribution(rows[name].unique().tolist()) for name in rows.columns}


def new_study(rows, seed=0, directions=("maximize",), **options):
    return optuna.create_study(sampler=CandidateSampler(rows, seed), directions=directions, **options)


def hill(trial):
    return -((trial.params["x"] - 10) ** 2) - (trial.params["y"] - 4) ** 2


def advance(study, rows, objective, count):
    """Run `count` trials. An objective of None means that the row does not build."""
    distributions = space(rows)
    for _ in range(count):
        trial = study.ask(distributions)
        value = objective(trial)
        study.tell(trial, value, state=TrialState.PRUNED if value is None else TrialState.COMPLETE)
    return study


def searches(rows, objective, count, **options):
    return [advance(new_study(rows, seed, **options), rows, objective, count) for seed in SEEDS]


def proposed(study):
    return [tuple(trial.params[name] for name in sorted(trial.params)) for trial in study.trials]


def test_finds_the_top_of_a_hill_in_a_tenth_of_the_rows():
    assert min(study.best_value for study in searches(SQUARE, hill, 20)) >= -1


def test_minimizes():
    studies = searches(SQUARE, lambda trial: -hill(trial), 20, directions=["minimize"])
    assert max(study.best_value for study in studies) <= 1


def test_leaves_a_broad_peak_for_a_higher_steeper_one():
    def objective(trial):
        x, y = trial.params["x"], trial.params["y"]
        return max(100 - 3 * math.hypot(x - 2, y - 2), 130 - 14 * math.hypot(x - 11, y - 11))

    assert min(study.best_value for study in searches(SQUARE, objective, 35)) == 130


def test_the_seed_decides_the_proposals():
    first, again, other = (proposed(advance(new_study(SQUARE, s), SQUARE, hill, 8)) for s in (1, 1, 2))
    assert first == again != other


def test_proposes_each_listed_row_once_whatever_becomes_of_it():
    rows = grid(x=range(6), y=range(6)).query("x + y < 7")
    study = new_study(pd.concat([rows, rows]))
    states = itertools.cycle([TrialState.COMPLETE, TrialState.PRUNED, TrialState.FAIL, TrialState.RUNNING])
    for state in itertools.islice(states, len(rows)):
        trial = study.ask(space(rows))
        if state.is_finished():
            study.tell(trial, hill(trial) if state == TrialState.COMPLETE else None, state=state)
    assert sorted(proposed(study)) == sorted(rows.itertuples(index=False, name=None))


def test_a_resumed_search_equals_an_unbroken_one(tmp_path):
    rows = grid(x=range(12), y=[0.5, 1.0, 2.0, 4.0], mode=["a", "b", "c"])

    def objective(trial):
        trial.set_user_attr("seconds", 1 + trial.params["x"])
        trial.set_constraint("floor", 1.5 - trial.params["y"])
        return None if trial.params["mode"] == "b" else hill(trial)

    storage = f"sqlite:///{tmp_path / 'study.db'}"
    for count in (2, 5, 7):
        resumed = new_study(rows, 3, storage=storage, study_name="search", load_if_exists=True)
        advance(resumed, rows, objective, count)
    assert proposed(resumed) == proposed(advance(new_study(rows, 3), rows, objective, 14))


def test_survives_pickling():
    study = advance(new_study(SQUARE), SQUARE, hill, 6)
    copy = pickle.loads(pickle.dumps(study))
    assert study.ask(space(SQUARE)).params == copy.ask(space(SQUARE)).params


def test_running_trials_hold_their_rows_from_the_first_suggestion():
    rows = grid(x=range(3), y=range(3))
    study = new_study(rows)
    trials = [study.ask() for _ in range(len(rows))]
    for name in rows.columns:
        for trial in trials:
            trial.suggest_categorical(name, [0, 1, 2])
    assert len(set(proposed(study))) == len(rows)


def test_running_trials_spread_out():
    rows = grid(x=range(200))
    study = advance(new_study(rows), rows, lambda trial: math.sin(trial.params["x"] / 15), 5)
    running = sorted(study.ask(space(rows)).params["x"] for _ in range(4))
    assert running[-1] - running[0] > 10


def test_threads_share_a_study():
    rows = grid(x=range(5), y=range(5))
    study = new_study(rows)
    study.optimize(lambda t: sum(t.suggest_categorical(n, range(5)) for n in "xy"), n_trials=20, n_jobs=4)
    assert len(set(proposed(study))) == 20


def test_a_late_result_counts_as_if_it_had_been_on_time():
    def next_after(order):
        study = new_study(SQUARE)
        trials = [study.ask(space(SQUARE)) for _ in order]
        for index in order:
            study.tell(trials[index], hill(trials[index]))
        return proposed(advance(study, SQUARE, hill, 8))

    late = next_after([5, 3, 4, 2, 1, 0])
    assert late == next_after(range(6))
    assert (10, 4) in late


def test_steers_clear_of_rows_that_do_not_build():
    def objective(trial):
        x, y = trial.params["x"], trial.params["y"]
        return x + y + 1 if x + y <= 9 else None

    studies = searches(SQUARE, objective, 20)
    assert min(study.best_value for study in studies) == 10
    # The trend points at the far corner, and over half of the rows lie this deep in the failures.
    assert np.mean([x + y >= 14 for study in studies for x, y in proposed(study)[10:]]) < 0.2


def test_two_objectives_fill_the_front():
    def objective(trial):
        x, y = trial.params["x"], trial.params["y"]
        return 1 + x, 1 + x + abs(y - 4)

    studies = searches(SQUARE, objective, 20, directions=["maximize", "minimize"])
    fronts = [[x for x, y in proposed(study) if y == 4] for study in studies]
    # Random search would find one or two of these 15 rows.
    assert np.median([len(front) for front in fronts]) >= 6
    assert np.median([np.ptp(front or [0]) for front in fronts]) >= 10


@pytest.mark.parametrize("reading", [float, lambda excess: float(excess > 0)], ids=["margin", "flag"])
def test_finds_the_best_row_that_meets_a_constraint(reading):
    def objective(trial):
        trial.set_constraint("floor", reading(trial.params["x"] - 6))
        return 2 * trial.params["x"] + trial.params["y"]

    assert np.median([study.best_value for study in searches(SQUARE, objective, 20)]) == 2 * 6 + 14


@pytest.mark.parametrize("stated", [True, False], ids=["attribute", "duration"])
@pytest.mark.parametrize("cheap", ["a", "b"])
def test_prefers_the_cheaper_of_equal_rows(cheap, stated):
    rows = grid(x=range(15), y=range(15), mode=["a", "b"])
    study = new_study(rows)
    for (x, y), mode in itertools.product([(0, 0), (3, 12), (7, 7), (14, 9)], "ab"):
        seconds = 10 if mode == cheap else 1000
        trial = create_trial(
            params={"x": x, "y": y, "mode": mode},
            distributions=space(rows),
            value=x - y,
            user_attrs={"seconds": seconds} if stated else {},
        )
        if not stated:
            trial.datetime_complete = trial.datetime_start + timedelta(seconds=seconds)
        study.add_trial(trial)
    assert study.ask(space(rows)).params["mode"] == cheap


def test_learns_unordered_knobs():
    bonus = {"a": 0, "b": 30, "c": 5, "d": 60, "e": 0, "f": 20}
    rows = grid(x=range(15), y=range(8), mode=bonus)
    studies = searches(rows, lambda trial: hill(trial) + bonus[trial.params["mode"]], 25)
    assert np.median([study.best_value for study in studies]) >= 59


@pytest.mark.parametrize(("names", "dtype"), [(list("qazws"), object), ([40, 3, 17, 90, 8], "category")])
def test_the_names_of_unordered_values_do_not_matter(names, dtype):
    def run(labels):
        rows = grid(x=range(15), y=labels).astype({"y": dtype})
        study = advance(new_study(rows), rows, lambda t: t.params["x"] * labels.index(t.params["y"]), 10)
        return [(x, labels.index(y)) for x, y in proposed(study)]

    assert run(names) == run(sorted(names))


def test_columns_may_be_mixed_missing_or_constant():
    knobs = {"effort": [0, 1, "max"], "fps": [None, 60, 120], "pin": [False, True], "arch": ["hailo8"]}
    study = new_study(grid(**knobs))
    study.optimize(lambda t: len(str([t.suggest_categorical(*knob) for knob in knobs.items()])))
    assert len(study.trials) == len(set(proposed(study))) == 18


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("values", [[1.0], [0.0], [None], [math.inf, -math.inf, 2.0], [1e300, -1e300, 0.0]])
def test_odd_results_do_not_stop_the_search(values):
    results = itertools.cycle(values)
    study = advance(new_study(SQUARE), SQUARE, lambda trial: next(results), 10)
    assert len(set(proposed(study))) == 10


def test_enqueued_trials_fix_some_columns_and_are_not_repeated():
    rows = grid(x=range(3), y=range(3))
    study = new_study(rows)
    study.enqueue_trial({"x": 1, "y": 1})
    study.enqueue_trial({"x": 1})
    points = proposed(advance(study, rows, hill, 9))
    assert points[0] == (1, 1)
    assert points[1][0] == 1
    assert len(set(points)) == 9


def test_a_long_study_of_a_million_rows_proposes_a_new_one():
    rows = pd.MultiIndex.from_product([range(100)] * 3, names=list("xyz")).to_frame(index=False)
    study, distributions = new_study(rows), space(rows)
    for params in rows.sample(200, random_state=0).to_dict("records"):
        study.add_trial(create_trial(params=params, distributions=distributions, value=sum(params.values())))
    assert sum(study.ask(distributions).params.values()) > study.best_value


@pytest.mark.parametrize("count", [1, 4])
def test_exhaustion_stops_optimize_and_refuses_an_ask(count):
    rows = grid(x=range(count))
    study = new_study(rows)
    study.optimize(lambda trial: trial.suggest_categorical("x", range(count)), n_trials=10)
    assert len(study.trials) == count
    with pytest.raises(RuntimeError, match="none is left"):
        study.ask(space(rows))


def test_optimizing_an_exhausted_study_repeats_nothing():
    rows = grid(x=range(3))
    study = advance(new_study(rows), rows, lambda trial: 1.0, 3)
    study.optimize(lambda trial: trial.suggest_categorical("x", range(3)), n_trials=10)
    assert [(t.state, t.params) for t in study.trials[3:]] == [(TrialState.PRUNED, {})]


@pytest.mark.parametrize(
    ("candidates", "seed", "message"),
    [
        ([{"x": 1}], 0, "must be a pandas DataFrame"),
        (pd.DataFrame({"x": []}), 0, "is empty"),
        (pd.DataFrame([[1, 2]]), 0, "must be strings"),
        (pd.DataFrame([[1, 2]], columns=["x", "x"]), 0, "two columns named 'x'"),
        (pd.DataFrame({"x": [[1], [2]]}), 0, "'x' may hold only"),
        (pd.DataFrame({"x": [(1, 2), (3, 4)]}), 0, "'x' may hold only"),
        (SQUARE, -1, "seed must be"),
        (SQUARE, 0.5, "seed must be"),
    ],
)
def test_refuses_bad_arguments(candidates, seed, message):
    with pytest.raises(ValueError, match=message):
        CandidateSampler(candidates, seed)


@pytest.mark.parametrize(
    ("suggest", "message"),
    [
        (lambda trial: trial.suggest_categorical("z", [0, 1]), "not a column"),
        (lambda trial: trial.suggest_int("x", 0, 14), "as a categorical"),
        (lambda trial: trial.suggest_categorical("x", [0, 1]), "lack 2"),
    ],
)
def test_refuses_suggestions_that_do_not_fit_the_rows(suggest, message):
    with pytest.raises(ValueError, match=message):
        suggest(new_study(SQUARE).ask())


def posterior_at(*places):
    term = gaussian_process.Term(np.array([0.0, 1.0, *places]), distance=50.0)
    return gaussian_process.posterior([term], np.array([3.0, -1.0]), level=0, amplitude=2.0, noise=0.1)


def test_posterior_follows_the_data():
    mean, std = posterior_at(0.0, 1.0)
    trust = 2**2 / (2**2 + 0.1**2)
    assert mean == pytest.approx([3 * trust, -trust], abs=1e-3)
    assert std == pytest.approx([0.1 * trust**0.5] * 2, abs=1e-3)


def test_posterior_falls_back_to_the_prior_far_from_the_data():
    mean, std = posterior_at(0.5)
    assert (mean[0], std[0]) == pytest.approx((0, 2), abs=1e-3)


def test_acquisitions_match_the_normal_law_and_keep_hopeless_points_in_order():
    means, stds = np.array([0.0, -10.0, -100.0, -1e4]), np.ones(4)
    for function, at_zero in [(acquisition.expected_improvement, 0.39894), (acquisition.chance_above, 0.5)]:
        worth = function(means, stds, 0.0)
        assert worth[0] == pytest.approx(at_zero, abs=1e-5)
        assert (np.diff(np.append(worth, 0)) < 0).all()


def test_hypervolume_gain_of_a_certain_result_is_the_area_that_it_adds():
    front, means = np.array([[1.0, 3.0], [3.0, 1.0]]), np.array([[2.0, 2.0], [4.0, 4.0], [0.5, 0.5]])
    gain = acquisition.expected_hypervolume_gain(means, np.zeros((3, 2)), front, np.zeros(2))
    assert gain == pytest.approx([1, 11, 0], abs=1e-6)


@needs_data
@pytest.mark.parametrize(("name", "objectives"), [("blackscholes_ip16", 1), ("spector_mm", 2)])
def test_beats_random_search_on_a_measured_table(name, objectives):
    table = benchmark_sampler.Table(name, pd.read_csv(DATA / "spaces" / f"{name}.csv"), objectives)
    ours, random = (
        np.median([table.share_of_optimum(search(table, seed)[:20]) for seed in SEEDS])
        for search in (benchmark_sampler.candidate_sampler, benchmark_sampler.random_search)
    )
    assert ours > max(random, 0.85)
