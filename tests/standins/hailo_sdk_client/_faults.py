"""The failures that the settings ask for, in the real compiler's words."""

import os
import resource
import signal
import time

from . import _errors, _host
from .model_translator.exceptions import ParsingWithRecommendationException
from .sdk_backend.sdk_backend_exceptions import BackendValueError

_NO_PARTITION = "Compiler could not find a valid partition to contexts. Most commom error is: "
_TOO_MANY = "Automri finished with too many resources on context_1"
_RAISED = {
    "nms_config": (
        _errors.NMSConfigPostprocessException,
        "The layer {net}/conv1 doesn't have one output layer",
    ),
    "gpu_out_of_memory": (
        _errors.AccelerasResourceError,
        "GPU memory has been exhausted. Please try to use Quantization-Aware Fine-Tuning with lower "
        "batch size or run on CPU.",
    ),
    "gpu_unusable": (_errors.InvalidArgumentError, "No DNN in stream executor. [Op:Conv2D]"),
    "quant_shift_delta": (
        _errors.AccelerasNumerizationError,
        "Shift delta in {net}/avgpool1/avgpool_op is larger than 2, cannot quantize. A possible "
        "solution is to reduce global average-pool spatial dimensions",
    ),
    "quant_nan": (BackendValueError, "Unsupported NaN values were found in params ['{net}/conv1/kernel:0']"),
    "quant_negative_slope": (
        _errors.NegativeSlopeExponentNonFixable,
        "Quantization failed in layer {net}/conv1 due to unsupported required slope. Desired shift is 11.0, "
        "but op has only 8 data bits.",
    ),
    "quant_unsupported_precision": (
        _errors.AccelerasUnsupportedError,
        "Unsupported layers for the target sage: {net}/precision_change1",
    ),
}
# The builder's status, and its sentence under "Mapping Failed".
_MAPPING = {
    "layer_infeasible": (110, "No successful assignments: {layer} errors:\n\tAgent infeasible\n"),
    "no_valid_partition": (94, _NO_PARTITION + _TOO_MANY + " with 3/3 failures."),
    "mapping_timeout": (94, "Resolver didn't find possible solution.\nWatchdog expired after 1h 0m 0s"),
    "context_io_overflow": (
        110,
        "No successful assignments: context {net}_context_1 shmifo in capacity exceeded "
        "(available: 20, required: 37)",
    ),
    "unsupported_layer_mapping": (66, "More than one output is not supported for layer matmul1"),
    "single_context_overflow": (
        94,
        "Context switch is disabled, but model could not fit in single context. consider changing it and try "
        "again.\nDetailed error is: Failed to save enough resources to fit in the required parameters (in a "
        "recoverable manner): SCs: 326/384, APUs: 149/120, LCUs: 149/96",
    ),
}


def due(stage, facts):
    """Yield the kind of each fault that applies to this call, using up one of its `times`."""
    for index, fault in enumerate(_host.SETTINGS.get("faults", ())):
        if (
            fault["stage"] == stage
            and fault.get("size", facts["size"]) == facts["size"]
            and fault.get("script_has", "") in facts["script"]
            and ("script_lacks" not in fault or fault["script_lacks"] not in facts["script"])
            and ("end_node" not in fault or fault["end_node"] in facts["end_nodes"])
            and ("times" not in fault or any(_claim(f"fired-{index}-{n}") for n in range(fault["times"])))
        ):
            yield fault["kind"]


def _claim(name):
    try:
        (_host.ETC / name).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def strike(kind, net, layer, end_nodes, under_max=False):
    """Never returns."""
    if kind in _RAISED:
        error, text = _RAISED[kind]
        raise error(text.format(net=net))
    if kind == "parse_unsupported_op":
        raise parse_error([((end_nodes or ["TopK_0"])[-1], "TopK")], end_nodes[:-1])
    if kind == "layer_infeasible" and under_max:
        _host.core(summary_table([]))
        raise mapping_error(94, "No valid partition found")
    if kind in _MAPPING:
        if kind in ("no_valid_partition", "mapping_timeout"):
            _fail_iterations(3, 0)
        status, text = _MAPPING[kind]
        raise mapping_error(status, text.format(net=net, layer=layer), timeout=kind == "mapping_timeout")
    if kind == "compiler_crash":
        raise crash(
            "compiler: ../src/allocator/network_graph_appender.cpp:402: Status allocator::AddShortcut(): "
            "Assertion `src_node.output_format() == (*first_succ)->input_format()' failed."
        )
    if kind == "log_race":
        log = _host.ACTIVE_ETC / "dfc" / "hailo_sdk.core"
        raise crash(
            "terminate called after throwing an instance of 'spdlog::spdlog_ex'\n"
            f"  what():  rotating_file_sink: failed renaming {log}.log to {log}.1.log"
        )
    if kind == "environment":
        _host.log("Failed to produce compiled graph", "error")
        raise TypeError("expected str, bytes or os.PathLike object, not NoneType")
    _misbehave(kind)


def _misbehave(kind):
    signals = {"segfault": signal.SIGSEGV, "sigkill": signal.SIGKILL, "sigterm": signal.SIGTERM}
    if kind in signals:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.kill(os.getpid(), signals[kind])
    elif kind == "stall":
        _fail_iterations(_host.LONGEST_HANG * 20, 0.05)
        os._exit(1)
    elif kind == "daemon":
        _leave_daemon()
    elif kind not in ("hang", "memory"):
        raise NotImplementedError(f"The stand-in has no fault of kind {kind!r}")
    _held = b"\x01" * (600 << 20 if kind == "memory" else 0)  # not zeros, so that the pages are resident
    time.sleep(_host.LONGEST_HANG)
    os._exit(1)


def _leave_daemon():
    child = os.fork()
    if child:
        os.waitpid(child, 0)
        return
    os.setsid()
    if not os.fork():
        _host.record(call="daemon", event="start")
        time.sleep(_host.LONGEST_HANG)
    os._exit(0)


def _fail_iterations(count, pause):
    _host.native("Using Multi-context flow")
    _host.native("Finding the best partition to contexts...", colour=36)
    for iteration in range(1, count + 1):
        print(f"Iteration #{iteration} - Contexts: 2 ", flush=True)
        _host.core(f"Iteration failed on: {_TOO_MANY}")
        time.sleep(pause)


def parse_error(nodes, suggested):
    lines = ["Parsing failed. The errors found in the graph are:"]
    lines += [f" UnsupportedOperationError in op {name}: {op} operation is unsupported" for name, op in nodes]
    if suggested:
        lines.append(
            f"Please try to parse the model again, using these end node names: {', '.join(suggested)}"
        )
    return ParsingWithRecommendationException("\n".join(lines))


def overflow(usage):
    status, text = _MAPPING["single_context_overflow"]
    return mapping_error(status, f"{text.partition('SCs')[0]}{usage}")


def mapping_error(status, text, timeout=False):
    prefix = "Timeout, " if timeout else ""
    took = "1h 0m 9s" if timeout else "4s"
    headline = f"Mapping Failed ({prefix}allocation time: {took})"
    if _host.RELEASE >= (5, 4):
        headline = f"Partition and Allocation Failed ({prefix}Processing time: {took})"
    _host.native(headline, "error", colour=41)
    text += f"\n{headline}" if timeout else ""
    print(text + "\n", flush=True)
    _host.core(f"Builder fail with status {status}: {text}")
    _host.core(text)
    _host.log("Failed to produce compiled graph", "error")
    return _errors.BackendAllocatorException(f"Compilation failed: {text}")


def crash(text):
    os.write(2, text.encode() + b"\n")
    _host.log("Failed to produce compiled graph", "error")
    return _errors.BackendAllocatorException("Compilation failed with unexpected crash")


def summary_table(rows):
    table = [("Iter-#", "Control Util", "Memory Util", "Contexts", "FPS", "Status"), *rows]
    widths = [max(map(len, column)) for column in zip(*table)]
    rule = "+" + "+".join("=" * (width + 2) for width in widths) + "+"
    lines = ["Performance Flow Summary"]
    for row in table:
        lines += [rule, "| " + " | ".join(cell.ljust(width) for cell, width in zip(row, widths)) + " |"]
    return "\n".join([*lines, rule.replace("=", "-"), ""])
