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
from pathlib import Path
from typing import Any, TypeVar

from distributed import Client

from autotune.config.schema import Limits
from autotune.errors import AutotuneError
from autotune.executors.dask import remote
from autotune.executors.dask.pool import ANSWER_SECONDS, Cluster, Worker, Workers
from autotune.executors.local import LocalExecutor
from autotune.files import file_hash
from autotune.findings import Notify
from autotune.stages.cache import empty_workspace
from autotune.stages.stage import EnvironmentFault, Interrupted, Stage, StageProgress, StageResult

T = TypeVar("T")

_DASK_LOGGERS = ("distributed", "distributed.client", "tornado.application")
_CONNECT_SECONDS = 15
_WAIT_SECONDS = 0.2
_RENEW_SECONDS = 2.0
_MOST_LOSSES = 5  # of workers during one stage; by then the stage is the likely cause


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
        if not stage.is_heavy or (self._has_score_command and not stage.kind.needs_dfc):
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
        arguments = (token, stage, limits.model_dump(), self._worker.python)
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
