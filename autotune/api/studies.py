"""Making a study ready to search: creating it, or opening it again."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from optuna.samplers import BaseSampler

from autotune import values
from autotune.api.study_paths import move_inputs, new_study_path
from autotune.compilers.registry import DFC, PREVIEW
from autotune.config.loader import is_model, load_search
from autotune.config.options import Options, user_path
from autotune.device.meter import Meter
from autotune.errors import AutotuneError
from autotune.files import scratch_folder
from autotune.findings import Finding, Notify
from autotune.preflight import readiness
from autotune.preflight.check import describe_space
from autotune.preflight.disk import disk_findings
from autotune.preflight.earlier_search import Reused, read_reused, seeded
from autotune.preflight.resolve import resolve
from autotune.preflight.trust import allow_stated, require_study
from autotune.search.budget import changed_settings, choose_machines, new_settings
from autotune.search.session import SAMPLERS, require_scheduler
from autotune.stages.cache import StageCache
from autotune.study.goal import goal_with
from autotune.study.lock import locked
from autotune.study.outdated import mark_outdated
from autotune.study.reader import Study, read_study
from autotune.study.spec import StudySpec
from autotune.study.state import RunSettings
from autotune.study.store import create_study, opened


@dataclass(frozen=True)
class Ready:
    study: Study
    meter: Meter | None
    findings: list[Finding]
    of_chip: list[Finding]  # which hold for all of a batch's studies for this chip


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
    settings, compiler = _with_options(new_settings(search), options), PREVIEW if options.preview else DFC
    if not isinstance(options.seed, int) or options.seed < 0:
        raise AutotuneError(f"--seed must be a whole number, 0 or more, not {options.seed}.")
    reused = read_reused(user_path(options.reuse)) if options.reuse else Reused()
    with scratch_folder(near) as scratch:
        resolved = resolve(
            search,
            origin,
            scratch,
            compiler,
            lambda: compiler.find(search.arch, options.dfc_python),
            seed=options.seed,
            among_others=among_others,
        )
        spec, of_earlier = seeded(resolved.spec, reused, scratch)
        spec = spec.model_copy(update={"is_one_of_several": among_others and is_model(source)})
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
    allow_stated(spec, settings.dfc_python, settings.device.python)
    where = Finding("note", f"The study is {study.path}")
    return Ready(
        study,
        meter,
        [*resolved.findings, *findings, *of_earlier, *on_disk, describe_space(spec), where],
        of_chip,
    )


def reopen(source: Path, options: Options, locks: ExitStack, notify: Notify, *, in_batch: bool) -> Ready:
    locks.enter_context(locked(read_study(source).path))
    study = read_study(source)  # again, now that nothing else can write
    earlier = study.settings.device
    study.settings = _with_options(changed_settings(study.settings, options.flags), options)
    allow_stated(None, options.flags.device_python)
    stored_dfc = None if options.dfc_python else study.settings.dfc_python
    require_study(study, [stored_dfc, study.settings.device.python], trust=options.trust)
    goal, default = goal_with(study.spec, options.flags)
    study.spec = study.spec.model_copy(update={"goal": goal, "default_minimum": default})
    of_inputs = list(readiness.check_inputs(study))
    study.settings.use(readiness.same_compiler(study, options.dfc_python))
    allow_stated(None, study.settings.dfc_python)
    of_chip = readiness.leave_other_chip(study.spec, study.settings, earlier) if in_batch else []
    meter, of_machines = _check_machines(study.spec, study.settings, notify, must_answer=False)
    StageCache(study.files).discard_unfinished()  # which may be what fills the disk
    of_results = mark_outdated(study, earlier.batch_size)
    with opened(study) as store:
        store.save_float_scores()
        store.save_spec()
        store.save_settings()
    return Ready(study, meter, of_inputs + of_machines + of_results, of_chip)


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
