"""One step of a trial: what it reads, what came of it, and who may run it."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from autotune.errors import AutotuneError
from autotune.files import value_hash
from autotune.study.trial import Failure, Stored

DFC_STAGES = ("parse", "optimize", "emulate", "compile")
GPU_STAGES = ("optimize", "emulate")
_REVISION = 1  # raise it when a stage computes something new from the same inputs


class Interrupted(Exception):
    """The stage was stopped for a reason that says nothing about its variant."""


class EnvironmentFault(AutotuneError):
    """Nothing can build until the machine is mended. The study stays resumable."""


@dataclass(frozen=True)
class Input:
    path: str  # relative to the study's files
    sha256: str
    size: int | None = None


@dataclass(frozen=True)
class Stage:
    name: str
    request: dict[str, Any]
    inputs: dict[str, Input]  # by their names in the working folder
    texts: dict[str, str] = field(default_factory=dict)  # small files to write there
    identity: tuple[Any, ...] = ()  # what else decides the result, such as the script without its comments

    @cached_property
    def key(self) -> str:
        contents = {name: file.sha256 for name, file in self.inputs.items()}
        return f"{self.name}-{value_hash(_REVISION, self.request, contents, self.identity)}"


class Outcome(Stored):
    reply: dict[str, Any] = {}
    failure: Failure | None = None
    seconds: float = 0
    peak_bytes: int = 0
    files: dict[str, tuple[str, int]] = {}  # each product's hash and size
    folder: str = ""

    def file(self, name: str) -> Input:
        return Input(f"{self.folder}/{name}", *self.files[name])


@dataclass
class StageProgress:
    """A running trial's link to the coordinator: whether to go on, and where it stands."""

    should_stop: Callable[[], bool] = lambda: False
    stage: str = "starting"
    since: float = field(default_factory=time.time)
    progress: str | None = None
    last_life: float = field(default_factory=time.time)

    def enter(self, stage: str, progress: str | None = None) -> None:
        self.stage, self.progress = stage, progress
        self.since = self.last_life = time.time()


class Executor(Protocol):
    def capacity(self) -> int:
        """How many trials can make progress at once."""

    def execute(self, stage: Stage, folder: Path, watch: StageProgress) -> Outcome:
        """Run the stage, whose inputs lie in `folder`, and leave its products and logs there."""
