"""Whether this machine can, and may, start or continue a study."""

import math
import os
import shutil
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from autotune.builder.compilers.registry import COMPILERS
from autotune.builder.config.schema import Device
from autotune.builder.context import Installation
from autotune.builder.recipe import knobs
from autotune.builder.spec import BuildSpec
from autotune.data.sources import fingerprint
from autotune.errors import AutotuneError
from autotune.files import file_hash, is_remembered, remember
from autotune.findings import Finding
from autotune.hailo.alls import settings as script_settings
from autotune.hailo.alls.syntax import parse
from autotune.hailo.device.faults import DeviceError
from autotune.hailo.device.meter import Meter, connect
from autotune.hailo.device.remote_hef import find_python
from autotune.hailo.sandbox.site import Site
from autotune.preflight.resolve import Resolved
from autotune.search.study.reader import Study, studies_in
from autotune.search.study.recipes import bias_correction_samples
from autotune.search.study.spec import RunSettings, StudySpec
from autotune.values import is_same_chip

_USUAL_TRIALS = 45
_HAR_PER_MODEL = 6  # a quantized HAR holds the weights in several forms
_CACHE_PER_VALUE = 74  # bytes of bias correction's cache for each input value; the larger of two reports
_ALLOWED = "may run"


def same_compiler(study: Study, wanted: Site) -> Installation:
    spec = study.spec
    found = COMPILERS[spec.compiler].find(spec.arch, wanted)
    if found.version != spec.compiler_version:
        raise AutotuneError(
            f"The compiler version has changed: this study was built with DFC {spec.compiler_version}, and "
            f"{found.site} has {found.version}. Their results must not be mixed. Name the old version with "
            "--dfc or --dfc-python, or start a new study."
        )
    return found


def require_sandbox(settings: RunSettings) -> None:
    dfc = settings.dfc
    if dfc and dfc.address and settings.scheduler:
        raise AutotuneError(
            f"A Dask worker uses the DFC on its own machine, not {dfc}. Pass --scheduler none or --dfc local."
        )
    if settings.limits.isolate and dfc and not dfc.engine and (reason := dfc.hardware.no_isolation):
        where = f" at {dfc}" if dfc.address else ""
        raise AutotuneError(f"Isolation is on, but {reason}{where}. Fix that, or pass --no-isolate.")


def device_for(
    spec: StudySpec, settings: RunSettings, *, must_answer: bool
) -> tuple[Meter | None, list[Finding]]:
    """Connect to the device. One that is busy, or that a resumed search has lost, is tried again later."""
    if not COMPILERS[spec.compiler].makes_hef:
        return None, []
    if not settings.device.host:
        warning = "max_latency_ms needs a device: nothing meets the goal until it is measured."
        return None, [Finding("warning", warning)] if spec.goal.max_latency_ms else []
    try:
        meter = connect(settings.device, spec.arch, spec.compiler_version, threading.Event())
    except DeviceError as error:
        if error.fault.blame != "passing" or (must_answer and error.fault.name != "device_busy"):
            raise
        return None, [Finding("warning", f"{error} Measuring starts when the device is back.")]
    try:
        find_python(meter, threading.Event())
    except DeviceError as error:
        if error.fault.name == "broken_python":  # no HEF could be checked, and so none could win
            raise
    return meter, meter.findings()


def other_chip(spec: StudySpec, device: Device) -> str | None:
    """The device's chip, if the study is not for that one. Whoever uses a device reports its faults."""
    if device.host and COMPILERS[spec.compiler].makes_hef:
        with suppress(DeviceError):
            found = connect(device, None, None, threading.Event()).arch
            return None if is_same_chip(spec.arch, found) else found
    return None


def leave_other_chip(spec: StudySpec, settings: RunSettings, earlier: Device | None = None) -> list[Finding]:
    """In a batch, a device measures only its own chip's studies. The rest keep any earlier one."""
    if not (found := other_chip(spec, settings.device)):
        return []
    has = f"Device {settings.device.host} has a {found}"
    if earlier and earlier.host not in (None, settings.device.host):
        settings.device = earlier
        return [Finding("note", f"{has}, so {spec.arch} stays with {earlier.host}.")]
    settings.device = settings.device.model_copy(update={"host": None})
    return [Finding("note", f"{has}, so the FPS for {spec.arch} are the compiler's estimates.")]


def check_inputs(study: Study) -> Iterator[Finding]:
    """Require the study's own copies to be whole, and warn if their originals have changed."""
    spec = study.spec
    sources = {
        "model": spec.model,
        "calibration data": spec.data,
        "validation data": spec.validation,
        "script": spec.script_file,
        **{f"{size} export": source for size, source in spec.exports.items()},
    }
    for what, source in sources.items():
        if source is None:
            continue
        copy = study.files / "inputs" / source.name
        if not copy.is_file() or file_hash(copy) != source.sha256:
            raise AutotuneError(
                f"The study's copy of the {what}, {copy}, is missing or has changed. Copy "
                f"{study.files.name} whole along with {study.path.name}, or start a new study."
            )
        with suppress(AutotuneError, OSError):
            if (
                fingerprint(Path(source.origin), as_validation=source is spec.validation)
                != source.fingerprint
            ):
                yield Finding(
                    "warning",
                    f"The {what} {source.origin} has changed since this study began. The study keeps to "
                    "its own copy; start a new study to use the new one.",
                )


def disk_findings(resolved: Resolved, settings: RunSettings, inputs: Path) -> Iterator[Finding]:
    """`inputs` holds the study's copies, on the disk that the study will be on."""
    copies = sum(file.stat().st_size for file in inputs.iterdir())
    more = _bytes_of_stages(resolved, settings, (inputs / resolved.spec.model.name).stat().st_size)
    free = shutil.disk_usage(inputs).free
    size = f"Disk: this search needs about {max(0.1, (copies + more) / 2**30):.1f} GB"
    if more > free:
        fix = "Free some space, put --study on another disk, or lower limits.disk."
        yield Finding("warning", f"{size}, and only {(copies + free) / 2**30:.1f} GB are free. {fix}")
    else:
        yield Finding("ok", f"{size}, and {(copies + free) / 2**30:.0f} GB are free.")


def _bytes_of_stages(resolved: Resolved, settings: RunSettings, model: int) -> float:
    spec = resolved.spec
    shares = [spec.pixel_share(resolution) for resolution in spec.labels[knobs.RESOLUTION]]
    if not COMPILERS[spec.compiler].makes_hef:
        return model * len(shares)
    levels = spec.labels[knobs.OPTIMIZATION_LEVEL]
    trials = min(settings.budget.trials or _USUAL_TRIALS, spec.space_size)
    used = {
        script_settings.images_used(script_settings.with_level(parse(spec.script), level)) for level in levels
    }
    counts = {min(spec.calibration_count, max(count, 256)) for count in used}
    values = sum(math.prod(each.shape) for each in spec.inputs)
    sample = values * (1 if spec.inputs[0].normalized_on_chip else 4)
    kept = (
        sum(shares) * (model + sample * (sum(counts) + spec.held_out_count)) + trials * model * _HAR_PER_MODEL
    )
    # A running trial's files cannot be evicted. It optimizes first, and then emulates in float and quantized.
    passing = max(
        bias_correction_samples(spec) * values * _CACHE_PER_VALUE * ("1" in levels),
        8 * resolved.output_values * spec.held_out_count,
    )
    running = max(shares) * (sample * (max(counts) + spec.held_out_count) + passing)
    return min(kept, settings.limits.disk) + running * (settings.jobs or 1) + trials * model


def allow_stated(spec: BuildSpec | None, *programs: str | None) -> None:
    """Remember what this user has stated, so that it needs no --trust later."""
    if spec and spec.goal.score_command:
        remember(_ALLOWED, spec.goal.score_command, os.path.realpath(spec.score_folder))
    for program in programs:
        if program:
            remember(_ALLOWED, program)


def require_command(source: Path, command: str | None, folder: str | Path, *, trust: bool) -> None:
    """The same words mean another script in another folder, so the folder is part of what is allowed."""
    if command:
        folder = os.path.realpath(folder)
        _require(source, f"a score_command, to be run in {folder}", (command, folder), trust=trust)


def require_study(study: Study, programs: Iterable[str | None], *, trust: bool) -> None:
    """Check the study's command, and those of `programs` that came along with it."""
    require_command(study.path, study.spec.goal.score_command, study.spec.score_folder, trust=trust)
    home = Path(os.path.realpath(study.path)).parent
    if len(studies_in(home.parent)) > 1:  # a batch
        home = home.parent
    for program in programs:
        if program and _lies_in(home, program):
            _require(study.path, "a program that lies in its own folder", (program,), trust=trust)


def _lies_in(home: Path, program: str) -> bool:
    path = Path(os.path.expanduser(program))
    if not path.is_absolute():
        return "/" in program
    # A virtual environment's python is a link that leads out of it, and still runs its code.
    return any(Path(os.path.realpath(each)).is_relative_to(home) for each in (path, *path.parents))


def _require(source: Path, what: str, fact: tuple[str, ...], *, trust: bool) -> None:
    if trust:
        remember(_ALLOWED, *fact)
    elif not is_remembered(_ALLOWED, *fact):
        raise AutotuneError(
            f"{source} holds {what}. You have not stated it on this machine:\n  {fact[0]}\n"
            "Nothing was run. If you trust it, run the same command again with --trust."
        )


def allow_site(site: Site | None) -> None:
    if site:
        remember(_ALLOWED, *_words_of(site))


def is_allowed(site: Site) -> bool:
    return is_remembered(_ALLOWED, *_words_of(site))


def require_site(study: Study, site: Site, *, trust: bool) -> None:
    """A study from someone else must not make autotune log in anywhere, or start an image, unasked."""
    if site.address:
        _require(study.path, "a place where its compiler runs", _words_of(site), trust=trust)


def _words_of(site: Site) -> tuple[str]:
    return (" ".join(filter(None, [site.address, site.image, site.python])),)
