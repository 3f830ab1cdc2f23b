"""One build's walk through its stages."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from autotune.stages.cache import Evicted
from autotune.stages.runner import StageRunner
from autotune.stages.stage import (
    EnvironmentFault,
    Input,
    Request,
    Stage,
    StageFailed,
    StageProgress,
    StageResult,
    StageRun,
    Stored,
)

T = TypeVar("T")
ReplyT = TypeVar("ReplyT", bound=Stored)
Inputs = dict[str, Input]
_MOST_RESTARTS = 50


@dataclass(frozen=True)
class Finished(Generic[ReplyT]):
    reply: ReplyT
    folder: str
    files: Inputs  # its products, by name


class Chain:
    def __init__(self, runner: StageRunner, progress: StageProgress) -> None:
        self.cache, self.files, self._runner, self._progress = (
            runner.cache,
            runner.cache.root,
            runner,
            progress,
        )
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
