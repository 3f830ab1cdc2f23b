"""The causes within a kind of failure. A fix, and whether it is confirmed, belongs to one cause.

The codes are stored with failures, so never rename one. A kind's name is the code of its usual cause.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from autotune.hailo.alls.proposals import proposed_in
from autotune.hailo.device.faults import FAULTS
from autotune.hailo.diagnosis import kinds
from autotune.hailo.diagnosis.kinds import Dependence, Fix, Kind

UNKNOWN_LAYER, UNKNOWN_NMS_LAYER = "unknown_layer", "unknown_nms_layer"  # found from the parse
INNER_LAYER, INNER_NMS_LAYER = "inner_layer", "inner_nms_layer"
NOISE_ANALYSIS = "noise_analysis"


@dataclass(frozen=True)
class Cause:
    kind: str
    meaning: Kind  # the kind, with this cause's own summary and fixes


def _cause(kind: str, summary: str, *fixes: Fix | str) -> Cause:
    """A fix that is given as plain text is unconfirmed."""
    own = tuple(Fix(fix) if isinstance(fix, str) else fix for fix in fixes)
    return Cause(kind, replace(kinds.KINDS[kind], summary=summary or kinds.KINDS[kind].summary, fixes=own))


def _with(cause: Cause, depends_on: Dependence, *, repeats: bool = False) -> Cause:
    return Cause(cause.kind, replace(cause.meaning, depends_on=depends_on, repeats=repeats))


def _unknown(stage: str | None, depends_on: Dependence | None, summary: str, *fixes: str) -> Cause:
    return Cause("unknown", Kind(stage, depends_on, summary, (*map(Fix, fixes), kinds.SEARCH_FORUM)))


_EXPORT_AGAIN = "export the model again with fixed shapes, batch size 1 and opset 15 to 17."
_MATCHING_ZOO = "install the Model Zoo that matches the DFC: a v2.x tag for DFC 3.x, and v5.x for DFC 5.x."
_REINSTALL = "install the DFC again, in a virtual environment of its own."

CAUSES: dict[str, Cause] = {
    # Parse.
    "unknown_node_name": _cause(
        "parse_unsupported_op",
        "A start or end node name is not in the model",
        Fix(
            "give node names, not tensor names (..._output_0). `autotune inspect MODEL` lists end nodes.",
            True,
        ),
    ),
    "unsupported_model": _cause(
        "parse_unsupported_op",
        "The parser does not support a part of this model",
        Fix("set end_nodes before the layer in the message, or replace that layer.", change="end_at_heads"),
        _EXPORT_AGAIN,
    ),
    "layout_lost": _cause(
        "parse_unsupported_op",
        "The parser lost track of a tensor's layout, as it does when a Reshape turns a sequence into a map",
        "set end_nodes before that Reshape, or change the model so that it does not need one.",
    ),
    "export_not_understood": _cause(
        "parse_unsupported_op",
        "The parser cannot follow a tensor of this ONNX export",
        "export the model again with opset 16, or use a newer DFC. One user then got past this error.",
    ),
    # The model script and its NMS file.
    "marked_line": _cause(
        "script_syntax",
        "",
        Fix("correct or remove the line marked >!<. `autotune check SCRIPT.alls` finds most mistakes.", True),
    ),
    UNKNOWN_LAYER: _cause(
        "script_invalid_reference",
        "The model script names a layer that the parsed model lacks",
        "correct or remove that line. A Model Zoo script needs the same layers and end nodes.",
    ),
    UNKNOWN_NMS_LAYER: _cause(
        "nms_config",
        "The NMS file names a layer that the parsed model lacks",
        "name the layers that the model ends at, or leave your script out, so that autotune adds NMS.",
    ),
    INNER_LAYER: _cause(
        "script_invalid_reference",
        "The model script changes the activation of a layer that is no output",
        "name a layer that the model ends at, or use the end nodes that the script was written for.",
    ),
    INNER_NMS_LAYER: _cause(
        "nms_config",
        "The NMS file names a layer that is no output",
        "name the layers that the model ends at, or leave your script out, so that autotune adds NMS.",
    ),
    "range_without_0": _cause(
        "script_syntax", "The compiler refuses a forced range", "widen each forced range so that it holds 0."
    ),
    "name_in_use": _cause(
        "script_invalid_reference",
        "The model script gives a new layer a name that the network already has",
        "choose another name on the left of the = sign.",
    ),
    "nms_file_missing": _cause(
        "nms_config",
        "The NMS file that the script names is missing",
        Fix(
            "put the file at that path. For a Model Zoo file, install the Zoo from git with pip install -e.",
            True,
        ),
        "correct the path in nms_postprocess. A relative path starts at the script's folder.",
    ),
    "nms_engine": _cause(
        "nms_config",
        "This type of NMS cannot run on the chip",
        Fix("write engine=cpu in nms_postprocess.", True),
    ),
    "nms_no_decoders": _cause(
        "nms_config",
        "The NMS file has no bbox_decoders",
        Fix("add bbox_decoders: one entry for each scale, with stride, reg_layer and cls_layer.", True),
    ),
    "nms_layers_not_found": _cause(
        "nms_config",
        "The compiler cannot find the head convolutions that NMS needs",
        Fix(f"put this parse's layer names in the NMS file, and {kinds.HEAD_CONVS}", True, "end_at_heads"),
        "remove nms_postprocess and decode on the host.",
    ),
    "no_such_layer": _cause(
        "nms_config",
        "The script or its NMS file names a layer that the parsed model does not have",
        "use this parse's layer names. They change with the end nodes and with the export.",
        Fix(f"if the name is in the NMS file, {kinds.HEAD_CONVS}", change="end_at_heads"),
    ),
    "in_nms": _with(
        _cause(
            "nms_config",
            "The NMS that nms_postprocess adds failed",
            "check the NMS file against this network: reg_layer and cls_layer of each stride, classes and "
            "regression_length. Layer names change with the model's size and export.",
            Fix(kinds.HEAD_CONVS, change="end_at_heads"),
            "remove nms_postprocess and decode on the host.",
        ),
        "graph",
    ),
    # Optimize.
    "calibration_keys": _cause(
        "calibration_shape",
        "The calibration data has no entry for one of the network's inputs",
        Fix("use the parsed input names, NET/input_layerN, as keys of the dict, not the ONNX names.", True),
    ),
    "calibration_type": _cause(
        "calibration_shape",
        "The compiler does not recognize the type of the calibration data",
        Fix("pass one numpy array of shape (N, height, width, channels), not a list of arrays.", True),
    ),
    "calibration_rank": _cause(
        "calibration_shape",
        "A layer got a shape with too few dimensions, probably from the calibration data",
        Fix("give the calibration data four dimensions, such as (N, 1, length, features).", True),
    ),
    "inner_shapes": _cause(
        "calibration_shape",
        "A layer got a shape that differs from the parsed one",
        "check the shape of the calibration data. If it is right, replace the Reshape or GroupNorm before "
        "that layer.",
    ),
    "pool_overflow": _cause(
        "quant_shift_delta",
        "An average pool adds up too many values",
        Fix(
            "a lower resolution, with pre_quantization_optimization(global_avgpool_reduction, layers=LAYER, "
            "division_factors=[4, 4]). The factors must divide the pool's height and width.",
            True,
        ),
    ),
    "matmul_range": _with(
        _cause(
            "quant_shift_delta",
            "The ranges of a layer's inputs are too narrow",
            "widen the ranges with force_range_in. Each must hold 0. If the error repeats, double them.",
            "set end_nodes before that layer. Wider ranges did not help one user.",
        ),
        "quantization",
        repeats=True,
    ),
    "keras_class": _cause(
        "optimizer_error",
        "Keras cannot copy one of the DFC's own layers, as happens in the LayerNorm decomposition",
        Fix(
            "register the acceleras classes with keras.saving.register_keras_serializable, "
            "and add model_optimization_config(globals, multiproc_policy=disabled).",
            True,
        ),
    ),
    "finetune_memory": _cause(
        "gpu_out_of_memory",
        "The GPU ran out of memory during fine-tuning",
        Fix("a smaller batch: post_quantization_optimization(finetune, policy=enabled, batch_size=2).", True),
        kinds.KINDS["gpu_out_of_memory"].fixes[0],
    ),
    "no_cudnn": _cause(
        "gpu_unusable",
        "TensorFlow sees the GPU but cannot start cuDNN: the libraries are wrong, or the GPU is full",
        Fix(f"install tensorflow[and-cuda] in the DFC's own TensorFlow version, or {kinds.USE_CPU}", True),
    ),
    # Compile.
    "concat_too_large": _cause(
        "layer_infeasible",
        "",
        Fix(f"cut the model before this concat. For a detector, {kinds.HEAD_CONVS}", True, "end_at_heads"),
        Fix("a lower resolution.", True),
    ),
    "layer_too_large": _cause(
        "layer_infeasible",
        "",
        Fix("a lower resolution, or another tensor layout.", True),
        kinds.KINDS["layer_infeasible"].fixes[1],
    ),
    "kernel_refused": _cause(
        "layer_infeasible",
        "The chip cannot run one layer in its present form",
        Fix(f"cut the model before that layer. For a detector, {kinds.HEAD_CONVS}", change="end_at_heads"),
        "if the message mentions 16 bits, use 8 bits for that layer.",
    ),
    "every_partition_failed": _cause(
        "no_valid_partition",
        "",
        Fix(kinds.HIGHER_UTILIZATION, change="raise_max_utilization"),
        "a lower resolution, or other end_nodes.",
    ),
    "attention_matmul": _cause(
        "unsupported_layer_mapping",
        "",
        "other end_nodes, a model without attention (YOLOv8-seg for YOLO11-seg), or a Hailo-10H.",
    ),
    "placement_timeout": _cause(
        "mapping_timeout", "", Fix(kinds.FORCE_CONTEXTS, True), kinds.EFFORT_0, "a lower resolution."
    ),
    "failed_assertion": _cause(
        "compiler_crash",
        "",
        Fix("change the graph, for example with other end_nodes or another backbone.", True),
        kinds.KINDS["compiler_crash"].fixes[1],
    ),
    # The installation and the machine.
    "disk_full": _cause("environment", "The disk is full", "free space in the working folder and in TMPDIR."),
    "log_folder_unwritable": _cause(
        "environment",
        "The compiler cannot write its log inside its own environment",
        Fix("make $VIRTUAL_ENV/etc/hailo/dfc writable.", True),
    ),
    "no_permission": _cause(
        "environment",
        "A file cannot be read or written",
        "make that path readable and writable for this user.",
    ),
    "wrong_dfc_for_chip": _cause(
        "environment",
        "This DFC does not support that chip",
        Fix("use DFC 3.x for Hailo-8 and 8L, and 5.x for Hailo-10H and 15.", True),
    ),
    "wrong_zoo_for_chip": _cause(
        "environment",
        "This version of the Model Zoo does not support that chip, whichever DFC is installed",
        Fix("install a v2.x tag of the Model Zoo for Hailo-8 and 8L, and v5.x for Hailo-10H and 15.", True),
        "if it still fails, use DFC 3.x with Model Zoo v2.x, and DFC 5.x with v5.x.",
    ),
    "wrong_zoo_arguments": _cause(
        "environment",
        "The Model Zoo refused its arguments",
        "correct them. `hailomz COMMAND --help` lists them.",
        f"its networks and options change with its version, so {_MATCHING_ZOO}",
    ),
    "zoo_without_networks": _cause(
        "environment", "The Model Zoo knows no networks", "install the Model Zoo again, with its cfg folder."
    ),
    "wrong_arguments": _cause(
        "environment", "The command refused its arguments", "correct them. The command's --help lists them."
    ),
    "no_hailort": _cause(
        "environment",
        "HailoRT is not installed in this environment",
        "install HailoRT and its Python wheel, which provides hailo_platform.",
    ),
    "import_failed": _cause(
        "environment",
        "A Python package is missing, or has the wrong version",
        "activate the DFC's environment, and install the version of that package that the DFC requires.",
        f"if hailomz printed this, {_MATCHING_ZOO}",
        _REINSTALL,
    ),
    "broken_library": _cause(
        "environment", "A system library is missing, or has the wrong version", _REINSTALL
    ),
    "unsupported_machine": _cause(
        "environment",
        "This program does not run on this machine",
        "the DFC needs Linux on x86-64 with AVX. Python 3.10 suits every version.",
    ),
    "no_sockets": _cause("environment", "The compiler could not start its own tool", "allow local sockets."),
    "no_user": _cause("environment", "The variable USER is not set", "set USER to any name."),
    # Errors that no pattern knows, by where they were raised.
    "in_parse": _unknown(
        "parse",
        "graph",
        "The parser failed",
        "try other end_nodes. `autotune inspect MODEL` lists them, and the operations that may fail.",
        _EXPORT_AGAIN,
    ),
    "in_script": _unknown(
        "script",
        "quantization",
        "The compiler could not apply the model script",
        "check the script and its NMS file against this network. Start with `autotune check SCRIPT.alls`.",
    ),
    "in_optimize": _unknown(
        "optimize",
        "quantization",
        "The optimizer failed",
        "check the calibration data, then try optimization_level 0 with compression_level 0.",
        "if the message names a layer, set end_nodes before it.",
    ),
    "in_added_layer": _unknown(
        "optimize",
        "quantization",
        "The optimizer failed in a type of layer that the model script can add",
        "check the script's normalization, input_conversion, resize and logits_layer lines against the "
        "network's channels and sizes.",
        "if the script has no such line, the layer is the model's own. Set end_nodes before it.",
    ),
    "in_tuning": _unknown(
        "optimize",
        "quantization",
        "Fine-tuning, AdaRound or bias correction failed",
        "check the layer names and the sizes in the script's post_quantization_optimization line.",
        "remove that line, or use a lower optimization_level.",
    ),
    "in_preparation": _unknown(
        "optimize",
        "quantization",
        "A step that prepares the layers for quantization failed",
        "correct or remove the pre_quantization_optimization line of the step that the traceback names.",
        "if the script has no such line, add one that gives this step policy=disabled.",
    ),
    NOISE_ANALYSIS: _unknown(
        "optimize",
        "quantization",
        "The layer noise analysis failed",
        "skip the noise analysis, which only measures SNR: "
        "model_optimization_config(checker_cfg, policy=disabled).",
    ),
    "in_emulate": _unknown(
        "emulate",
        "quantization",
        "The emulator failed",
        "give it data shaped like the calibration data, and a model that has passed the stage it emulates.",
    ),
    "in_compile": _unknown(
        "compile",
        "compile",
        "The compile failed",
        "try another compiler_effort or max_utilization, then other end_nodes.",
    ),
    "in_zoo": _unknown(
        None,
        None,
        "The Model Zoo failed",
        "check the arguments of hailomz, the network's YAML and the paths in both.",
        _MATCHING_ZOO,
    ),
    "outside_compiler": _unknown(
        None, None, "The error was raised outside the compiler", "look at the last file in the traceback."
    ),
    "open_question": _unknown(
        "parse",
        "graph",
        "The parser stopped at a yes/no question",
        "answer it in a terminal, or give the end nodes yourself. The Python API asks no questions.",
    ),
    # HailoRT. The fault is in the calling program, in the device or in the HEF.
    "program_buffer": _cause(
        "device_error",
        "The calling program's buffer does not have the size that the HEF needs",
        "give each buffer the shape and type that `hailortcli parse-hef` shows. Photos are usually uint8.",
    ),
    "program_call": _cause(
        "device_error",
        "HailoRT refused a call of the program",
        "correct that call: its stream names, formats, batch size or order. `hailortcli parse-hef` lists the "
        "streams.",
        "if `hailortcli run` fails on this HEF in the same way, the fault is in the HEF. Compile it again.",
    ),
    "chip_silent": _with(
        _cause(
            "device_error",
            "The driver or the chip's firmware failed",
            "reboot, check that `hailortcli fw-control identify` works, and read dmesg.",
        ),
        "environment",
    ),
    **{
        f"device_{name}": Cause(
            "device_error",
            Kind(
                "device",
                "compile" if fault.blame == "hef" else "environment",
                f"The {'HEF' if fault.blame == 'hef' else 'device'} failed: {fault.cause}",
                (Fix(fault.fix),),
            ),
        )
        for name, fault in FAULTS.items()
    },
}


def kind_of(cause: str) -> str:
    return CAUSES[cause].kind if cause in CAUSES else cause


def meaning_of(kind: str, cause: str | None, lines: Iterable[str] = ()) -> Kind:
    """The kind, made specific by its cause and its decisive lines.

    A cause of another kind, or of a newer release, is ignored.
    """
    meaning, known = kinds.kind_named(kind), CAUSES.get(cause or "")
    if known and known.kind == kind:
        meaning = known.meaning
    elif known and cause == NOISE_ANALYSIS:  # this step can fail in any way, and skipping it avoids them all
        meaning = replace(meaning, fixes=(known.meaning.fixes[0], *meaning.fixes))
    if proposed := proposed_in(lines):
        fix = Fix(f"add to the model script what the compiler proposes: {' '.join(proposed)}")
        meaning = replace(meaning, fixes=(fix, *meaning.fixes), cannot_help=None)
        if meaning.depends_on == "graph":
            return replace(meaning, depends_on="compile" if meaning.stage == "compile" else "quantization")
    return meaning
