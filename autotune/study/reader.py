"""Reading a study. It needs no lock, never changes the study, and does without importing Optuna."""

from __future__ import annotations

import json
import os
import sqlite3
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from autotune.errors import AutotuneError
from autotune.files import require_file
from autotune.stages.cache import files_of
from autotune.study.spec import StudySpec
from autotune.study.state import FORMAT, Measurement, RunSettings, StopReason
from autotune.study.trial import FloatScore, TrialResult

STUDY_NAME = "autotune"
DEFAULT_FILE = "study.db"
BUSY_SECONDS = 60
_ATTRIBUTES = (
    "SELECT key, value_json FROM study_user_attributes JOIN studies USING (study_id) WHERE study_name = ?"
)
_RECORDS = (
    "SELECT number, value_json FROM trials JOIN studies USING (study_id) JOIN trial_user_attributes "
    "USING (trial_id) "
    "WHERE study_name = ? AND key = 'record' ORDER BY number"
)
_WRONG_FILE = "Name the .db file that `autotune run` made."
_CURES = {  # by SQLite's words
    "locked": "Close the other program that is writing to it.",
    "malformed": "It is damaged. Restore it from a copy.",
    "readonly": "Its search was killed in mid-write. Copy its folder to where you may write, and read that.",
    "disk": "Check its disk, and the free space.",
}


@dataclass
class Study:
    path: Path
    spec: StudySpec
    settings: RunSettings
    trials: dict[int, TrialResult] = field(default_factory=dict)
    float_scores: dict[str, FloatScore] = field(default_factory=dict)
    measurements: list[Measurement] = field(default_factory=list)
    ending: StopReason | None = None

    @property
    def files(self) -> Path:
        return files_of(self.path)

    def record(self, trial: int) -> TrialResult:
        if trial not in self.trials:
            raise AutotuneError(
                f"{self.path} has no trial {trial}. Its trials are 0 to {max(self.trials, default=0)}."
            )
        return self.trials[trial]


def study_path(given: str | os.PathLike[str]) -> Path:
    """A study's folder stands for the study in it, and a link for the file that has the stages beside it."""
    path = Path(os.path.expanduser(given))
    if os.path.isfile(path / DEFAULT_FILE):
        path /= DEFAULT_FILE
    is_bare_link = os.path.islink(path) and os.path.isfile(path) and not os.path.isdir(files_of(path))
    return path.resolve() if is_bare_link else path


def studies_in(folder: Path) -> list[Path]:
    """The members of a batch."""
    if not os.path.isdir(folder) or os.path.exists(folder / DEFAULT_FILE):
        return []
    return sorted(folder.glob(f"*/{DEFAULT_FILE}"))


def read_study(given: str | os.PathLike[str]) -> Study:
    path = study_path(given)
    if members := studies_in(path):
        raise AutotuneError(f"{path} holds several studies. Name one, such as {members[0].parent}.")
    require_file(path, "study")
    attributes, records = _tables(path)
    if not isinstance(attributes.get("format"), int):
        raise AutotuneError(f"{path} is not an autotune study. {_WRONG_FILE}")
    if attributes["format"] > FORMAT:
        raise AutotuneError(
            f"{path} has format {attributes['format']}, from a newer autotune; this one reads up to "
            f"{FORMAT}. Upgrade autotune. The study is untouched."
        )
    try:
        measurements = (
            Measurement.model_validate(v) for key, v in attributes.items() if key.startswith("measurement.")
        )
        return Study(
            path,
            StudySpec.model_validate(attributes["plan"]),
            RunSettings.model_validate(attributes["settings"]),
            {number: TrialResult.model_validate_json(text) for number, text in records},
            {
                size: FloatScore.model_validate(screen)
                for size, screen in attributes.get("screens", {}).items()
            },
            sorted(measurements, key=lambda measurement: measurement.number),
            StopReason.model_validate(attributes["ending"]) if attributes.get("ending") else None,
        )
    except (ValidationError, KeyError, AttributeError):
        raise AutotuneError(
            f"{path} is damaged: its records cannot be read. Restore it from a copy."
        ) from None


def _tables(path: Path) -> tuple[dict[str, Any], list[tuple[int, str]]]:
    # Not mode=ro, which could not roll back what a killed search left half written.
    address = f"{path.absolute().as_uri()}?mode=rw"
    try:
        with closing(sqlite3.connect(address, uri=True, timeout=BUSY_SECONDS)) as database:
            database.execute("BEGIN")
            attributes = {key: json.loads(text) for key, text in database.execute(_ATTRIBUTES, [STUDY_NAME])}
            return attributes, database.execute(_RECORDS, [STUDY_NAME]).fetchall()
    except (sqlite3.Error, ValueError) as error:
        cure = next((cure for symptom, cure in _CURES.items() if symptom in str(error)), _WRONG_FILE)
        raise AutotuneError(f"{path} cannot be read as a study ({error}). {cure}") from None
