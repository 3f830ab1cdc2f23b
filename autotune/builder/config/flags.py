"""A command's options. Those that override a search file stay as typed, for the file's checks to judge."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from autotune.errors import AutotuneError, Key
from autotune.values import archs

if TYPE_CHECKING:
    from optuna.samplers import BaseSampler

AnyPath = str | os.PathLike[str]
Typed = str | float | None


def _sets(*key: str) -> Any:
    return field(default=None, metadata={"key": key})


@dataclass(frozen=True, kw_only=True)
class Flags:
    calib: AnyPath | None = _sets("calibration", "data")
    val: AnyPath | None = _sets("validation")
    arch: str | None = _sets("arch")
    script: AnyPath | None = _sets("script")
    resolution: str | Sequence[str] | None = _sets("space", "resolution")
    program: str | None = _sets("program")
    classes: str | Sequence[str] | None = _sets("classes")
    device: str | None = _sets("device", "host")
    device_python: str | None = _sets("device", "python")
    batch_size: Typed = _sets("device", "batch_size")
    frame: str | None = _sets("device", "frame")
    trials: Typed = _sets("budget", "trials")
    hours: Typed = _sets("budget", "hours")
    until: str | None = _sets("budget", "until")
    maximize: str | None = _sets("goal", "maximize")
    min_fps: Typed = _sets("goal", "min_fps")
    max_latency: Typed = _sets("goal", "max_latency_ms")
    min_snr: Typed = _sets("goal", "min_snr_db")
    min_agreement: Typed = _sets("goal", "min_agreement")
    min_accuracy_kept: Typed = _sets("goal", "min_accuracy_kept")
    isolate: bool | None = _sets("limits", "isolate")
    limits: Mapping[str, str] | None = None

    @staticmethod
    def of(arguments: Mapping[str, Any]) -> Flags:
        """Those among a command's or a function's arguments. On the command line, two may be repeated."""
        given = {each.name: arguments[each.name] for each in fields(Flags) if each.name in arguments}
        if isinstance(given.get("arch"), list):
            given["arch"] = ",".join(given["arch"]) or None
        if arguments.get("limit"):
            given["limits"] = {
                name: value for name, _, value in (each.partition("=") for each in arguments["limit"])
            }
        return Flags(**given)

    @property
    def sets_the_clock(self) -> bool:
        return self.hours is not None or self.until is not None

    def chips(self) -> list[str]:
        """What --arch names, where it may name several."""
        try:
            return [] if self.arch is None else archs(self.arch)
        except ValueError as error:
            raise AutotuneError(f"--arch: {error}") from None

    def given(self) -> Iterator[tuple[Key, str, object]]:
        """The search file's key, the flag and the value, for each flag that was given."""
        for name, key in _KEYS.items():
            value = getattr(self, name)
            if value == "":  # an unset shell variable, which as a path would mean the working folder
                raise AutotuneError(f"{flag_for(key)} is empty. Give it a value, or leave it out.")
            if value is None:
                continue
            if name in ("calib", "val", "script"):
                value = os.path.abspath(os.path.expanduser(value))
            elif name == "resolution":
                listed = [value] if isinstance(value, str) else value
                # In a file, [640, 320] may mean one rectangle. Here it is plainly a list of squares.
                sizes = (size for each in listed for size in str(each).split(","))
                value = [re.sub(r"^\s*(\d+)\s*$", r"\1x\1", size) for size in sizes]
            yield key, str(flag_for(key)), value
        for name, limit in (self.limits or {}).items():
            if limit == "":
                raise AutotuneError("--limit takes NAME=VALUE, such as --limit compile=4h.")
            yield ("limits", name.strip()), "--limit", str(limit)


_KEYS: dict[str, Key] = {each.name: each.metadata["key"] for each in fields(Flags) if each.metadata}
NO_FLAGS = Flags()


def flag_for(key: Key) -> str | None:
    name = next((name for name, target in _KEYS.items() if target == key), None)
    return name and f"--{name.replace('_', '-').replace('program', 'for')}"


@dataclass(frozen=True, kw_only=True)
class Options:
    flags: Flags = NO_FLAGS  # those that override a search file
    study: AnyPath | None = None
    reuse: AnyPath | None = None
    against: AnyPath | None = None
    preview: bool = False
    seed: int = 0
    dfc: str | None = None
    dfc_python: str | None = None
    jobs: int | None = None
    scheduler: str | None = None
    sampler: str | BaseSampler | None = None
    trial: int | None = None
    force: bool = False
    with_data: bool = False
    trust: bool = False

    @staticmethod
    def of(arguments: Mapping[str, Any]) -> Options:
        """Call it with `locals()`, so that a signature is the only list of a command's options."""
        given = {each.name: arguments[each.name] for each in fields(Options) if each.name in arguments}
        given["dfc_python"] = os.fspath(given["dfc_python"]) if given.get("dfc_python") else None
        if given.get("dfc") == "":
            raise AutotuneError("--dfc is empty. Give it a value, or leave it out.")
        return Options(**given, flags=Flags.of(arguments))


def user_path(given: AnyPath) -> Path:
    return Path(os.path.expanduser(given))
