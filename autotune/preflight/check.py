"""The findings of `autotune check`, for a script, a search file or the machine."""

import platform
import shutil
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from autotune import values
from autotune.builder.builder import Builder
from autotune.builder.compilers.dfc.installation import DfcNotFound, FoundDfc, find_dfc, named_site
from autotune.builder.compilers.registry import DFC, chosen_compiler
from autotune.builder.config.flags import Flags, Options
from autotune.builder.config.loader import load_search, override
from autotune.builder.config.schema import Device, Limits
from autotune.builder.context import ChipPart, Compiler, Installation
from autotune.builder.stages.stage import EnvironmentFault, StageFailed
from autotune.errors import AutotuneError
from autotune.files import scratch_folder_here
from autotune.findings import Finding, Severity
from autotune.hailo.alls.checks import check_nms_file, check_script, is_nms_file
from autotune.hailo.alls.layer_names import references
from autotune.hailo.alls.syntax import parse, read_script_text
from autotune.hailo.device.faults import DeviceError
from autotune.hailo.device.meter import Meter, connect, link_finding
from autotune.hailo.device.remote_hef import find_python
from autotune.hailo.sandbox.beside import survey
from autotune.hailo.sandbox.site import Hardware, Site, borrowing
from autotune.preflight import readiness
from autotune.preflight.readiness import disk_findings
from autotune.preflight.resolve import Resolved, resolve
from autotune.preflight.self_test import head_findings, self_test
from autotune.preflight.space import script_knobs
from autotune.search.budget import new_settings
from autotune.search.study.recipes import recipe_for
from autotune.search.study.spec import RunSettings, StudySpec

_GB = 1 << 30
_TRIAL_MINUTES = (10, 25)  # of a small multi-context detector, in public logs


def describe_space(spec: StudySpec) -> Finding:
    choices = script_knobs.describe(spec.space)
    return Finding(
        "detail",
        f"The space has {spec.space_size:,} variant{'s' * (spec.space_size != 1)}"
        f"{': ' + choices if choices else ''}. Resolutions are height x width.",
    )


def check_file(path: Path, options: Options) -> Iterator[Finding]:
    try:
        if path.suffix.lower() == ".alls":
            findings = check_script(read_script_text(path), str(path), path.parent)
        elif is_nms_file(path):
            findings = check_nms_file(path)
        else:
            wanted = named_site(options.dfc, options.dfc_python)
            findings = list(_check_search(path, options.flags, chosen_compiler(options), wanted))
    except AutotuneError as error:
        findings = [Finding("error", str(error))]
    yield from findings
    if not any(finding.severity == "error" for finding in findings):
        yield Finding("ok", f"{path} passes.")


def _check_search(path: Path, flags: Flags, compiler: Compiler, wanted: Site) -> Iterator[Finding]:
    search, origin = load_search(path, flags)

    def find() -> Installation:
        try:
            return compiler.find(search.arch, wanted)
        except DfcNotFound as error:  # the search may be meant for another machine
            return Installation(
                "unknown", findings=[Finding("warning", str(error))], has_gpu=bool(survey.gpus())
            )

    with scratch_folder_here() as scratch:
        (scratch / "inputs").mkdir()
        resolved = resolve(search, origin, scratch / "inputs", compiler, find)
        spec, settings = resolved.spec, new_settings(search)
        on_disk = list(disk_findings(resolved, settings, scratch / "inputs"))
        of_layers = list(layer_findings(resolved, search.limits, scratch))
    settings.use(resolved.installation)
    yield from [*resolved.findings, describe_space(spec), *on_disk, *of_layers]
    if compiler.makes_hef:
        yield _trials_bought(spec, settings)
    readiness.require_sandbox(settings)
    if spec.heads and resolved.installation.site:
        head = next(iter(spec.heads.values()))
        yield from head_findings(resolved.installation, spec.arch, head, isolate=settings.limits.isolate)
    meter, of_device = readiness.device_for(spec, settings, must_answer=True)
    yield from [*of_device, *(_binding_and_link(meter)[1] if meter else ())]


def _trials_bought(spec: StudySpec, settings: RunSettings) -> Finding:
    minutes, (quick, slow) = settings.seconds_left() / 60, _TRIAL_MINUTES
    most = min(spec.space_size, settings.budget.trials or spec.space_size)
    counts = sorted({min(int(minutes / each), most) for each in (quick, slow)})
    return Finding(
        "note" if counts[-1] else "warning",
        f"There is time for about {' to '.join(map(str, counts))} trials, if each takes {quick} to "
        f"{slow} minutes as a small YOLO's do.",
    )


def check_machine(options: Options) -> Iterator[Finding]:
    """Check the DFC, the hardware, the sandbox and the device, and then build a tiny model."""
    flags = options.flags
    arch, findings, found, dfc = _arch(flags), list[Finding](), None, None
    try:
        if not options.preview:
            found = find_dfc(named_site(options.dfc, options.dfc_python), arch)
            chip = arch or ("hailo10h" if found.release >= (5,) else "hailo8l")
            dfc = found.for_arch(chip)
            findings += dfc.findings
    except AutotuneError as error:
        findings.append(Finding("error", str(error)))
    meter, of_device = _device(flags, arch, dfc)
    site = found.site if found else Site(hardware=Hardware(**survey.hardware()))
    sandbox = _sandbox(flags, site)
    findings += [*_hardware(site, found), sandbox, *of_device]
    yield from findings
    if dfc and sandbox.severity != "error":
        yield Finding("note", "Building a tiny model through every call that autotune makes...")
        report = Path("results", f"check-{time.strftime('%Y%m%d-%H%M%S')}.txt")
        yield from self_test(dfc, chip, findings, report, isolate=bool(flags.isolate), meter=meter)


def _hardware(site: Site, found: FoundDfc | None) -> Iterator[Finding]:
    """Of the place where the compiler runs."""
    if not found and (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        yield Finding("note", "The DFC needs x86-64 Linux. Use one with --dfc user@box.")
    if site.hardware.gpus:
        yield Finding("ok", f"GPU: {', '.join(site.hardware.gpus)}{', which the DFC sees' if found else ''}.")
    elif not (found and found.gpu_problem):
        fix = "An NVIDIA card needs its driver, so that `nvidia-smi` lists it."
        yield Finding("warning", f"GPU: none. Optimization levels 1 and 2 run on the CPU, slowly. {fix}")
    memory = site.hardware.memory / _GB
    yield Finding(
        "ok" if memory >= 15 else "warning", f"RAM: {memory:.0f} GB. Hailo asks for 16 and advises 32."
    )
    for place, free in {
        "here": shutil.disk_usage(".").free,
        f"at {site}": found.free_bytes if found else None,
    }.items():
        if free is not None:
            severity: Severity = "ok" if free >= 25 * _GB else "warning"
            yield Finding(severity, f"Disk: {free / _GB:.0f} GB free {place}. A search may use 25.")


def _sandbox(flags: Flags, site: Site) -> Finding:
    always = "Sandbox: time and memory limits on the whole process tree."
    if not site.engine and (reason := site.hardware.no_isolation):
        return Finding("error" if flags.isolate else "ok", f"{always} --isolate is not available: {reason}.")
    return Finding("ok", f"{always} --isolate adds file and network isolation.")


def _arch(flags: Flags) -> str | None:
    try:
        return values.arch(flags.arch) if flags.arch else None
    except ValueError as error:
        raise AutotuneError(f"--arch: {error}") from None


def _device(flags: Flags, arch: str | None, dfc: Installation | None) -> tuple[Meter | None, list[Finding]]:
    """The device, if it can return a HEF's answers, and what was found."""
    if not flags.device:
        return None, [Finding("note", "Device: none named. --device local or --device USER@HOST checks one.")]
    try:
        settings = override(Device(), "device", flags)
        meter = connect(settings, arch, dfc.version if dfc else None, threading.Event())
    except AutotuneError as error:
        return None, [Finding("error", str(error))]
    has_binding, findings = _binding_and_link(meter)
    return meter if has_binding else None, [*meter.findings(), *findings]


def _binding_and_link(meter: Meter) -> tuple[bool, list[Finding]]:
    findings, never = [], threading.Event()
    try:
        findings.append(link_finding(meter, never))
        python = find_python(meter, never)[0]
    except DeviceError as error:
        return False, [*findings, Finding("warning", str(error))]
    return True, [*findings, Finding("ok", f"Device {meter.host}: {python} has hailo_platform.")]


def layer_findings(resolved: Resolved, limits: Limits, files: Path) -> Iterator[Finding]:
    """Check the layer names of the user's script, if there is a DFC. `files` holds the study's inputs/."""
    spec, dfc = resolved.spec, resolved.installation
    if not spec.script_file or not any(references(parse(spec.script), spec.nms_config)):
        return
    if not dfc.site:
        yield Finding("note", "The script's layer names are not checked, since that needs the DFC.")
        return
    part = ChipPart(recipe=recipe_for(spec, spec.baseline), inputs=spec.chip_inputs)
    try:
        with borrowing(dfc.site):
            written = Builder(spec, files, limits, dfc=dfc.site).run(lambda job: DFC.write_script(job, part))
    except StageFailed as failed:
        if failed.failure.stage == "script":
            yield Finding("error", failed.failure.summary)
        else:
            yield Finding("warning", f"The script's layer names are not checked. {failed.failure.summary}")
    except EnvironmentFault as fault:
        yield Finding("warning", f"The script's layer names are not checked. {fault}")
    else:
        yield from (Finding("note", note) for note in written.notes)
        yield Finding("ok", "The script's layer names fit the parsed model.")
