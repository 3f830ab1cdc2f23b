"""One writer for each study. The kernel frees the lock however its holder ends."""

from __future__ import annotations

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from autotune.errors import AutotuneError
from autotune.study.paths import files_of

_TRIES = 20  # a reader holds the lock for an instant, to see whether it is free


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
