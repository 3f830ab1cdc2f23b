from dataclasses import replace

import pytest

from autotune.builder.config.flags import Flags
from autotune.builder.scoring.score import AccuracySpec
from autotune.builder.spec import KeptFile
from autotune.data import dataset
from autotune.output.text import comparison as words
from autotune.search.results.comparison import compare, have_same_accuracy, rival_groups
from autotune.values import Size
from tests.studies import measured, model_study, scored

FOR_30_FPS = Flags(maximize="accuracy", min_fps=30)


@pytest.fixture
def models():
    return [
        model_study("n", scored(60, 0.39, 0.39), scored(120, 0.33, 0.39, size="320x320")),
        model_study("s", scored(20, 0.46, 0.46), scored(35, 0.414, 0.46, size="512x512")),
    ]


def order(studies, flags=FOR_30_FPS):
    [comparison] = compare(studies, flags)
    return " ".join(f"{row.model.name}{row.trial.result.trial}" for row in comparison.built)


def test_a_smaller_share_of_a_better_model_wins_unless_the_user_states_a_minimum(models):
    assert order(models) == "s1 n0 n1 s0"
    assert order(models, replace(FOR_30_FPS, min_accuracy_kept=0.95)) == "n0 s0 s1 n1"
    assert order(models, Flags()) == "n0 s0 n1 s1"


def test_values_from_different_numbers_of_samples_are_scaled():
    few = model_study("few", scored(50, 0.38, 0.40), scored(10, 0.36, 0.36, samples=500))
    many = model_study("many", scored(50, 0.35, 0.35, samples=500))

    [comparison] = compare([few, many], FOR_30_FPS)

    assert comparison.winner.model.name == "many"
    assert dict(words.columns(comparison, comparison.ranked))["scaled"] == ["0.350", "0.342", "0.360"]


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (lambda spec: {"accuracy": None}, "no score on labels for s"),
        (lambda spec: {"accuracy": AccuracySpec(basis="labels", task="", metric="top-1")}, "s: top-1"),
        (lambda spec: {"task": replace(spec.task, least_score=0.3)}, "s: score 0.3"),
        (
            lambda spec: {"validation": KeptFile(name="", sha256="", origin="", fingerprint="1")},
            "labels differ",
        ),
    ],
)
def test_accuracy_that_does_not_compare_gives_a_reason_and_no_winner(models, change, why):
    models[1].spec = models[1].spec.model_copy(update=change(models[1].spec))
    for study in models:
        study.spec = study.spec.model_copy(
            update={
                "goal": study.spec.goal.model_copy(update={"maximize": "accuracy", "min_accuracy_kept": None})
            }
        )

    [comparison] = compare(models)

    assert (comparison.winner, [place for place, _ in comparison.ranked]) == (None, [1, 2, 1, 2])
    assert why in " ".join(words.caveats(comparison))
    assert len(list(rival_groups(models))) == 2


@pytest.mark.parametrize(("photos", "is_same"), [((b"a", b"other"), True), ((b"b", b"calibrates"), False)])
def test_only_the_content_of_the_held_out_samples_counts(models, tmp_path, photos, is_same):
    for study, own in zip(models, [(b"a", b"calibrates"), photos], strict=True):
        study.path, study.spec = tmp_path / study.path, study.spec.model_copy(update={"held_out_count": 1})
        (study.files / "inputs").mkdir(parents=True)
        with dataset.writing(study.files / "inputs" / "data.zip") as writer:
            for photo in own:
                writer.add_photo(study.spec.name, photo, Size(1, 1))

    assert have_same_accuracy(models) is is_same


@pytest.mark.parametrize(("chip", "expected"), [("hailo8l", "s0 n0"), ("hailo8", "n0 s0")])
def test_a_measurement_comes_before_an_estimate_if_it_is_from_the_studys_own_chip(chip, expected):
    slow = model_study("s", scored(20, 0.46, 0.46), measurements=[measured(0, 25, chip=chip)])

    assert order([model_study("n", scored(60, 0.39, 0.39)), slow], Flags()) == expected


def test_different_goals_are_named(models):
    other = model_study("m", scored(9, 0.5, 0.5), goal={"maximize": "accuracy"})

    [comparison] = compare([*models, other])

    assert comparison.winner is None
    assert "m: the best accuracy" in words.heading(comparison)
    assert "--maximize" in words.answer_lines(comparison)[0]


def test_a_winner_under_the_lifted_minimum_is_pointed_out(models):
    said = [
        " ".join(words.caveats(compare(models, flags)[0]))
        for flags in (FOR_30_FPS, Flags(maximize="accuracy"))
    ]

    assert ["keeps only 0.9" in each for each in said] == [True, False]
