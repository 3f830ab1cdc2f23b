"""One speed for each build: measuring its HEFs, and reading a value from many measurements."""

import statistics
import threading
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from autotune.builder.result import BuildResult
from autotune.hailo.device.hailortcli import SMALLER_CHIP
from autotune.hailo.device.meter import Meter, Reading
from autotune.search.study.spec import Measurement

DRIFTED = "drifted"
CHANGED_PACE = "changed_pace"
RUNS = 3  # behind one value
_NOISE = 0.05  # of the FPS; a change within this, or within twice the first measurement's spread, is noise
_LATENCY = "latency_ms"


@dataclass(frozen=True)
class Speed:
    fps: float | None
    spread: float  # between the slowest and the fastest run
    runs: int
    extras: dict[str, float]
    disturbances: list[str]  # codes that say why it may be wrong
    rejection: str | None
    latest: Measurement
    is_steady: bool  # within the final round


def speeds(measurements: Sequence[Measurement], setup: tuple[str, int] | None = None) -> dict[int, Speed]:
    """By trial, for one device and batch size: by default, those last used."""
    invalid = {number for measurement in measurements for number in measurement.invalidates}
    by_trial = defaultdict(list)
    for measurement in measurements:
        if measurement.setup == (setup or measurements[-1].setup) and measurement.purpose in (
            "first",
            "final",
        ):
            by_trial[measurement.trial].append(measurement)
    return {trial: _speed(own, invalid) for trial, own in by_trial.items()}


def _disturbances(measurement: Measurement, invalid: set[int]) -> list[str]:
    # A HEF for the smaller chip is slow in every trial alike, so the order stands.
    found = [code for code in measurement.disturbances if code != SMALLER_CHIP]
    return [*found, DRIFTED] if measurement.number in invalid else found


def _speed(own: list[Measurement], invalid: set[int]) -> Speed:
    ran = [m for m in own if m.fps]
    fair = [m for m in ran if not _disturbances(m, invalid)] or ran
    # The last interleaved round stands alone: its contenders all ran under the same conditions.
    finals = [m for m in fair if m.purpose == "final"][-RUNS:]
    used = finals if len(finals) > 1 else fair
    runs = [fps for m in used for fps in m.fps]
    disturbances = [code for m in used for code in _disturbances(m, invalid)]
    first = next((m.fps for m in reversed(fair) if m.purpose == "first"), [])
    in_a_final = bool(first) and used is finals
    if in_a_final and _differ([*runs, statistics.median(first)], first):
        disturbances.append(CHANGED_PACE)
    return Speed(
        fps=statistics.median(runs) if runs else None,
        spread=max(runs) - min(runs) if runs else 0,
        runs=len(runs),
        extras={name: value for m in ran for name, value in m.extras.items()},
        disturbances=list(dict.fromkeys(disturbances)),
        rejection=None if ran else own[-1].rejection,
        latest=own[-1],
        is_steady=not (in_a_final and _differ(runs, first)),
    )


def _differ(runs: list[float], first: list[float]) -> bool:
    return max(runs) - min(runs) > max(_NOISE * max(runs), 2 * (max(first) - min(first)))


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
