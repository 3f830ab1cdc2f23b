"""Writing to the terminal, and exit statuses. Users' text stays text, and a closed terminal ends nothing."""

import json
import os
import re
import shutil
import sys
import textwrap
from collections.abc import Iterable
from typing import TextIO

from autotune.output.text.lines import Verbatim

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
NO_WINNER = 1
BAD_INPUT = 2
INTERRUPTED = 130


def printable(text: str) -> str:
    return _CONTROL.sub("?", text)


def width() -> int:
    return max(40, shutil.get_terminal_size().columns)


def _write(text: str, stream: TextIO, ignored: type[OSError]) -> None:
    encoding = stream.encoding or "utf-8"
    try:
        stream.write(text.encode(encoding, "replace").decode(encoding))
        stream.flush()
    except OSError as error:
        # Python flushes once more on its way out, which would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        if not isinstance(error, ignored):
            raise


def write_data(text: str) -> None:
    """JSON or CSV. A reader may stop early, but a file that is cut short is an error."""
    _write(text, sys.stdout, BrokenPipeError)


def wrapped(line: str) -> list[str]:
    """Wrap a sentence to the terminal. A long path is never split."""
    if len(line) <= width():
        return [line]
    indent = " " * (len(line) - len(line.lstrip()) + 2)
    return textwrap.wrap(
        line, width(), subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )


def say(lines: Iterable[str], stream: TextIO | None = None, *, wrap: bool = True) -> None:
    shown = []
    for text in lines:
        for line in map(printable, text.split("\n")):
            shown += wrapped(line) if wrap and not isinstance(text, Verbatim) else [line]
    _write("".join(f"{line}\n" for line in shown), stream or sys.stdout, OSError)


def say_json(value: object) -> None:
    write_data(json.dumps(value, indent=2, allow_nan=False) + "\n")


def complain(message: str) -> None:
    say([message], sys.stderr, wrap=False)
