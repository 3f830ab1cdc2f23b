"""Making a study ready to search: creating it, or opening it again."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from optuna.samplers import BaseSampler

from autotune import values
from autotune.api.options import ResumeOptions, RunOptions, user_path
from autotune.api.study_paths import move_inputs, new_study_path
from autotune.compilers.registry import DFC, PREVIEW
from autotune.config.loader import load_search, override
from autotune.device.meter import Meter
from autotune.errors import AutotuneError
from autotune.findings import Finding
from autotune.preflight import readiness
from autotune.preflight.check import describe_space
from autotune.preflight.resolve import resolve
from autotune.search.budget import changed_settings, choose_machines, new_settings
from autotune.search.session import SAMPLERS, require_scheduler
from autotune.stages.cache import StageCache
from autotune.study.lock import locked
from autotune.study.paths import studies_in
from autotune.study.reader import Study, read_study
from autotune.study.spec import StudySpec
from autotune.study.state import RunSettings
from autotune.study.store import create_study, opened


@dataclass(frozen=True)
class Ready:
    study: Study
    meter: Meter | None
    findings: list[Finding]


def create(source: Path, options: RunOptions, target: Callable[[StudySpec], Path], locks: ExitStack) -> Ready:
    search, origin = load_search(source, options.flags)
    settings, compiler = _with_options(new_settings(search), options), PREVIEW if options.preview else DFC
    if not isinstance(options.seed, int) or options.seed < 0:
        raise AutotuneError(f"--seed must be a whole number, 0 or more, not {options.seed}.")
    reuse = user_path(options.reuse) if options.reuse else None
    reused = [read_study(path) for path in studies_in(reuse) or [reuse]] if reuse else []
    with tempfile.TemporaryDirectory(prefix="autotune-") as scratch:
        resolved = resolve(
            search,
            origin,
            Path(scratch),
            compiler,
            lambda: compiler.find(search.arch, options.dfc_python),
            seed=options.seed,
        )
        spec, settings.dfc_python = resolved.spec, resolved.installation.python
        meter, findings = _check_machines(spec, settings, must_answer=True)
        study = Study(target(spec), spec, settings)
        locks.enter_context(locked(study.path))
        new_study_path(study.path)  # again, now that no other run can take it
        move_inputs(Path(scratch), study.files / "inputs")
    for other in reused:
        count = StageCache(study.files).adopt(other.files)
        findings.append(Finding("note", f"Reusing {count} stages of {other.path}."))
    create_study(study)
    where = Finding("note", f"The study is {study.path}")
    return Ready(study, meter, [*resolved.findings, *findings, describe_space(spec), where])


def reopen(source: Path, options: ResumeOptions, locks: ExitStack) -> Ready:
    locks.enter_context(locked(read_study(source).path))
    study = read_study(source)  # again, now that nothing else can write
    study.settings = _with_options(changed_settings(study.settings, options.flags), options)
    study.spec = study.spec.model_copy(update={"goal": override(study.spec.goal, "goal", options.flags)})
    of_inputs = list(readiness.check_inputs(study))
    study.settings.dfc_python = readiness.same_compiler(study, options.dfc_python).python
    meter, of_machines = _check_machines(study.spec, study.settings, must_answer=False)
    StageCache(study.files).discard_unfinished()  # which may be what fills the disk
    with opened(study) as store:
        store.save_spec()
        store.save_settings()
    return Ready(study, meter, of_inputs + of_machines)


def _with_options(settings: RunSettings, options: ResumeOptions) -> RunSettings:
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
    spec: StudySpec, settings: RunSettings, *, must_answer: bool
) -> tuple[Meter | None, list[Finding]]:
    readiness.require_sandbox(settings)
    require_scheduler(settings)
    return readiness.device_for(spec, settings, must_answer=must_answer)
