"""Making a study ready to search: creating it where nothing is written over, or opening it again."""

import itertools
import os
import shlex
import shutil
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from optuna.samplers import BaseSampler

from autotune import values
from autotune.app.own_hef import with_rival
from autotune.app.session import SAMPLERS, require_scheduler
from autotune.builder.compilers.dfc.installation import named_site
from autotune.builder.compilers.registry import chosen_compiler
from autotune.builder.config.flags import Options, user_path
from autotune.builder.config.loader import is_model, load_search
from autotune.builder.stages.cache import StageCache
from autotune.errors import AutotuneError
from autotune.files import scratch_folder, sync
from autotune.findings import Finding, Notify
from autotune.hailo.device.meter import Meter
from autotune.hailo.sandbox.site import Site, free
from autotune.preflight import readiness
from autotune.preflight.check import describe_space
from autotune.preflight.earlier_search import Reused, read_reused, seeded
from autotune.preflight.readiness import allow_stated, disk_findings, require_study
from autotune.preflight.resolve import resolve
from autotune.search.budget import changed_settings, choose_machines, new_settings
from autotune.search.results.goal import goal_with
from autotune.search.study.outdated import mark_outdated
from autotune.search.study.reader import (
    DEFAULT_FILE,
    LEFT_OUT_FILE,
    Study,
    files_of,
    locked,
    read_study,
    studies_in,
)
from autotune.search.study.spec import RunSettings, StudySpec
from autotune.search.study.store import create_study, opened

_LONGEST_NAME = 80


@dataclass(frozen=True)
class Ready:
    study: Study
    meter: Meter | None
    findings: list[Finding]


def create(
    source: Path,
    options: Options,
    near: Path,
    target: Callable[[StudySpec], Path],
    locks: ExitStack,
    notify: Notify,
    *,
    in_batch: bool,
    among_others: bool,
) -> Ready:
    search, origin = load_search(source, options.flags)
    settings, compiler = _with_options(new_settings(search), options), chosen_compiler(options)
    if not isinstance(options.seed, int) or options.seed < 0:
        raise AutotuneError(f"--seed must be a whole number, 0 or more, not {options.seed}.")
    reused = read_reused(user_path(options.reuse)) if options.reuse else Reused()
    with scratch_folder(near) as scratch:
        resolved = resolve(
            search,
            origin,
            scratch,
            compiler,
            lambda: compiler.find(search.arch, named_site(options.dfc, options.dfc_python)),
            seed=options.seed,
            among_others=among_others,
        )
        spec, of_earlier = seeded(resolved.spec, reused, scratch)
        spec = spec.model_copy(update={"is_one_of_several": among_others and is_model(source)})
        if options.against:
            spec = with_rival(spec, user_path(options.against), settings.device, scratch)
        settings.use(resolved.installation)
        of_chip = readiness.leave_other_chip(spec, settings) if in_batch else []
        meter, findings = _check_machines(spec, settings, notify, must_answer=True)
        on_disk = [each for each in disk_findings(resolved, settings, scratch) if each.severity == "warning"]
        study = Study(target(spec), spec, settings)
        locks.enter_context(locked(study.path))
        new_study_path(study.path)  # again, now that no other run can take it
        move_inputs(scratch, study.files / "inputs")
    for other in reused.studies:
        count = StageCache(study.files).adopt(other.files)
        findings.append(Finding("note", f"Reusing {count} stages of {other.path}."))
    create_study(study)
    allow_stated(spec, settings.device.python)
    readiness.allow_site(settings.dfc)
    where = Finding("note", f"The study is {study.path}")
    return Ready(
        study,
        meter,
        [*resolved.findings, *findings, *of_earlier, *on_disk, describe_space(spec), where, *of_chip],
    )


def reopen(source: Path, options: Options, locks: ExitStack, notify: Notify, *, in_batch: bool) -> Ready:
    locks.enter_context(locked(read_study(source).path))
    study = read_study(source)  # again, now that nothing else can write
    earlier = study.settings.device
    study.settings = _with_options(changed_settings(study.settings, options.flags), options)
    allow_stated(None, options.flags.device_python)
    stored = study.settings.dfc
    if stored and options.dfc and not readiness.is_allowed(stored):
        stored = Site(store=stored.store)  # of a study from someone else, only what the user states counts
    wanted = named_site(options.dfc, options.dfc_python, stored)
    stored_python = None if options.dfc_python or wanted.address else wanted.python
    require_study(study, [stored_python, study.settings.device.python], trust=options.trust)
    if stored and not options.dfc:
        readiness.require_site(study, stored, trust=options.trust)
    goal, default = goal_with(study.spec, options.flags)
    study.spec = study.spec.model_copy(update={"goal": goal, "default_minimum": default})
    of_inputs = list(readiness.check_inputs(study))
    study.settings.use(readiness.same_compiler(study, wanted))
    readiness.allow_site(study.settings.dfc)
    if study.settings.dfc and study.settings.dfc.engine:
        free(study.settings.dfc, study.files)
    of_chip = readiness.leave_other_chip(study.spec, study.settings, earlier) if in_batch else []
    meter, of_machines = _check_machines(study.spec, study.settings, notify, must_answer=False)
    StageCache(study.files).discard_unfinished()  # which may be what fills the disk
    of_results = mark_outdated(study, earlier.usual_batch_size)
    with opened(study) as store:
        store.save_float_scores()
        store.save_spec()
        store.save_settings()
    return Ready(study, meter, of_inputs + of_machines + of_results + of_chip)


def _with_options(settings: RunSettings, options: Options) -> RunSettings:
    choose_machines(settings, options.jobs, options.scheduler)
    if isinstance(options.sampler, BaseSampler):  # it cannot be stored, so a later resume uses the default
        settings.sampler = "auto"
    elif options.sampler is not None:
        try:
            settings.sampler = values.one_of(options.sampler, tuple(SAMPLERS))
        except ValueError as error:
            raise AutotuneError(f"--sampler: {error}") from None
    return settings


def _check_machines(
    spec: StudySpec, settings: RunSettings, notify: Notify, *, must_answer: bool
) -> tuple[Meter | None, list[Finding]]:
    readiness.require_sandbox(settings)
    require_scheduler(settings, notify)
    return readiness.device_for(spec, settings, must_answer=must_answer)


def member_names(sources: Sequence[Path]) -> dict[Path, str]:
    """Files of one name are told apart by the folders that differ, as in n-best and s-best."""
    names = {}
    for source in sources:
        own = Path(os.path.abspath(source)).parent.parts
        namesakes = [Path(os.path.abspath(each)).parent.parts for each in sources if each.stem == source.stem]
        start = _common_length(namesakes)
        end = _common_length([parts[start:][::-1] for parts in namesakes])
        name = "-".join([*own[start : len(own) - end], source.stem])
        names[source] = name[-_LONGEST_NAME:].lstrip(".") or "model"
    return names


def _common_length(paths: list[tuple[str, ...]]) -> int:
    return len(list(itertools.takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))))


def new_batch_folder(given: Path) -> Path:
    folder = given.with_suffix("") if given.suffix == ".db" else given
    if studies_in(folder) or os.path.exists(folder / DEFAULT_FILE):
        raise AutotuneError(
            f"{folder} already holds studies. Continue with `autotune resume {shlex.quote(str(folder))}`, "
            "or name another folder."
        )
    if os.path.lexists(folder) and not os.path.isdir(folder):
        raise AutotuneError(f"{folder} is a file. For a batch, --study names a folder.")
    if os.path.lexists(folder / LEFT_OUT_FILE):
        raise AutotuneError(
            f"{folder} holds a {LEFT_OUT_FILE}, which a batch would replace. Name another folder."
        )
    return folder


def new_study_path(given: Path) -> Path:
    path = given / DEFAULT_FILE if os.path.isdir(given) or not (given.suffix or given.exists()) else given
    if os.path.lexists(path) and not _is_study(path):
        raise AutotuneError(f"{path} already exists, and is left as it is. Name another with --study.")
    if os.path.lexists(path):
        raise AutotuneError(
            f"{path} already exists, and is left as it is. Continue with `autotune resume "
            f"{shlex.quote(str(path))}`, or name another with --study."
        )
    neighbours = list(path.parent.iterdir()) if os.path.isdir(files_of(path)) else []
    for other in neighbours:
        if files_of(other) == files_of(path) and _is_study(other):
            raise AutotuneError(
                f"{path} would share {files_of(path).name} with the study {other.name}. Give --study a name "
                "that differs before its last dot."
            )
    return path


def _is_study(path: Path) -> bool:
    with suppress(AutotuneError):
        return os.path.isfile(path) and bool(read_study(path))
    return False


def move_inputs(scratch: Path, inputs: Path) -> None:
    try:
        inputs.mkdir(exist_ok=True)
        for file in scratch.iterdir():
            target = inputs / file.name
            target.unlink(missing_ok=True)  # left by a run that was killed before it had a study
            shutil.move(file, target)
            sync(target)
        for folder in (inputs, inputs.parent):
            sync(folder)
    except OSError as error:
        shutil.rmtree(inputs, ignore_errors=True)
        raise AutotuneError(
            f"Cannot write to {inputs}: {error.strerror}. Free some space, or pass another --study."
        ) from None
