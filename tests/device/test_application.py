"""A contender's speed by batch size and in a program, and HEFs that no study made."""

import json
import os
import re
import shutil

import pytest

from autotune.builder.config.schema import Goal
from autotune.hailo.device.meter import BatchSpeed
from autotune.output.text import summary
from autotune.search.results.goal import best_batch
from autotune.search.results.ranking import rank
from autotune.search.study.spec import AppTiming, Profile
from tests import labelled
from tests.standins.device import StandinDevice
from tests.studies import built, make_study, measured

GAINS = {"2": 1.4, "4": 1.8, "8": 2.1, "16": 1.9}


@pytest.fixture(scope="module")
def searched(new_project, tmp_path_factory):
    project = new_project()
    device = StandinDevice.create(
        tmp_path_factory.mktemp("pi"), arch="hailo8l", batch_gains=GAINS, exact=True
    )
    project.dfc.configure(contexts=3)
    project.write_search()
    assert project.run().code == 0
    project.own = shutil.move(project.study.parent, project.folder / "earlier")
    shutil.copy(next(project.own.rglob("model.hef")), project.folder / "mine.hef")
    project.on = ["--device", "local", "--device-python", device.install_python("PIL", "cv2")]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", f"{device.bin}:{os.environ['PATH']}")
        project.ran = project.run(
            *project.on, "--batch-size", "auto", "--against", "mine.hef", "--frame", "96x128"
        )
        yield project


def rows(project, *flags):
    return json.loads(project.cli("rank", project.study, "--json", *flags).out)


def test_auto_ranks_a_hef_at_its_best_batch_size_and_times_the_program_there(searched):
    [row] = rows(searched)

    assert [each["batch_size"] for each in row["by_batch"]] == [1, 2, 4, 8, 16]
    assert (row["batch_size"], row["fps"]) == (8, pytest.approx(2.1 * row["by_batch"][0]["fps"], rel=0.01))
    assert row["app_fps"] > 0 and row["app_latency_ms"] > 0 and row["bottleneck"] in ("chip", "host")
    assert "In a program, with frames of 96x128" in searched.in_full()
    assert "A program gets" in searched.ran.out


def test_a_latency_limit_chooses_a_smaller_batch_and_the_export_runs_at_it(searched):
    limit = rows(searched)[0]["by_batch"][2]["latency_ms"] + 0.01

    [row] = rows(searched, "--max-latency", limit)
    searched.cli("export", searched.study, "--max-latency", limit)

    assert (row["batch_size"], row["meets_goal"], row["app_fps"]) == (4, True, None)
    assert json.loads((searched.folder / "winner" / "manifest.json").read_text())["batch_size"] == 4


def test_the_gain_against_the_users_hef_is_stated(searched):
    assert re.search(r"1.00x the [\d.]+ of your mine.hef", " ".join(searched.ran.out.split()))


def test_a_hef_is_measured_without_a_study(searched):
    [row] = json.loads(searched.cli("measure", "mine.hef", "--device", "local", "--json").out)
    said = searched.cli("measure", "mine.hef", "--device", "local").out

    assert (row["hef"], row["contexts"], row["fps"]) == ("mine.hef", 3, row["by_batch"][0]["fps"])
    assert max(row["by_batch"], key=lambda each: each["fps"])["batch_size"] == 8
    assert "It has 3 contexts" in said and "PCIe link" in said


def test_a_hef_is_scored_on_labels_as_its_export_is(searched):
    data = labelled.write_set(searched.folder / "set")
    searched.cli("export", searched.study, "-o", "scored")

    of_hef, of_export = (
        json.loads(searched.cli("eval", each, "--val", data, "--json", *searched.on).out)[0]
        for each in ("mine.hef", "scored")
    )

    assert of_hef["metric_value"] == pytest.approx(of_export["metric_value"]) != 0


@pytest.mark.parametrize(
    ("arguments", "fix"),
    [
        (["measure", "mine.hef"], "Name the device"),
        (["eval", "mine.hef", "--device", "local"], "needs --val"),
        (["eval", "mine.hef", "--device", "local", "--val", "photos"], "has no boxes"),
        (["run", "search.yaml", "--preview", "--against", "mine.hef"], "needs the DFC and --device"),
    ],
)
def test_what_is_missing_is_named(searched, arguments, fix):
    ended = searched.cli(*arguments)

    assert ended.code == 2 and fix in " ".join(ended.err.split() + ended.out.split())


def test_the_lowest_latency_and_a_gain_within_noise_keep_the_smallest_batch():
    sweep = [BatchSpeed(1, 100, 10), BatchSpeed(2, 101, 20), BatchSpeed(4, 150, 30)]

    goals = Goal(), Goal(max_latency_ms=25), Goal(maximize="latency")

    assert [best_batch(sweep, goal).batch_size for goal in goals] == [4, 1, 1]


def host_bound(**goal):
    """The second is slower on the chip, more accurate, and as fast in a program."""
    study = make_study(
        *(built(fps, agreement) for fps, agreement in ((300, 0.96), (200, 0.99), (30, 1))),
        measurements=[
            measured(trial, fps, extras={"latency_ms": ms})
            for trial, fps, ms in ((0, 300, 9), (1, 200, 8), (2, 30, 5))
        ],
        goal=goal,
    )
    for trial, fps in enumerate((60, 59.5, 30)):
        study.profiles[trial] = Profile(
            trial=trial,
            hef_hashes=study.trials[trial].hef_hashes,
            device=study.measurements[0].device,
            settings=("1", "1080x1920"),
            app=AppTiming(
                fps=fps, latency_ms=20, bottleneck="host", ms={"fit": 2, "decode": 14}, batch_size=1
            ),
        )
    return study


@pytest.mark.parametrize(
    ("aim", "order"), [("fps", [0, 1, 2]), ("app_fps", [1, 0, 2]), ("latency", [2, 1, 0])]
)
def test_each_aim_has_its_order(aim, order):
    assert [row.result.trial for row in rank(host_bound(maximize=aim)).rows] == order


def test_a_host_that_is_the_limit_is_named_with_a_more_accurate_trial():
    study = host_bound()

    said = " ".join(summary.answer_lines(study, rank(study)))

    assert "The host is the limit. Decoding" in said and "Trial 1 is as fast in a program" in said


def test_a_timing_with_another_camera_is_not_shown():
    study = host_bound()
    study.settings.device = study.settings.device.model_copy(update={"frame": "480x640"})

    assert rank(study).winner.app is None


def test_the_gain_is_stated_without_a_winner_too(searched):
    assert "of your mine.hef" in " ".join(searched.cli("rank", searched.study, "--min-fps", 1e6).out.split())
