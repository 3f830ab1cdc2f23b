"""Where a running search stands, in a small file that `status` and the live view both read."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from autotune.files import write_text
from autotune.stages.stage import Stored
from autotune.study.paths import files_of


class Activity(Stored):
    trial: int | None  # None while a size is screened
    variant: str
    stage: str
    since: float
    progress: str | None = None
    last_life: float


class Progress(Stored):
    name: str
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
