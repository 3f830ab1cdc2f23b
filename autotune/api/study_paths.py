"""Where a new study goes. Nothing of another study is ever written over."""

from __future__ import annotations

import itertools
import os
import shlex
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from autotune.errors import AutotuneError
from autotune.files import sync
from autotune.study.paths import DEFAULT_FILE, LEFT_OUT_FILE, files_of, studies_in
from autotune.study.reader import read_study

RESULTS = Path("results")
_LONGEST_NAME = 80


def member_names(sources: Sequence[Path]) -> dict[Path, str]:
    """Files of one name are told apart by the folders that differ, as in n-best and s-best."""
    names = {}
    for source in sources:
        own = Path(os.path.abspath(source)).parent.parts
        namesakes = [Path(os.path.abspath(each)).parent.parts for each in sources if each.stem == source.stem]
        start = _common_length(namesakes)
        end = _common_length([parts[start:][::-1] for parts in namesakes])
        name = "-".join([*own[start : len(own) - end], source.stem])
        names[source] = name[-_LONGEST_NAME:].lstrip(".") or "model"
    return names


def _common_length(paths: list[tuple[str, ...]]) -> int:
    return len(list(itertools.takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))))


def new_batch_folder(given: Path) -> Path:
    folder = given.with_suffix("") if given.suffix == ".db" else given
    if studies_in(folder) or os.path.exists(folder / DEFAULT_FILE):
        raise AutotuneError(
            f"{folder} already holds studies. Continue with `autotune resume {shlex.quote(str(folder))}`, "
            "or name another folder."
        )
    if os.path.lexists(folder) and not os.path.isdir(folder):
        raise AutotuneError(f"{folder} is a file. For a batch, --study names a folder.")
    if os.path.lexists(folder / LEFT_OUT_FILE):
        raise AutotuneError(
            f"{folder} holds a {LEFT_OUT_FILE}, which a batch would replace. Name another folder."
        )
    return folder


def new_study_path(given: Path) -> Path:
    path = given / DEFAULT_FILE if os.path.isdir(given) or not (given.suffix or given.exists()) else given
    if os.path.lexists(path) and not _is_study(path):
        raise AutotuneError(f"{path} already exists, and is left as it is. Name another with --study.")
    if os.path.lexists(path):
        raise AutotuneError(
            f"{path} already exists, and is left as it is. Continue with `autotune resume "
            f"{shlex.quote(str(path))}`, or name another with --study."
        )
    neighbours = list(path.parent.iterdir()) if os.path.isdir(files_of(path)) else []
    for other in neighbours:
        if files_of(other) == files_of(path) and _is_study(other):
            raise AutotuneError(
                f"{path} would share {files_of(path).name} with the study {other.name}. Give --study a name "
                "that differs before its last dot."
            )
    return path


def _is_study(path: Path) -> bool:
    with suppress(AutotuneError):
        return os.path.isfile(path) and bool(read_study(path))
    return False


def move_inputs(scratch: Path, inputs: Path) -> None:
    try:
        inputs.mkdir(exist_ok=True)
        for file in scratch.iterdir():
            target = inputs / file.name
            target.unlink(missing_ok=True)  # left by a run that was killed before it had a study
            shutil.move(file, target)
            sync(target)
        for folder in (inputs, inputs.parent):
            sync(folder)
    except OSError as error:
        shutil.rmtree(inputs, ignore_errors=True)
        raise AutotuneError(
            f"Cannot write to {inputs}: {error.strerror}. Free some space, or pass another --study."
        ) from None
