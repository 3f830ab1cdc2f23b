"""Reading users' files, hashing, and writing so that a crash leaves the old file or the new one."""

from __future__ import annotations

import fcntl
import hashlib
import itertools
import json
import math
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from charset_normalizer import from_bytes

from autotune.errors import AutotuneError, nearest

# The lowest rank wins, because the library's own choice misreads short files, even valid UTF-8.
# cp850 accepts any byte, so a comment in some other encoding does not make the file unreadable.
_ENCODINGS = {"utf_8": 0, "cp1252": 1, "cp850": 2, "utf_32": 3, "utf_16": 3, "utf_16_le": 4, "utf_16_be": 4}


_SCRATCH_RECORD = ".autotune-scratch"  # only a folder that holds this file is ever cleared away


def require_file(path: Path, what: str) -> None:
    if os.path.isdir(path):
        raise AutotuneError(f"{path} is a folder. Name the {what} itself.")
    if not os.path.exists(path):
        raise AutotuneError(f"The {what} {path} does not exist.{similar_path(path)}")
    if not os.access(path, os.R_OK):
        raise AutotuneError(f"The {what} {path} cannot be read. Check its permissions.")
    # Only a small regular file is opened: reading from a pipe would use up its data.
    small = os.path.isfile(path) and os.path.getsize(path) < 1024
    if small and path.read_bytes().startswith(b"version https://git-lfs.github.com/spec/"):
        raise AutotuneError(
            f"{path} is a Git LFS pointer, not the {what} itself. Run `git lfs pull` in its repository."
        )


def similar_path(path: Path) -> str:
    while path != path.parent and not os.path.isdir(path.parent):
        path = path.parent
    with suppress(OSError):
        if name := nearest(path.name, os.listdir(path.parent)):
            return f" Did you mean '{name}'?"
    return " Check the path."


def read_text(path: Path, what: str, *, most_bytes: int) -> str:
    """Read a text file in any common encoding. Line ends are kept."""
    require_file(path, what)
    with path.open("rb") as file:
        data = file.read(most_bytes + 1)
    if len(data) > most_bytes:
        raise AutotuneError(f"{path} is over {most_bytes >> 20} MB, too large for a {what}. Check the path.")
    matches = from_bytes(data, cp_isolation=list(_ENCODINGS), threshold=math.inf, preemptive_behaviour=False)
    readings = (reading for match in matches for reading in (match, *match.submatch))
    # Binary data, and UTF-16 in the wrong byte order, come out with a NUL or without any ASCII.
    texts = [text for text in readings if "\0" not in str(text) and re.search("^$|[\n -~]", str(text))]
    if not texts:
        raise AutotuneError(f"{path} is not text, so it is not a {what}. Check the path.")
    return str(min(texts, key=lambda text: _ENCODINGS[text.encoding]))


def file_hash(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def value_hash(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:24]


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some network and shared file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary name, which becomes `path` only if the block finishes."""
    partial = path.with_name(f".autotune-{uuid.uuid4().hex[:12]}.partial")
    try:
        yield partial
        if durable:
            sync(partial)
        partial.replace(path)
        if durable:
            sync(path.parent)
    except OSError as error:
        if str(error.filename) == str(partial):  # the user knows the file by its real name
            error.filename = str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


def scratch_folder_here() -> AbstractContextManager[Path]:
    """A temporary folder for a command that writes no output."""
    return scratch_folder(writable_or_temporary(Path.cwd()))


def writable_or_temporary(folder: Path) -> Path:
    return folder if os.access(nearest_folder(folder), os.W_OK) else Path(tempfile.gettempdir())


def nearest_folder(path: Path) -> Path:
    return next(folder for folder in (path.absolute(), *path.absolute().parents) if os.path.isdir(folder))


def unused(path: Path, suffix: str = "") -> Path:
    """The path with this suffix added, or else the first numbered one that is free."""
    numbers = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    paths = (path.with_name(f"{path.name}{number}{suffix}") for number in numbers)
    return next(other for other in paths if not os.path.lexists(other))


@contextmanager
def scratch_folder(near: Path) -> Iterator[Path]:
    """A temporary folder on the disk that `near` is or will be on. The system's own is often too small."""
    home = nearest_folder(near)
    remove_left_over(home)
    try:
        scratch = tempfile.TemporaryDirectory(dir=home, prefix=".autotune-", ignore_cleanup_errors=True)
    except OSError as error:
        raise AutotuneError(
            f"Cannot write to {home}: {error.strerror}. Use a folder that you may write to."
        ) from None
    root = Path(scratch.name)
    with scratch, _held(root, fcntl.LOCK_SH):
        try:
            (root / _SCRATCH_RECORD).touch()
            (root / "files").mkdir()
            yield root / "files"
        except OSError as error:
            error.filename = error.filename or str(home)  # a full disk names no file
            raise


@contextmanager
def _held(folder: Path, mode: int) -> Iterator[None]:
    """The kernel frees this lock however its holder ends."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        with suppress(*([OSError] if mode == fcntl.LOCK_SH else [])):  # some network disks cannot lock
            fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


def remove_left_over(folder: Path) -> int:
    """Remove the scratch folders that a killed autotune left in `folder`, and return their bytes."""
    freed = 0
    for record in list(folder.glob(f".autotune-*/{_SCRATCH_RECORD}")):
        with suppress(OSError), _held(record.parent, fcntl.LOCK_EX):
            freed += bytes_in(record.parent)
            shutil.rmtree(record.parent)
    return freed


def bytes_in(folder: Path) -> int:
    return sum(path.lstat().st_size for path in folder.rglob("*"))


def write_text(path: Path, text: str, *, durable: bool = True) -> None:
    with replacing(path, durable=durable) as partial:
        partial.write_bytes(text.encode(errors="replace"))


def link_or_copy(source: Path, target: Path) -> None:
    """Share a file that is never changed in place."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def is_remembered(*fact: str) -> bool:
    return _record_of(fact).exists()


def remember(*fact: str) -> None:
    """Keep a fact for this user on this machine. No study or recipe can bring one along."""
    with suppress(OSError):  # it is then found out, or asked, again
        _record_of(fact).parent.mkdir(parents=True, exist_ok=True)
        _record_of(fact).write_text(json.dumps(fact) + "\n")


def _record_of(fact: tuple[str, ...]) -> Path:
    home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(home, "autotune", value_hash(*fact))


def forget(*fact: str) -> None:
    _record_of(fact).unlink(missing_ok=True)
