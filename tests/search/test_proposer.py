"""Optuna proposes: samplers, enqueued trials, and what Optuna stores."""

from collections import Counter
from dataclasses import replace

import pytest
from optuna.samplers import GridSampler, RandomSampler, TPESampler
from optuna.trial import TrialState

import autotune
from autotune.builder.config.schema import Goal
from autotune.builder.recipe.knobs import (
    COMPILER_EFFORT,
    END_NODES,
    MAX_UTILIZATION,
    OPTIMIZATION_LEVEL,
    RESOLUTION,
)
from autotune.errors import AutotuneError
from autotune.search.results.ranking import rank
from autotune.search.rules.history import History
from autotune.search.rules.state import SearchState, allowed_variants, why_forbidden
from tests.simulation.compiler import HOUR, KINDS, SPACE, Kind, Model, simulated_study
from tests.simulation.search import Search

EASY = Kind(crash_share=0, last_cut_fails=None, level_0_loss=0.001, contexts=1)
FIXED = {knob: labels[:1] for knob, labels in SPACE.items()}
FOUR = FIXED | {MAX_UTILIZATION: SPACE[MAX_UTILIZATION]}


def search_of(kind=EASY, *, sampler=None, **study):
    return Search(Model(kind, 0), simulated_study(**study), sampler=sampler)


class Stubborn(RandomSampler):
    """Always proposes the same choices."""

    def __init__(self, **choices):
        super().__init__()
        self.choices = choices

    def sample_independent(self, study, trial, name, distribution):
        return self.choices.get(name, distribution.choices[0])


def test_the_default_sampler_is_candidate_sampler(monkeypatch):
    asked, sample = set(), autotune.CandidateSampler.sample_independent

    def counting(self, study, trial, *rest):
        asked.add(trial.number)
        return sample(self, study, trial, *rest)

    monkeypatch.setattr(autotune.CandidateSampler, "sample_independent", counting)
    search = search_of(space=FOUR)

    search.run()

    assert asked == {1, 2, 3}


def test_another_sampler_chooses_the_variant():
    search = search_of(trials=2, sampler=Stubborn(max_utilization="0.8", compiler_effort="0"))

    search.run()

    assert search.trials[1].params == search.study.spec.baseline | {
        MAX_UTILIZATION: "0.8",
        COMPILER_EFFORT: "0",
    }


def test_a_forbidden_proposal_is_pruned_and_not_counted():
    search = search_of(trials=2, sampler=Stubborn(max_utilization="0.8", compiler_effort="max"))

    search.run()

    refused = search.optuna.get_trials(states=[TrialState.PRUNED])
    assert {trial.user_attrs["refused"] for trial in refused} == {
        "compiler_effort max needs max_utilization default and fps_target none."
    }
    assert [row.status for row in rank(search.study).rows] == ["ok", "ok"]


@pytest.mark.parametrize("sampler", [TPESampler(seed=0), RandomSampler(0), GridSampler(FOUR)])
def test_any_sampler_uses_a_space_up_without_a_repeat(sampler):
    search = search_of(space=FOUR, sampler=sampler)

    assert search.run().code == "space"
    assert sorted(result.params[MAX_UTILIZATION] for result in search.trials) == sorted(
        SPACE[MAX_UTILIZATION]
    )


def test_a_sampler_that_fails_is_named_as_the_cause():
    search = search_of(space=FOUR, sampler=GridSampler({"other": [1]}))

    with pytest.raises(AutotuneError, match="The sampler failed"):
        search.run()


def test_a_trial_that_the_user_enqueued_is_run_even_past_the_number_of_trials():
    search = search_of(trials=1)
    search.run()
    search.optuna.enqueue_trial({MAX_UTILIZATION: 0.9, OPTIMIZATION_LEVEL: 2, RESOLUTION: "native"})

    search.run()

    own = search.trials[-1]
    assert (own.role, own.status, len(search.trials)) == ("enqueued", "ok", 2)
    assert (
        own.params.items() >= {MAX_UTILIZATION: "0.9", OPTIMIZATION_LEVEL: "2", RESOLUTION: "640x640"}.items()
    )
    assert search.optuna.trials[own.trial].params == own.params


@pytest.mark.parametrize(
    ("params", "why"),
    [
        ({MAX_UTILIZATION: 0.55}, "It has: default, 0.8"),
        ({"max_utilisation": 0.9}, "Did you mean 'max_utilization'"),
        ({COMPILER_EFFORT: "max", MAX_UTILIZATION: 0.9}, "needs max_utilization default"),
        ({"repair.magic": 1}, "'magic' is not valid"),
    ],
)
def test_an_enqueued_trial_that_cannot_be_built_is_refused_with_the_reason(params, why):
    search = search_of(trials=1)
    search.optuna.enqueue_trial(params)

    search.run()

    assert [why in finding.message for finding in search.said] == [True]
    assert [result.role for result in search.trials] == ["baseline"]


def test_optunas_parameters_define_the_build():
    script = "post_quantization_optimization(finetune, policy=enabled)\n"
    search = search_of(KINDS["partitions that time out"], script=script, trials=14)
    search.run(hours=100)
    originals = [search.optuna.trials[result.trial] for result in search.trials if result.counted]
    for trial in originals:
        search.optuna.enqueue_trial(trial.params)

    search.run(hours=100)

    first, again = (
        [r for r in search.trials if r.counted][:14],
        [r for r in search.trials if r.role == "enqueued"],
    )
    assert any(result.repairs for result in first)
    assert len({str(sorted(trial.params.items())) for trial in originals}) == 14
    assert {r.script for r in again} == {r.script for r in first}


def test_best_trials_meet_the_goal():
    search = search_of(KINDS["hard to quantize, no GPU"], trials=12)

    search.run(hours=100)

    ranking = rank(search.study)
    assert any(row.status == "ok" and not row.meets_goal for row in ranking.rows)
    assert ranking.winner.result.trial in [trial.number for trial in search.optuna.best_trials]
    assert all(ranking.row(trial.number).meets_goal for trial in search.optuna.best_trials)


def test_the_rules_say_why_a_variant_may_not_start_and_change_nothing():
    search = search_of(
        replace(EASY, last_cut_fails="layer_infeasible"), space=FOUR | {END_NODES: ["outputs"]}
    )
    search.run()
    state, baseline = SearchState(History(search.study), HOUR), search.study.spec.baseline

    assert why_forbidden(state, baseline) == "It has been tried."
    assert "layer_infeasible" in why_forbidden(state, baseline | {MAX_UTILIZATION: "0.9"})
    assert allowed_variants(state).reasons == allowed_variants(state).reasons != []


def lower_the_goal(search, minimum):
    search.study.spec = search.study.spec.model_copy(update={"goal": Goal(min_agreement=minimum)})


def test_a_lower_goal_reopens_a_resolution():
    search = search_of(replace(EASY, float_loss=0.2), space=FIXED | {RESOLUTION: ["640x640", "320x320"]})
    search.run()
    lower_the_goal(search, 0.1)

    search.run()

    assert [(row.status, row.result.resolution) for row in rank(search.study).rows] == [
        ("ok", "320x320"),
        ("ok", "640x640"),
    ]


def test_a_lower_goal_compiles_what_was_skipped_and_optimizes_nothing_again():
    search = search_of(replace(EASY, level_0_loss=0.5), space=FIXED | {OPTIMIZATION_LEVEL: ["0", "2"]})
    search.run()
    assert [result.status for result in search.trials] == ["ok", "pruned"]
    lower_the_goal(search, 0.1)

    search.run()

    assert [result.status for result in search.trials] == ["ok", "pruned", "ok"]
    assert Counter(stage for stage, _ in search.executor.ran)["optimize"] == 2


def test_a_lower_goal_does_not_spend_the_time_on_skipped_variants_that_cannot_lead():
    search = search_of(KINDS["hard to quantize, no GPU"], seed=1, baseline={OPTIMIZATION_LEVEL: "2"})
    search.run(hours=8)
    leader, before = rank(search.study).winner, len(search.trials)
    skipped = sum(result.status == "pruned" for result in search.trials)
    lower_the_goal(search, 0.5)

    search.run(hours=2)

    forced = [result for result in search.trials[before:] if result.reason == "lower_goal"]
    assert len(forced) < skipped / 4
    assert rank(search.study).winner.fps > leader.fps
