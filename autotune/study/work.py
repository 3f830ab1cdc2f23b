"""A piece of a search's work."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

from autotune.stages.stage import StageProgress

T = TypeVar("T")


@dataclass(frozen=True)
class Work(Generic[T]):
    kind: Literal["screen", "build", "rescore", "rank_layers", "connect", "measure", "check"]
    about: int | str  # a trial, or a resolution
    run: Callable[[], T]  # in a worker thread, which must not touch the study
    finish: Callable[[Future[T]], None]  # in the loop's thread
    progress: StageProgress

    @property
    def is_on_device(self) -> bool:
        return self.kind in ("connect", "measure", "check")
