"""Stored commands and programs. A study or a recipe may come from anyone, so they run only if allowed."""

import os
from collections.abc import Iterable
from pathlib import Path

from autotune.builder.spec import BuildSpec
from autotune.errors import AutotuneError
from autotune.files import is_remembered, remember
from autotune.search.study.files import studies_in
from autotune.search.study.reader import Study

_ALLOWED = "may run"


def allow_stated(spec: BuildSpec | None, *programs: str | None) -> None:
    """Remember what this user has stated, so that it needs no --trust later."""
    if spec and spec.goal.score_command:
        remember(_ALLOWED, spec.goal.score_command, os.path.realpath(spec.score_folder))
    for program in programs:
        if program:
            remember(_ALLOWED, program)


def require_command(source: Path, command: str | None, folder: str | Path, *, trust: bool) -> None:
    """The same words mean another script in another folder, so the folder is part of what is allowed."""
    if command:
        folder = os.path.realpath(folder)
        _require(source, f"a score_command, to be run in {folder}", (command, folder), trust=trust)


def require_study(study: Study, programs: Iterable[str | None], *, trust: bool) -> None:
    """Check the study's command, and those of `programs` that came along with it."""
    require_command(study.path, study.spec.goal.score_command, study.spec.score_folder, trust=trust)
    home = Path(os.path.realpath(study.path)).parent
    if len(studies_in(home.parent)) > 1:  # a batch
        home = home.parent
    for program in programs:
        if program and _lies_in(home, program):
            _require(study.path, "a program that lies in its own folder", (program,), trust=trust)


def _lies_in(home: Path, program: str) -> bool:
    path = Path(os.path.expanduser(program))
    if not path.is_absolute():
        return "/" in program
    # A virtual environment's python is a link that leads out of it, and still runs its code.
    return any(Path(os.path.realpath(each)).is_relative_to(home) for each in (path, *path.parents))


def _require(source: Path, what: str, fact: tuple[str, ...], *, trust: bool) -> None:
    if trust:
        remember(_ALLOWED, *fact)
    elif not is_remembered(_ALLOWED, *fact):
        raise AutotuneError(
            f"{source} holds {what}. You have not stated it on this machine:\n  {fact[0]}\n"
            "Nothing was run. If you trust it, run the same command again with --trust."
        )
