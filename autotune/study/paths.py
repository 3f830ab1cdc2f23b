"""Where a study's files are."""

from __future__ import annotations

import os
from pathlib import Path

DEFAULT_FILE = "study.db"
LEFT_OUT_FILE = "left-out.txt"  # in a batch's folder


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


def never_started(folder: Path) -> str | None:
    """The members of a batch that have no study."""
    return (folder / LEFT_OUT_FILE).read_text() if os.path.isfile(folder / LEFT_OUT_FILE) else None
