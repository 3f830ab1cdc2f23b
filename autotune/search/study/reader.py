"""Finding and reading studies, and the lock that allows one writer."""

from __future__ import annotations

import fcntl
import json
import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from autotune.builder.result import ChipCheck
from autotune.builder.scoring.score import Score
from autotune.errors import AutotuneError
from autotune.files import require_file
from autotune.search.study.migrations import upgrade
from autotune.search.study.spec import (
    FORMAT,
    LayerRanking,
    Measurement,
    Profile,
    RunSettings,
    StopReason,
    StudySpec,
)
from autotune.search.study.trial import TrialResult

RESULTS = Path("results")
DEFAULT_FILE = "study.db"
LEFT_OUT_FILE = "left-out.txt"  # in a batch's folder
_TRIES = 20  # a reader holds the lock for an instant, to see whether it is free
STUDY_NAME = "autotune"
BUSY_SECONDS = 60
_ATTRIBUTES = (
    "SELECT key, value_json FROM study_user_attributes JOIN studies USING (study_id) WHERE study_name = ?"
)
_RESULTS = (
    "SELECT number, value_json FROM trials JOIN studies USING (study_id) JOIN trial_user_attributes "
    "USING (trial_id) "
    "WHERE study_name = ? AND key IN ('result', 'record') ORDER BY number"
)
_WRONG_FILE = "Name the .db file that `autotune run` made."
_FIXES = {  # by SQLite's words
    "locked": "Close the other program that is writing to it.",
    "malformed": "It is damaged. Restore it from a copy.",
    "readonly": "Its search was killed in mid-write. Copy its folder to where you may write, and read that.",
    "disk": "Check its disk, and the free space.",
}


def files_of(study: Path) -> Path:
    return study.with_name(f"{study.stem}.files")


def study_path(given: str | os.PathLike[str]) -> Path:
    """The study in a folder, or behind a link that has no files of its own beside it."""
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


def newest_study() -> Path | None:
    """The folder of the study or batch under results/ that was last written to."""
    found = [*RESULTS.glob(f"*/{DEFAULT_FILE}"), *RESULTS.glob(f"*/*/{DEFAULT_FILE}")]
    return Path(*max(found, key=os.path.getmtime).parts[:2]) if found else None


def never_started(folder: Path) -> str | None:
    """The members of a batch that have no study."""
    return (folder / LEFT_OUT_FILE).read_text() if os.path.isfile(folder / LEFT_OUT_FILE) else None


@contextmanager
def locked(study: Path) -> Iterator[None]:
    try:
        files_of(study).mkdir(parents=True, exist_ok=True)
        descriptor = os.open(files_of(study) / "lock", os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        raise AutotuneError(
            f"Cannot write beside {study}: {error.strerror}. Use a folder that you may write to."
        ) from None
    try:
        if not any(_take(descriptor, study) for _ in range(_TRIES)):
            raise AutotuneError(
                f"{study} is in use by autotune process {holder(study) or 'unknown'}. Wait for it or "
                "stop it; `autotune status` and `autotune rank` work meanwhile."
            )
        with suppress(OSError):  # a full disk must not lock out `clean`
            os.pwrite(descriptor, f"{os.getpid():<12}".encode(), 0)
        yield
    finally:
        os.close(descriptor)


def _take(descriptor: int, study: Path) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        time.sleep(0.02)
        return False
    except OSError as error:
        raise AutotuneError(
            f"Cannot lock {study}: {error.strerror}. Keep the study on a local disk."
        ) from None
    return True


def holder(study: Path) -> str | None:
    """The id of the process that is writing to the study, if one is."""
    with suppress(OSError), (files_of(study) / "lock").open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return file.read().strip() or "unknown"
    return None


@dataclass
class Study:
    path: Path
    spec: StudySpec
    settings: RunSettings
    trials: dict[int, TrialResult] = field(default_factory=dict)
    float_scores: dict[str, Score] = field(default_factory=dict)
    layer_rankings: dict[str, LayerRanking] = field(default_factory=dict)  # by its key
    measurements: list[Measurement] = field(default_factory=list)
    stop_reason: StopReason | None = None
    stored_format: int = FORMAT
    chip_checks: dict[int, ChipCheck] = field(default_factory=dict)  # the latest of each trial
    profiles: dict[int, Profile] = field(default_factory=dict)  # likewise

    @property
    def files(self) -> Path:
        return files_of(self.path)

    @property
    def why_stopped(self) -> str | None:
        """None if its search still runs, or was killed."""
        if self.stop_reason is None or (self.stop_reason.is_waiting and not holder(self.path)):
            return None
        return self.stop_reason.message

    def profile(self, result: TrialResult) -> Profile | None:
        """Unless it is of another HEF, device, batch size or camera."""
        found, device = self.profiles.get(result.trial), self.settings.device
        wanted = (result.hef_hashes, (str(device.batch_size), device.frame))
        is_current = found and (found.hef_hashes, found.settings) == wanted
        return found if found and is_current and found.device == self.measurements[-1].device else None

    def trial(self, trial: int) -> TrialResult:
        if trial not in self.trials:
            raise AutotuneError(f"{self.path} has no trial {trial}. `autotune rank` lists its trials.")
        return self.trials[trial]


def read_study(given: str | os.PathLike[str]) -> Study:
    path = study_path(given)
    if members := studies_in(path):
        raise AutotuneError(f"{path} holds several studies. Name one, such as {members[0].parent}.")
    require_file(path, "study")
    if path.suffix.lower() == ".hef":
        raise AutotuneError(
            f"{path} is a HEF, and this command takes a study. `autotune inspect` reads a HEF."
        )
    attributes, results = _tables(path)
    if not isinstance(attributes.get("format"), int):
        raise AutotuneError(f"{path} is not an autotune study. {_WRONG_FILE}")
    if attributes["format"] > FORMAT:
        raise AutotuneError(
            f"{path} has format {attributes['format']}, from a newer autotune; this one reads up to "
            f"{FORMAT}. Upgrade autotune. The study is untouched."
        )
    try:
        results |= {value["trial"]: value for key, value in attributes.items() if key.startswith("result.")}
        upgrade(attributes, results, files_of(path))
        stopped, scores = attributes.get("stop_reason"), attributes.get("float_scores", {})
        measured = (value for key, value in attributes.items() if key.startswith("measurement."))
        checks = (value for key, value in attributes.items() if key.startswith("chip_check."))
        profiles = (value for key, value in attributes.items() if key.startswith("profile."))
        return Study(
            path,
            StudySpec.model_validate(attributes["spec"]),
            RunSettings.model_validate(attributes["settings"]),
            {
                number: TrialResult.model_validate({**each, "trial": number})
                for number, each in results.items()
            },
            {resolution: Score.model_validate(score) for resolution, score in scores.items()},
            {
                key: LayerRanking.model_validate(each)
                for key, each in attributes.get("layer_rankings", {}).items()
            },
            sorted(map(Measurement.model_validate, measured), key=lambda measurement: measurement.number),
            StopReason.model_validate(stopped) if stopped else None,
            attributes["format"],
            {check.trial: check for check in map(ChipCheck.model_validate, checks)},
            {each.trial: each for each in map(Profile.model_validate, profiles)},
        )
    except (ValidationError, KeyError, AttributeError, TypeError):
        raise AutotuneError(
            f"{path} is damaged: its records cannot be read. Restore it from a copy."
        ) from None


def _tables(path: Path) -> tuple[dict[str, Any], dict[int, Any]]:
    # Not mode=ro, which could not roll back what a killed search left half written.
    address = f"{path.absolute().as_uri()}?mode=rw"
    try:
        with closing(sqlite3.connect(address, uri=True, timeout=BUSY_SECONDS)) as database:
            database.execute("BEGIN")
            attributes = {key: json.loads(text) for key, text in database.execute(_ATTRIBUTES, [STUDY_NAME])}
            return attributes, {n: json.loads(text) for n, text in database.execute(_RESULTS, [STUDY_NAME])}
    except (sqlite3.Error, ValueError) as error:
        fix = next((fix for symptom, fix in _FIXES.items() if symptom in str(error)), _WRONG_FILE)
        raise AutotuneError(f"{path} cannot be read as a study ({error}). {fix}") from None
