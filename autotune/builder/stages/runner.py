"""Getting a stage's result: from the cache, from a trial that is already running it, or by running it."""

import errno
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from autotune.builder.stages.cache import Evicted, StageCache
from autotune.builder.stages.stage import (
    EnvironmentFault,
    Executor,
    Input,
    Interrupted,
    Request,
    Stage,
    StageFailed,
    StageProgress,
    StageResult,
    StageRun,
    Stored,
)
from autotune.hailo.sandbox.beside.courier import STAYS

_TRIES = 3
T = TypeVar("T")
ReplyT = TypeVar("ReplyT", bound=Stored)
Inputs = dict[str, Input]
_MOST_RESTARTS = 50


class StageRunner:
    def __init__(self, cache: StageCache, executor: Executor, disk_limit: int) -> None:
        self.cache, self._executor, self._disk_limit = cache, executor, disk_limit
        self._lock = threading.Lock()
        self._running: dict[str, Future[StageResult]] = {}
        self._given_up: dict[
            str, StageResult
        ] = {}  # or every variant that shares the stage would wait for it again
        self._bytes_written: dict[str, int] = {}
        self._spares: list[float] = []  # of every trial that is in a stage

    def outcome(
        self, stage: Stage, progress: StageProgress, *, again: bool, spare: float
    ) -> tuple[StageResult, bool]:
        """The outcome, and whether it was shared.

        `again` asks for one whose products are all there. Files used since `spare` are not evicted.
        """
        with self._lock:
            cached = self._given_up.get(stage.key) or self.cache.find(stage.key)
            if cached and (not again or self.cache.is_whole(cached)):
                return cached, True
            shared = stage.key in self._running
            future = self._running.setdefault(stage.key, Future())
            self._spares.append(spare)
        try:
            if shared:
                _follow(future, stage, progress)
            else:
                self._lead(future, stage, progress)
        finally:
            with self._lock:
                self._spares.remove(spare)
        return future.result(), shared

    def _lead(self, future: Future[StageResult], stage: Stage, progress: StageProgress) -> None:
        try:
            future.set_result(self._run_with_retries(stage, progress))
        except OSError as error:
            future.set_exception(self._fault(stage, error))
        except BaseException as error:
            future.set_exception(error)
        with self._lock:
            del self._running[stage.key]

    def _run_with_retries(self, stage: Stage, progress: StageProgress) -> StageResult:
        """A failure that may not repeat gets more tries. For a slow stage, the search decides on most."""
        for _ in range(_TRIES):
            outcome = self._run(stage, progress)
            failure = outcome.failure
            if not failure or failure.meaning.repeats:
                return outcome
            if failure.limit or (stage.kind.is_slow and not failure.is_from_outside):
                break
        if stage.kind.is_optional:
            self._given_up[stage.key] = outcome
        return outcome

    def _run(self, stage: Stage, progress: StageProgress) -> StageResult:
        if progress.should_stop():
            raise Interrupted
        progress.enter(stage.name)
        self.cache.require_room(self._bytes_written.get(stage.name, 0), spare=self._spare())
        inputs = {name: file for name, file in stage.inputs.items() if not self._lies_elsewhere(file)}
        with self.cache.workspace(stage.name, inputs) as folder:
            try:
                outcome = self._executor.execute(stage, folder, progress)
            finally:  # neither a result nor an error counts if an input was damaged meanwhile
                for name, file in inputs.items():
                    self.cache.require(file, folder / name)
            if outcome.failure:  # a full disk can pass for a crash or a stall
                self.cache.require_room(0, spare=0)
            outcome = self.cache.keep(stage, folder, outcome)
        written = sum(size for _, size in outcome.files.values())
        self._bytes_written[stage.name] = max(written, self._bytes_written.get(stage.name, 0))
        if stage.kind.evictable:
            self.cache.evict(down_to=self._disk_limit, spare=self._spare())
        return outcome

    def _lies_elsewhere(self, file: Input) -> bool:
        return self._executor.keeps_hars and file.path.endswith(STAYS) and not self.cache.has(file)

    def _spare(self) -> float:
        """One trial must not evict what an older one is about to use."""
        with self._lock:
            return min(self._spares)

    def _fault(self, stage: Stage, error: OSError) -> EnvironmentFault:
        """The machine is to blame, never the variant."""
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return EnvironmentFault(f"Cannot write to {self.cache.root}: {error.strerror}. Free some space.")
        return EnvironmentFault(
            f"The {stage.name} stage cannot run in {self.cache.root}: {error}. Check that folder."
        )


def _follow(future: Future[StageResult], stage: Stage, progress: StageProgress) -> None:
    progress.enter(stage.name, "shared with another trial")
    while not wait([future], 0.1).done:
        if progress.should_stop():
            raise Interrupted


@dataclass(frozen=True)
class Finished(Generic[ReplyT]):
    reply: ReplyT
    folder: str
    files: Inputs  # its products, by name


class Chain:
    def __init__(self, runner: StageRunner, progress: StageProgress) -> None:
        self.cache = runner.cache
        self.files = runner.cache.root
        self._runner = runner
        self._progress = progress
        self.runs: dict[str, StageRun] = {}
        self._outcomes: dict[str, StageResult] = {}
        self._evicted: set[str] = set()
        self._started = time.time() - 1  # file times are coarser than the clock

    def until_done(self, steps: Callable[[], T]) -> T:
        """Run `steps` until no input is missing. A file that is made again may change later keys."""
        for _ in range(_MOST_RESTARTS):
            try:
                return steps()
            except Evicted as evicted:
                self._evicted.add(evicted.key)
                self._outcomes.pop(evicted.key, None)
        raise EnvironmentFault(f"Files in {self.files} keep changing or disappearing. Check that disk.")

    def run(
        self,
        request: Request,
        reply: type[ReplyT],
        inputs: Inputs,
        *,
        texts: Mapping[str, str] | None = None,
        identity: tuple[Any, ...] = (),
        compiler_version: str | None = None,
    ) -> Finished[ReplyT]:
        """Run a stage or find it in the cache. Raises StageFailed if it fails."""
        stage = Stage(
            request.stage,
            request.settings(),
            inputs,
            dict(texts or {}),
            identity,
            compiler_version,
            request.is_heavy,
        )
        if stage.key not in self._outcomes:
            started, again = time.time(), stage.key in self._evicted
            outcome, cached = self._runner.outcome(stage, self._progress, again=again, spare=self._started)
            self._evicted.discard(stage.key)
            self._outcomes[stage.key] = outcome
            self.runs[stage.key] = StageRun(
                name=request.label,
                folder=outcome.folder,
                started=started,
                seconds=outcome.seconds,
                cached=cached,
            )
        self.runs[stage.key] = self.runs.pop(stage.key)  # the last stage of a name is that of the own graph
        outcome = self._outcomes[stage.key]
        if outcome.failure:
            raise StageFailed(outcome.failure)
        files = {name: outcome.file(name) for name in outcome.files}
        return Finished(reply.model_validate(outcome.reply), outcome.folder, files)
