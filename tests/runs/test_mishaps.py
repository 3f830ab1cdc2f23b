"""One mishap costs no night, and makes no false winner."""

import json
import os
import shlex
import shutil
import signal
import sys

import numpy as np
import psutil
import pytest

from autotune.builder.compilers.dfc.installation import find_dfc
from autotune.builder.compilers.rough_fps import Estimator, RoughFps
from autotune.builder.executors.local import LocalExecutor
from autotune.files import file_hash
from autotune.hailo.sandbox.site import Site
from autotune.search.study.reader import read_study
from tests.project import wait_for
from tests.runs.support import PLAIN_PHOTOS, processes_in, running, write_search


def stored(project, pattern):
    [file] = read_study(project.study).files.glob(pattern)
    return file


def ranked(project):
    return json.loads(project.cli("rank", project.study, "--json").out)


def score_with(project, code, minimum):
    (project.folder / "score.py").write_text(code)
    goal = {"score_command": shlex.join([sys.executable, "-IS", "score.py"]), "min_agreement": minimum}
    project.write_search(space={"end_nodes": None}, calibration=PLAIN_PHOTOS, goal=goal)


def test_an_edited_score_script_has_earlier_trials_scored_again(fresh):
    score_with(fresh, "print(0.61)", 0.5)
    fresh.run()
    assert [row["agreement"] for row in ranked(fresh)] == [0.61]
    (fresh.folder / "score.py").write_text("print(0.99)")

    resumed = fresh.resume()

    assert (resumed.code, "scored again" in resumed.out) == (0, True)
    assert [(row["trial"], row["agreement"]) for row in ranked(fresh)] == [(0, 0.99)]
    assert fresh.calls("optimize") == fresh.calls("compile") == []


def test_a_minimum_that_the_float_model_misses_stops_the_search_before_any_trial(fresh):
    score_with(fresh, "print(0.61)", 0.95)

    stopped = fresh.run()

    assert (stopped.code, "0.61" in stopped.err, "--min-agreement" in stopped.err) == (2, True, True)
    assert [result.stages for result in fresh.results()] == [[]]


@pytest.mark.parametrize(
    "damage",
    [
        lambda hef: hef.write_bytes(b""),
        lambda hef: hef.write_bytes(bytes(hef.stat().st_size)),
        lambda hef: shutil.rmtree(hef.parent),
    ],
    ids=["emptied", "zeroed", "folder deleted"],
)
def test_a_damaged_hef_is_not_exported_and_resume_builds_it_again(finished, damage):
    damage(stored(finished, "stages/*/model.hef"))

    refused = finished.cli("export", finished.study)
    assert (refused.code, "autotune resume" in refused.err) == (2, True)
    assert not (finished.folder / "winner").exists()

    assert finished.resume().code == finished.cli("export", finished.study).code == 0
    [result] = finished.results()
    assert file_hash(finished.folder / "winner" / "model.hef") == result.hef_hashes[0]
    assert (len(finished.calls("compile")), finished.calls("optimize")) == (1, [])


def test_a_truncated_calibration_array_is_made_again_for_the_export(finished):
    array = stored(finished, "stages/*/calibration.0.npy")
    whole = np.load(array)
    os.truncate(array, 500)

    assert finished.cli("export", finished.study, "--with-data").code == 0

    assert np.array_equal(np.load(finished.folder / "winner" / "calibration.npy"), whole)


def test_one_truncated_hef_leaves_the_others_to_be_measured(finished, device):
    hef = stored(finished, "stages/*/model.hef")
    finished.resume("--trials", 2)
    os.truncate(hef, 100)

    measured = finished.cli("measure", finished.study, "--device", "local")

    assert (measured.code, "trial 0 is lost or damaged" in measured.out) == (0, True)
    assert {row["trial"]: row["fps_source"] for row in ranked(finished)} == {0: "compiler", 1: "device"}


def test_a_damaged_har_is_made_again(finished):
    stored(finished, "stages/*/optimized.har").write_bytes(b"damaged")

    assert finished.resume("--trials", 2).code == 0

    assert [result.status for result in finished.results()] == ["ok", "ok"]
    assert len(finished.calls("optimize")) == 1


def test_export_names_a_damaged_copy_of_the_data(finished):
    finished.cli("clean", finished.study)
    os.truncate(stored(finished, "inputs/data.zip"), 100)

    refused = finished.cli("export", finished.study)

    assert (refused.code, "data.zip is missing or damaged" in " ".join(refused.err.split())) == (2, True)


def test_a_compiler_that_is_upgraded_during_a_search_builds_nothing(finished, monkeypatch):
    execute = LocalExecutor.execute

    def upgrade_first(*arguments):
        finished.dfc.configure(version="3.34.0")
        return execute(*arguments)

    monkeypatch.setattr(LocalExecutor, "execute", upgrade_first)

    stopped = finished.resume("--trials", 2)

    assert (stopped.code, "3.34.0" in stopped.err, finished.calls("compile")) == (2, True, [])
    built = [result.compiler_version for result in finished.results() if result.hef]
    assert built == ["3.33.1"]


@pytest.mark.parametrize("kind", ["sigterm", "sigkill", "log_race"])
def test_a_compile_that_the_machine_ends_is_tried_again_in_the_same_trial(finished, kind):
    finished.dfc.configure(faults=[{"stage": "compile", "kind": kind, "times": 1}])

    finished.resume("--trials", 2)

    assert [result.status for result in finished.results()] == ["ok", "ok"]
    assert len(finished.calls("compile")) == 2


def test_a_compile_that_keeps_getting_sigterm_is_interrupted_and_not_a_crash(finished):
    finished.dfc.configure(faults=[{"stage": "compile", "kind": "sigterm"}])

    stopped = finished.resume("--trials", 2)

    assert (stopped.code, "signals" in stopped.err) == (2, True)
    assert [(result.status, result.failure) for result in finished.results()[1:]] == [("interrupted", None)]


def test_resume_ends_a_compiler_whose_search_and_warden_were_both_killed(finished):
    finished.dfc.configure(faults=[{"stage": "compile", "kind": "hang"}])
    arguments = ["resume", finished.study, "--trials", 2, "--dfc-python", finished.dfc.python]
    with running(finished, *arguments) as search:
        [call] = wait_for(lambda: finished.calls("compile"), seconds=180)
        [listed] = wait_for(lambda: list(read_study(finished.study).files.glob("work/*/processes.json")))
        wait_for(lambda: f'"{call["child_pid"]}-' in listed.read_text())
        both = [psutil.Process(search.pid), psutil.Process(call["pid"]).parent()]
        for number in (signal.SIGSTOP, signal.SIGKILL):  # so that neither can clean up after the other
            for process in both:
                process.send_signal(number)
    left = processes_in(finished.folder)
    try:
        assert {call["pid"], call["child_pid"]} <= {process.pid for process in left}

        finished.resume("--trials", 1)

        wait_for(lambda: not processes_in(finished.folder), seconds=30)
    finally:
        for process in filter(psutil.Process.is_running, left):
            process.kill()


def test_a_preview_ranks_one_batch_size(fresh, monkeypatch):
    # Only a model with several contexts gains from a batch, and such a model is too slow for a test.
    monkeypatch.setattr(Estimator, "estimate", lambda *cost: RoughFps(100.0 * cost[-1], 2, False))
    write_search(fresh)
    fresh.run("--preview")
    [before] = fresh.results()

    fresh.cli("resume", fresh.study, "--batch-size", 8)

    [after] = fresh.results()
    assert (after.trial, after.score.agreement) == (0, before.score.agreement)
    assert (before.estimated_fps, after.estimated_fps) == (100, 800)


def test_the_cache_of_a_killed_bias_correction_is_deleted(fresh):
    write_search(fresh, optimization_level=1)
    fresh.dfc.configure(faults=[{"stage": "bias_correction", "kind": "segfault"}])

    fresh.run("--trials", 1)

    files = read_study(fresh.study).files
    assert "Starting Bias Correction" in stored(fresh, "stages/attempt-optimize-*/console.log").read_text()
    assert list(files.rglob("bias_correction_cache_*")) == []


def test_parallel_compiles_each_get_an_environment_folder_with_the_first_run_marker(finished):
    finished.dfc.configure(seconds={"compile": 1})

    finished.resume("--trials", 3, "--jobs", 2)

    calls = finished.calls("compile", "end")
    assert [(call["error"], call["first_run"]) for call in calls] == [(None, False)] * 2
    assert all(call["etc"].startswith(call["cwd"]) for call in calls)


def test_a_gpu_that_tensorflow_does_not_see_is_named_and_not_counted_on(fresh, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    fresh.dfc.configure(gpu="unseen")

    installation = find_dfc(Site(str(fresh.dfc.python))).for_arch("hailo8l")

    assert not installation.has_gpu
    assert any(each.severity == "warning" and "GPU" in each.message for each in installation.findings)


def test_a_gpu_that_fails_in_use_is_named_and_the_search_goes_on_with_the_cpu(fresh, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    fresh.dfc.configure(gpu="no_cudnn")
    write_search(fresh, compression_level=1)

    assert fresh.run().code == 0

    [result] = fresh.results()
    assert any("GPU" in note and "CPU" in note for note in result.notes)
    assert [call["cuda_visible_devices"] for call in fresh.calls("optimize")] == ["0", "-1"]
