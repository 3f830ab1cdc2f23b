"""A command's options, as the command line and the Python functions hand them over."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from autotune.config.flags import NO_FLAGS, AnyPath, Flags

if TYPE_CHECKING:
    from optuna.samplers import BaseSampler


@dataclass(frozen=True, kw_only=True)
class Options:
    flags: Flags = NO_FLAGS  # those that override a search file
    study: AnyPath | None = None
    reuse: AnyPath | None = None
    preview: bool = False
    seed: int = 0
    dfc_python: str | None = None
    jobs: int | None = None
    scheduler: str | None = None
    sampler: str | BaseSampler | None = None
    trial: int | None = None
    program: str | None = None
    force: bool = False
    with_data: bool = False
    trust: bool = False

    @staticmethod
    def of(arguments: Mapping[str, Any]) -> Options:
        """Call it with `locals()`, so that a signature is the only list of a command's options."""
        given = {each.name: arguments[each.name] for each in fields(Options) if each.name in arguments}
        given["dfc_python"] = os.fspath(given["dfc_python"]) if given.get("dfc_python") else None
        return Options(**given, flags=Flags.of(arguments))


def user_path(given: AnyPath) -> Path:
    return Path(os.path.expanduser(given))
