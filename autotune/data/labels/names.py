"""Class names as they are shown."""

from __future__ import annotations

import re
from collections.abc import Iterable

_UNPRINTABLE = re.compile(r"(\x1b\[[\d;]*m|[\s\x00-\x1f\x7f-\x9f\ud800-\udfff])+")


def class_names(written: Iterable[object]) -> list[str]:
    """Return each name as one line of plain text. A class without a name gets its number."""
    lines = (_UNPRINTABLE.sub(" ", "" if name is None else str(name)).strip() for name in written)
    return [line or str(number) for number, line in enumerate(lines)]
