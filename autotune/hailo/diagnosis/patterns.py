"""Every line that the log reader knows, in one table. The first pattern that matches a line wins.

Signals:
    start     a stage begins
    again     a command begins, so a failure before it belongs to another run
    fact      only the named groups matter, and later patterns may match too
    routine   looks like an error, but good runs print it too
    progress  the compiler went on, so earlier clues were not fatal
    bar       a progress bar, which proves nothing: it is drawn again after an error
    search, failing, neutral, valid    the search for a partition into contexts; each is also progress
    clue      names a cause of failure, which holds unless progress follows
    verdict   the run has failed, whatever follows
    success   the compile has succeeded

When a log names several causes, the one listed first wins.
"""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Pattern:
    signal: str
    name: str | None  # a cause or kind of failure, or for `start` and `progress` a stage
    cue: str  # plain text that the line must contain: much faster than the expression
    expression: re.Pattern[str]


def _row(signal: str, name: str | None, cue: str, expression: str = "") -> Pattern:
    return Pattern(signal, name, cue, re.compile(expression))


_NUMBER = r"\d[\d.,]{0,20}"
_NEEDS = r"\(available: (?P<available>\d{1,9}), required: (?P<required>\d{1,9})\)"
_CHIP = r"choice: 'hailo(?:8[lr]?|1\d[a-z]\d?)'"
_FATAL = r"^(?!\[warning\]|W )"

PATTERNS = (
    _row("start", "parse", "Translation started on"),
    _row("start", "optimize", "Starting Model Optimization"),
    _row("start", "compile", "Ran from command:"),
    _row("start", "compile", "Starting Hailo allocation and compilation flow"),
    _row("start", "compile", "To achieve optimal performance, set"),
    _row("again", None, "Current Time: "),
    _row("again", None, "usage: hailo"),
    _row("again", None, "Loading model script commands", r"(?P<script>)"),
    _row("success", None, "Successful Compilation"),
    _row("success", None, "Builder successful"),
    _row("fact", "compile", "Saved HEF to", r"Saved HEF to:? *(?P<hef>.*)"),
    # The search for a partition.
    _row("search", "compile", "Finding the best partition to contexts"),
    _row("valid", "compile", "Partition is Valid"),
    _row("valid", "compile", "Found valid partition"),
    _row("valid", "compile", "is below the best"),
    _row("valid", "compile", "(best: ", r"\(best: (?!0(?:[.,]0+)?\))"),
    _row("failing", "compile", "(best: 0"),
    _row("failing", "compile", "Iteration failed on"),
    _row("neutral", "compile", "Iteration #"),
    _row("valid", "compile", "Applying selected partition", r"partition to (?P<contexts>\d{1,4}) context"),
    _row("valid", "compile", "Partition to contexts finished successfully"),
    # Harmless.
    _row("progress", "compile", "Single context flow failed", r"(?P<several>)"),
    _row("routine", None, "Partition failed on"),
    _row("routine", None, "Validator failed on node", r"^Validator failed"),
    _row("routine", None, "Most common message:", r"^#\d"),
    _row("routine", None, "solution failed validation"),
    _row("routine", None, "ONNX shape inference failed"),
    _row("routine", None, "Error has occured during the layer latency"),
    _row("routine", None, "CUDA_ERROR_NOT_INITIALIZED"),
    _row("routine", None, "GPU memory has been exhausted", r"^\[warning\]|Layer Noise Analysis"),
    _row("routine", None, "Failed dump best-effort"),
    _row("routine", None, "raise ", r"^raise [\w.]+(?:\(|$| from )"),
    _row(
        "routine",
        None,
        "No successful assignment for",
        r"for (?P<suspect>[^\s,]+), most .{0,300}Agent infeasible",
    ),
    _row("routine", None, "No successful assignment for"),
    # Values and steps.
    _row("fact", None, " SNR:", r"(?<!\S)(?P<output>\S+) SNR:\s*(?P<snr>[-+\w.,]{1,24})\s*dB"),
    _row(
        "fact", None, "Reducing optimization level", r"level to (?P<level>\d)(?P<uncompressed>.*compression)?"
    ),
    _row("fact", None, "Reducing optimization level", r"(?P<lowered> because .{1,200}|$)"),
    _row("fact", None, "default optimization level", r"level of (?P<level>\d)"),
    _row(
        "fact",
        None,
        "ompression level",
        r"(?:Reducing|default) compression level (?:to|of) (?P<compression>\d)",
    ),
    _row("fact", None, "Training cut by the user", r"(?P<warning>Training cut by the user.*)"),
    _row("fact", None, "didn't have enough data", r"(?P<warning>Dataset didn't have enough data.*)"),
    _row("fact", None, "(More than half)", r"(?P<warning>Reducing output bits.*)"),
    _row("fact", None, "REQUIRED_FPS is not", r"(?P<warning>REQUIRED_FPS.*)"),
    _row("fact", None, "end node names should be used", r"should be used: *(?P<head_nodes>.+)"),
    _row(
        "fact",
        None,
        "end node names: ",
        r"(?:using these|recommendations for) end node names: (?P<nodes>\[.*?\]|.+)",
    ),
    _row("progress", "compile", "Resolver passed", rf"with (?P<fps>{_NUMBER}) FPS"),
    _row(
        "progress",
        "compile",
        "- Selected",
        rf"\| *(?P<selected>\d{{1,4}}) *\| *(?P<fps>{_NUMBER}) *\| *Success",
    ),
    _row("progress", "compile", "Using Single-context flow", r"(?P<single>)"),
    _row("progress", "compile", "Using Multi-context flow", r"(?P<several>)"),
    _row("progress", "compile", "Context:", r"Context:\d+/(?P<last_context>\d{1,4}) Iteration"),
    _row(
        "progress",
        "compile",
        "context_",
        r"(?:^|_|^Compiling )context_(?P<context>\d{1,4})(?: utilization| \(|\.\.\.$)",
    ),
    _row("progress", "compile", "Successful Mapping"),
    _row("progress", "compile", "Building HEF"),
    _row("progress", "compile", "Building optimization options"),
    _row("progress", "compile", "Running Auto-Merger"),
    _row("progress", "compile", "Validating layers feasibility"),
    _row("progress", "optimize", "Starting Layer Noise Analysis", r"(?P<analysis>)"),
    _row("progress", "optimize", "Layer Noise Analysis", r"Analysis (?P<step>is done|skipped)"),
    _row("progress", "optimize", "Model Optimization is done", r"(?P<step>)(?P<optimized>)"),
    _row("progress", "optimize", "Model Optimization Algorithm", r"(?P<step>)"),
    _row("progress", None, "Starting ", r"^Starting (?P<step>[A-Z][\w -]{1,60})$"),
    _row("progress", None, "Saved HAR to", r"(?P<step>)"),
    _row("progress", "parse", "retry parsing on a simplified model"),
    _row("progress", "optimize", " entries for "),
    _row("progress", "parse", "Translation completed on"),
    # Stopped, or a problem of the machine.
    _row("verdict", "interrupted", "Interrupted by user"),
    _row("verdict", "interrupted", "KeyboardInterrupt"),
    _row("clue", "disk_full", "No space left on device"),
    _row("clue", "disk_full", "Disk quota exceeded"),
    _row("clue", "wrong_zoo_for_chip", "invalid choice: 'hailo", rf"\bhailomz\b.*{_CHIP}"),
    _row("clue", "wrong_dfc_for_chip", "invalid choice: 'hailo", _CHIP),
    _row("clue", "zoo_without_networks", "(choose from )", r"model_name"),
    _row("clue", "wrong_zoo_arguments", ": error: ", r"^hailomz(?: [\w-]+){0,3}: error: "),
    _row("clue", "wrong_arguments", ": error: ", r"^hailo(?: [\w-]+){0,3}: error: "),
    _row("clue", "broken_library", "symbol lookup error"),
    _row("clue", "broken_library", "error while loading shared libraries"),
    _row("clue", "unsupported_machine", "Illegal instruction"),
    _row("clue", "unsupported_machine", "not a supported wheel on this platform"),
    _row("clue", "no_sockets", "Couldn't launch Hailo tool"),
    _row("clue", "no_user", "KeyError: 'USER'"),
    _row("clue", "log_folder_unwritable", "etc/hailo", r"Permission denied|Read-only file system"),
    _row("clue", "no_permission", "Permission denied", r"Error|what\(\)|Failed opening"),
    _row("clue", "no_permission", "Read-only file system"),
    _row("clue", "log_race", "rotating_file_sink: failed renaming"),
    _row("clue", "no_hailort", "No module named 'hailo_platform"),
    _row("clue", "no_hailort", "libhailort", r"cannot open shared object"),
    _row("clue", "import_failed", "Error: ", r"^(?:ModuleNotFound|Import)Error: "),
    _row("clue", "environment", "spdlog_ex"),
    _row("clue", "environment", "not NoneType", r"expected str, bytes or os\.PathLike"),
    _row("clue", "environment", "bwrap: ", r"^bwrap: "),
    _row("clue", "environment", "command not found", r"\bhailo(?:mz)?: command not found"),
    _row("clue", "wrong_input_state", "must be a valid HAR file"),
    _row("clue", "wrong_input_state", "Model requires quantized weights"),
    # Parse, script and optimize.
    _row("clue", "unknown_node_name", "MisspellNodeError"),
    _row("clue", "unknown_node_name", "Unable to find ", r"find (?:end|start) node name"),
    _row("clue", "parse_unsupported_op", "Error in op ", r"Error in op (?P<layer>\S+?):(?: |$)"),
    _row("clue", "parse_unsupported_op", "Parsing failed. The errors found in the graph"),
    _row("clue", "parse_unsupported_op", "Parsing failed with recommendations"),
    _row("clue", "parse_unsupported_op", "ParsingWithRecommendation"),
    _row("clue", "unsupported_model", "UnsupportedModelError"),
    _row("clue", "nms_layers_not_found", "Cannot infer bbox conv"),
    _row("clue", "nms_layers_not_found", "expected conv but found"),
    _row("clue", "nms_file_missing", "Post-process config file isn't found"),
    _row("clue", "nms_engine", "cannot be run on chip"),
    _row("clue", "nms_no_decoders", "KeyError: 'bbox_decoders'"),
    _row("clue", "nms_config", "doesn't have one output layer", r"layer (?P<layer>\S+) doesn't"),
    _row("clue", "nms_config", "NMSConfigPostprocessException"),
    _row("clue", "nms_config", "UnsupportedMetaArchError"),
    _row("clue", "no_such_layer", "doesn't exist in the HN", r"named (?P<layer>\S*) ?doesn't"),
    _row("clue", "name_in_use", "exist in the model", r"names \['(?P<layer>[^']+)'"),
    _row("clue", "script_invalid_reference", "not exist in the HN"),
    _row("clue", "range_without_0", "KeyError: 'force_range_"),
    _row("clue", "marked_line", ">!<"),
    _row("clue", "script_syntax", "BackendScriptParserException"),
    _row("clue", "script_syntax", "Model script parsing failed"),
    _row("clue", "script_conflict", "Performance Flow requires automatic resource"),
    _row("clue", "calibration_type", "Couldn't detect CalibrationDataType"),
    _row(
        "clue",
        "calibration_rank",
        "Inference input shapes",
        r"shapes \[(?:\[[^]]*\], ?){0,9}\[-1, ?\d+, ?\d+\]",
    ),
    _row("clue", "inner_shapes", "does not match HN shapes", r"(?:.* for layer (?P<layer>\S+))?"),
    _row("clue", "calibration_shape", "BadInputsShape", r"(?:.* for layer (?P<layer>\S+))?"),
    _row(
        "clue", "quant_negative_slope", "NegativeSlopeExponentNonFixable", r"(?:.* in layer (?P<layer>\S+))?"
    ),
    _row("clue", "pool_overflow", "Shift delta in", r"in (?P<layer>\S+?(?=/avgpool_op)|\S*avgpool\d*(?!\S))"),
    _row("clue", "quant_shift_delta", "Shift delta in", r"in (?P<layer>\S+?)(?:/\w+_op)?(?: |$)"),
    _row("clue", "matmul_range", "does not support shift delta", r"(?:.*?[Ll]ayer (?P<layer>\S+))?"),
    _row("clue", "quant_nan", "Unsupported NaN values", r"(?:.*?\['(?P<layer>[^']+)/[^/']+')?"),
    _row(
        "clue",
        "quant_unsupported_precision",
        "Unsupported layers for the target",
        r"(?:.*: (?P<layer>\S+):)?",
    ),
    _row("clue", "quant_unsupported_precision", "AccelerasUnsupportedError"),
    _row("clue", "quant_unsupported_precision", "Unsupported value [PrecisionMode"),
    _row("clue", "keras_class", "Could not locate class"),
    _row("clue", "finetune_memory", "GPU memory has been exhausted", r"(?i)fine.?tun"),
    _row("clue", "gpu_out_of_memory", "GPU memory has been exhausted"),
    _row("clue", "gpu_out_of_memory", "AccelerasResourceError"),
    _row("clue", "gpu_out_of_memory", "ResourceExhaustedError"),
    _row("clue", "no_cudnn", "No DNN in stream executor", _FATAL),
    _row("clue", "gpu_unusable", "GPU availability check subprocess failed", _FATAL),
    _row("clue", "killed_silently", "Killed", r"(?:^|\]|\d )Killed(?:$|  )"),
    _row("clue", "killed_silently", "MemoryError", r"^[\w.]*MemoryError"),
    _row("clue", "killed_silently", "std::bad_alloc"),
    # Compile.
    _row("clue", "failed_assertion", "Assertion", r"Assertion [`'].{0,1000}failed|^compiler: .*Assertion"),
    _row("verdict", "compiler_crash", "unexpected crash"),
    _row("clue", "compiler_crash", "map::at"),
    _row("clue", "placement_timeout", "Resolver didn't find possible solution"),
    _row("verdict", "mapping_timeout", "Failed (Timeout"),
    _row("clue", "mapping_timeout", "Watchdog expired after"),
    _row("clue", "single_context_overflow", "could not fit in single context"),
    _row("clue", "context_io_overflow", "shmifo", rf"shmifo \w+ capacity exceeded(?: {_NEEDS})?"),
    _row("clue", "context_io_overflow", "PrePostAgent Agent infeasible"),
    _row("clue", "attention_matmul", "More than one output is not", r"for layer (?P<layer>\S*matmul\S*)"),
    _row("clue", "unsupported_layer_mapping", "More than one output is not", r"for layer (?P<layer>\S+)"),
    _row("clue", "unsupported_layer_mapping", "Reshape is needed for layers", r"layers: (?P<layer>[^\s,]+)"),
    _row("clue", "unsupported_layer_mapping", "microcode exceeded size", r"size for (?P<layer>\S+)"),
    _row("clue", "no_valid_partition", "No valid partition found"),
    _row("clue", "every_partition_failed", "could not find a valid partition"),
    _row(
        "clue",
        "layer_too_large",
        "Agent infeasible",
        rf"(?P<resource>[A-Z][\w ]{{1,30}}) capacity exceeded {_NEEDS}",
    ),
    _row("clue", "kernel_refused", "failed on kernel validation", r"^(?P<layer>\S+) failed on kernel"),
    _row(
        "clue",
        "layer_infeasible",
        "No successful assignments",
        r"(?:.*assignments: (?P<layer>\S+)(?: errors|$))?",
    ),
    _row("clue", "layer_infeasible", "Agent infeasible"),
    _row("fact", None, " errors:", r"^(?P<culprit>\S+) errors:$"),
    _row("fact", None, "(available: ", _NEEDS),
    _row("fact", None, "| Total ", rf"\| Total +(?P<totals>(?:\| {_NUMBER}% +){{3}})\|"),
    _row("fact", None, "Failed to save enough resources", r"manner\): (?P<usage>.+)"),
    # The device. `device.faults` knows these messages.
    _row("clue", "device_error", "[HailoRT", r"\[HailoRT(?: CLI)?\] \[(?:error|critical)\]"),
    _row(
        "clue", "device_error", "HAILO_", r"(?:failed with|status)[ =:]{1,3}(?:status=)?HAILO_[A-Z_]+\(\d+\)"
    ),
    _row("clue", "device_error", "is not compatible with device"),
    _row("clue", "device_error", "hailortcli: ", r"hailortcli: (?:command )?not found"),
    _row("clue", "open_question", "(y/n)", r"\(y/n\)\W*[nN]?$"),
    # Lines that say only that the run failed.
    _row("verdict", None, "Mapping Failed"),
    _row("verdict", None, "Allocation Failed"),
    _row("verdict", None, "Builder fail with status"),
    _row("verdict", None, "Failed to produce compiled graph"),
    _row("verdict", None, "Compilation failed"),
    _row("clue", None, "[error]", r"^\[error\] \S"),
    _row("clue", None, "<Hailo Model Zoo ERROR>"),
    _row("clue", None, "Segmentation fault"),
    _row("clue", None, "core dumped"),
    _row("bar", None, "%|", r"^(?P<bar>(?P<analysis>Full Quant Analysis)?[^|]{0,60} \d{1,2}%)\|"),
    _row("bar", None, "100%|"),
)

_CONCAT = re.compile(r"^(?:\S+/)?concat\d")
_CUDA = re.compile(r"(?i)\b(?:cudnn|cublas|DNN library|libdevice|ptxas)")
_ON_GPU = (
    *("in_optimize", "in_nms", "in_added_layer", "in_tuning", "in_preparation"),
    *("noise_analysis", "in_emulate"),
)
_SIZES_DIFFER = re.compile(
    r"(?i)(?:buffer|memory|frame|src|dst|write|read)[ _]size\b"
    r".{0,200}(?:expected|must be|should be|match|differ)"
)
_WRONG_CALL = re.compile(
    r"HAILO_(?:INVALID_(?:ARGUMENT|OPERATION)|NOT_FOUND|INSUFFICIENT_BUFFER|QUEUE_IS_FULL|\w+_NOT_ACTIVATED)"
    r"|HailoRT(?:Invalid(?:Argument|Operation)|NotFound|NetworkGroupNotActivated)"
    r"|Not all \w+puts|only partial \w+puts|not find vstream|given output format|before its network group"
)
# What a message or a layer name means depends on the rest: (cause so far, expression, more exact cause).
REFINEMENTS = (
    ("in_parse", re.compile(r"channels.{0,10} is not in list"), "layout_lost"),
    ("in_parse", re.compile(r"' is not in list"), "export_not_understood"),
    ("in_optimize", re.compile(r"KeyError: '\S*input_layer\d+'"), "calibration_keys"),
    *((place, _CUDA, "gpu_unusable") for place in _ON_GPU),
    ("device_error", re.compile(r"(?i)ioctl|HAILO_(?:DRIVER|FW|PCIE|ETH)_|fw.control"), "chip_silent"),
    ("device_error", _SIZES_DIFFER, "program_buffer"),
    ("device_error", _WRONG_CALL, "program_call"),
    ("layer_infeasible", _CONCAT, "concat_too_large"),
    ("layer_too_large", _CONCAT, "concat_too_large"),
)
