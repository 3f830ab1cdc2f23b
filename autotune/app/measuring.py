"""Measuring the HEFs of a study that is not searching."""

from pathlib import Path

from autotune.app.listener import Listener, stopping_on_signals
from autotune.builder.compilers.registry import COMPILERS
from autotune.builder.config.flags import Flags
from autotune.errors import AutotuneError
from autotune.findings import Finding
from autotune.hailo.device.faults import NAME_THE_DEVICE
from autotune.output.export.trial import export_plain
from autotune.output.report.html import write_batch_report, write_report
from autotune.preflight import readiness
from autotune.preflight.readiness import allow_stated, require_study
from autotune.search.budget import changed_settings
from autotune.search.device_agenda import DeviceAgenda
from autotune.search.loop import SearchLoop
from autotune.search.results.comparison import Comparison, read_comparisons
from autotune.search.study.reader import Study, locked, read_study, studies_in
from autotune.search.study.store import opened


def measure_batch(
    folder: Path, flags: Flags, listener: Listener, *, trust: bool
) -> tuple[list[Comparison], bool]:
    """Measure the studies whose chip the device is. Also returns whether all of those could be measured."""
    notes, errors, measured = list[str](), list[str](), 0
    for study in map(read_study, studies_in(folder)):
        device, arch = changed_settings(study.settings, flags).device, study.spec.arch
        if listener.stop.is_set() or not any(result.hef for result in study.trials.values()):
            continue
        if not device.host:
            notes.append(f"No device is named for {arch}.")
        elif found := readiness.other_chip(study.spec, device):
            notes.append(f"Device {device.host} has a {found}, so it measures nothing for {arch}.")
        else:
            listener.notify(Finding("note", f"Measuring {study.path}"))
            try:
                measure(study.path, flags, listener, trust=trust)
                measured += 1
            except AutotuneError as error:
                errors.append(f"{study.path}: {error}")
    notes = list(dict.fromkeys(notes))
    if not (measured or listener.stop.is_set()):
        fix = "Name a device with one of the batch's chips, with --device." if notes else "It has no HEF."
        raise AutotuneError("\n".join([f"Nothing in {folder} was measured.", *notes, *(errors or [fix])]))
    for finding in [
        *(Finding("note", each) for each in notes),
        *(Finding("warning", each) for each in errors),
    ]:
        listener.notify(finding)
    write_batch_report(folder, comparisons := read_comparisons(folder))
    return comparisons, not errors


def measure(path: Path, flags: Flags, listener: Listener, *, trust: bool) -> Study:
    study = read_study(path)
    if not COMPILERS[study.spec.compiler].makes_hef:
        raise AutotuneError(f"{study.path} is a preview, so it has no HEF to measure. Search with the DFC.")
    with locked(study.path), stopping_on_signals(listener):
        study = read_study(path)
        study.settings = changed_settings(study.settings, flags)
        if not study.settings.device.host:
            raise AutotuneError(NAME_THE_DEVICE)
        allow_stated(None, flags.device_python)
        require_study(study, [study.settings.device.python], trust=trust)
        hefs = [study.files / result.hef for result in study.trials.values() if result.hef]
        if not any(hef.is_file() for hef in hefs):
            raise AutotuneError(
                f"The HEFs are missing. Copy {study.files.name} along with {study.path.name}."
                if hefs
                else f"{study.path} has no HEF to measure."
            )
        meter = readiness.device_for(study.spec, study.settings, must_answer=True)[0]
        listener.searching.set()
        device, before = study.settings.device, len(study.measurements)
        checks = dict(study.chip_checks), dict(study.profiles)
        listener.notify(Finding("note", f"Measuring on {device.host} at batch size {device.batch_size}."))
        with opened(study) as store:
            agenda = DeviceAgenda(store, listener.notify, export_plain, meter)
            SearchLoop(None, agenda, stop=listener.stop).run()
            # A device or batch size that gave no value must not become the next resume's.
            if any(measurement.fps for measurement in study.measurements[before:]) or checks != (
                study.chip_checks,
                study.profiles,
            ):
                store.save_settings()
        if agenda.fault:
            raise agenda.fault
    write_report(study)
    return study
