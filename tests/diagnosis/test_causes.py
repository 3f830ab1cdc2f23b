"""Each pattern gives its cause, and each cause its own advice. The labels are model-labelled."""

import re

import pytest

import autotune
from autotune.hailo.alls.checks import check_script
from autotune.hailo.diagnosis.causes import CAUSES, kind_of, meaning_of
from autotune.hailo.diagnosis.kinds import KINDS
from autotune.hailo.diagnosis.patterns import PATTERNS, REFINEMENTS
from tests.diagnosis.test_reader import explained
from tests.shared import DATA, index, needs_data

PARSING, OPTIMIZING = "Translation started on ONNX model n\n", "Starting Model Optimization\n"
# A line is a log: its cause, then its text.
TABLE = """
interrupted | Interrupted by user, aborting...
interrupted | KeyboardInterrupt
disk_full | OSError: [Errno 28] No space left on device
disk_full | OSError: Disk quota exceeded
wrong_dfc_for_chip | hailo parser: error: argument --hw-arch: invalid choice: 'hailo8l'
wrong_zoo_for_chip | hailomz parse: error: argument --hw-arch: invalid choice: 'hailo8l'
zoo_without_networks | hailomz parse: error: argument model_name: invalid choice: 'n' (choose from )
wrong_zoo_arguments | hailomz eval: error: argument model_name: invalid choice: 'hailo_net' (choose from 'n')
wrong_arguments | hailo: error: unrecognized arguments: --batch-size
broken_library | compiler: symbol lookup error: undefined symbol
broken_library | compiler: error while loading shared libraries: libx.so
unsupported_machine | Illegal instruction (core dumped)
unsupported_machine | ERROR: a.whl is not a supported wheel on this platform.
no_sockets | HailoToolsException: Couldn't launch Hailo tool securely
no_user | KeyError: 'USER'
log_folder_unwritable | spdlog_ex Failed opening file /v/etc/hailo/dfc/a.log: Permission denied
no_permission | PermissionError: [Errno 13] Permission denied: 'n.har'
no_permission | OSError: Read-only file system: 'n.har'
log_race | what(): rotating_file_sink: failed renaming /v/etc/hailo/dfc/a.log
no_hailort | ModuleNotFoundError: No module named 'hailo_platform'
no_hailort | ImportError: libhailort.so.4: cannot open shared object file
import_failed | ImportError: cannot import name 'x'
environment | terminate called after throwing an instance of 'spdlog::spdlog_ex'
environment | TypeError: expected str, bytes or os.PathLike object, not NoneType
environment | bwrap: no namespace
environment | bash: hailomz: command not found
wrong_input_state | The given model must be a valid HAR file
wrong_input_state | Model requires quantized weights
unknown_node_name | MisspellNodeError: no
unknown_node_name | Unable to find end node names: ['a']
parse_unsupported_op | UnexpectedNodeError in op a: Unexpected node
parse_unsupported_op | Parsing failed. The errors found in the graph are:
parse_unsupported_op | Parsing failed with recommendations for end node names: ['a'].
parse_unsupported_op | ParsingWithRecommendationException
unsupported_model | UnsupportedModelError: 1D form is not supported in layer a
nms_layers_not_found | Cannot infer bbox conv layers automatically
nms_layers_not_found | expected conv but found concat layer
nms_file_missing | Post-process config file isn't found in a.json
nms_engine | UnsupportedMetaArchError: The specified meta architecture yolov8 cannot be run on chip
nms_no_decoders | KeyError: 'bbox_decoders'
nms_config | The layer conv1 doesn't have one output layer
nms_config | NMSConfigPostprocessException: no
nms_config | UnsupportedMetaArchError: no
no_such_layer | The layer named conv1 doesn't exist in the HN
name_in_use | Given layer names ['n/a'] exist in the model
script_invalid_reference | The layers a do not exist in the HN
marked_line | >!<a()
script_syntax | BackendScriptParserException: no
script_syntax | Model script parsing failed
script_conflict | Performance Flow requires automatic resource utilization
calibration_type | ValueError: Couldn't detect CalibrationDataType
calibration_rank | Inference input shapes [[-1, 8, 4]] for layer a does not match HN shapes [[-1, 1, 8, 4]]
inner_shapes | Inference input shapes [[-1,1,2,4]] for layer a does not match HN shapes [[-1,2,8,4]]
calibration_shape | BadInputsShape: Data shape (3, 8, 8) for layer a
quant_negative_slope | NegativeSlopeExponentNonFixable: Quantization failed in layer a
pool_overflow | Shift delta in n/avgpool1/avgpool_op is larger than 2
quant_shift_delta | Shift delta in n/conv1/conv_op is larger than 2
range_without_0 | KeyError: 'force_range_in'
matmul_range | layer matmul1 does not support shift delta
quant_nan | Unsupported NaN values were found in params
quant_unsupported_precision | [error] Unsupported layers for the target sage: a:
quant_unsupported_precision | AccelerasUnsupportedError: no
quant_unsupported_precision | Unsupported value [PrecisionMode.a16_w8]
keras_class | TypeError: Could not locate class 'AnOp'
finetune_memory | GPU memory has been exhausted. Please try to use Quantization-Aware Fine-Tuning
gpu_out_of_memory | GPU memory has been exhausted.
gpu_out_of_memory | AccelerasResourceError: no
gpu_out_of_memory | ResourceExhaustedError: OOM
no_cudnn | InvalidArgumentError: No DNN in stream executor.
gpu_unusable | Compilation failed: GPU availability check subprocess failed with exitcode 1
killed_silently | Calibration:  5%|#  | 3/64 [00:01<00:20]Killed
killed_silently | MemoryError
killed_silently | what(): std::bad_alloc
failed_assertion | compiler: a.cpp:1: Assertion `b' failed.
compiler_crash | Compilation failed with unexpected crash
compiler_crash | Compilation failed with error: 'map::at'
placement_timeout | Resolver didn't find possible solution.
mapping_timeout | Mapping Failed (Timeout, allocation time: 1h)
mapping_timeout | Watchdog expired after 1h
single_context_overflow | model could not fit in single context
context_io_overflow | shmifo in capacity exceeded
context_io_overflow | PrePostAgent Agent infeasible
attention_matmul | More than one output is not supported for layer matmul1
unsupported_layer_mapping | More than one output is not supported for layer conv1
unsupported_layer_mapping | Reshape is needed for layers: a, but
unsupported_layer_mapping | microcode exceeded size for a
no_valid_partition | No valid partition found
every_partition_failed | Compiler could not find a valid partition to contexts.
layer_too_large | Agent infeasible: Memory units capacity exceeded (available: 128, required: 150)
kernel_refused | a failed on kernel validation: 16x4 is not supported
concat_too_large | No successful assignments: concat22 errors:
layer_infeasible | No successful assignments: conv1
layer_infeasible | Agent infeasible
device_driver_mismatch | [HailoRT] [error] Driver version (4.2) is different from library version (4.1)
device_no_driver | CHECK_SUCCESS failed with status=HAILO_DRIVER_NOT_INSTALLED(64)
device_arch_mismatch | HEF format is not compatible with device.
device_no_hailortcli | bash: hailortcli: command not found
device_device_busy | hailo_platform.pyhailort.pyhailort.HailoRTException: libhailort failed with error: 74
device_error | [HailoRT CLI] [error] a new fault
chip_silent | [HailoRT] [error] Ioctl HAILO_FW_CONTROL failed
program_buffer | [HailoRT] [error] CHECK failed - The frame size does not match
program_call | [HailoRT] [error] CHECK_SUCCESS failed with status=HAILO_NETWORK_GROUP_NOT_ACTIVATED(69)
program_call | [HailoRT] [error] The given output format type UINT8 is not supported, should be FLOAT32
device_nms_settings | [HailoRT] [error] YOLOV8PostProcess: regression input a is not a multiple of 4
open_question | Add the NMS command to the script? (y/n)
"""
CASES = [tuple(row.split(" | ", 1)) for row in TABLE.strip().splitlines()] + [
    ("layout_lost", PARSING + "ValueError: channels is not in list"),
    ("export_not_understood", PARSING + "ValueError: 'a' is not in list"),
    ("in_optimize", OPTIMIZING + "ValueError: 'a' is not in list"),
    ("calibration_keys", OPTIMIZING + "KeyError: 'n/input_layer1'"),
    ("gpu_unusable", OPTIMIZING + "UnknownError: libdevice not found"),
    ("in_optimize", OPTIMIZING + "[warning] GPU availability check subprocess failed\nKeyError: 1"),
    ("log_race", "'spdlog::spdlog_ex'\nrotating_file_sink: failed renaming a\nfailed with unexpected crash"),
]


@pytest.mark.parametrize(("cause", "log"), CASES)
def test_evidence_gives_its_cause_and_a_stored_cause_gives_the_same_advice(cause, log):
    found = explained(log)
    assert (found.cause, found.kind) == (cause, kind_of(cause))
    assert found.advice == meaning_of(found.kind, found.cause).advice


def test_every_pattern_of_a_failure_has_a_case():
    named = [pattern for pattern in PATTERNS if pattern.signal in ("clue", "verdict") and pattern.name]
    assert [pattern.cue for pattern in named if pattern.cue not in TABLE] == []
    assert {new for _, _, new in REFINEMENTS} <= {cause for cause, _ in CASES}


@pytest.mark.parametrize("cause", CAUSES)
def test_advice_uses_only_real_commands(cause):
    advice = "\n".join(meaning_of(CAUSES[cause].kind, cause).advice)
    assert advice and CAUSES[cause].kind in KINDS
    for call in re.findall(r"\w+\([^()]*\)", advice):
        assert check_script(call, cause, None) == []


def test_a_fix_is_confirmed_only_for_its_own_evidence():
    assert meaning_of("environment", "log_folder_unwritable").fixes[0].confirmed
    for cause in ("disk_full", None, "from_a_newer_release", "nms_engine"):
        assert not any(fix.confirmed for fix in meaning_of("environment", cause).fixes)


def test_faults_that_can_pass_neither_repeat_nor_stop_a_search():
    for name in ("log_race", "gpu_unusable", "quant_nan", "context_io_overflow", "device_rejected"):
        assert not KINDS[name].repeats and KINDS[name].depends_on != "environment"


def test_the_timeout_advice_names_no_limit():
    assert "--limit" not in " ".join(meaning_of("timeout", None).advice)


@needs_data
@pytest.mark.parametrize(
    "case", [c for c in index("reports") if str(c["file"]).endswith(".log")], ids=lambda case: case["id"]
)
def test_public_reports(case):
    found = autotune.explain(DATA / "reports" / case["file"])
    said = " ".join([found.summary, *found.advice[:1]])
    assert (found.outcome, found.stage) == (case["outcome"], case["stage"])
    assert [word for word in case["must_contain"] if word not in said] == []
    assert ("Confirmed fix" in said) == (case["cure_confirmed"] is True)


@needs_data
def test_real_device_errors():
    for case in index("hailortcli"):
        found, error = autotune.explain(DATA / "hailortcli" / case["file"]), case["expected"].get("error")
        assert (found.stage == "device") == bool(error) == (found.outcome == "failure"), case["file"]
