"""Whether this machine can start or carry on a study: its compiler, sandbox, device and inputs."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from autotune.compilers.dfc.installation import Dfc, find_dfc, gpus
from autotune.device.faults import DeviceError
from autotune.device.meter import Meter, connect
from autotune.errors import AutotuneError
from autotune.files import file_hash
from autotune.findings import Finding
from autotune.preflight.resolve import fingerprint
from autotune.sandbox.isolation import why_no_isolation
from autotune.study.reader import Study
from autotune.study.spec import StudySpec
from autotune.study.state import RunSettings


def compiler_for(arch: str, python: str | None, findings: list[Finding]) -> Dfc:
    dfc = find_dfc(python)
    dfc.require_arch(arch)
    findings.append(Finding("ok", f"DFC {dfc.version} ({dfc.python}) builds for {arch}."))
    if dfc.sees_gpu is False and gpus():
        slow = "The DFC cannot use this machine's GPU, so levels 1 and 2 will run slowly on the CPU."
        findings.append(Finding("warning", f"{slow} Install the CUDA and cuDNN releases that it needs."))
    if not dfc.is_known:
        findings.append(
            Finding(
                "warning",
                f"autotune is written for DFC 3.27 to 5.x. Run `autotune check` to test {dfc.version}.",
            )
        )
    return dfc


def same_compiler(study: Study, python: str | None) -> Dfc:
    """A study that has moved to another machine looks for its compiler afresh."""
    remembered = study.settings.dfc_python
    dfc = find_dfc(python or (remembered if remembered and Path(remembered).exists() else None))
    if dfc.version != study.spec.compiler_version:
        raise AutotuneError(
            "The compiler version has changed: this study was built with DFC "
            f"{study.spec.compiler_version}, and {dfc.python} has "
            f"{dfc.version}. Their results must not be mixed. Pass --dfc-python for the old version, or "
            "start a new study."
        )
    return dfc


def require_sandbox(spec: StudySpec, settings: RunSettings) -> None:
    if settings.limits.isolate and spec.compiler == "dfc" and (reason := why_no_isolation()):
        raise AutotuneError(f"Isolation is on, but {reason}. Mend that, or pass --no-isolate.")


def device_for(
    spec: StudySpec, settings: RunSettings, findings: list[Finding], *, must_answer: bool
) -> Meter | None:
    """A device that is only busy, or that a resumed search has lost, is tried again during the search."""
    if spec.compiler == "preview":
        findings.append(
            Finding("note", "This is a preview: no HEF is built or measured, and FPS is a rough estimate.")
        )
        return None
    if not settings.device.host:
        if spec.goal.max_latency_ms:
            findings.append(
                Finding(
                    "warning", "max_latency_ms needs a device: no trial meets the goal until it is measured."
                )
            )
        return None
    try:
        meter = connect(settings.device, spec.arch, spec.compiler_version, threading.Event())
    except DeviceError as error:
        if error.fault.blame != "passing" or (must_answer and error.fault.name != "device_busy"):
            raise
        findings.append(
            Finding("warning", f"{error} The search goes on, and measures when the device is back.")
        )
        return None
    findings.append(Finding("ok", f"Device {meter.host}: {meter.arch}, HailoRT {meter.runtime}."))
    return meter


def check_inputs(study: Study) -> Iterator[Finding]:
    """The study's own copies must be whole. Their originals may have changed, which the user should know."""
    spec = study.spec
    sources = {
        "model": spec.model,
        "calibration data": spec.data,
        **{f"{size} export": source for size, source in spec.exports.items()},
    }
    for what, source in (sources | ({"script": spec.script_file} if spec.script_file else {})).items():
        copy = study.files / "inputs" / source.name
        if not copy.is_file() or file_hash(copy) != source.sha256:
            raise AutotuneError(
                f"The study's copy of the {what}, {copy}, is missing or has changed. Copy "
                f"{study.files.name} whole along with {study.path.name}, or start a new study."
            )
        with suppress(AutotuneError, OSError):
            if fingerprint(Path(source.origin)) != source.fingerprint:
                yield Finding(
                    "warning",
                    f"The {what} {source.origin} has changed since this study began. The study keeps to "
                    "its own copy; start a new study to use the new one.",
                )
