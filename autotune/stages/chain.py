"""One build's walk through its stages."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from autotune.stages.cache import Evicted
from autotune.stages.runner import StageRunner
from autotune.stages.stage import Input, Outcome, Request, Stage, StageFailed, StageProgress, StageRun, Stored

T = TypeVar("T")
ReplyT = TypeVar("ReplyT", bound=Stored)
Inputs = dict[str, Input]


@dataclass(frozen=True)
class Finished(Generic[ReplyT]):
    reply: ReplyT
    folder: str
    files: Inputs  # its products, by name


class Chain:
    def __init__(self, runner: StageRunner, progress: StageProgress) -> None:
        self.files, self._runner, self._progress = runner.cache.root, runner, progress
        self.runs: dict[str, StageRun] = {}
        self._outcomes: dict[str, Outcome] = {}
        self._evicted: set[str] = set()
        self._started = time.time() - 1  # file times are coarser than the clock

    def until_done(self, steps: Callable[[], T]) -> T:
        """Run `steps` until no input is missing. A file that is made again may change later keys."""
        while True:
            try:
                return steps()
            except Evicted as evicted:
                self._evicted.add(evicted.key)
                self._outcomes.pop(evicted.key, None)

    def run(
        self,
        request: Request,
        reply: type[ReplyT],
        inputs: Inputs,
        *,
        texts: Mapping[str, str] | None = None,
        identity: tuple[Any, ...] = (),
    ) -> Finished[ReplyT]:
        """Run a stage or find it in the cache. Raises StageFailed if it fails."""
        settings = request.model_dump(mode="json", by_alias=True)
        stage = Stage(request.stage, settings, inputs, dict(texts or {}), identity)
        if stage.key not in self._outcomes:
            started, again = time.time(), stage.key in self._evicted
            outcome, cached = self._runner.outcome(stage, self._progress, again=again, spare=self._started)
            self._evicted.discard(stage.key)
            self._outcomes[stage.key] = outcome
            self.runs[stage.key] = StageRun(
                name=stage.name,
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
