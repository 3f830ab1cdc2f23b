"""A piece of a search's work, and the small file in which `status` and the live view read what runs."""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, Literal, TypeVar

from autotune.builder.stages.stage import StageProgress, Stored
from autotune.files import write_text
from autotune.search.study.reader import files_of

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


class Activity(Stored):
    trial: int | None  # None while a size is screened
    variant: str
    stage: str
    since: float
    progress: str | None = None
    last_life: float


class Progress(Stored):
    name: str
    started: float = 0
    deadline: float
    done: int
    trials: int | None
    best: str | None
    activities: list[Activity]

    def save(self, study: Path) -> None:
        with suppress(OSError):  # a full disk is reported by the stage that needs it
            write_text(files_of(study) / "progress.json", self.model_dump_json(), durable=False)


def read_progress(study: Path) -> Progress | None:
    with suppress(OSError, ValueError):
        return Progress.model_validate_json((files_of(study) / "progress.json").read_bytes())
    return None
