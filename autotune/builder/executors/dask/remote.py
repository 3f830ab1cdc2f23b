"""The functions that run on a Dask worker. Files are stored by hash, so each is sent only once."""

import os
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from dask import config
from distributed import Status, get_worker
from pydantic import BaseModel

from autotune.builder.compilers.dfc import installation
from autotune.builder.config.schema import Limits
from autotune.builder.executors.process import StageLost, run_stage
from autotune.builder.stages.cache import StageCache
from autotune.builder.stages.stage import REPLY, Interrupted, Stage, StageProgress, StageResult
from autotune.errors import AutotuneError
from autotune.files import file_hash, link_or_copy, write_text
from autotune.hailo.sandbox.beside import survey
from autotune.hailo.sandbox.beside.courier import evict
from autotune.hailo.sandbox.site import Site

DFC_VARIABLE = "AUTOTUNE_DFC_PYTHON"
CHUNK_BYTES = 8 << 20
_LEASE_SECONDS = 180.0  # for a coordinator that falls silent without closing its connection


class Introduction(BaseModel):
    release: str  # of autotune
    dfc: Site | None = None
    compiler_version: str | None = None
    holds: set[str] = set()  # the hashes of files, and the keys of finished stages
    problem: str | None = None


class Answer(BaseModel):
    """The result of a stage. Without an outcome, fault or bug, it was interrupted and can run again."""

    outcome: StageResult | None = None
    files: dict[str, tuple[str, int]] = {}  # the hash and size of each product and log
    fault: str | None = None  # of this worker's machine
    bug: str | None = None


@dataclass
class _Job:
    token: str
    worker: Any
    progress: StageProgress = field(default_factory=StageProgress)
    renewed: float = field(default_factory=time.monotonic)

    def is_abandoned(self) -> bool:
        """Return whether to stop. Dask only marks a running task as cancelled, and has no public test."""
        task = self.worker.state.tasks.get(self.token)
        cancelled = task is None or task.state == "cancelled"
        closing = self.worker.status in (Status.closing, Status.closed)
        return cancelled or closing or time.monotonic() - self.renewed > _LEASE_SECONDS


_jobs: dict[str, _Job] = {}


def release() -> str:
    try:
        return version("hailo-autotune")
    except PackageNotFoundError:
        return "unknown"


def _store(worker: Any) -> Path:
    folder = Path(worker.local_directory, "autotune")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def introduce(python: str | None) -> Introduction:
    """Report this worker's versions and files. `python` is the coordinator's DFC; None for a preview."""
    answer = Introduction(release=release(), holds=set(os.listdir(_store(get_worker()))))
    if python is not None:
        try:
            found = installation.find_dfc(Site(os.environ.get(DFC_VARIABLE) or python))
            answer.dfc, answer.compiler_version = found.site, found.version
        except AutotuneError as error:
            answer.problem = f"{error} On a worker, set {DFC_VARIABLE} to the DFC's Python."
    return answer


def missing(hashes: list[str], dask_worker: Any) -> list[str]:
    return [name for name in hashes if not (_store(dask_worker) / name).exists()]


def write_chunk(upload: str, data: bytes, name: str | None, dask_worker: Any) -> str | None:
    """Append to an upload, and return the error message if that fails. Only the last chunk has `name`."""
    partial = _store(dask_worker) / f"{upload}.partial"
    try:
        with partial.open("ab") as file:
            file.write(data)
        if name:
            partial.replace(partial.with_name(name))
    except OSError as error:
        partial.unlink(missing_ok=True)
        return f"Cannot write to {partial.parent}: {error.strerror}. Free some space."
    return None


def read_chunk(name: str, offset: int, dask_worker: Any) -> bytes:
    with (_store(dask_worker) / name).open("rb") as file:
        file.seek(offset)
        return file.read(CHUNK_BYTES)


def renew(token: str) -> tuple[str | None, float]:
    """Renew the stage's lease. Return its progress, and the seconds since it was last active."""
    if not (job := _jobs.get(token)):
        return None, 0
    job.renewed = time.monotonic()
    return job.progress.detail, time.time() - job.progress.last_life


def run(token: str, stage: Stage, limits: dict[str, Any], dfc: Site | None) -> Answer:
    """Run a stage. Failures are returned, never raised, so that Dask retries nothing."""
    job = _jobs[token] = _Job(token, get_worker())
    job.progress.should_stop = job.is_abandoned
    try:
        store = _store(job.worker)
        return _earlier_answer(store, stage) or _run(job, store, stage, Limits.model_validate(limits), dfc)
    except (Interrupted, StageLost, FileNotFoundError):  # another study's stage may evict an input
        return Answer()
    except (AutotuneError, OSError) as error:
        return Answer(fault=str(error))
    except RuntimeError as error:
        return Answer(bug=str(error))
    finally:
        del _jobs[token]


def _earlier_answer(store: Path, stage: Stage) -> Answer | None:
    """Return the stored result of a finished stage, so that a lost connection does not repeat it."""
    with suppress(OSError, ValueError):
        answer = Answer.model_validate_json((store / stage.key).read_bytes())
        if all(file_hash(store / content) == content for content, _ in answer.files.values()):
            return answer
    return None


def _run(job: _Job, store: Path, stage: Stage, limits: Limits, dfc: Site | None) -> Answer:
    folder, cache = store / job.token, StageCache(store)
    folder.mkdir()
    try:
        for name, file in stage.inputs.items():
            link_or_copy(store / file.sha256, folder / name)
            os.utime(store / file.sha256)
            if file_hash(folder / name) != file.sha256:
                (store / file.sha256).unlink()
                raise StageLost  # so that the file is sent again
        evict(store, limits.disk, keep={file.sha256 for file in stage.inputs.values()})
        cache.require_room(0, spare=0)
        gpus = survey.gpus() if stage.kind.uses_gpu else []
        outcome = run_stage(
            stage,
            folder,
            limits,
            job.progress,
            dfc,
            gpus[0] if gpus else survey.NO_GPU,
            _set_by_dask(),
        )
        if outcome.failure:  # a full disk can pass for a crash or a stall
            cache.require_room(0, spare=0)
        answer = Answer(outcome=outcome)
        for path in list(folder.iterdir()):
            if path.is_file() and path.name not in (*stage.inputs, REPLY):
                content = file_hash(path)
                answer.files[path.name] = (content, path.stat().st_size)
                path.replace(store / content)
        if not outcome.failure:
            write_text(store / stage.key, answer.model_dump_json(), durable=False)
        return answer
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _set_by_dask() -> list[str]:
    """The variables by which Dask holds its workers to one thread. They would slow the DFC down."""
    settings = {
        **config.get("distributed.nanny.environ"),
        **config.get("distributed.nanny.pre-spawn-environ"),
    }
    return [name for name, value in settings.items() if os.environ.get(name) == str(value)]
