"""Reading users' files, hashing, and writing so that a crash leaves the old file or the new one."""

from __future__ import annotations

import codecs
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from autotune.errors import AutotuneError, nearest

_MARKS = (
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16, whose mark it starts with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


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


def encoding_of(start: bytes) -> str:
    """The encoding that a file's first bytes point to."""
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    sample = start[:400]
    if sample[1::2].count(0) > len(sample) * 0.4:
        return "utf-16-le"
    return "utf-16-be" if sample[::2].count(0) > len(sample) * 0.4 else "utf-8"


def read_text(path: Path, what: str, *, most_bytes: int) -> str:
    """A text file as any editor saves it. Line ends are kept."""
    require_file(path, what)
    with path.open("rb") as file:
        data = file.read(most_bytes + 1)
    if len(data) > most_bytes:
        raise AutotuneError(f"{path} is over {most_bytes >> 20} MB, too large for a {what}. Check the path.")
    try:
        text = data.decode(encoding_of(data))
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    if "\0" in text:
        raise AutotuneError(f"{path} is not text, so it is no {what}. Check the path.")
    return text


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
    partial = path.with_name(f".{uuid.uuid4().hex[:12]}.partial")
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


def write_text(path: Path, text: str, *, durable: bool = True) -> None:
    with replacing(path, durable=durable) as partial:
        partial.write_bytes(text.encode(errors="replace"))


def link_or_copy(source: Path, target: Path) -> None:
    """Share a file that is never changed in place."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
