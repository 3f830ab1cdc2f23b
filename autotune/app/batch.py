"""Starting and resuming a batch of studies that share the time. Most batches have one member."""

import os
import re
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from optuna.samplers import BaseSampler

from autotune import values
from autotune.app import studies
from autotune.app.listener import Listener, stopping_on_signals
from autotune.app.session import STOPPED, Session
from autotune.app.studies import Ready, member_names, new_batch_folder, new_study_path
from autotune.builder.config.flags import Flags, Options, user_path
from autotune.builder.stages.cache import StageCache
from autotune.builder.stages.stage import STAGE_KINDS
from autotune.errors import AutotuneError
from autotune.files import unused, write_text
from autotune.findings import Finding
from autotune.hailo.device.meter import Meter
from autotune.output.report.html import write_batch_report, write_report
from autotune.output.text import comparison
from autotune.search.budget import Turn, Turns
from autotune.search.results.comparison import read_comparisons, rival_groups, without_default_minimum
from autotune.search.study import reader
from autotune.search.study.reader import RESULTS, Study
from autotune.search.study.spec import StopReason, StudySpec
from autotune.search.study.store import opened

_FOR_ANY_CHIP = [f"{name}-*" for name, kind in STAGE_KINDS.items() if not kind.needs_dfc]
_WAITING = StopReason(code="interrupted", message="It waits for its turn in the batch.", is_waiting=True)


@dataclass
class BatchMember:
    source: Path
    study: Study | None = None
    meter: Meter | None = None
    error: AutotuneError | None = None  # why it could not start
    arch: str | None = None  # where a batch has several

    def __str__(self) -> str:
        return f"{self.source} for {self.arch}" if self.arch else str(self.source)


@dataclass
class Batch:
    listener: Listener
    members: list[BatchMember] = field(default_factory=list)
    folder: Path | None = None  # of several members
    _sampler: BaseSampler | None = None

    @property
    def is_one_study(self) -> bool:
        return len(self.members) == 1 and not self.folder

    @property
    def studies(self) -> list[Study]:
        return [member.study for member in self.members if member.study]

    def start(self, sources: Sequence[Path], options: Options) -> None:
        sources, chips = _sources_and_chips(sources, options.flags)
        given, stamp = user_path(options.study) if options.study else None, time.strftime("%Y%m%d-%H%M%S")
        each_chip: Sequence[str | None] = chips if len(chips) > 1 else [None]
        self.members = [BatchMember(source, arch=arch) for source in sources for arch in each_chip]
        names = member_names(sources)
        if len(self.members) > 1:
            self.folder = new_batch_folder(given or unused(RESULTS / f"batch-{stamp}"))
        elif given:
            given = new_study_path(given)

        def create(member: BatchMember, locks: ExitStack) -> Ready:
            def target(spec: StudySpec) -> Path:
                if self.folder:
                    name = "-".join(filter(None, [names[member.source], member.arch]))
                    return unused(self.folder / name) / reader.DEFAULT_FILE
                name = re.sub(r"[^\w.+-]", "_", f"{spec.name[:80]}-{spec.arch}")
                return given or unused(RESULTS / f"{name}-{stamp}") / reader.DEFAULT_FILE

            flags = replace(options.flags, arch=member.arch or options.flags.arch)
            return studies.create(
                member.source,
                replace(options, flags=flags),
                (self.folder or given or RESULTS / stamp).parent,
                target,
                locks,
                self.listener.notify,
                in_batch=not self.is_one_study,
                among_others=len(sources) > 1,
            )

        self._run(options, create, after_each=self._note_left_out)

    def _note_left_out(self) -> None:
        """Members still to be prepared count too, since the run may be killed before their turn."""
        if self.folder and self.folder.is_dir():
            if left_out := [str(member) for member in self.members if member.study is None]:
                write_text(self.folder / reader.LEFT_OUT_FILE, ", ".join(left_out))
            else:
                (self.folder / reader.LEFT_OUT_FILE).unlink(missing_ok=True)

    def resume(self, paths: Sequence[Path], options: Options) -> None:
        paths = [user_path(path) for path in paths]
        named = [study for path in paths for study in reader.studies_in(path) or [reader.study_path(path)]]
        self.members = [BatchMember(each) for each in {os.path.realpath(s): s for s in named}.values()]
        if len(paths) == 1 and reader.studies_in(paths[0]):
            self.folder = paths[0]
        for members in filter(None, map(reader.never_started, paths)):
            self._warn(comparison.never_started(members))

        def reopen(member: BatchMember, locks: ExitStack) -> Ready:
            return studies.reopen(
                member.source, options, locks, self.listener.notify, in_batch=not self.is_one_study
            )

        self._run(options, reopen)

    def _run(
        self,
        options: Options,
        make_ready: Callable[[BatchMember, ExitStack], Ready],
        after_each: Callable[[], None] = lambda: None,
    ) -> None:
        self._sampler = options.sampler if isinstance(options.sampler, BaseSampler) else None
        said = set[Finding]()
        with ExitStack() as locks, stopping_on_signals(self.listener):
            for member in self.members:
                try:
                    ready = make_ready(member, locks)
                except Exception as error:
                    if len(self.members) == 1:
                        raise
                    member.error = _as_fault(error)
                    self._warn(f"{member} is left out: {member.error}")
                    continue
                member.study, member.meter = ready.study, ready.meter
                after_each()
                news = [each for each in ready.findings if each not in said]
                if news and len(self.members) > 1:
                    self.listener.notify(Finding("note", f"{member}:"))
                for finding in news:
                    self.listener.notify(finding)
                said.update(news)
            self._lift_default_minimums()
            self.listener.searching.set()
            self._share_the_time()
            if self.folder and self.studies:
                self._write(partial(_write_comparison, self.folder))

    def _warn(self, message: str) -> None:
        self.listener.notify(Finding("warning", message))

    def _lift_default_minimums(self) -> None:
        """A search must not skip the variants that the comparison would accept."""
        rivals = [study for group in rival_groups(self.studies) if len(group) > 1 for study in group]
        goals = [
            (each, without_default_minimum(each.spec.goal, each.spec.default_minimum)) for each in rivals
        ]
        if lifted := [(study, goal) for study, goal in goals if goal != study.spec.goal]:
            self.listener.notify(Finding("note", comparison.NO_DEFAULT_MINIMUM))
        for study, goal in lifted:
            study.spec = study.spec.model_copy(update={"goal": goal})
            with opened(study) as store:
                store.save_spec()

    def _share_the_time(self) -> None:
        members = {member.study.path: member for member in self.members if member.study}
        out_of_time: dict[Path, StopReason] = {}
        for study in self.studies:
            if study.stop_reason is None and not self.is_one_study:  # it must not look as if it had crashed
                _hold(study, _WAITING)
        for turn in Turns(self.studies):
            if self.listener.stop.is_set():
                break
            study = turn.study
            self._search(turn, members[study.path].meter)
            turn.ended_on = study.stop_reason
            if study.stop_reason and study.stop_reason.code == "time" and not self.is_one_study:
                out_of_time[study.path] = study.stop_reason
                _hold(study, _WAITING)
        for study in self.studies:
            if study.stop_reason is None or study.stop_reason.is_waiting:
                is_stopped = self.listener.stop.is_set()
                _save_stop_reason(study, STOPPED if is_stopped else out_of_time.get(study.path, STOPPED))
            if study.path in out_of_time:
                self._write(partial(write_report, study))

    def _search(self, turn: Turn, meter: Meter | None) -> None:
        study = turn.study
        if not self.is_one_study:
            self.listener.notify(Finding("note", f"Searching {study.path}"))
        try:
            for other in self.studies:
                if other is not study and other.spec.model.sha256 == study.spec.model.sha256:
                    StageCache(study.files).adopt(other.files, _FOR_ANY_CHIP)
            with opened(study) as store:
                study.stop_reason = Session(store, self.listener, meter, turn, self._sampler).run()
        except Exception as error:
            _save_stop_reason(study, StopReason(code="fault", message=str(_as_fault(error))))
            if self.is_one_study and not isinstance(error, AutotuneError | OSError):
                raise
        if self.is_one_study or not (study.stop_reason and study.stop_reason.code == "time"):
            self._write(partial(write_report, study))

    def _write(self, report: Callable[[], object]) -> None:
        try:
            report()
        except Exception as error:  # the results matter more than their picture
            self._warn(f"The report could not be written: {_as_fault(error)}")


def _sources_and_chips(sources: Sequence[Path], flags: Flags) -> tuple[list[Path], list[str]]:
    """The shell splits `--arch hailo8, hailo8l`, so the second chip arrives among the models."""
    chips, files = flags.chips(), []
    for source in map(user_path, sources):
        with suppress(ValueError):
            if chips and not os.path.lexists(source):
                chips += values.archs(source)
                continue
        files.append(source)
    if not files:
        raise AutotuneError("Name at least one model or search file.")
    return files, list(dict.fromkeys(chips))


def _write_comparison(folder: Path) -> None:
    write_batch_report(folder, read_comparisons(folder))


def _hold(study: Study, why: StopReason) -> None:
    ruled_out = study.stop_reason.ruled_out if study.stop_reason else []
    _save_stop_reason(study, why.model_copy(update={"ruled_out": ruled_out}))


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
