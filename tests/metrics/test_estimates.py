import numpy as np
import pytest

from autotune.data.metrics.base import Tallies
from autotune.data.metrics.measures import estimate_for
from autotune.runtime.tasks.base import Prediction, View, softmax
from tests.metrics.scenes import SIZE, detected, kept, scenes

DETECTORS = ["detection", "segmentation", "pose", "oriented_boxes"]


def answers(task, noise, seed):
    """A model's predictions. Each seed errs in other places, as another view or variant does."""
    if task in DETECTORS:
        predictions = detected(scenes(24), noise, seed)
        for each in predictions:
            each.parts["keypoints"][..., 2] = 0.9
        return predictions
    shape = (400, 5) if task == "classification" else (24, 16, 16, 5)
    scores = np.random.default_rng(99).random(shape) + np.random.default_rng(seed).normal(0, 5 * noise, shape)
    return [Prediction(each, {"classes": each.argmax(axis=-1)}) for each in scores]


@pytest.mark.parametrize("task", [*DETECTORS, "classification"])
def test_the_same_model_keeps_1_a_different_one_about_1_and_a_worse_one_less(task):
    estimate = estimate_for(task)
    views = [answers(task, 0.005, 10 + at) for at in range(len(estimate.views))]
    labels = [estimate.reference(each, SIZE) for each in zip(*views, strict=True)]
    native, same, different, worse = (
        estimate.tally(answers(task, noise, seed), labels)
        for noise, seed in ((0.005, 0), (0.005, 0), (0.005, 1), (0.06, 1))
    )
    assert estimate.value(native) < 1
    assert kept(estimate, same, native)[0] == 1
    assert kept(estimate, different, native)[0] == pytest.approx(1, abs=0.06)
    assert kept(estimate, worse, native)[1][1] < 0.85


@pytest.mark.parametrize("task", DETECTORS)
def test_a_model_that_finds_nothing_has_no_estimate(task):
    estimate, nothing = estimate_for(task), Prediction(np.zeros((0, 6)))
    tally = estimate.tally([nothing], [estimate.reference([nothing] * len(estimate.views), SIZE)])
    assert kept(estimate, tally, tally) is None


@pytest.mark.parametrize("task", ["embedding", "dense", "unknown"])
def test_a_task_without_a_metric_has_no_estimate(task):
    assert estimate_for(task) is None


def test_a_view_scales_about_the_centre_and_then_shifts():
    assert View().placed((0, 20, 200, 100)) == (0, 20, 200, 100)
    assert View(0.9, right=0.05, down=-0.1).placed((0, 20, 200, 100)) == (20, 15, 180, 90)


def test_the_reference_averages_the_boxes_that_both_views_are_sure_of():
    def view(*rows):
        values = np.array(rows)
        return Prediction(values, {"corners": values[:, 4, None, None] * np.ones((4, 2))})

    unsure, alone = [0.6, 0, 0.9, 0.3, 0.4, 0], [0.6, 0.6, 0.9, 0.9, 0.9]
    first = view([0, 0, 0.4, 0.4, 0.4, 3], unsure, [*alone, 1])
    second = view(unsure, [*alone, 2], [0, 0, 0.46, 0.4, 0.8, 3])
    labels = estimate_for("oriented_boxes").reference([first, second], SIZE)
    assert labels.classes.tolist() == [3]
    assert labels.boxes.tolist() == [pytest.approx([0, 0, 0.44, 0.4])]
    assert labels.corners.tolist() == [[[0.8, 0.8]] * 4]


def test_boxes_that_rounding_moves_cost_more_than_those_that_a_new_size_moves():
    estimate = estimate_for("detection")
    views = [answers("detection", 0.002, seed) for seed in (10, 11)]
    labels = [estimate.reference(each, SIZE) for each in zip(*views, strict=True)]
    native, moved = (estimate.tally(answers("detection", noise, 0), labels) for noise in (0.002, 0.012))
    weights = np.ones(len(native))

    by_size = estimate.kept(Tallies(moved, native, moved), weights)
    by_rounding = estimate.kept(Tallies(moved, native, native), weights)

    assert by_rounding < by_size - 0.05


def test_a_classifiers_estimate_is_the_same_for_logits_and_for_chances():
    estimate, logits = estimate_for("classification"), np.random.default_rng(0).normal(0, 2, (2, 10))
    found = [
        estimate.reference(list(map(Prediction, each)), SIZE).chances for each in (logits, softmax(logits))
    ]

    np.testing.assert_allclose(*found, atol=1e-6)


def test_a_semantic_map_loses_every_pixel_that_changes():
    estimate, native = estimate_for("semantic"), answers("semantic", 0.005, 0)
    labels = [estimate.reference([each], SIZE) for each in native]
    own, other = (estimate.tally(each, labels) for each in (native, answers("semantic", 0.005, 1)))
    assert estimate.value(own) == 1
    assert kept(estimate, other, own)[0] < 0.99
