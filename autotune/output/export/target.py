"""Swapping finished files into their folder. Only what its manifest lists is ever replaced or deleted."""

import json
import os
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from autotune.errors import AutotuneError
from autotune.files import file_hash, link_or_copy, sync, unused, write_text
from autotune.runtime.model import MANIFEST

FileHashes = dict[str, str | None]  # each file's hash, by its path in the folder


class FolderTaken(AutotuneError):
    """Writing there would replace something that must stay."""


def record_in(folder: Path) -> FileHashes:
    """The files that autotune wrote to this folder, and that are still there."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        listed = {**manifest["files"], MANIFEST: None} if "autotune" in manifest["versions"] else {}
    except (OSError, ValueError, KeyError, TypeError):
        return {}
    inside = os.path.realpath(folder)  # a manifest may come from anyone
    return {
        name: sha256
        for name, sha256 in listed.items()
        if os.path.isfile(folder / name)
        and Path(os.path.realpath((folder / name).parent)).is_relative_to(inside)
    }


def write_record(folder: Path, files: Mapping[str, str | None], **facts: Any) -> None:
    manifest = {**facts, "files": files}
    manifest.setdefault("versions", {"autotune": version("hailo-autotune")})
    write_text(folder / MANIFEST, json.dumps(manifest, indent=2) + "\n")


def hashes_in(folder: Path) -> dict[str, str]:
    files = (path for path in sorted(folder.rglob("*")) if path.is_file())
    return {path.relative_to(folder).as_posix(): file_hash(path) for path in files}


def require_room(folder: Path, names: Iterable[str], *, force: bool) -> None:
    """Raise unless these files can be written without harm."""
    if os.path.lexists(folder) and not folder.is_dir():
        raise FolderTaken(f"{folder} is a file. Name a folder with -o.")
    earlier = record_in(folder)
    if foreign := [name for name in names if name not in earlier and _is_taken(folder, name)]:
        raise FolderTaken(
            f"{folder} holds files that autotune did not write: {', '.join(foreign)}. They are never "
            "replaced, not even with --force. Choose another folder with -o."
        )
    if earlier and not force:
        raise FolderTaken(
            f"{folder} already holds an export, and is left as it is. Choose another folder, or pass "
            "--force to replace it."
        )


def _is_taken(folder: Path, name: str) -> bool:
    parents = (folder / parent for parent in Path(name).parents[:-1])
    return os.path.lexists(folder / name) or any(
        os.path.lexists(each) and not each.is_dir() for each in parents
    )


def beside(folder: Path) -> Path:
    """The folder's parent. It is the folder itself where files cannot be renamed from there into it."""
    folder = Path(os.path.realpath(folder))
    if folder.is_dir() and (os.path.ismount(folder) or not os.access(folder.parent, os.W_OK)):
        return folder
    return folder.parent


def sibling(folder: Path, word: str, suffix: str = "") -> Path:
    """A free name such as release.rejected."""
    path = unused(beside(folder) / f"{Path(os.path.realpath(folder)).name}.{word}", suffix)
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def swap_in(staging: Path, folder: Path, *, force: bool) -> list[str]:
    """Move the staged files, all or none. Returns a line for each old file that is kept beside the folder."""
    new = record_in(staging)
    require_room(folder, new, force=force)
    for name in new:
        sync(staging / name)
    if not os.path.lexists(folder):
        folder.absolute().parent.mkdir(parents=True, exist_ok=True)
        staging.rename(folder)
        return []
    old, backup = record_in(folder), sibling(folder, "earlier")
    changed = [name for name, sha256 in old.items() if sha256 and file_hash(folder / name) != sha256]
    kept = dict.fromkeys(changed, "had been changed since it was exported")
    if not any(name.endswith(".hef") for name in new):
        kept |= {name: "has no successor in a preview" for name in old if name.endswith(".hef")}
    try:
        for name in old:  # a whole copy outlives a kill in the middle of the swap
            (backup / name).parent.mkdir(parents=True, exist_ok=True)
            link_or_copy(folder / name, backup / name)
    except BaseException:
        shutil.rmtree(backup, ignore_errors=True)
        raise
    try:
        _move(staging, folder, new, old)
    except BaseException:
        _move(backup, folder, old, new)
        shutil.rmtree(backup, ignore_errors=True)
        raise
    _remove(backup, old.keys() - kept.keys())
    return [f"{name} {why}. It is kept as {backup / name}." for name, why in kept.items()]


def _move(source: Path, folder: Path, new: FileHashes, old: FileHashes) -> None:
    with suppress(OSError):  # on a full disk, the files can still be moved
        write_record(folder, dict.fromkeys([*old, *new]), note="This export was cut short. Write it again.")
    for name in sorted(new, key=lambda name: name == MANIFEST):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).replace(folder / name)
    _remove(folder, old.keys() - new.keys(), keep_folder=True)


def remove_recorded(folder: Path) -> None:
    _remove(folder, record_in(folder))


def _remove(folder: Path, names: Iterable[str], *, keep_folder: bool = False) -> None:
    """Remove these files, and the folders that this leaves empty."""
    for name in names:
        (folder / name).unlink(missing_ok=True)
        for parent in Path(name).parents[: -1 if keep_folder else None]:
            with suppress(OSError):
                (folder / parent).rmdir()
