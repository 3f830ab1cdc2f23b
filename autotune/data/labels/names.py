"""Class names as they are shown, and as they are matched to a model's."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Sequence

_UNPRINTABLE = re.compile(r"(\x1b\[[\d;]*m|[\s\x00-\x1f\x7f-\x9f\ud800-\udfff])+")


def class_names(written: Iterable[object]) -> list[str]:
    """Return each name as one line of plain text. A class without a name gets its number."""
    lines = (_UNPRINTABLE.sub(" ", "" if name is None else str(name)).strip() for name in written)
    return [line or str(number) for number, line in enumerate(lines)]


def numbers_by_name(labelled: Sequence[str], names: Sequence[str]) -> list[int | None]:
    """Return the number in `names` of each class of the labels, or None where its name does not tell."""
    mine, theirs = ([folded(re.sub(r"[\s_-]+", " ", name)) for name in each] for each in (labelled, names))
    numbers: list[int | None] = []
    for number, name in enumerate(mine):
        if name and theirs[number : number + 1] == [name]:  # ImageNet has some names twice
            numbers.append(number)
        else:
            numbers.append(theirs.index(name) if name and theirs.count(name) == 1 else None)
    return numbers


def folded(name: str) -> str:
    """Remove what differs between systems: the letter case, and how an accent is stored."""
    return unicodedata.normalize("NFC", name).strip().casefold()
