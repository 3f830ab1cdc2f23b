"""Raw log bytes as clean lines, a block at a time and in bounded memory."""

from __future__ import annotations

import codecs
import re
from datetime import datetime
from json import detect_encoding

LONGEST_LINE = 4000
_WRAP = 1 << 16  # longer lines are broken, at the same places however the bytes arrive

# Pasted logs lose the escape byte, or show it as `e`, `^[` or a replacement glyph.
_BARE_CODE = r"\[(?:\d{1,3}(?:;\d{1,3}){0,5}m(?!\s?\d+s\])|\?25[lh]|\d?[KA](?![\w\]]))"
_COLOUR = re.compile(rf"(?:\x1b|\^\[|\\x1b|\\033|\\e|[\ufffd\u241b])\[[0-9;?]{{0,20}}[A-Za-z]|{_BARE_CODE}")
_E_CODE = re.compile(rf"\\?e{_BARE_CODE}")
_E_STARTS_A_WORD = re.compile(rf"(?<![A-Za-z])e{_BARE_CODE}")
_STRAIGHT = {"\u2018": "'", "\u2019": "'", "\u201c": '"', "\u201d": '"', "\u00a0": " ", "\0": "", "\r": "\n"}
_PREFIX = re.compile(
    # What a forum quote, Docker Compose or a CI service puts before every line; then the logger's own prefix.
    r"(?:>(?: |$)){0,5}(?:[A-Za-z][\w.-]{0,60}[-_]\d{1,3} {1,20}\| )?(?:\d{4}-[\d-]{5}T[\d:.]{8,18}Z )?"
    r"\s*(?:\[?(?P<time>\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d)(?:[.,]\d+)?\]?\s*)?"
    r"(?:- \w+ - \S+ - |(?:\[default\] )?(?:\[(?:info|debug)\])?)\s*"
)


class LineSplitter:
    def __init__(self) -> None:
        self._start = b""
        self._decoder: codecs.IncrementalDecoder | None = None
        self._unfinished = ""

    def feed(self, data: bytes, *, final: bool = False) -> str:
        """The complete lines that `data` adds, as one text."""
        if self._decoder is None:
            self._start += data
            if len(self._start) < 4 and not final:
                return ""
            # A log that was emptied while open starts with NULs, which are no sign of UTF-16.
            encoding = detect_encoding(self._start[:4]) if any(self._start[:2]) else "utf-8"
            self._decoder = codecs.getincrementaldecoder(encoding)(errors="replace")
            data, self._start = self._start, b""
        text = self._decoder.decode(data, final)
        for odd, plain in _STRAIGHT.items():
            text = text.replace(odd, plain)
        lines = (self._unfinished + text).split("\n")
        if max(map(len, lines)) > _WRAP:
            lines = [line[at : at + _WRAP] for line in lines for at in range(0, len(line) or 1, _WRAP)]
        self._unfinished = "" if final else lines.pop()
        return "".join([f"{_without_colour(line) if '[' in line else line}\n" for line in lines])


def _without_colour(line: str) -> str:
    # In `infeasible[0m` the e is the word's. It stands for the escape byte only where it also starts a word.
    if "e[" in line and _E_STARTS_A_WORD.search(line):
        line = _E_CODE.sub("", line)
    return _COLOUR.sub("", line)


def is_binary(start: bytes) -> bool:
    text = start.decode(detect_encoding(start) if any(start[:2]) else "utf-8", "replace").replace("\0", "")
    odd = sum(char == "\ufffd" or (char < " " and char not in "\t\n\r\b\x1b") for char in text)
    return odd > 32 and odd > 0.15 * len(text)


def split_prefix(line: str) -> tuple[str | None, str]:
    """A line's timestamp, and its message without the logger's prefix."""
    prefix = _PREFIX.match(line)
    assert prefix is not None  # every part of it is optional
    message = line[prefix.end() :].rstrip()
    if len(message) > LONGEST_LINE:
        message = f"{message[: LONGEST_LINE // 2]} ... {message[-LONGEST_LINE // 2 :]}"
    return prefix["time"], message


def seconds_of(stamp: str) -> float | None:
    try:
        return (datetime.fromisoformat(stamp) - datetime(2000, 1, 1)).total_seconds()
    except ValueError:
        return None


def number_of(text: str) -> float | None:
    """Logs follow the locale: 2,194.62 and 2.194,62 and 115,883 all occur."""
    if text.rfind(",") > text.rfind(".") and text.count(",") == 1:
        text = text.replace(".", "").replace(",", ".")
    try:
        return float(text.replace(",", ""))
    except ValueError:
        return None
