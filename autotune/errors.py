"""The errors that reach a user as a message instead of a traceback."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from typing import Union

Key = tuple[Union[str, int], ...]  # noqa: UP007 (an export runs this file on Python 3.9)


class AutotuneError(Exception):
    """Bad input or set-up. The message names the cause and the fix."""

    def __init__(self, message: str, *, key: Key = ()) -> None:
        super().__init__(message)
        self.key = key  # the search-file entry at fault, so that a caller can add its file and line


class NoWinner(AutotuneError):
    """Not bad input: nothing that was built meets the goal."""

    def __init__(self, *lines: str) -> None:
        super().__init__("\n".join(lines))
        self.lines = lines


def nearest(wrong: str, valid: Iterable[str]) -> str | None:
    """The valid word that `wrong` is probably a misspelling of."""
    by_lower_case = {name.lower(): name for name in valid}
    close = difflib.get_close_matches(wrong.lower()[:200], by_lower_case, n=1, cutoff=0.55)
    return by_lower_case[close[0]] if close else None


def suggestion(wrong: str, valid: Iterable[str]) -> str:
    """A sentence that offers the nearest valid word, or all of them if they are few."""
    words = list(dict.fromkeys(valid))
    if word := nearest(wrong, words):
        return f" Did you mean '{word}'?"
    return f" Choose from: {', '.join(words)}." if 0 < len(words) <= 16 else ""
