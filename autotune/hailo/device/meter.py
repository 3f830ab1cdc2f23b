"""Measuring one HEF on one device, and the PCIe link that can limit it."""

import fcntl
import os
import re
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from autotune.errors import AutotuneError
from autotune.files import require_file, value_hash
from autotune.findings import Finding
from autotune.hailo.device import hailortcli
from autotune.hailo.device.faults import FAULTS, DeviceError, fault_in
from autotune.hailo.device.transport import run_session

_START_UP_SECONDS = 20  # loading a large HEF on a Pi, beyond the run itself
_RUNTIME_OF_DFC = {
    (3, 27): (4, 17),
    (3, 29): (4, 18),
    (3, 31): (4, 20),
    (5, 0): (5, 0),
}  # the first that reads its HEFs
_RUNS_ON = {
    "hailo8l": ("hailo8",),
    "hailo8r": ("hailo8",),
    "hailo10h": ("hailo15h",),
    "hailo15h": ("hailo10h",),
}
_DEVICES = "/sys/bus/pci/devices"
_BATCH_SIZES, _SWEEP_SECONDS = (1, 2, 4, 8, 16), 2
_GEN_3 = 8  # GT/s


@dataclass(frozen=True)
class Reading:
    fps: list[float]
    extras: dict[str, float]  # latency_ms, power_w and temperature_c, where offered
    disturbances: list[str]


@dataclass(frozen=True)
class BatchSpeed:
    batch_size: int
    fps: float
    latency_ms: float | None


class DeviceSettings(Protocol):
    host: str | None
    seconds: int
    python: str | None

    @property
    def usual_batch_size(self) -> int: ...


@dataclass(frozen=True)
class Meter:
    batch_size: int
    seconds: int
    python: str | None
    host: str
    version: hailortcli.Version
    arch: str
    identity: str  # tells physical devices apart
    warning: str | None = None
    address: str = ""  # on the PCIe bus

    @property
    def runtime(self) -> str:
        return ".".join(map(str, self.version))

    def findings(self) -> list[Finding]:
        found = Finding("ok", f"Device {self.host}: {self.arch}, HailoRT {self.runtime}.")
        return [found, Finding("warning", self.warning)] if self.warning else [found]

    def measure(self, hef: Path, stop: threading.Event, *, runs: int, extras: bool) -> Reading:
        require_file(hef, "HEF")
        batch, seconds = self.batch_size, self.seconds
        commands = [hailortcli.fps_command(self.version, batch, seconds)] * runs
        commands += hailortcli.extra_commands(self.version, batch, seconds) if extras else []
        with self.turn(stop):
            limit = len(commands) * (seconds + _START_UP_SECONDS)
            data, optional = hef.read_bytes(), len(commands) - runs
            steps = run_session(
                self.host, commands, data, limit, stop, optional=optional, chip=self.identity
            ).steps
        reading = Reading([], {}, [])
        for index, (output, code) in enumerate(steps):
            figures, fault = hailortcli.figures_in(output), fault_in(output, code)
            fps = figures.values.pop("fps", None)
            if index < runs:
                if fault or fps is None:
                    raise DeviceError(fault or FAULTS["no_figure"], self.host, _first_error(output))
                reading.fps.append(fps)
                reading.disturbances.extend(
                    [s for s in figures.disturbances if s not in reading.disturbances]
                )
            if not fault:
                reading.extras.update(figures.values)
        return reading

    def sweep(self, measure: Callable[["Meter"], Reading]) -> list[BatchSpeed]:
        """Measure at each batch size. A HEF may refuse the larger ones."""
        found = list[BatchSpeed]()
        for size in _BATCH_SIZES:
            try:
                reading = measure(replace(self, batch_size=size, seconds=min(self.seconds, _SWEEP_SECONDS)))
            except DeviceError as error:
                if not found or error.fault.blame == "passing":
                    raise
                break
            found.append(BatchSpeed(size, reading.fps[0], reading.extras.get("latency_ms")))
        return found

    @contextmanager
    def turn(self, stop: threading.Event) -> Iterator[None]:
        """Queue behind other studies on this machine."""
        path = Path(tempfile.gettempdir(), f"autotune-{os.getuid()}-{self.identity}.lock")
        with path.open("a") as lock:
            while True:
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    if stop.wait(0.05):
                        raise DeviceError(FAULTS["device_busy"], self.host) from None
            yield


def can_run(chip: str, built_for: str) -> bool:
    return chip in (built_for, *_RUNS_ON.get(built_for, ()))


def _first_error(output: str) -> str:
    lines = hailortcli.clean(output).strip().splitlines()
    return next((line for line in lines if "[error]" in line), next(reversed(lines), ""))[:200]


def connect(
    settings: DeviceSettings, arch: str | None, dfc_version: str | None, stop: threading.Event
) -> Meter:
    """Check that the device answers, has the chip `arch`, and can load what that DFC builds."""
    host = settings.host or "local"
    session = run_session(host, [["--version"], ["fw-control", "identify"]], b"", 30, stop)
    for output, code in session.steps:
        if fault := fault_in(output, code):
            raise DeviceError(fault, host, _first_error(output))
    version = hailortcli.version_in(session.steps[0][0])
    chips = hailortcli.identities_in(session.steps[1][0])
    if version is None:
        raise DeviceError(FAULTS["no_hailortcli"], host, "--version printed no version")
    if not chips:
        raise DeviceError(FAULTS["no_chip"], host)
    chip = chips[0]
    if arch and not can_run(chip.arch, arch):
        raise AutotuneError(
            f"Device {host} has a {chip.arch}, but the search is for {arch}. "
            f"Use --arch {chip.arch}, or another device."
        )
    identity = value_hash(session.machine, chip.device, chip.arch)
    meter = Meter(
        settings.usual_batch_size,
        settings.seconds,
        settings.python,
        host,
        version,
        chip.arch,
        identity,
        address=chip.device,
    )
    compiler = tuple(int(part) for part in (dfc_version or "").split(".")[:2] if part.isdigit())
    needed = max([(4, 17), *(runtime for dfc, runtime in _RUNTIME_OF_DFC.items() if compiler >= dfc)])
    if version < needed:
        detail = f"it has {meter.runtime}, and needs {needed[0]}.{needed[1]} or later"
        raise DeviceError(FAULTS["hef_too_new"], host, detail)
    if compiler >= (3, 31) and version < (4, 21):
        advice = "Hailo pairs it with 4.21 or later, but users run this pair. Upgrade if a HEF is refused."
        return replace(
            meter,
            warning=f"Device {host} has HailoRT {meter.runtime}, and the DFC is {dfc_version}. {advice}",
        )
    return meter


def link_finding(meter: Meter, stop: threading.Event) -> Finding:
    files = [[f"{_DEVICES}/{meter.address}/current_link_{name}"] for name in ("speed", "width")]
    steps = run_session(meter.host, files, b"", 30, stop, optional=len(files), program=["cat"]).steps
    found = [match[0] for text, code in steps if not code and (match := re.match(r"\d+(\.\d+)?", text))]
    if len(found) < len(files):
        return Finding("note", f"PCIe link: unknown. Linux shows none for {meter.address}.")
    speed, lanes = map(float, found)
    link = f"PCIe link: {speed:g} GT/s, {lanes:g} lane{'s' * (lanes != 1)}."
    if speed >= _GEN_3 and lanes > 1:
        return Finding("ok", link)
    if speed >= _GEN_3:
        return Finding(
            "note",
            f"{link} That is a Raspberry Pi 5's best, but one lane can keep the FPS under the Model Zoo's, "
            "most of all with several contexts. A larger batch size wins some of it back.",
        )
    return Finding(
        "warning",
        f"{link} This can lower the FPS. On a Raspberry Pi 5, dtparam=pciex1_gen=3 in config.txt gives "
        f"{_GEN_3} GT/s, which Raspberry Pi does not certify.",
    )
