"""Running the compiler's stages on Dask workers, one at a time on each, with no shared file system."""

from __future__ import annotations

import logging
import os
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

import distributed
from distributed import Client

from autotune.builder.config.schema import Limits
from autotune.builder.executors.dask import remote
from autotune.builder.executors.local import LocalExecutor
from autotune.builder.stages.cache import empty_workspace
from autotune.builder.stages.stage import EnvironmentFault, Interrupted, Stage, StageProgress, StageResult
from autotune.errors import AutotuneError
from autotune.files import file_hash
from autotune.findings import Finding, Notify
from autotune.hailo.sandbox.site import Site

ANSWER_SECONDS = 60
_POLL_SECONDS = 0.5
_JOIN_SECONDS = 15.0  # to wait for a usable worker, when none of those present is usable
T = TypeVar("T")
_DASK_LOGGERS = ("distributed", "distributed.client", "tornado.application")
_CONNECT_SECONDS = 15
_WAIT_SECONDS = 0.2
_RENEW_SECONDS = 2.0
_MOST_LOSSES = 5  # of workers during one stage; by then the stage is the likely cause


@dataclass
class Worker:
    address: str
    has_gpu: bool
    introduction: distributed.Future[remote.Introduction] | None = None
    dfc: Site | None = None
    state: Literal["new", "idle", "busy", "unfit", "gone"] = "new"
    holds: set[str] = field(default_factory=set)  # the hashes of files, and the keys of finished stages

    def preference(self, stage: Stage) -> tuple[bool, int, bool]:
        """Rank this worker: best if it has run the stage, then if it has the inputs, then without a GPU."""
        held_bytes = sum(file.size or 1 for file in stage.inputs.values() if file.sha256 in self.holds)
        return stage.key in self.holds, held_bytes, not self.has_gpu


@dataclass(frozen=True)
class Cluster:
    """A scheduler, and the DFC that its workers must have."""

    scheduler: str
    dfc_python: str | None
    compiler_version: str | None


class Workers:
    def __init__(self, client: Client, cluster: Cluster, notify: Notify) -> None:
        self._client, self._cluster, self._notify = client, cluster, notify
        self._workers: dict[str, Worker] = {}
        self._changed = threading.Condition()
        self._fault: str | None = None
        self._lost_a_fit_one = False  # which may be restarting, so it is worth the wait

    def count(self) -> int:
        return sum(worker.state in ("idle", "busy") for worker in list(self._workers.values()))

    def follow(self, closed: threading.Event) -> None:
        """Update the list of workers until `closed` is set, or the scheduler is lost."""
        had_workers = True
        while not closed.is_set():
            try:
                present = self._present()
                self._update(present)
            except Exception:  # Dask raises many types for a closed connection
                address = self._cluster.scheduler
                self._fault = f"The Dask scheduler at {address} stopped answering. Start it again."
                return
            if had_workers and not present:
                self._notify(Finding("note", f"Waiting for a worker to join {self._cluster.scheduler}."))
            had_workers = bool(present)
            closed.wait(_POLL_SECONDS)

    def _present(self) -> dict[str, Any]:
        if self._client.status != "running" or self._client.scheduler is None:
            raise ConnectionError
        identity = self._client.scheduler.identity
        return dict(self._client.sync(identity, n_workers=-1, callback_timeout=ANSWER_SECONDS)["workers"])

    def _update(self, present: dict[str, Any]) -> None:
        with self._changed:
            for address in self._workers.keys() - present.keys():
                worker = self._workers.pop(address)
                self._lost_a_fit_one |= worker.state != "unfit"
                worker.state = "gone"
                self._notify(Finding("note", f"Worker {address} has left."))
            for address in present.keys() - self._workers.keys():
                declared = {name.lower() for name, count in present[address]["resources"].items() if count}
                self._workers[address] = Worker(address, has_gpu="gpu" in declared)
            newcomers = [worker for worker in self._workers.values() if worker.state == "new"]
        for worker in newcomers:
            if worker.introduction is None:
                worker.introduction = self._client.submit(
                    remote.introduce, self._cluster.dfc_python, workers=[worker.address], pure=False
                )
            elif worker.introduction.done():
                self._admit(worker, worker.introduction)

    def _admit(self, worker: Worker, introduction: distributed.Future[remote.Introduction]) -> None:
        try:
            answer = introduction.result(ANSWER_SECONDS)
            problem = self._problem_in(answer)
        except Exception as error:  # whatever the worker raised
            problem = f"it cannot run autotune ({error}). Install autotune there and on the scheduler."
        worker.introduction = None
        if problem:
            self.leave_out(worker, problem)
            return
        with self._changed:
            worker.dfc, worker.holds, worker.state = answer.dfc, answer.holds, "idle"
            self._changed.notify_all()
        self._notify(Finding("note", f"Worker {worker.address} is ready."))

    def _problem_in(self, answer: remote.Introduction) -> str | None:
        if answer.release != remote.release():
            return f"it has autotune {answer.release}, and this machine has {remote.release()}."
        if answer.compiler_version not in (None, self._cluster.compiler_version):
            return (
                f"it has DFC version {answer.compiler_version}, and this study has "
                f"{self._cluster.compiler_version}."
            )
        return answer.problem

    def leave_out(self, worker: Worker, problem: str) -> None:
        self._set_state(worker, "unfit")
        self._notify(Finding("warning", f"Worker {worker.address} is left out: {problem}"))

    def recheck(self, worker: Worker) -> None:
        """Give a silent worker no stage until it answers again. The scheduler still lists it for minutes."""
        self._set_state(worker, "new")

    def give_back(self, worker: Worker) -> None:
        with self._changed:
            if worker.state == "busy":
                self._set_state(worker, "idle")

    def _set_state(self, worker: Worker, state: Literal["new", "idle", "unfit"]) -> None:
        with self._changed:
            if worker.state != "gone":
                worker.state = state
            self._changed.notify_all()

    def take(self, stage: Stage, progress: StageProgress) -> Worker:
        waiting_since = time.monotonic()
        with self._changed:
            while True:
                self.require_scheduler()
                if progress.should_stop():
                    raise Interrupted
                fit = [worker for worker in self._workers.values() if worker.state != "unfit"]
                if worker := _choose(fit, stage):
                    worker.state = "busy"
                    return worker
                if fit or self._lost_a_fit_one or not self._workers:
                    waiting_since = time.monotonic()
                elif time.monotonic() - waiting_since > _JOIN_SECONDS:
                    raise EnvironmentFault(
                        "No Dask worker can run this study's stages. Fix one: the warnings above say how."
                    )
                progress.detail = "waiting for a worker"
                self._changed.wait(_POLL_SECONDS)

    def require_scheduler(self) -> None:
        if self._fault:
            raise EnvironmentFault(self._fault)


def _choose(fit: list[Worker], stage: Stage) -> Worker | None:
    """Choose the best idle worker. A stage that can use a GPU waits for one, if any worker has one."""
    with_gpu = [worker for worker in fit if worker.has_gpu]
    suitable = with_gpu if with_gpu and stage.kind.uses_gpu else fit
    idle = (worker for worker in suitable if worker.state == "idle")
    return max(idle, key=lambda worker: worker.preference(stage), default=None)


class _WorkerLost(Exception):
    pass


class _WorkerFault(Exception):
    """The worker answers, but its machine cannot run the stage."""


def connect(address: str) -> Client:
    for name in _DASK_LOGGERS:  # each fault is reported here, once, and without a traceback
        logging.getLogger(name).setLevel(logging.CRITICAL)
    try:
        return Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, RuntimeError, TypeError) as error:
        raise AutotuneError(
            f"No Dask scheduler answers at {address} ({error}). Check the address, and any "
            "SSH tunnel or TLS settings. Or pass --scheduler none to use this machine."
        ) from None


class ClusterExecutor:
    keeps_hars = False

    def __init__(self, cluster: Cluster, limits: Limits, has_score_command: bool, notify: Notify) -> None:
        self._limits = limits
        self._has_score_command = has_score_command  # which exists on this machine only
        self._local = LocalExecutor(os.cpu_count() or 1, limits, None)
        self._client = connect(cluster.scheduler)
        self._workers, self._closed = Workers(self._client, cluster, notify), threading.Event()
        self._follower = threading.Thread(target=self._workers.follow, args=[self._closed], daemon=True)

    def __enter__(self) -> ClusterExecutor:
        self._follower.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._closed.set()
        self._follower.join(1)
        with suppress(Exception):  # the scheduler may be gone
            self._client.close(timeout=2)

    def capacity(self) -> int:
        return max(1, self._workers.count())

    def execute(self, stage: Stage, folder: Path, progress: StageProgress) -> StageResult:
        if not stage.kind.needs_dfc and (self._has_score_command or not stage.is_heavy):
            return self._local.execute(stage, folder, progress)
        losses = 0
        while losses < _MOST_LOSSES:
            empty_workspace(stage, folder)
            worker = self._workers.take(stage, progress)
            try:
                return _RemoteRun(self._client, self._workers, worker, progress).run(
                    stage, folder, self._limits
                )
            except _WorkerLost:
                losses += 1
                self._workers.recheck(worker)
            except _WorkerFault as fault:
                self._workers.leave_out(worker, str(fault))
            finally:
                self._workers.give_back(worker)
        raise EnvironmentFault(
            f"{_MOST_LOSSES} workers were lost during one {stage.name} stage. Check their memory and logs."
        )


class _RemoteRun:
    """Sends one stage to one worker, runs it there, and fetches its files."""

    def __init__(self, client: Client, workers: Workers, worker: Worker, progress: StageProgress) -> None:
        self._client, self._workers, self._worker, self._progress = client, workers, worker, progress

    def run(self, stage: Stage, folder: Path, limits: Limits) -> StageResult:
        self._progress.enter(stage.name, f"sending files to {self._worker.address}")
        inputs = {file.sha256: folder / name for name, file in stage.inputs.items()}
        for content in self._call(remote.missing, list(inputs)):
            self._send(inputs[content], content)
        self._worker.holds.update(inputs)
        answer = self._compute(stage, limits)
        if answer.bug:
            raise RuntimeError(answer.bug)
        if answer.fault:
            raise _WorkerFault(answer.fault)
        if not answer.outcome:
            raise _WorkerLost
        self._worker.holds.add(stage.key)
        for name, (content, size) in answer.files.items():
            self._fetch(folder / Path(name).name, content, size)
            self._worker.holds.add(content)
        return answer.outcome

    def _compute(self, stage: Stage, limits: Limits) -> remote.Answer:
        token, done = f"{stage.name}-{uuid.uuid4().hex}", threading.Event()
        arguments = (token, stage, limits.model_dump(), self._worker.dfc)
        task = self._through_dask(
            lambda: self._client.submit(remote.run, *arguments, key=token, workers=[self._worker.address])
        )
        try:
            task.add_done_callback(lambda _: done.set())
            renewed = time.monotonic()
            while not done.wait(_WAIT_SECONDS):
                self._check()
                if time.monotonic() - renewed > _RENEW_SECONDS:
                    self._progress.detail, silence = self._call(remote.renew, token)
                    self._progress.last_life, renewed = time.time() - silence, time.monotonic()
            return self._through_dask(lambda: task.result(ANSWER_SECONDS))
        finally:
            task.release()  # which stops the stage, if it is still running

    def _send(self, path: Path, content: str) -> None:
        upload, size = uuid.uuid4().hex, path.stat().st_size
        with path.open("rb") as file:
            for _ in range(0, max(size, 1), remote.CHUNK_BYTES):
                self._check()
                data = file.read(remote.CHUNK_BYTES)
                name = content if file.tell() >= size else None
                if fault := self._call(remote.write_chunk, upload, data, name):
                    raise _WorkerFault(fault)

    def _fetch(self, path: Path, content: str, size: int) -> None:
        with path.open("wb") as file:
            for offset in range(0, size, remote.CHUNK_BYTES):
                file.write(self._call(remote.read_chunk, content, offset))
        if file_hash(path) != content:
            raise _WorkerLost

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a function on the worker, outside Dask's task graph, so the scheduler stores no file."""
        address = self._worker.address
        options: dict[str, Any] = {"workers": [address], "callback_timeout": ANSWER_SECONDS}
        return self._through_dask(lambda: self._client.run(function, *arguments, **options)[address])

    def _through_dask(self, request: Callable[[], T]) -> T:
        """Make a request in another thread, so that this one can stop: Dask waits long for a dead peer."""
        reply: Future[T] = Future()

        def ask() -> None:
            try:
                reply.set_result(request())
            except BaseException:  # Dask raises many types for a worker that has gone
                reply.set_exception(_WorkerLost())

        threading.Thread(target=ask, daemon=True).start()
        while not wait([reply], 1).done:
            self._check()
        return reply.result()

    def _check(self) -> None:
        self._workers.require_scheduler()
        if self._progress.should_stop():
            raise Interrupted
        if self._worker.state == "gone":
            raise _WorkerLost
