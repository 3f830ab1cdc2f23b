"""Starting, resuming and measuring studies: one, or a batch that shares a night."""

from __future__ import annotations

import itertools
import os
import re
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from autotune.api.signals import stopping_on_signals
from autotune.api.study_paths import move_inputs, new_batch_folder, new_study_path, unused
from autotune.config.loader import load_search
from autotune.device.meter import Meter
from autotune.errors import AutotuneError
from autotune.files import write_text
from autotune.findings import Finding
from autotune.measurement.scheduler import MeasurementScheduler
from autotune.preflight import readiness
from autotune.preflight.check import describe_space
from autotune.preflight.resolve import resolve
from autotune.report.html import write_report
from autotune.search.budget import changed_settings, fair_share, new_settings
from autotune.search.session import DEVICE_PATIENCE, STOPPED, Listener, Session, require_scheduler
from autotune.stages.cache import StageCache
from autotune.study.lock import locked
from autotune.study.reader import DEFAULT_FILE, Study, read_study, studies_in, study_path
from autotune.study.spec import StudySpec
from autotune.study.state import StopReason
from autotune.study.store import create_study, opened

RESULTS = Path("results")
_LEFT_OUT = "left-out.txt"  # in a batch's folder
_LEAST_WORTH_PASSING_ON = 1.0  # seconds
Flags = Mapping[str, Any]


@dataclass
class Search:
    """One member of a night."""

    source: Path
    study: Study | None = None
    meter: Meter | None = None
    error: AutotuneError | None = None  # why it could not start


@dataclass
class Night:
    listener: Listener
    searches: list[Search] = field(default_factory=list)
    folder: Path | None = None  # of a batch

    def start(self, sources: Sequence[Path], flags: Flags) -> None:
        given = Path(os.path.expanduser(flags["study"])) if flags.get("study") else None
        stamp = time.strftime("%Y%m%d-%H%M%S")
        if len(sources) > 1:
            self.folder = new_batch_folder(given or unused(RESULTS / f"batch-{stamp}"))
        elif given:
            given = new_study_path(given)

        def target(source: Path, spec: StudySpec) -> Path:
            if self.folder:
                return unused(self.folder / source.stem) / DEFAULT_FILE
            name = re.sub(r"[^\w.+-]", "_", f"{spec.name[:80]}-{spec.arch}")
            return given or unused(RESULTS / f"{name}-{stamp}") / DEFAULT_FILE

        def create(search: Search, locks: ExitStack) -> None:
            self._create(search, flags, target, locks)

        self._run(sources, create, when_ready=self._note_left_out)

    def _note_left_out(self) -> None:
        left_out = [str(search.source) for search in self.searches if search.error]
        if left_out and self.folder and self.folder.is_dir():
            write_text(self.folder / _LEFT_OUT, ", ".join(left_out))

    def resume(self, paths: Sequence[Path], flags: Flags) -> None:
        paths = [Path(os.path.expanduser(path)) for path in paths]
        named = [study for path in paths for study in studies_in(path) or [study_path(path)]]
        found = list({os.path.realpath(study): study for study in named}.values())
        if len(paths) == 1 and len(found) > 1:
            self.folder = paths[0]
        for note in (path / _LEFT_OUT for path in paths if os.path.isfile(path / _LEFT_OUT)):
            self.listener.notify(f"Warning: these never started, and need `autotune run`: {note.read_text()}")
        self._run(found, lambda search, locks: self._reopen(search, flags, locks))

    def _run(
        self,
        sources: Sequence[Path],
        make_ready: Callable[[Search, ExitStack], None],
        when_ready: Callable[[], None] = lambda: None,
    ) -> None:
        self.searches = [Search(source) for source in sources]
        with ExitStack() as locks, stopping_on_signals(self.listener):
            for search in self.searches:
                try:
                    make_ready(search, locks)
                except Exception as error:
                    if len(sources) == 1:
                        raise
                    search.study, search.error = None, _as_fault(error)
                    self.listener.notify(f"{search.source} is left out: {search.error}")
            when_ready()
            self.listener.searching.set()
            self._share_the_night()

    def _tell(self, findings: Sequence[Finding]) -> None:
        for finding in findings:
            prefix = "Warning: " if finding.severity == "warning" else ""
            self.listener.notify(prefix + finding.message)

    def _create(
        self, search: Search, flags: Flags, target: Callable[[Path, StudySpec], Path], locks: ExitStack
    ) -> None:
        file, origin = load_search(search.source, flags)
        settings, seed = new_settings(file, flags), flags.get("seed") or 0
        if not isinstance(seed, int) or seed < 0:
            raise AutotuneError(f"--seed must be a whole number, 0 or more, not {seed}.")
        reused = _studies_to_reuse(flags.get("reuse"))
        with tempfile.TemporaryDirectory(prefix="autotune-") as scratch:
            draft = resolve(file, origin, Path(scratch), preview=bool(flags.get("preview")), seed=seed)
            spec, findings = draft.spec, draft.findings
            if spec.compiler == "dfc":
                dfc = readiness.compiler_for(spec.arch, flags.get("dfc_python"), findings)
                spec = spec.model_copy(update={"compiler_version": dfc.version})
                settings.dfc_python = dfc.python
            readiness.require_sandbox(spec, settings)
            require_scheduler(settings)
            search.meter = readiness.device_for(spec, settings, findings, must_answer=True)
            study = Study(target(search.source, spec), spec, settings)
            locks.enter_context(locked(study.path))
            new_study_path(study.path)  # again, now that no other run can take it
            move_inputs(Path(scratch), study.files / "inputs")
        for other in reused:
            count = StageCache(study.files).adopt(other.files)
            findings.append(Finding("note", f"Reusing {count} stages of {other.path}."))
        create_study(study)
        search.study = study
        self._tell([*findings, describe_space(spec), Finding("note", f"The study is {study.path}")])

    def _reopen(self, search: Search, flags: Flags, locks: ExitStack) -> None:
        locks.enter_context(locked(read_study(search.source).path))
        study = read_study(search.source)  # again, now that nothing else can write
        study.settings = changed_settings(study.settings, flags)
        findings = list(readiness.check_inputs(study))
        if study.spec.compiler == "dfc":
            study.settings.dfc_python = readiness.same_compiler(study, flags.get("dfc_python")).python
        readiness.require_sandbox(study.spec, study.settings)
        require_scheduler(study.settings)
        search.meter = readiness.device_for(study.spec, study.settings, findings, must_answer=False)
        StageCache(study.files).discard_unfinished()  # which may be what fills the disk
        with opened(study) as store:
            store.save_settings()
        search.study = study
        self._tell(findings)

    def _share_the_night(self) -> None:
        """Further rounds pass unused time to the searches that ran out of it."""
        ready = [(search.study, search.meter) for search in self.searches if search.study]
        batch = [study.settings for study, _ in ready]
        # Those that had finished will likely return their share at once, so they go first.
        waiting = sorted(ready, key=lambda member: _reason(member[0]) not in ("space", "trials"))
        for round_number in itertools.count():
            for index, (study, meter) in enumerate(waiting):
                seconds = fair_share(study.settings, [other.settings for other, _ in waiting[index:]], batch)
                if self.listener.stop.is_set():
                    _note_the_stop(study)
                elif round_number == 0 or seconds >= _LEAST_WORTH_PASSING_ON:
                    self._search(study, meter, seconds)
            wanting = [(study, meter) for study, meter in waiting if _reason(study) == "time"]
            # A later round frees time only through a search that finishes in it.
            if len(ready) == 1 or (round_number > 0 and len(wanting) == len(waiting)):
                return
            waiting = wanting

    def _search(self, study: Study, meter: Meter | None, seconds: float) -> None:
        in_batch = len(self.searches) > 1
        if in_batch:
            self.listener.notify(f"Searching {study.path}")
        try:
            with opened(study) as store:
                study.ending = Session(store, self.listener, meter, seconds).run()
        except Exception as error:
            _record_ending(study, StopReason(reason="fault", message=str(_as_fault(error))))
            if not (in_batch or isinstance(error, AutotuneError | OSError)):
                raise
        try:
            write_report(study)
        except Exception as error:  # the results matter more than their picture
            self.listener.notify(f"Warning: the report could not be written: {_as_fault(error)}")


def _reason(study: Study) -> str | None:
    return study.ending.reason if study.ending else None


def _note_the_stop(study: Study) -> None:
    """A member whose turn never came must not look as if it had crashed."""
    if study.ending is None:
        _record_ending(study, STOPPED)


def _record_ending(study: Study, ending: StopReason) -> None:
    study.ending = ending
    with suppress(AutotuneError, OSError), opened(study) as store:
        store.save_ending(ending)


def _as_fault(error: Exception) -> AutotuneError:
    if isinstance(error, AutotuneError):
        return error
    if isinstance(error, OSError):
        return AutotuneError(f"{error}. Check the path, its permissions and the free space.")
    return AutotuneError(f"This is a bug in autotune.\n{''.join(traceback.format_exception(error)).strip()}")


def measure(path: Path, flags: Flags, listener: Listener) -> Study:
    study = read_study(path)
    if study.spec.compiler == "preview":
        raise AutotuneError(f"{study.path} is a preview, so it has no HEF to measure. Search with the DFC.")
    with locked(study.path), stopping_on_signals(listener):
        study = read_study(path)
        study.settings = changed_settings(study.settings, flags)
        if not study.settings.device.host:
            raise AutotuneError(
                "Name the device with --device: local, or an SSH destination such as pi@raspberrypi."
            )
        hefs = [study.files / record.hef for record in study.trials.values() if record.hef]
        if not any(hef.is_file() for hef in hefs):
            raise AutotuneError(
                f"The HEFs are missing. Copy {study.files.name} along with {study.path.name}."
                if hefs
                else f"{study.path} has no HEF to measure."
            )
        meter = readiness.device_for(study.spec, study.settings, [], must_answer=True)
        listener.searching.set()
        device, before = study.settings.device, len(study.measurements)
        listener.notify(f"Measuring on {device.host} at batch size {device.batch_size}.")
        with opened(study) as store:
            measurer = MeasurementScheduler(store, listener.notify, meter)
            fault = measurer.follow(listener.stop, listener.searching, DEVICE_PATIENCE)
            # A device or batch size that gave no figure must not become the next resume's.
            if any(measurement.fps for measurement in study.measurements[before:]):
                store.save_settings()
        if fault:
            raise fault
    write_report(study)
    return study


def _studies_to_reuse(given: str | os.PathLike[str] | None) -> list[Study]:
    if not given:
        return []
    path = Path(os.path.expanduser(given))
    return [read_study(study) for study in studies_in(path) or [path]]
