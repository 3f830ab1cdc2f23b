"""The options of a search, as the command line and the Python functions hand them over."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from autotune.config.flags import NO_FLAGS, AnyPath, Flags

if TYPE_CHECKING:
    from optuna.samplers import BaseSampler


@dataclass(frozen=True, kw_only=True)
class ResumeOptions:
    flags: Flags = NO_FLAGS
    dfc_python: str | None = None
    jobs: int | None = None
    scheduler: str | None = None
    sampler: str | BaseSampler | None = None
    trust: bool = False


@dataclass(frozen=True, kw_only=True)
class RunOptions(ResumeOptions):
    study: AnyPath | None = None
    reuse: AnyPath | None = None
    preview: bool = False
    seed: int = 0


def user_path(given: AnyPath) -> Path:
    return Path(os.path.expanduser(given))
