"""Each kind of failure: what it depends on, and its usual fixes."""

from dataclasses import dataclass
from typing import Literal

# With "environment" no variant can build, so a search stops. With "machine" another try may work.
Dependence = Literal["graph", "quantization", "compile", "machine", "environment"]
# The changes that a search can make by itself, so that advice can leave out those it has tried.
Change = Literal["end_at_heads", "no_exhaustive_effort", "raise_max_utilization"]


@dataclass(frozen=True)
class Fix:
    text: str
    confirmed: bool = False  # a public report shows the same error gone after this change
    change: Change | None = None

    def __str__(self) -> str:
        return f"{'Confirmed fix' if self.confirmed else 'Unconfirmed'}: {self.text}"


@dataclass(frozen=True)
class Kind:
    stage: str | None
    depends_on: Dependence | None
    summary: str
    fixes: tuple[Fix, ...]  # a pattern whose evidence needs other fixes names a cause instead
    cannot_help: str | None = None
    repeats: bool = False  # the same inputs must fail again, so the failure may be cached

    @property
    def advice(self) -> list[str]:
        lines = [str(fix) for fix in self.fixes]
        return [*lines, f"Cannot help: {self.cannot_help}."] if self.cannot_help else lines


HEAD_CONVS = "end the graph at the head convolutions. `autotune inspect MODEL` lists them."
HIGHER_UTILIZATION = "a higher max_utilization: resources_param(max_utilization=0.9)."
FORCE_CONTEXTS = "context_switch_param(mode=enabled) with allocator_param(timeout=3h)."
EFFORT_0 = "compiler_effort 0: performance_param(compiler_optimization_level=0)."
USE_CPU = 'run on the CPU: set CUDA_VISIBLE_DEVICES="".'
SEARCH_FORUM = Fix("search the Hailo community forum for the quoted lines.")
_COMPILE_KNOBS = "max_utilization, compiler_effort and fps_target"
_SCRIPT_KNOBS = f"optimization_level, compression_level, {_COMPILE_KNOBS}"

KINDS: dict[str, Kind] = {
    "parse_unsupported_op": Kind(
        "parse",
        "graph",
        "The parser found an operation that it cannot translate",
        (
            Fix(f"cut the model before that operation. For a detector, {HEAD_CONVS}", True, "end_at_heads"),
            Fix("use the end nodes that the parser suggests. For a YOLO they usually fail later."),
        ),
        "anything in the model script, which is loaded after parsing",
        repeats=True,
    ),
    "script_syntax": Kind(
        "script",
        "quantization",
        "The model script has a line that the compiler cannot read",
        (Fix("correct or remove that line. `autotune check SCRIPT.alls` finds most mistakes."),),
        _SCRIPT_KNOBS,
        repeats=True,
    ),
    "script_invalid_reference": Kind(
        "script",
        "quantization",
        "The model script uses a layer name that does not fit this network",
        (Fix("use the layer names of this parse, and remove lines that were written for another graph."),),
        _SCRIPT_KNOBS,
        repeats=True,
    ),
    "script_conflict": Kind(
        "script",
        "compile",
        "The script sets both compiler_effort max and max_utilization",
        (Fix("remove either resources_param or performance_param(compiler_optimization_level=max).", True),),
        "optimization_level, compression_level, resolution and end_nodes",
        repeats=True,
    ),
    "nms_config": Kind(
        "script",
        "graph",
        "The NMS settings do not match the network's outputs",
        (
            Fix(f"put this parse's layer names in the NMS file, and {HEAD_CONVS}", change="end_at_heads"),
            Fix("check classes and meta_arch, or remove nms_postprocess and decode on the host."),
        ),
        _SCRIPT_KNOBS,
        repeats=True,
    ),
    "calibration_shape": Kind(
        "optimize",
        "graph",
        "The calibration data does not have the shape of the network's input",
        (
            Fix(
                "pass data as (N, height, width, channels), even for an NCHW model, at the input's size.",
                True,
            ),
        ),
        _SCRIPT_KNOBS,
        repeats=True,
    ),
    "quant_negative_slope": Kind(
        "optimize",
        "quantization",
        "A layer's range cannot be quantized to 8 bits",
        (
            Fix("calibrate on real images, with the right normalization."),
            Fix("give only that layer 16 bits: quantization_param(LAYER, precision_mode=a16_w16)."),
        ),
        _COMPILE_KNOBS,
        repeats=True,
    ),
    "quant_shift_delta": Kind(
        "optimize",
        "graph",
        "A sum inside a layer is too large for the chip",
        (Fix("use a lower resolution, or end_nodes before that layer."),),
        _COMPILE_KNOBS,
        repeats=True,
    ),
    "quant_nan": Kind(
        "optimize",
        "quantization",
        "Optimization produced NaN weights",
        (
            Fix("calibrate on real images."),
            Fix("turn fine-tuning off: post_quantization_optimization(finetune, policy=disabled)."),
        ),
        _COMPILE_KNOBS,
    ),
    "quant_unsupported_precision": Kind(
        "optimize",
        "quantization",
        "A layer does not support the precision that the script asks for",
        (Fix("set a16_w16 on single layers, not on a wildcard such as {*}."),),
        _COMPILE_KNOBS,
        repeats=True,
    ),
    "optimizer_error": Kind(
        "optimize",
        "quantization",
        "The optimizer cannot handle a part of this network",
        (Fix("use another optimization_level, or other end_nodes."),),
        _COMPILE_KNOBS,
    ),
    "gpu_out_of_memory": Kind(
        "optimize",
        "quantization",
        "The GPU ran out of memory",
        (
            Fix("stop other programs that use the GPU, or use a lower optimization_level."),
            Fix("a smaller batch_size in the step that failed."),
        ),
        _COMPILE_KNOBS,
    ),
    "disk_filled": Kind(
        "optimize",
        "quantization",
        "A stage filled the disk with its own files",
        (Fix("a smaller calibset_size at optimization_level 1, another level, or a larger disk."),),
        _COMPILE_KNOBS,
    ),
    "gpu_unusable": Kind(
        "environment",
        "machine",
        "The machine has a GPU, but TensorFlow cannot use it",
        (Fix(USE_CPU), Fix("install the CUDA and cuDNN versions that this DFC needs.")),
        _COMPILE_KNOBS,
    ),
    "killed_silently": Kind(
        None,
        "compile",
        "The compiler was killed or could not get memory. The usual reason is too little RAM",
        (Fix("give it more RAM or a higher limits.memory, and run fewer jobs at once."),),
    ),
    "layer_infeasible": Kind(
        "compile",
        "graph",
        "One layer does not fit on the chip, however the rest is arranged",
        (
            Fix("a lower resolution, or another tensor layout."),
            Fix(f"cut the model before that layer. For a detector, {HEAD_CONVS}", change="end_at_heads"),
        ),
        _SCRIPT_KNOBS,
        repeats=True,
    ),
    "no_valid_partition": Kind(
        "compile",
        "compile",
        "The compiler found no way to split the network into contexts",
        (
            Fix(f"if it fails within seconds with compiler_effort max, {HEAD_CONVS}", True, "end_at_heads"),
            Fix("compile once without max, which hides the failing layer.", change="no_exhaustive_effort"),
            Fix(HIGHER_UTILIZATION, change="raise_max_utilization"),
        ),
        repeats=True,
    ),
    "unsupported_layer_mapping": Kind(
        "compile",
        "graph",
        "A layer has a form that this chip cannot run",
        (Fix("other end_nodes, a model without that layer, or another chip."),),
        "precision modes and fps_target, even if the message mentions FPS",
        repeats=True,
    ),
    "single_context_overflow": Kind(
        "compile",
        "compile",
        "The network does not fit in one context, and the script forbids more",
        (Fix("allow several contexts: context_switch_param(mode=allowed)."),),
        "optimization_level and fps_target",
        repeats=True,
    ),
    "context_io_overflow": Kind(
        "compile",
        "compile",
        "Too many tensors pass from one context to another",
        (Fix(HIGHER_UTILIZATION, True, "raise_max_utilization"), Fix(EFFORT_0, True)),
        "a lower max_utilization, and optimization_level",
    ),
    "mapping_timeout": Kind(
        "compile",
        "compile",
        "The compiler ran out of time while placing the network",
        (Fix(FORCE_CONTEXTS), Fix(EFFORT_0), Fix("a lower resolution.")),
        "a longer timeout alone, in the known cases",
    ),
    "compiler_crash": Kind(
        "compile",
        "graph",
        "The compiler crashed",
        (
            Fix("change the graph, for example with other end_nodes."),
            Fix("remove placement lines that were generated for another graph."),
            Fix("check that the DFC can write to etc/hailo in its own environment."),
        ),
        "max_utilization, compiler_effort and timeouts, in the known cases",
    ),
    "log_race": Kind(
        "compile",
        "machine",
        "Two compiles wrote to the same log file at the same time",
        (
            Fix("run it again."),
            Fix("give each parallel compile its own VIRTUAL_ENV and CONDA_PREFIX folder.", True),
        ),
        "every knob",
    ),
    "wrong_input_state": Kind(
        "environment",
        "environment",
        "A stage got a model that had not passed the stage before it",
        (Fix("parse, then optimize, then compile. Give each stage the HAR that the last one saved.", True),),
        "every knob",
    ),
    "environment": Kind(
        "environment",
        "environment",
        "The compiler's installation or the machine has a problem",
        (
            Fix("run `autotune check`, which tests the whole installation."),
            Fix("install the DFC again, in a virtual environment of its own."),
        ),
        "every knob",
    ),
    "device_error": Kind(
        "device",
        None,
        "HailoRT reported an error",
        (
            Fix(
                "try `hailortcli run` on this HEF. If it works, the fault is in the calling program. "
                "If only another HEF works, it is in this HEF. If none works, it is in the device."
            ),
            SEARCH_FORUM,
        ),
    ),
    "interrupted": Kind(
        None,
        "environment",
        "The run was stopped before it finished",
        (Fix("run it again. This says nothing about the script."),),
    ),
    "no_verdict": Kind(
        None,
        "environment",
        "The log does not say how the run ended",
        (Fix("if the run has ended, explain its console output or hailo_sdk.core.log."),),
    ),
    "unknown": Kind(None, "compile", "The run failed in a way that autotune does not know", (SEARCH_FORUM,)),
    # Kinds that a search gives to a trial. No compiler log names them.
    "timeout": Kind(
        None,
        "compile",
        "The stage was stopped at its time limit",
        (Fix("raise the limit that stopped it."), Fix(f"for a slow compile, {FORCE_CONTEXTS}")),
    ),
    "stalled": Kind(
        "compile",
        "compile",
        "The watchdog stopped a compile that made no progress",
        (
            Fix(FORCE_CONTEXTS),
            Fix(EFFORT_0),
            Fix("allow more time: `autotune resume STUDY --limit stall=1h`."),
        ),
    ),
    "below_floor": Kind(
        "score",
        "quantization",
        "The accuracy is below the goal's minimum",
        (Fix("a higher resolution or optimization_level, a lower compression_level, or a lower minimum."),),
        _COMPILE_KNOBS,
        repeats=True,
    ),
    "device_rejected": Kind(
        "measure",
        "compile",
        "The device could not run the HEF",
        (Fix("apply the fix in the device's message, then run `autotune measure` again."),),
    ),
    "chip_mismatch": Kind(
        "measure",
        "compile",
        "The HEF's answers on the chip differ from the emulator's",
        (
            Fix("another variant. Some faults come from one compile."),
            Fix("with a dilated convolution, a resolution that makes its output width a multiple of 8."),
            Fix("replace a ConvTranspose whose kernel equals its stride, or a GroupNorm with one group."),
        ),
    ),
}


def kind_named(name: str) -> Kind:
    return KINDS.get(name, KINDS["unknown"])
