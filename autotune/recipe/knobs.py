"""The knobs of a search. Every choice is a string, because Optuna mangles other types on resume."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from autotune import values

LEVEL = "optimization_level"
COMPRESSION = "compression_level"
CAPS = "max_utilization"
EFFORT = "compiler_effort"
FPS_TARGET = "fps_target"
RESOLUTION = "resolution"
CUT = "end_nodes"
EXTRA = "extra."

GRAPH = (RESOLUTION, CUT)
QUANTIZATION = (*GRAPH, COMPRESSION, LEVEL)

LEVELS = ("0", "1", "2", "3", "4")
COMPRESSIONS = ("0", "1", "2", "3", "4", "5")
EFFORTS = ("0", "1", "2", "max")
EXHAUSTIVE_EFFORTS = ("2", "max")
RESOURCES = ("all", "control", "compute", "memory", "compute_16bit", "input_aligner", "apu")

Params = Mapping[str, str]


def is_legal(params: Params) -> bool:
    """Exhaustive effort with caps fails in compile(); with an FPS target it is unconfirmed."""
    unconstrained = params[CAPS] == "default" and params[FPS_TARGET] == "none"
    return unconstrained or params[EFFORT] not in EXHAUSTIVE_EFFORTS


def caps_label(caps: Mapping[str, float]) -> str:
    if set(caps) == {"all"}:
        return str(caps["all"])
    return ",".join(f"{name}={caps[name]}" for name in RESOURCES if name in caps) or "default"


def caps_of(label: str) -> dict[str, float]:
    if label == "default":
        return {}
    pairs = (part.rpartition("=") for part in label.split(","))
    return {name or "all": float(cap) for name, _, cap in pairs}


def read_caps(value: object) -> str:
    if isinstance(value, dict):
        if any(name.isdigit() for name in value):
            raise ValueError("Inside { }, a comma separates entries, so decimals need a point.")
        return caps_label({values.one_of(name, RESOURCES): _cap(cap) for name, cap in value.items()})
    return "default" if values.is_unset(value) or values.word(value) == "default" else str(_cap(value))


def _cap(value: object) -> float:
    cap = round(values.fraction(value), 6)
    if not 0.05 <= cap <= 1.5:
        raise ValueError(
            f"'{value}' is not a cap. Write default, or a fraction such as 0.8. "
            "Inside [ ], a comma separates values, so decimals need a point."
        )
    return cap


def read_fps_target(value: object) -> str:
    return "none" if values.is_unset(value) else f"{values.positive(values.without_unit(value, 'fps')):g}"


def read_resolution(value: object) -> str:
    return "native" if values.word(value) == "native" else str(values.size(value))


def as_written(params: Params) -> dict[str, Any]:
    """A trial's choices with the types and nesting that a search file would give them."""
    written: dict[str, Any] = {}
    for knob, label in params.items():
        if knob.startswith(EXTRA):
            written.setdefault("extra", {})[knob.removeprefix(EXTRA)] = label
        elif knob == CAPS and label != "default":
            written[knob] = caps_of(label) if "=" in label else float(label)
        elif knob in (LEVEL, COMPRESSION, EFFORT, FPS_TARGET) and label not in ("max", "none"):
            written[knob] = int(label) if label.lstrip("-").isdigit() else float(label)
        else:
            written[knob] = label
    return written
