"""One log or one file, in full."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from autotune.output.text.lines import section
from autotune.values import format_seconds

if TYPE_CHECKING:
    from autotune.hailo.diagnosis.explanation import Explanation

_CAUSES = {
    "graph": "the graph (end_nodes, resolution)",
    "quantization": "the quantization (script, calibration data, optimization_level, compression_level)",
    "compile": "the compile knobs (max_utilization, compiler_effort, fps_target)",
    "machine": "the state of the machine, not the model",
    "environment": "the environment",
}


def explanation_lines(found: Explanation) -> list[str]:
    stop = found.watchdog_stop_s
    facts = {
        "Outcome": f"{found.outcome} ({found.kind})",
        "Stage": found.stage,
        "Step": found.step and found.step.replace("_", " "),
        "Layer": found.failing_layer,
        "Depends on": _CAUSES.get(found.depends_on or ""),
        "Contexts": found.contexts,
        "Chips' worth of resources": ", ".join(f"{n} {v:.2f}" for n, v in found.utilization.items()) or None,
        "Estimated FPS": found.estimated_fps and f"{found.estimated_fps:.1f} (the compiler's, not measured)",
        "Optimization level": found.optimization_level,
        "Compression level": found.compression_level,
        **{f"SNR of {output}": f"{decibels:g} dB" for output, decibels in found.snr_db.items()},
        **{
            f"Resource {name}": f"needs {amounts['needed']} of {amounts['available']}"
            for name, amounts in found.resources.items()
        },
        "End nodes that the parser suggests": ", ".join(found.recommended_end_nodes) or None,
        "Last progress": found.progress if found.outcome == "incomplete" else None,
        "Watchdog": None if stop is None else f"would have stopped this run after {format_seconds(stop)}",
    }
    return [
        found.summary,
        "",
        *(f"{name}: {value}" for name, value in facts.items() if value is not None),
        *section("Advice", found.advice),
        *section("Warnings", found.warnings),
        *section("Decisive log lines", found.decisive_lines, verbatim=True),
    ]


def inspection_lines(facts: dict[str, Any]) -> list[str]:
    return _hef_lines(facts) if "arch" in facts else _model_lines(facts)


def _stream_lines(facts: dict[str, Any]) -> list[str]:
    return [
        f"{title} {stream['name']}: {' x '.join(map(str, stream['shape']))}"
        for title, side in (("Input", "inputs"), ("Output", "outputs"))
        for stream in facts.get(side, ())
    ]


def link_bound_lines(bound: dict[int, int] | None) -> list[str]:
    if not bound:
        return []
    return [
        f"On a Pi 5 its bytes allow at most {bound[1]} FPS, or {bound[8]} at batch size 8; half that with "
        "PCIe Gen2. This is a bound, not a measurement."
    ]


def _hef_lines(facts: dict[str, Any]) -> list[str]:
    fps, compiler = facts["estimated_fps"], facts["compiler_version"] or "unknown"
    lines = [
        f"HEF for {facts['arch']}, from compiler {compiler}; network {facts['network']}",
        f"Contexts: {facts['contexts']}",
        "Estimated FPS: " + (f"{fps:.1f} (the compiler's, not measured)" if fps else "none in the file"),
        *link_bound_lines(facts["pi5_fps_bound"]),
        *_stream_lines(facts),
    ]
    if facts["nms"]:
        lines.append("NMS: " + ", ".join(f"{name} {value:g}" for name, value in facts["nms"].items()))
    return [*lines, "Shapes are height x width x channels."]


def _model_lines(facts: dict[str, Any]) -> list[str]:
    from autotune.model.rewrites.rewriting import REWRITES

    lines = [f"Task: {facts['task']}", *_stream_lines(facts)]
    if facts.get("size"):
        lines.append(f"Resolution: {facts['size']} (height x width); others go in steps of {facts['stride']}")
    if facts["parameters"] is not None:
        millions = math.ceil(facts["ops"] / 1e6)
        lines.append(f"Parameters: {facts['parameters']:,}; operations a frame: {millions:,} million")
    for index, (name, nodes) in enumerate(zip(facts["cut_names"], facts["end_nodes"], strict=True)):
        lines += section(f"end_nodes '{name}'{' (best)' if not index else ''} ends at", nodes, verbatim=True)
    rewrites = [f"{name}: {REWRITES[name].note}" for name in facts["rewrites"]]
    return lines + section("Rewrites", rewrites) + section("Warnings", facts["warnings"])
