"""Starting and resuming a batch of studies that share the time. Most batches have one member."""

from __future__ import annotations

import itertools
import os
import re
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

from optuna.samplers import BaseSampler

from autotune.api import studies
from autotune.api.options import ResumeOptions, RunOptions, user_path
from autotune.api.signals import stopping_on_signals
from autotune.api.study_paths import RESULTS, new_batch_folder, new_study_path, unused
from autotune.device.meter import Meter
from autotune.errors import AutotuneError
from autotune.files import write_text
from autotune.findings import Finding
from autotune.report.html import write_report
from autotune.search.budget import fair_share
from autotune.search.session import STOPPED, Listener, Session
from autotune.study.paths import DEFAULT_FILE, studies_in, study_path
from autotune.study.reader import Study
from autotune.study.spec import StudySpec
from autotune.study.state import StopReason
from autotune.study.store import opened

_LEFT_OUT = "left-out.txt"  # in a batch's folder
_LEAST_WORTH_PASSING_ON = 1.0  # seconds


@dataclass
class BatchMember:
    source: Path
    study: Study | None = None
    meter: Meter | None = None
    error: AutotuneError | None = None  # why it could not start


@dataclass
class Batch:
    listener: Listener
    members: list[BatchMember] = field(default_factory=list)
    folder: Path | None = None  # of several members
    _sampler: BaseSampler | None = None

    def start(self, sources: Sequence[Path], options: RunOptions) -> None:
        given, stamp = user_path(options.study) if options.study else None, time.strftime("%Y%m%d-%H%M%S")
        if len(sources) > 1:
            self.folder = new_batch_folder(given or unused(RESULTS / f"batch-{stamp}"))
        elif given:
            given = new_study_path(given)

        def create(source: Path, locks: ExitStack) -> studies.Ready:
            def target(spec: StudySpec) -> Path:
                if self.folder:
                    return unused(self.folder / source.stem) / DEFAULT_FILE
                name = re.sub(r"[^\w.+-]", "_", f"{spec.name[:80]}-{spec.arch}")
                return given or unused(RESULTS / f"{name}-{stamp}") / DEFAULT_FILE

            return studies.create(
                source, options, (self.folder or given or RESULTS / stamp).parent, target, locks
            )

        self._run(sources, options, create, when_ready=self._note_left_out)

    def _note_left_out(self) -> None:
        left_out = [str(member.source) for member in self.members if member.error]
        if left_out and self.folder and self.folder.is_dir():
            write_text(self.folder / _LEFT_OUT, ", ".join(left_out))

    def resume(self, paths: Sequence[Path], options: ResumeOptions) -> None:
        paths = [user_path(path) for path in paths]
        named = [study for path in paths for study in studies_in(path) or [study_path(path)]]
        found = list({os.path.realpath(study): study for study in named}.values())
        if len(paths) == 1 and len(found) > 1:
            self.folder = paths[0]
        for note in (path / _LEFT_OUT for path in paths if os.path.isfile(path / _LEFT_OUT)):
            self._warn(f"These never started, and need `autotune run`: {note.read_text()}")
        self._run(found, options, lambda source, locks: studies.reopen(source, options, locks))

    def _run(
        self,
        sources: Sequence[Path],
        options: ResumeOptions,
        make_ready: Callable[[Path, ExitStack], studies.Ready],
        when_ready: Callable[[], None] = lambda: None,
    ) -> None:
        self.members = [BatchMember(source) for source in sources]
        self._sampler = options.sampler if isinstance(options.sampler, BaseSampler) else None
        with ExitStack() as locks, stopping_on_signals(self.listener):
            for member in self.members:
                try:
                    ready = make_ready(member.source, locks)
                except Exception as error:
                    if len(sources) == 1:
                        raise
                    member.error = _as_fault(error)
                    self._warn(f"{member.source} is left out: {member.error}")
                    continue
                member.study, member.meter = ready.study, ready.meter
                for finding in ready.findings:
                    self.listener.notify(finding)
            when_ready()
            self.listener.searching.set()
            self._share_the_time()

    def _warn(self, message: str) -> None:
        self.listener.notify(Finding("warning", message))

    def _share_the_time(self) -> None:
        """Search each study for its share. Further rounds pass unused time to those that ran out of it."""
        ready = [(member.study, member.meter) for member in self.members if member.study]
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
        in_batch = len(self.members) > 1
        if in_batch:
            self.listener.notify(Finding("note", f"Searching {study.path}"))
        try:
            with opened(study) as store:
                study.stop_reason = Session(store, self.listener, meter, seconds, self._sampler).run()
        except Exception as error:
            _save_stop_reason(study, StopReason(code="fault", message=str(_as_fault(error))))
            if not (in_batch or isinstance(error, AutotuneError | OSError)):
                raise
        try:
            write_report(study)
        except Exception as error:  # the results matter more than their picture
            self._warn(f"The report could not be written: {_as_fault(error)}")


def _reason(study: Study) -> str | None:
    return study.stop_reason.code if study.stop_reason else None


def _note_the_stop(study: Study) -> None:
    """A member whose turn never came must not look as if it had crashed."""
    if study.stop_reason is None:
        _save_stop_reason(study, STOPPED)


def _save_stop_reason(study: Study, stop_reason: StopReason) -> None:
    study.stop_reason = stop_reason
    with suppress(AutotuneError, OSError), opened(study) as store:
        store.save_stop_reason(stop_reason)


def _as_fault(error: Exception) -> AutotuneError:
    if isinstance(error, AutotuneError):
        return error
    if isinstance(error, OSError):
        return AutotuneError(f"{error}. Check the path, its permissions and the free space.")
    return AutotuneError(f"This is a bug in autotune.\n{''.join(traceback.format_exception(error)).strip()}")
