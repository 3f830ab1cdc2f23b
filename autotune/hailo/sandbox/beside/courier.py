"""The other side of SSH: a store of files by hash, and a stage's folder that is mirrored to autotune."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, Container

from autotune.hailo.sandbox.beside.channel import CHUNK_BYTES, Channel
from autotune.hailo.sandbox.beside.tree import PROCESSES, end_left_over, is_alive, own_identity
from autotune.hailo.sandbox.beside.warden import guard

HOME = "~/.cache/autotune"
STAYS = ".har"  # only the compiler reads one, and it can take hundreds of megabytes
_NOT_SENT = r"\.har$|\.scratch$|^core(\.\d+)?$"
_BORROWED, _FORGOTTEN_SECONDS = "borrowed", 86400
LEASE_SECONDS = 90  # for a dead network, which delivers no end of the input


def _hash(path: Path) -> str | None:
    digest = hashlib.sha256()
    with suppress(FileNotFoundError), path.open("rb") as file:
        while block := file.read(CHUNK_BYTES):
            digest.update(block)
        return digest.hexdigest()
    return None


def _stored(name: str, content: str) -> str:
    return content + Path(name).suffix


def evict(store: Path, limit: int, keep: Container[str]) -> None:
    """Delete the least recently used files until the store fits in `limit` bytes."""
    with suppress(FileNotFoundError):  # another stage is doing the same
        files = [(file.stat(), file) for file in store.iterdir() if file.is_file()]
        excess = sum(status.st_size for status, _ in files) - limit
        for status, file in sorted(files, key=lambda pair: pair[0].st_mtime):
            being_sent = file.suffix == ".partial" and time.time() - status.st_mtime < LEASE_SECONDS
            if excess > 0 and file.name not in keep and not being_sent:
                file.unlink()
                excess -= status.st_size


def _sweep(store: Path) -> None:
    """A stage's folder is named after its warden. End and remove those whose warden was killed."""
    for folder in store.parent.glob(f"{store.name}.*"):
        if not is_alive(folder.suffix[1:]):
            end_left_over(folder)
            shutil.rmtree(folder, ignore_errors=True)


def _share(source: Path, target: Path) -> None:
    target.parent.mkdir(exist_ok=True)
    target.unlink(missing_ok=True)
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
    os.utime(target)


def _gather(channel: Channel, store: Path, inputs: dict[str, str]) -> None:
    """Bring the inputs to the working folder, and ask for those that the store lacks."""
    missing = []
    for name, content in inputs.items():
        with suppress(FileNotFoundError):
            _share(store / _stored(name, content), Path(name))
        if _hash(Path(name)) != content:
            Path(name).unlink(missing_ok=True)
            missing.append(name)
    channel.send({"missing": missing})
    for name in missing:
        with open(name, "wb") as file:
            while chunk := channel.receive()[1]:
                file.write(chunk)
        _share(Path(name), store / _stored(name, inputs[name]))  # its hash is checked before each later use


class _Mirror:
    """Files are followed by inode, since the compiler rotates its logs."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._open: dict[int, BinaryIO] = {}  # an open file's inode is not reused

    def send(self, paths: list[Path]) -> None:
        names = {}
        for path in paths:
            with suppress(FileNotFoundError):
                file = path.open("rb")
                inode = os.fstat(file.fileno()).st_ino
                if self._open.setdefault(inode, file) is not file:
                    file.close()
                names[inode] = path.name
        self._channel.send({"names": list(names.items())})
        for inode in names:
            source = self._open[inode]
            size = os.fstat(source.fileno()).st_size
            if size < source.tell():
                source.seek(0)
            while source.tell() < size:
                self._channel.send({"inode": inode, "at": source.tell()}, source.read(CHUNK_BYTES))


def deliver(channel: Channel, job: dict[str, Any]) -> dict[str, Any]:
    """Guard a stage in a folder of its own, which is gone afterwards."""
    has_expired = False

    def within_lease() -> None:
        nonlocal has_expired
        has_expired = has_expired or channel.silence > LEASE_SECONDS
        if has_expired:
            raise EOFError

    os.umask(0o077)  # the machine may have other users
    channel.waiting, mirror = within_lease, _Mirror(channel)
    store = Path(HOME, job["store"]).expanduser()
    folder = store.with_suffix(f".{own_identity()}")
    try:
        _sweep(store)
        evict(store, job["disk"], [_stored(*each) for each in job["inputs"].items()])
        folder.mkdir(parents=True)
        os.chdir(folder)
        _gather(channel, store, job["inputs"])
        for name, text in job["texts"].items():
            Path(name).write_bytes(text.encode())
        verdict = guard(channel, job, lambda: mirror.send([*filter(Path.is_file, Path().glob("*.log*"))]))
        within_lease()  # autotune then takes it for a lost connection
        given = (*job["inputs"], *job["texts"], PROCESSES)
        made = [path for path in Path().iterdir() if path.is_file() and path.name not in given]
        verdict["kept"] = {}
        for path in (each for each in made if each.suffix == STAYS and Path("reply.json").exists()):
            verdict["kept"][path.name] = content, _ = str(_hash(path)), path.stat().st_size
            _share(path, store / _stored(path.name, content))
        mirror.send([path for path in made if not re.search(_NOT_SENT, path.name)])
        return verdict
    except OSError as error:
        problem = f"{HOME} cannot be used there ({error}). Check its free space and permissions"
        return {"ending": "unstartable", "problem": problem}
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def hold(channel: Channel, request: dict[str, Any]) -> None:
    """Guard the store of a command without a study, which nobody would clean after a kill.

    When the connection ends, the photos and the model go. The HARs hold hours of work, and autotune may
    only have been cut off, so they go with `free`, or a day later.
    """
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    store = Path(HOME, request["store"]).expanduser()
    with suppress(OSError):
        for mark in store.parent.glob(f"*/{_BORROWED}"):
            if time.time() - mark.parent.stat().st_mtime > _FORGOTTEN_SECONDS:
                shutil.rmtree(mark.parent)
        os.umask(0o077)
        store.mkdir(parents=True, exist_ok=True)
        (store / _BORROWED).touch()
    with suppress(EOFError):
        channel.receive()
    for file in store.glob("*.*"):
        if file.suffix != STAYS:
            file.unlink(missing_ok=True)


def free(channel: Channel, request: dict[str, Any]) -> int:
    """Delete a store, and return its bytes."""
    store = Path(HOME, request["store"]).expanduser()
    size = sum(file.stat().st_size for file in store.glob("*"))
    shutil.rmtree(store, ignore_errors=True)
    _sweep(store)
    with suppress(OSError):  # unless another study has files there
        store.parent.rmdir()
    return size
