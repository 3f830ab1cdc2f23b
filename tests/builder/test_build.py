"""Whole trials through the stand-in DFC, in its own environment."""

import json
import shlex
import sys

import psutil
import pytest

from autotune.hailo.sandbox.beside.survey import why_no_isolation
from tests import graphs, undecoded

MAX_UTILIZATION = ["default", 0.7, 0.8, 0.9, 1.0]


def by_utilization(project):
    return {result.params["max_utilization"]: result for result in project.results()}


def test_ten_compile_variants_cost_one_optimization_and_store_what_happened(project):
    project.write_search(
        space={"max_utilization": MAX_UTILIZATION, "compiler_effort": [0, 1], "compression_level": 2},
        goal={"min_agreement": 0.5},
    )

    assert project.run().code == 0

    results, [optimization] = project.results(), project.calls("optimize")
    assert [result.status for result in results] == ["ok"] * 10
    assert [len(project.calls(name)) for name in ("translate", "compile")] == [1, 10]
    assert "resources_param" not in optimization["script"]
    assert (optimization["calibration_shape"], optimization["calibration_dtype"]) == (
        [32, 64, 64, 3],
        "uint8",
    )
    assert optimization["calibration_max"] > 200
    baseline = results[0]
    assert (baseline.role, baseline.applied_level, baseline.contexts) == ("baseline", 0, 1)
    assert baseline.share_4bit > 0.3
    assert baseline.score.snr_source == "noise analysis (statistics)"
    assert baseline.nms_config["image_dims"] == [64, 64]
    assert len({result.estimated_fps for result in results}) > 3


def test_each_way_of_dying_costs_one_variant_and_leaves_no_process(project):
    deaths = {"0.7": "segfault", "0.8": "daemon", "0.9": "memory", "1.0": "context_io_overflow"}
    project.dfc.configure(
        faults=[
            {"stage": "compile", "kind": kind, "script_has": f"max_utilization={caps}"}
            for caps, kind in deaths.items()
        ]
    )
    project.write_search(
        space={"max_utilization": MAX_UTILIZATION}, limits={"compile": "8s", "memory": "500MB"}
    )

    assert project.run().code == 0

    kinds = {caps: result.failure and result.failure.kind for caps, result in by_utilization(project).items()}
    assert kinds == {
        "default": None,
        "0.7": "compiler_crash",
        "0.8": "timeout",
        "0.9": "killed_silently",
        "1.0": "context_io_overflow",
    }
    assert not psutil.pid_exists(project.calls("daemon")[0]["pid"])


def test_the_watchdog_stops_a_hopeless_compile_and_the_repair_builds(project):
    project.dfc.configure(faults=[{"stage": "compile", "kind": "stall", "script_lacks": "mode=enabled"}])
    project.write_search(limits={"stall": "3s"})

    assert project.run().code == 0

    stalled, repaired = project.results()
    assert (stalled.failure.kind, stalled.failure.seconds_saved > 3600) == ("stalled", True)
    assert (repaired.role, repaired.status, repaired.contexts > 1) == ("repair", "ok", True)
    assert repaired.estimated_fps > 0


def test_an_environment_fault_stops_the_search_and_a_resume_retries_the_trial(project):
    project.dfc.configure(faults=[{"stage": "compile", "kind": "environment"}])
    project.write_search(space={"max_utilization": ["default", 0.9]})

    stopped = project.run()
    project.dfc.configure()
    resumed = project.cli("resume", project.study)

    assert (stopped.code, resumed.code) == (2, 0)
    assert "autotune resume" in stopped.out
    assert [result.status for result in project.results()] == ["interrupted", "ok", "ok"]
    assert len(project.calls("optimize")) == 1


def test_calls_that_the_contract_doubts_cost_a_figure_and_not_the_trial(project):
    missing = ["profile", "get_params_statistics", "save_autogen_allocation_script", "weights", "infer"]
    project.dfc.configure(version="5.1.0", missing=missing)
    project.write_search(arch="hailo10h")

    assert project.run().code == 1

    [result] = project.results()
    assert (result.status, result.score.snr_db, result.score.agreement, result.share_4bit) == (
        "ok",
        None,
        None,
        None,
    )
    assert len(result.notes) == 5
    assert json.loads(project.cli("rank", project.study, "--json").out)[0]["snr_db"] is None


def test_a_weak_output_gets_16_bits(project):
    project.dfc.configure(version="3.27.0", faults=[{"stage": "optimize", "kind": "weak_output"}])
    project.write_search(nms="off", goal={"min_snr_db": 12, "min_agreement": 0.5})

    assert project.run().code == 0

    weak, repaired = project.results()
    assert weak.score.snr_db < 10 < repaired.score.snr_db
    assert (repaired.score.snr_source, len(repaired.score.snr_by_output)) == ("emulator", 6)
    assert repaired.repairs == [f"16_bits:{weak.weakest_layer}"]


def test_a_users_script_is_followed_across_a_resize_and_a_conversion(new_project):
    project = new_project(graphs.yolov5())
    (project.folder / "base.alls").write_text(
        "scale = normalization([0, 0, 0], [255, 255, 255])\nswap = "
        "input_conversion(bgr_to_rgb)\nchange_output_activation(sigmoid)\n"
    )
    project.write_search(
        script="base.alls", space={"resolution": ["native", "96x96"]}, goal={"min_agreement": 0.3}
    )

    assert project.run().code == 0

    native, larger = project.results()
    assert native.score.agreement > 0.9
    assert (larger.status, larger.notes) == ("ok", [])
    assert [call["size"] for call in project.calls("compile")] == ["64x64", "96x96"]


@pytest.mark.parametrize(("build", "meta_arch"), [(undecoded.yolox, "yolox"), (undecoded.nanodet, "yolov8")])
def test_the_nms_of_an_undecoded_head_gives_the_decoders_boxes(new_project, build, meta_arch):
    project = new_project(build())
    project.write_search(calibration={"data": "photos", "mean": 0, "std": 255}, goal={"min_agreement": 0.8})

    assert project.run().code == 0

    [result] = project.results()
    assert f"meta_arch={meta_arch}" in result.script
    assert result.score.agreement > 0.9


def test_a_yolov5_head_gets_nms_inside_bubblewrap(new_project):
    if reason := why_no_isolation():
        pytest.skip(reason)
    project = new_project(graphs.yolov5(classes=1))
    project.write_search(goal={"min_agreement": 0.8})

    assert project.run("--isolate").code == 0

    [result] = project.results()
    assert "meta_arch=yolov5" in result.script
    assert result.score.agreement > 0.9


@pytest.mark.slow
def test_an_emulator_short_of_memory_costs_no_score(project):
    project.dfc.configure(faults=[{"stage": "infer", "kind": "gpu_out_of_memory", "times": 1}])
    project.write_search(goal={"min_agreement": 0.8})

    assert project.run().code == 0

    [result] = project.results()
    assert result.score.agreement > 0.8
    assert [bool(call["error"]) for call in project.calls("infer", "end")][:2] == [True, False]


@pytest.mark.slow
def test_a_noise_analysis_that_crashes_costs_no_winner(project):
    fault = {"stage": "optimize", "kind": "segfault", "script_has": "checker_cfg, policy=enabled"}
    project.dfc.configure(faults=[fault])
    project.write_search(goal={"min_agreement": 0.8})

    assert project.run().code == 0

    crashed, repaired = project.results()
    assert (crashed.status, repaired.repairs, repaired.score.snr_db) == (
        "failed",
        ["no_noise_analysis"],
        None,
    )
    assert repaired.score.agreement > 0.8


@pytest.mark.parametrize(
    ("line", "repairs"),
    [
        ("model_optimization_config(checker_cfg, batch_norm_checker=False)", ["no_noise_analysis"]),
        ("# model_optimization_config(checker_cfg, policy=disabled)", ["no_noise_analysis"]),
        ("model_optimization_config(checker_cfg, batch_size=1, policy=enabled)", []),
    ],
)
def test_a_crashing_noise_analysis_is_switched_off_unless_the_user_asked_for_it(project, line, repairs):
    decoders = [
        {"name": f"decoder{n}", "stride": stride, "reg_layer": f"conv{n}", "cls_layer": f"conv{n + 1}"}
        for stride, n in ((8, 3), (16, 7), (32, 11))
    ]
    nms = {"classes": 3, "image_dims": [64, 64], "regression_length": 16, "bbox_decoders": decoders}
    thresholds = {"nms_scores_th": 0.2, "nms_iou_th": 0.7, "max_proposals_per_class": 100}
    (project.folder / "nms.json").write_text(json.dumps(nms | thresholds))
    (project.folder / "base.alls").write_text(
        "scale = normalization([0, 0, 0], [255, 255, 255])\n"
        f'nms_postprocess("nms.json", meta_arch=yolov8, engine=cpu)\n{line}\n'
    )
    project.dfc.configure(faults=[{"stage": "optimize", "kind": "segfault", "script_has": "policy=enabled"}])
    project.write_search(script="base.alls", goal={"min_agreement": None})

    assert project.run().code == (0 if repairs else 1)

    assert [repair for result in project.results() for repair in result.repairs] == repairs


@pytest.mark.slow
def test_a_chance_crash_does_not_switch_snr_off_for_later_trials(project):
    project.dfc.configure(faults=[{"stage": "optimize", "kind": "segfault", "times": 1}])
    project.write_search(space={"max_utilization": MAX_UTILIZATION[:2]}, goal={"min_agreement": 0.5})

    assert project.run().code == 0

    crashed, repaired, later = project.results()
    assert (crashed.status, repaired.score.snr_db, later.repairs) == ("failed", None, [])
    assert later.score.snr_db > 0
    assert any("noise analysis, which is off" in note for note in repaired.notes)
    rows = json.loads(project.cli("rank", project.study, "--min-snr", "1", "--json").out)
    assert [row["trial"] for row in rows if row["meets_goal"]] == [later.trial]


@pytest.mark.slow
def test_a_kill_inside_the_noise_analysis_costs_no_winner(project):
    project.dfc.configure(faults=[{"stage": "noise_analysis", "kind": "sigkill"}])
    project.write_search(space={"optimization_level": 1}, goal={"min_agreement": 0.8})

    assert project.run().code == 0

    killed, repaired = project.results()
    assert (killed.failure.cause, repaired.repairs) == ("noise_analysis", ["no_noise_analysis"])


@pytest.mark.slow
def test_a_noise_analysis_that_keeps_crashing_is_given_up(project):
    fault = {"stage": "optimize", "kind": "segfault", "script_has": "checker_cfg, policy=enabled"}
    project.dfc.configure(faults=[fault])
    project.write_search(space={"max_utilization": MAX_UTILIZATION[:3]}, goal={"min_agreement": 0.5})

    assert project.run().code == 0

    assert [result.status for result in project.results()] == ["failed", "ok", "failed", "ok", "ok"]


def scorer(fails_if):
    """Its first call is for the original model, whose outputs it keeps in `seen`."""
    code = (
        "import os, shutil, sys, numpy; os.path.exists('seen') or shutil.copy(sys.argv[1], 'seen');"
        "ours, first = numpy.load(sys.argv[1]), numpy.load('seen');"
        "is_original = all(numpy.array_equal(ours[name], first[name]) for name in ours);"
        "open('calls', 'a').write('.'); calls = os.path.getsize('calls');"
        f"sys.exit('no labels') if {fails_if} else print(1)"
    )
    return shlex.join([sys.executable, "-c", code])


def test_a_score_command_that_fails_on_one_variant_costs_only_that_one(project):
    project.write_search(goal={"score_command": scorer("not is_original")})

    ran = project.run("--preview")

    assert ran.code == 1
    assert "score_command gave no score" in ran.out


@pytest.mark.slow
def test_a_score_command_that_breaks_midway_stops_the_search_and_costs_no_variant(project):
    project.write_search(goal={"score_command": scorer("calls > 1 and not os.path.exists('mounted')")})

    ran = project.run()
    assert (ran.code, "no labels" in ran.out + ran.err) == (2, True)

    (project.folder / "mounted").touch()
    assert project.cli("clean", project.study).code == 0
    assert project.cli("resume", project.study).code == 0
    assert [(result.status, result.score.agreement) for result in project.results()][-1] == ("ok", 1)


def tflite_search(project, **goal):
    (project.folder / "model.tflite").write_bytes(graphs.tflite_bytes())
    project.dfc.configure(tflite={"inputs": {"input": [32, 32, 3]}, "outputs": {"output": [10]}})
    calibration = {"data": "photos", "mean": 0, "std": 255}
    project.write_search(model="model.tflite", calibration=calibration, space={"end_nodes": None}, goal=goal)


def test_a_tflite_model_is_scored_against_the_emulated_float_model(project):
    tflite_search(project, min_agreement=0.5)

    ran = project.run()

    assert ran.code == 0, ran.out + ran.err
    [result] = project.results()
    assert (result.status, result.score.agreement > 0.5, result.score.snr_db > 10) == ("ok", True, True)


@pytest.mark.parametrize(("fails_if", "code"), [("False", 0), ("calls != 2", 1), ("True", 2)])
@pytest.mark.slow
def test_a_score_command_stops_a_tflite_search_only_if_it_fails_on_the_float_outputs_too(
    project, fails_if, code
):
    tflite_search(project, score_command=scorer(fails_if))  # the second call gets the float outputs

    ran = project.run()

    assert ran.code == code, ran.out + ran.err
    assert ("no labels" in ran.err + project.cli("show", project.study, 0).out) == bool(code)
