"""Each kind of failure: what it depends on, and how to fix it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Dependence = Literal["graph", "quantization", "compile", "environment"]
# The changes that a search can make by itself, so that advice can leave out those it has tried.
Change = Literal["end_at_heads", "no_exhaustive_effort", "raise_max_utilization"]


@dataclass(frozen=True)
class Fix:
    text: str
    confirmed: bool = False  # a public log shows the error gone after this change
    change: Change | None = None

    def __str__(self) -> str:
        return f"{'Confirmed fix' if self.confirmed else 'Unconfirmed'}: {self.text}"


@dataclass(frozen=True)
class Kind:
    stage: str | None
    depends_on: Dependence
    summary: str
    fixes: tuple[Fix, ...]
    cannot_help: str | None = None
    repeats: bool = True  # the same inputs fail the same way, so the failure may be cached

    @property
    def advice(self) -> list[str]:
        lines = [str(fix) for fix in self.fixes]
        return [*lines, f"Cannot help: {self.cannot_help}."] if self.cannot_help else lines


_HEAD_CONVS = "end the graph at the head convolutions. `autotune inspect MODEL` lists them."
_COMPILE_KNOBS = "caps, compiler effort and the FPS target"
_ALL_SCRIPT_KNOBS = f"optimization level, compression, {_COMPILE_KNOBS}"
_FORCE_CONTEXTS = "context_switch_param(mode=enabled) with allocator_param(timeout=3h)."
_EFFORT_0 = "performance_param(compiler_optimization_level=0)."

KINDS: dict[str, Kind] = {
    "parse_unsupported_op": Kind(
        "parse",
        "graph",
        "The parser met an operation that it cannot translate",
        (
            Fix(
                f"cut before it or split the model there; for a detector, {_HEAD_CONVS}",
                confirmed=True,
                change="end_at_heads",
            ),
            Fix(
                "the parser's own suggestion parses, but for a YOLO it usually fails later, at the last concat."
            ),
        ),
        cannot_help="anything in the model script, which is loaded after parsing",
    ),
    "script_syntax": Kind(
        "script",
        "quantization",
        "The model script has a line that the compiler cannot read",
        (
            Fix(
                "mend or remove the line marked >!<. `autotune check SCRIPT.alls` names the mistake.",
                confirmed=True,
            ),
        ),
        cannot_help=_ALL_SCRIPT_KNOBS,
    ),
    "script_invalid_reference": Kind(
        "script",
        "quantization",
        "The model script uses a layer name that clashes or does not exist",
        (Fix("give new layers unused names, and remove lines that were written for another graph."),),
        cannot_help=_ALL_SCRIPT_KNOBS,
    ),
    "script_conflict": Kind(
        "script",
        "compile",
        "The script combines maximum compiler effort with resource caps",
        (
            Fix(
                "remove either resources_param or performance_param(compiler_optimization_level=max).",
                confirmed=True,
            ),
        ),
        cannot_help="optimization level, compression, resolution and end nodes",
    ),
    "nms_config": Kind(
        "script",
        "graph",
        "The NMS settings do not match the network's outputs",
        (
            Fix(
                f"write the NMS file with this parse's layer names, and {_HEAD_CONVS}",
                confirmed=True,
                change="end_at_heads",
            ),
            Fix(
                "check the NMS file's classes and meta_arch, or remove nms_postprocess and decode on the host."
            ),
        ),
        cannot_help=_ALL_SCRIPT_KNOBS,
    ),
    "calibration_shape": Kind(
        "optimize",
        "graph",
        "The calibration data does not have the shape of the network's input",
        (
            Fix(
                "pass images as (N, height, width, channels), even for an NCHW model, at the input's size.",
                confirmed=True,
            ),
        ),
        cannot_help=_ALL_SCRIPT_KNOBS,
    ),
    "quant_negative_slope": Kind(
        "optimize",
        "quantization",
        "A layer's range cannot be quantized to 8 bits",
        (
            Fix("calibrate on real images, with the right normalization."),
            Fix("raise that layer alone: quantization_param(LAYER, precision_mode=a16_w16)."),
        ),
        cannot_help=_COMPILE_KNOBS,
    ),
    "quant_shift_delta": Kind(
        "optimize",
        "graph",
        "A layer's sum overflows, as a global average pool over a large map does",
        (
            Fix(
                "for a pool, a smaller input with pre_quantization_optimization(global_avgpool_reduction, "
                "layers=LAYER, division_factors=[4, 4]).",
                confirmed=True,
            ),
        ),
        cannot_help=f"{_COMPILE_KNOBS}; a higher resolution makes it worse",
    ),
    "quant_nan": Kind(
        "optimize",
        "quantization",
        "Optimization produced NaN weights",
        (
            Fix("calibrate on real images."),
            Fix("turn fine-tuning off: post_quantization_optimization(finetune, policy=disabled)."),
        ),
        cannot_help=_COMPILE_KNOBS,
    ),
    "quant_unsupported_precision": Kind(
        "optimize",
        "quantization",
        "A layer does not support the precision that the script asks for",
        (Fix("raise single layers to a16_w16, not a wildcard such as {*}."),),
        cannot_help=_COMPILE_KNOBS,
    ),
    "gpu_out_of_memory": Kind(
        "optimize",
        "quantization",
        "The GPU ran out of memory",
        (
            Fix(
                "a smaller batch: post_quantization_optimization(finetune, policy=enabled, batch_size=2).",
                confirmed=True,
            ),
            Fix("free the GPU of other processes, or use a lower optimization level."),
        ),
        cannot_help=_COMPILE_KNOBS,
        repeats=False,
    ),
    "killed_silently": Kind(
        None,
        "compile",
        "The compiler ended without a message, as it does when it is killed for memory",
        (Fix("give it more RAM or a higher limits.memory, and run fewer jobs at once."),),
        repeats=False,
    ),
    "layer_infeasible": Kind(
        "compile",
        "graph",
        "One layer does not fit on the chip, however the rest is arranged",
        (
            Fix(f"for a concat, {_HEAD_CONVS}", confirmed=True, change="end_at_heads"),
            Fix("a lower input resolution, or another tensor layout.", confirmed=True),
        ),
        cannot_help=_ALL_SCRIPT_KNOBS,
    ),
    "no_valid_partition": Kind(
        "compile",
        "compile",
        "The compiler found no way to split the network into contexts",
        (
            Fix(
                f"when it fails within seconds under max, {_HEAD_CONVS}",
                confirmed=True,
                change="end_at_heads",
            ),
            Fix("compile once without max, which hides the layer at fault.", change="no_exhaustive_effort"),
            Fix("higher caps: resources_param(max_utilization=0.9).", change="raise_max_utilization"),
        ),
    ),
    "unsupported_layer_mapping": Kind(
        "compile",
        "graph",
        "A layer has a form that this chip cannot map",
        (Fix("other end nodes, a model without that layer (YOLOv8-seg for YOLO11-seg), or another chip."),),
        cannot_help="precision modes and the FPS target, whatever the headline says",
    ),
    "single_context_overflow": Kind(
        "compile",
        "compile",
        "The network does not fit in one context, and the script forbids more",
        (Fix("allow several: context_switch_param(mode=allowed)."),),
        cannot_help="the optimization level and the FPS target",
    ),
    "context_io_overflow": Kind(
        "compile",
        "compile",
        "Too many tensors cross a boundary between contexts",
        (
            Fix(
                "higher caps: resources_param(max_utilization=0.9).",
                confirmed=True,
                change="raise_max_utilization",
            ),
            Fix(_EFFORT_0, confirmed=True),
        ),
        cannot_help="lower caps and the optimization level",
    ),
    "mapping_timeout": Kind(
        "compile",
        "compile",
        "The compiler ran out of time while placing the network",
        (Fix(_FORCE_CONTEXTS, confirmed=True), Fix(_EFFORT_0), Fix("a lower resolution.")),
        cannot_help="a longer timeout alone, in any known case",
        repeats=False,
    ),
    "compiler_crash": Kind(
        "compile",
        "graph",
        "The compiler crashed",
        (
            Fix("change the graph, for example through other end nodes.", confirmed=True),
            Fix("remove placement lines that were generated for another graph."),
            Fix("check that the DFC can write to etc/hailo in its own environment."),
        ),
        cannot_help="caps, compiler effort and timeouts, in the known cases",
        repeats=False,
    ),
    "wrong_input_state": Kind(
        "environment",
        "environment",
        "A stage was given a model that had not been through the stage before",
        (
            Fix(
                "parse, then optimize, then compile, giving each the HAR that the last one saved.",
                confirmed=True,
            ),
        ),
        cannot_help="every knob",
        repeats=False,
    ),
    "environment": Kind(
        "environment",
        "environment",
        "The compiler's installation or machine is at fault",
        (
            Fix("Hailo-8 and 8L need DFC 3.x; Hailo-10H and 15 need 5.x.", confirmed=True),
            Fix(
                "for a missing symbol, library or module, install the DFC afresh in an environment of its own."
            ),
            Fix("for a write error, free disk space, and make the environment's etc/hailo writable."),
            Fix("set USER, and allow local sockets. `autotune check` tests the whole set-up."),
        ),
        cannot_help="every knob",
        repeats=False,
    ),
    "interrupted": Kind(
        None,
        "environment",
        "The run was stopped before it finished",
        (Fix("run it again: this says nothing about the script."),),
        repeats=False,
    ),
    "no_verdict": Kind(
        None,
        "environment",
        "The log ends without a verdict",
        (Fix("if the run has ended, explain its console output or hailo_sdk.core.log."),),
        repeats=False,
    ),
    "unknown": Kind(
        None,
        "compile",
        "The run failed in a way that autotune does not know",
        (Fix("search the Hailo community forum for the quoted lines."),),
        repeats=False,
    ),
    # Kinds that come from the process or the device, never from a log.
    "timeout": Kind(
        None,
        "compile",
        "The stage was stopped at its time limit",
        (Fix("raise the limit: `autotune resume STUDY --limit compile=4h`."), Fix(_FORCE_CONTEXTS)),
        repeats=False,
    ),
    "stalled": Kind(
        "compile",
        "compile",
        "The watchdog stopped a compile that was getting nowhere",
        (
            Fix(_FORCE_CONTEXTS),
            Fix(_EFFORT_0),
            Fix("allow longer: `autotune resume STUDY --limit stall=1h`."),
        ),
        repeats=False,
    ),
    "below_floor": Kind(
        "score",
        "quantization",
        "The accuracy is under the goal's floor",
        (Fix("a larger size, less compression or a higher level; or lower the floor in a new study."),),
        cannot_help=_COMPILE_KNOBS,
    ),
    "device_rejected": Kind(
        "measure",
        "compile",
        "The device could not run the HEF",
        (Fix("take the cure in the device's message, then run `autotune measure` again."),),
    ),
}


def kind_named(name: str) -> Kind:
    return KINDS.get(name, KINDS["unknown"])
