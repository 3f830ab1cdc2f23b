"""The script lines that the compiler proposes in an error message."""

import re
from collections.abc import Iterable
from functools import lru_cache

from autotune.hailo.alls import syntax
from autotune.hailo.alls.checks import FORCED_RANGES, check_script, numbers_in
from autotune.hailo.alls.commands import COMMANDS
from autotune.hailo.alls.syntax import ScriptSyntaxError, parse

# Only commands that set something: none adds a layer or names a file.
_SETTERS = "|".join(name for name in COMMANDS if name.endswith("_param") or "optimization" in name)
_CALL = re.compile(rf"\b(?:{_SETTERS})\([\w\s,.=/*+\[\]{{}}-]{{1,500}}\)", re.ASCII)
_BLAMED = re.compile(r"(?i)\b(?:remov|delet|invalid|conflict)[^.\n]{0,60}\n?$")
_PLACEHOLDER = re.compile(r"[(\[=] ?(?:layer(?:_name)?s?|LAYER\w*)[\],)]")


def calls_in(message: str) -> list[str]:
    """The usable commands in an error message, as it spells them."""
    found = []
    for call in _CALL.finditer(message):
        if usable(call[0]) and not _BLAMED.search(message, max(0, call.start() - 80), call.start()):
            found.append(" ".join(call[0].split()))
    return list(dict.fromkeys(found))


def proposed_in(lines: Iterable[str], widening: float = 1) -> list[str]:
    """The commands among a failure's decisive lines, ready for a script."""
    return [command for line in lines if (command := usable(line, widening))]


@lru_cache(maxsize=1024)
def usable(line: str, widening: float = 1) -> str | None:
    """The line, if it is one sound command. The compiler refuses a range without 0, even its own."""
    if not _CALL.fullmatch(line) or _PLACEHOLDER.search(line):
        return None
    try:
        script = parse(line)
    except ScriptSyntaxError:
        return None
    edits = []
    for value in filter(None, map(script.statements[0].get, FORCED_RANGES)):
        ends = [end * widening for end in numbers_in(value)]
        if len(ends) == 2 and (widening != 1 or not ends[0] <= 0 <= ends[1]):
            edits.append((value.start, value.end, f"[{min(ends[0], 0):.3f}, {max(ends[1], 0):.3f}]"))
    line = syntax.apply(script, edits).text
    return None if any(found.severity == "error" for found in check_script(line, "", None)) else line
