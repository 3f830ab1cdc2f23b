"""Finding what a data set's file names, also after the set was moved from another machine."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

VAL_NAMES = ("val", "valid", "validation")
_SPLIT = re.compile(r"(train(ing)?|val(id|idation)?|test)\d*", re.IGNORECASE)


def as_written(text: str) -> PurePosixPath:
    """Read a path from any system. A Windows drive makes it absolute."""
    return PurePosixPath(re.sub("^[A-Za-z]:/", "/", os.path.expanduser(text.strip().replace("\\", "/"))))


def shared_parts(written: Sequence[PurePosixPath]) -> dict[bool, int]:
    """Count the parts that all absolute paths start with, and those that all relative ones do.

    A set moves as a whole, so only these may be missing at its new place.
    """
    kinds = {kind: [path.parts for path in written if path.is_absolute() == kind] for kind in (True, False)}
    return {kind: len(os.path.commonprefix(parts)) for kind, parts in kinds.items()}  # noqa: RUF071


def tails(path: PurePosixPath, bases: Sequence[Path], least: int = 0) -> Iterator[Path]:
    """Yield `path` below each base, then ever shorter ends of it that have at least so many parts."""
    for start in range(max(1, len(path.parts) + 1 - max(1, least))):
        yield from (base.joinpath(*path.parts[start:]) for base in bases)
        if start == len(path.parts) - 2 and _SPLIT.fullmatch(path.parts[start]) and not path.suffix:
            return  # without its split's name, valid/images could match the training photos


def existing(path: Path) -> Path | None:
    """Return the absolute path if it exists. macOS stores an accent apart from its letter."""
    for text in dict.fromkeys([str(path), *(unicodedata.normalize(f, str(path)) for f in ("NFC", "NFD"))]):
        if os.path.exists(text):
            # After a link, .. means the parent of its target.
            short = os.path.abspath(text)
            is_same = ".." not in text or (os.path.exists(short) and os.path.samefile(short, text))
            return Path(short if is_same else os.path.realpath(text))
    return None


def first_existing(candidates: Iterator[Path] | Sequence[Path]) -> Path | None:
    return next(filter(None, map(existing, candidates)), None)


def missing_photos(source: Path, names: Sequence[str]) -> list[str]:
    if not names:
        return []
    return [f"Skipped {len(names):,} photos that {source} lists but that do not exist, such as {names[0]}."]
