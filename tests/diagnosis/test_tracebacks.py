"""Errors that no pattern knows."""

import pytest

from autotune.hailo.diagnosis.causes import meaning_of
from tests.diagnosis.test_reader import GOOD, explained

ROOT = "/v/site-packages/"
RUNNER = "hailo_sdk_client/runner/client_runner.py"
LAYER = "hailo_model_optimization/acceleras/layer.py:call"
BAR = "Calibration:  12%|#     | 8/64 [00:01<00:07]"
ANALYSIS = "[info] Starting Model Optimization\n[info] Starting Layer Noise Analysis\n"


def traceback(*frames, error="OddError: new words", source="step()"):
    lines = [
        "Traceback (most recent call last):",
        '  File "/home/me/build.py", line 1, in <module>',
        "    go()",
    ]
    for path, function in (frame.split(":") for frame in frames):
        lines += [f'  File "{ROOT}{path}", line 2, in {function}', f"    {source}"]
    return "\n".join([*lines, error, ""])


@pytest.mark.parametrize(
    ("frames", "stage", "depends_on"),
    [
        ([f"{RUNNER}:translate_onnx_model", "onnx/checker.py:check"], "parse", "graph"),
        (["hailo_sdk_client/model_translator/graph.py:walk"], "parse", "graph"),
        ([f"{RUNNER}:load_model_script", LAYER], "script", "quantization"),
        ([f"{RUNNER}:optimize", "hailo_sdk_client/tools/core_postprocess/a.py:b"], "script", "graph"),
        ([f"{RUNNER}:optimize", "numpy/core.py:stack"], "optimize", "quantization"),
        (["hailo_model_zoo/main_driver.py:compile", LAYER], "optimize", "quantization"),
        ([f"{RUNNER}:infer", LAYER], "emulate", "quantization"),
        ([f"{RUNNER}:compile"], "compile", "compile"),
        (["hailo_sdk_client/__init__.py:<module>", "numpy/a.py:b"], "environment", "environment"),
        (["hailo_platform/pyhailort/pyhailort.py:configure"], "device", None),
        (["hailo_model_zoo/core/main_utils.py:load"], None, None),
        ([], None, None),
    ],
)
@pytest.mark.parametrize("error", ["OddError: new words", "StopIteration", "a.b.Unfixable: new words"])
def test_the_frames_give_the_stage_and_the_dependence(frames, stage, depends_on, error):
    found = explained(traceback(*frames, error=error))
    assert (found.outcome, found.stage, found.depends_on) == ("failure", stage, depends_on)
    assert found.summary.endswith(error) and found.decisive_lines == [error]
    assert not found.advice[0].startswith("Confirmed")


@pytest.mark.parametrize(
    ("log", "stage"),
    [
        ("AccelerasOddError: new words", "optimize"),
        ("UnsupportedOperationError: new words", "parse"),
        ("hailo_sdk_client.model_translator.exceptions.Odd: new words", "parse"),
        ("[error] BackendAllocatorException: new words", "compile"),
        ("ValueError: NMSOddity has new words", "script"),
        ("Translation completed on n\nLoading model script commands to n\nKeyError: new words", "script"),
        ("Starting Model Optimization\n[error] new words", "optimize"),
        (
            "[error] Mapping Failed (allocation time: 2s)\nnew words\nAnException: Compilation failed",
            "compile",
        ),
        (
            "[info] Mapping Failed (allocation time: 2s)\n[info] Builder fail with status 1: new words",
            "compile",
        ),
        (f"{ROOT}{RUNNER} in optimize(self)\n---> 12 raise MemoryError\n\nOdd: new words", "optimize"),
        (f"File {ROOT}{RUNNER}:12, in ClientRunner.compile(self)\n  12 go()\nOdd: new words", "compile"),
        (f"│ {ROOT}{RUNNER}:12 in compile │\n│ 12 │ std::bad_alloc │\nOdd: new words", "compile"),
        (traceback(LAYER, LAYER).replace("\n", "    "), "optimize"),
        (traceback(LAYER, error="OddError:\n\nnew words"), "optimize"),
    ],
)
def test_other_forms_of_an_error(log, stage):
    found = explained(log)
    assert (found.outcome, found.kind, found.stage) == ("failure", "unknown", stage)
    assert found.summary.endswith("new words")


@pytest.mark.parametrize(
    "source", ["raise BadInputsShape(a)", "except KeyboardInterrupt:", 'say("Building HEF")']
)
@pytest.mark.parametrize("indented", [True, False])
def test_quoted_source_is_no_message(source, indented):
    log = traceback(LAYER, source=source)
    assert explained(log if indented else log.replace("  ", "")) == explained(traceback(LAYER))


@pytest.mark.parametrize(
    ("frame", "cause", "advice"),
    [
        ("acceleras/hailo_layers/hailo_postprocess.py:yolov8_decoding_call", "in_nms", "NMS file"),
        ("acceleras/hailo_layers/hailo_postprocess.py:softmax_call", "in_added_layer", "logits_layer"),
        ("acceleras/atomic_ops/format_conversion_op.py:call", "in_added_layer", "input_conversion"),
        ("acceleras/hailo_layers/hailo_layer_normalization.py:call", "in_optimize", "calibration data"),
        ("algorithms/finetune/qft.py:run", "in_tuning", "post_quantization_optimization"),
        ("algorithms/equalization/equalization.py:run", "in_preparation", "pre_quantization_optimization"),
    ],
)
def test_an_error_inside_what_a_command_added_gets_that_commands_advice(frame, cause, advice):
    frames = (f"{RUNNER}:optimize", LAYER, f"hailo_model_optimization/{frame}", "tensorflow/ops.py:convert")
    found = explained(traceback(*frames, error="ValueError: None values not supported."))
    assert found.cause == cause and advice in found.advice[0]
    assert found.summary.endswith("None values not supported.")


def test_the_last_error_of_a_chain_gives_the_message():
    link = "\nDuring handling of the above exception, another exception occurred:\n\n"
    found = explained(traceback(LAYER, error="KeyError: 1") + link + traceback())
    assert (found.stage, found.decisive_lines) == ("optimize", ["OddError: new words"])


def test_tensorflow_gives_its_reason_after_its_own_frames():
    inner = "Detected at node 'a' defined at:\n  File \"b.py\", line 1, in c\n    d()\nNode: 'a'\nnew words\n"
    found = explained(traceback(LAYER, error="OddError: Graph execution error:") + inner)
    assert found.decisive_lines == ["OddError: Graph execution error: new words"]


def test_a_traceback_that_is_cut_short_is_a_failure():
    found = explained(traceback(LAYER, error=""))
    assert (found.outcome, found.stage) == ("failure", "optimize")


@pytest.mark.parametrize("error", ["OddError: new words", "AccelerasResourceError: no"])
def test_a_bar_erases_no_error_but_real_progress_does(error):
    log = BAR + traceback(LAYER, error=error)
    assert explained(log + BAR).decisive_lines == [error]
    assert explained(log + "[info] Starting Bias Correction\n").outcome == "incomplete"


def test_an_error_of_the_users_script_after_a_good_compile_is_no_failure():
    assert explained(GOOD + traceback()).outcome == "success"


def test_an_answered_question_is_no_failure():
    asked = "Parsing failed with recommendations for end node names: ['a', 'b']. Parse again? (y/n)\n"
    assert (explained(asked).outcome, explained(asked).recommended_end_nodes) == ("failure", ["a", "b"])
    assert explained("Add NMS? (y/n)\ny\n[info] Saved HAR to: n.har\n").outcome == "incomplete"


def test_a_hailort_error_counts_only_where_the_compiler_has_none():
    device = "[HailoRT] [error] CHECK_SUCCESS failed with status=HAILO_DRIVER_NOT_INSTALLED(64)\n"
    assert explained(GOOD + device).stage == "device"
    assert explained(device + traceback(LAYER)).stage == "optimize"
    assert explained(device, failed=True).kind == "unknown"


@pytest.mark.parametrize(
    ("log", "step"),
    [
        (ANALYSIS, "noise_analysis"),
        (ANALYSIS + "[info] Using dataset with 16 entries for it\n" + BAR, "noise_analysis"),
        (ANALYSIS + traceback(LAYER), "noise_analysis"),
        (ANALYSIS + "ResourceExhaustedError: OOM\n", "noise_analysis"),
        ("Full Quant Analysis:  50%|#  | 1/2", "noise_analysis"),
        (traceback("hailo_model_optimization/hailo_layer_noise_analysis.py:run"), "noise_analysis"),
        (ANALYSIS + "[info] Model Optimization Algorithm Layer Noise Analysis is done\n", None),
        (ANALYSIS + "[info] Layer Noise Analysis is done\n", None),
        (ANALYSIS + traceback(f"{RUNNER}:compile"), None),
        ("[info] Layer Noise Analysis skipped\n" + BAR, None),
        (ANALYSIS + GOOD, None),
    ],
)
@pytest.mark.parametrize("failed", [True, False])
def test_a_run_that_ends_in_the_noise_analysis_says_so(log, step, failed):
    found = explained(log, failed=failed)
    assert found.step == step
    assert ("checker_cfg" in "".join(found.advice[:1])) == bool(step)


def test_a_kill_in_the_noise_analysis_keeps_both_fixes():
    first, second = meaning_of("killed_silently", explained(ANALYSIS, failed=True).cause).fixes
    assert "checker_cfg" in first.text and "RAM" in second.text
