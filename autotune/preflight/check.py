"""The findings of `autotune check`, for a script, a search file or the machine."""

from __future__ import annotations

import platform
import shutil
import tempfile
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import psutil

from autotune import values
from autotune.compilers.dfc.installation import Dfc, DfcNotFound, find_dfc, gpus
from autotune.config.loader import load_search
from autotune.config.schema import Device
from autotune.device.meter import connect
from autotune.errors import AutotuneError
from autotune.findings import Finding
from autotune.preflight import default_space, readiness
from autotune.preflight.resolve import resolve
from autotune.sandbox.isolation import why_no_isolation
from autotune.search.budget import new_settings
from autotune.study.spec import StudySpec
from autotune.study.state import RunSettings

_GB = 1 << 30
_TRIAL_MINUTES = (10, 25)  # of a small multi-context detector, in public logs


def describe_space(spec: StudySpec) -> Finding:
    choices = default_space.describe(spec.space)
    return Finding(
        "note",
        f"The space has {spec.space_size:,} variant{'s' * (spec.space_size != 1)}"
        f"{': ' + choices if choices else ''}. Sizes are height x width.",
    )


def check_search(path: Path, flags: Mapping[str, Any]) -> Iterator[Finding]:
    search, origin = load_search(path, flags)
    with tempfile.TemporaryDirectory(prefix="autotune-") as scratch:
        draft = resolve(search, origin, Path(scratch), preview=bool(flags.get("preview")))
    spec, settings = draft.spec, new_settings(search, flags)
    yield from [*draft.findings, describe_space(spec)]
    findings: list[Finding] = []
    if spec.compiler == "dfc":
        yield _trials_bought(spec, settings)
        try:
            dfc = readiness.compiler_for(spec.arch, flags.get("dfc_python"), findings)
            spec = spec.model_copy(update={"compiler_version": dfc.version})
        except DfcNotFound as error:
            findings.append(Finding("warning", str(error)))
    readiness.require_sandbox(spec, settings)
    readiness.device_for(spec, settings, findings, must_answer=True)
    yield from findings


def _trials_bought(spec: StudySpec, settings: RunSettings) -> Finding:
    minutes, (quick, slow) = settings.seconds_left() / 60, _TRIAL_MINUTES
    most = min(spec.space_size, settings.budget.trials or spec.space_size)
    counts = sorted({min(int(minutes / each), most) for each in (quick, slow)})
    return Finding(
        "note" if counts[-1] else "warning",
        f"The budget buys roughly {' to '.join(map(str, counts))} trials, if each takes {quick} to {slow} "
        "minutes as a small YOLO's do.",
    )


def check_machine(flags: Mapping[str, Any]) -> tuple[list[Finding], Dfc | None]:
    arch, findings, dfc = _arch(flags), list[Finding](), None
    try:
        dfc = None if flags.get("preview") else _compiler(arch, flags.get("dfc_python"), findings)
    except AutotuneError as error:
        findings.append(Finding("error", str(error)))
    return [*findings, *_hardware(), _sandbox(flags), _device(flags.get("device"), arch, dfc)], dfc


def _compiler(arch: str | None, python: str | None, findings: list[Finding]) -> Dfc:
    if arch:
        return readiness.compiler_for(arch, python, findings)
    dfc = find_dfc(python)
    chips = "Hailo-10H and 15" if dfc.release >= (5,) else "Hailo-8 and 8L"
    findings.append(Finding("ok", f"DFC {dfc.version} ({dfc.python}) builds for {chips}."))
    return dfc


def _hardware() -> Iterator[Finding]:
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        yield Finding(
            "note", "The DFC needs x86-64 Linux. This machine can preview, measure and read studies."
        )
    if found := gpus():
        yield Finding("ok", f"GPU: {', '.join(found)}.")
    else:
        yield Finding("warning", "GPU: none. Optimization levels 1 and 2 run on the CPU, slowly.")
    memory, disk = psutil.virtual_memory().total / _GB, shutil.disk_usage(".").free / _GB
    yield Finding(
        "ok" if memory >= 15 else "warning", f"RAM: {memory:.0f} GB. Hailo asks for 16 and advises 32."
    )
    yield Finding("ok" if disk >= 25 else "warning", f"Disk: {disk:.0f} GB free here. A night may use 25.")


def _sandbox(flags: Mapping[str, Any]) -> Finding:
    always = "Sandbox: time and memory limits on the whole process tree."
    if reason := why_no_isolation():
        return Finding(
            "error" if flags.get("isolate") else "ok", f"{always} --isolate is not available: {reason}."
        )
    return Finding("ok", f"{always} --isolate adds file and network isolation.")


def _arch(flags: Mapping[str, Any]) -> str | None:
    try:
        return values.arch(flags["arch"]) if flags.get("arch") else None
    except ValueError as error:
        raise AutotuneError(f"--arch: {error}") from None


def _device(host: str | None, arch: str | None, dfc: Dfc | None) -> Finding:
    if not host:
        return Finding("note", "Device: none named. --device local or --device USER@HOST checks one.")
    try:
        meter = connect(
            Device.model_validate({"host": host}), arch, dfc.version if dfc else None, threading.Event()
        )
    except AutotuneError as error:
        return Finding("error", str(error))
    return Finding("ok", f"Device {meter.host}: {meter.arch}, HailoRT {meter.runtime}.")
