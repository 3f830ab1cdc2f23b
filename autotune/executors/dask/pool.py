"""Tracking the workers of a Dask cluster, checking them, and choosing one for each stage."""

from __future__ import annotations

import threading
import time
from dataclasses import dataclass, field
from typing import Any, Literal

from distributed import Client, Future

from autotune.executors.dask import remote
from autotune.findings import Finding, Notify
from autotune.stages.stage import EnvironmentFault, Interrupted, Stage, StageProgress

ANSWER_SECONDS = 60
_POLL_SECONDS = 0.5
_JOIN_SECONDS = 15.0  # to wait for a usable worker, when none of those present is usable


@dataclass
class Worker:
    address: str
    has_gpu: bool
    introduction: Future[remote.Introduction] | None = None
    python: str | None = None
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
                self._notify(
                    Finding(
                        "note",
                        f"Waiting for a worker to join {self._cluster.scheduler}.",
                    )
                )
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

    def _admit(self, worker: Worker, introduction: Future[remote.Introduction]) -> None:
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
            worker.python, worker.holds, worker.state = answer.python, answer.holds, "idle"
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
