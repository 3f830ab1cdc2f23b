"""Measuring a build on a device. A split model's HEFs are measured one by one, and added up to a frame."""

from __future__ import annotations

import threading
from pathlib import Path

from autotune.builder.result import BuildResult
from autotune.device.meter import Meter, Reading

_LATENCY = "latency_ms"


def measure_frame(
    meter: Meter, files: Path, built: BuildResult, stop: threading.Event, *, runs: int, extras: bool
) -> Reading:
    readings = [meter.measure(files / hef, stop, runs=runs, extras=extras) for hef in built.hefs]
    by_run = zip(*(reading.fps for reading in readings), strict=False)
    shared = [name for name in readings[0].extras if all(name in each.extras for each in readings)]
    figures = {name: max(each.extras[name] for each in readings) for name in shared}
    if _LATENCY in figures:
        pairs = zip(built.compiled, readings, strict=True)
        on_chip = sum(part.repeats * reading.extras[_LATENCY] for part, reading in pairs)
        figures[_LATENCY] = on_chip + 1000 * built.host_seconds
    return Reading(
        [built.frame_fps(fps) for fps in by_run],
        figures,
        list(dict.fromkeys(code for reading in readings for code in reading.disturbances)),
    )
