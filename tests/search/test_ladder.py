"""Which remedy comes next, given the trials so far."""

import pytest

from autotune.builder.config.schema import Goal
from autotune.model.quantization.layers import Sensitivity, Suspect
from autotune.search.rules.history import History
from autotune.search.rules.rehearsal import Analysis
from autotune.search.rules.remedies import next_remedy
from autotune.search.rules.state import SearchState
from autotune.search.study.spec import LayerRanking
from autotune.search.study.trial import (
    LAYERS_4BIT,
    LAYERS_16BIT,
    TrialResult,
    nodes_of,
    remedy_for,
    with_remedies,
)
from tests.simulation.compiler import HOUR, simulated_study

ALL = ["16_bit_outputs", "layers_16bit", "layers_clipped", "layers_4bit", "more_calibration", "longer_tuning"]
NODES = ["a", "b", "c", "d", "e"]
SUSPECTS = [Suspect(node=node, group=[node], error=0.2, cost=0.1, weights=10) for node in NODES]


class Climb:
    """Plays trials whose agreement is `score` of their parameters. Each remedy costs a little speed."""

    def __init__(self, score, remedies=ALL, **space):
        self.study, self.score, self.analyses = simulated_study(space=space), score, []
        self.study.spec = self.study.spec.model_copy(update={"remedies": remedies})

    def add(self, params=None, fps=100, **entries):
        params, number = {**self.study.spec.baseline, **(params or {})}, len(self.study.trials)
        result = TrialResult(params=params, trial=number, status="ok", **entries)
        result.score.metrics = {"agreement": self.score(result)}
        result.estimated_fps = fps * 0.95 ** len(result.remedies)
        self.study.trials[number] = result
        return result

    def run(self, fps=100):
        steps = []
        while step := next_remedy(SearchState(History(self.study), 8 * HOUR)):
            if isinstance(step, Analysis):
                self.analyses.append(step.ranking.kind)
                found = Sensitivity(layers=SUSPECTS, error_left=[0.5, 0.3, 0.2, 0.1, 0], total_weights=50)
                self.study.layer_rankings[step.ranking.key] = LayerRanking(
                    kind=step.ranking.kind, cut=step.ranking.cut, sensitivity=found, snr_db={"z": 3}
                )
            else:
                steps.append(self.add(fps=fps, **step.model_dump()))
            assert len(steps) < 30
        return steps


def needs(*nodes):
    """Each of these nodes in 16 bits wins back its share of the loss."""
    return lambda result: 0.97 - 0.3 * sum(f"{LAYERS_16BIT}:{node}" not in result.remedies for node in nodes)


def test_a_variant_that_meets_the_goal_gets_no_analysis():
    climb = Climb(needs())
    climb.add()
    assert (climb.run(), climb.analyses) == ([], [])


def test_what_was_not_needed_is_taken_back():
    climb = Climb(needs("b"))
    climb.add()
    accurate = [step for step in climb.run() if step.score.agreement > 0.95]
    assert len(accurate[0].remedies) == 3
    assert accurate[-1].remedies == ["layers_16bit:b"]


def test_a_small_gain_from_several_groups_is_built_on():
    climb = Climb(lambda result: 0.935 + 0.004 * sum(":" in each for each in result.remedies), [LAYERS_16BIT])
    climb.add()
    assert max(step.score.agreement for step in climb.run()) > 0.95


def test_the_compiler_is_asked_only_where_the_own_ranking_fails():
    climb = Climb(needs("z"))
    climb.add()
    assert climb.run()[-1].remedies == ["layers_16bit:z"]
    assert climb.analyses == ["activations", "compiler"]


def test_every_step_is_tried_once_and_the_slow_ones_last():
    climb = Climb(lambda result: 0.5)
    climb.add()
    assert [step.reason for step in climb.run()] == [
        *("16_bit_outputs", "layers_16bit", "compilers_layers", "all_clipped", "layers_clipped"),
        *("more_calibration", "higher_level", "longer_tuning"),
    ]


def test_a_faster_resolution_starts_from_what_another_has_learnt():
    climb = Climb(needs("b"))
    climb.add()
    climb.run()
    climb.add({"resolution": "320x320"}, fps=300)
    [step] = climb.run(fps=300)
    assert (step.reason, step.resolution, step.remedies) == ("carried_over", "320x320", ["layers_16bit:b"])
    assert climb.analyses == ["activations"]


def test_a_slower_variant_is_not_rescued():
    climb = Climb(lambda result: 0.97 if result.resolution == "320x320" else 0.5)
    climb.add()
    climb.add({"resolution": "320x320"}, fps=300)
    assert climb.run() == []


def test_compression_moves_to_the_least_sensitive_layers_only_if_it_is_faster():
    def score(result):
        return 0.97 if result.params["compression_level"] == "0" or result.remedies else 0.8

    for fps, wanted in ((100, []), (130, [[remedy_for(LAYERS_4BIT, ["a", "b"])]])):
        climb = Climb(score)
        climb.add()
        climb.add({"compression_level": "2"}, fps=fps)
        assert [step.remedies for step in climb.run(fps)] == wanted


def test_any_node_name_survives_as_a_parameter():
    nodes = ["/a+b,c:d", "ü %2C"]
    params = with_remedies({}, [remedy_for(LAYERS_16BIT, nodes), "16_bit_outputs"])
    result = TrialResult(params=params, trial=0, status="ok")
    assert [nodes_of(each) for each in result.remedies] == [nodes, []]


@pytest.mark.parametrize("minimum", [None, 0.5])
def test_the_best_accuracy_gets_remedies_also_when_it_meets_the_minimum(minimum):
    climb = Climb(lambda result: needs("b")(result) + 0.02)
    goal = Goal(maximize="accuracy", min_agreement=minimum, min_fps=50)
    climb.study.spec = climb.study.spec.model_copy(update={"goal": goal})
    climb.add({"resolution": "512x512"})
    climb.add(fps=40)

    steps = climb.run()

    assert [each.score.agreement > 0.98 for each in steps] == [False, True]
    assert {each.resolution for each in steps} == {"512x512"}
