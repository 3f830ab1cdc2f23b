"""Where a study's files are, and the lock that allows one writer. The kernel frees it however that ends."""

from __future__ import annotations

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from autotune.errors import AutotuneError

DEFAULT_FILE = "study.db"
LEFT_OUT_FILE = "left-out.txt"  # in a batch's folder
_TRIES = 20  # a reader holds the lock for an instant, to see whether it is free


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
