"""Small changes to a script that keep its comments, order and spacing."""

import re
from collections.abc import Iterable

from autotune.hailo.alls.syntax import Script, Statement, parse

Edit = tuple[int, int, str]
_REST_OF_LINE = re.compile(r"[ \t]*(\r\n|\n|\r|\Z)")
_COMMENT = re.compile(r"""["][^"\r\n]*"|'[^'\r\n]*'|\{[^{}]*\}|(#[^\r\n]*(?:\r\n|\n|\r))""")


def apply(script: Script, edits: Iterable[Edit]) -> Script:
    """Replace spans of the text. An edit inside an earlier, wider one is void."""
    pieces, done = [], 0
    for start, end, text in sorted(edits, key=lambda edit: (edit[0], -edit[1])):
        if start >= done:
            pieces += [script.text[done:start], text]
            done = end
    return parse("".join(pieces) + script.text[done:]) if pieces else script


def replacement(script: Script, start: int, end: int, text: str = "") -> Edit:
    """Put `text` in place of a span of whole tokens, keeping the comments between them."""
    comments = filter(None, _COMMENT.findall(script.text, start, end))
    return start, end, text + "".join(f" {comment}" for comment in comments)


def removal(script: Script, statement: Statement) -> Edit:
    """Remove a statement, and its line if nothing else is on it."""
    rest = _REST_OF_LINE.match(script.text, statement.end)
    start = statement.start
    while rest and start and script.text[start - 1] in " \t":
        start -= 1
    if rest and (start == 0 or script.text[start - 1] in "\r\n"):
        return replacement(script, start, rest.end())
    return replacement(script, statement.start, statement.end)


def without(script: Script, statements: Iterable[Statement]) -> Script:
    return apply(script, [removal(script, statement) for statement in statements])


def append(script: Script, lines: str) -> Script:
    if not lines.strip():
        return script
    newline = "\r\n" if "\r\n" in script.text else "\n"
    text = script.text if script.text.endswith("\n") or not script.text else script.text + newline
    return parse(text + re.sub(r"\r\n?|\n", newline, lines.rstrip("\r\n")) + newline)


def set_argument(
    script: Script, command: str, keyword: str, value: str, feature: str | None = None
) -> Script:
    """Change the argument where it is written, else add it to the command, else add the command."""
    statements = script.find(command, feature)
    written = [a.value for statement in statements for a in statement.arguments if a.keyword == keyword]
    if written:
        return apply(script, [(old.start, old.end, value) for old in written if old.text != value])
    if not statements:
        return append(script, f"{command}({feature + ', ' if feature else ''}{keyword}={value})")
    last = statements[-1]
    at = last.arguments[-1].value.end if last.arguments else last.end - 1
    return apply(script, [(at, at, f"{', ' if last.arguments else ''}{keyword}={value}")])


def remove_arguments(script: Script, command: str, keywords: Iterable[str]) -> Script:
    """A statement that is left with no arguments goes too."""
    unwanted, edits = set(keywords), []
    for statement in script.find(command):
        arguments = statement.arguments
        first_kept = next(
            (i for i, argument in enumerate(arguments) if argument.keyword not in unwanted), None
        )
        if first_kept is None:
            edits.append(removal(script, statement))
            continue
        for index, argument in enumerate(arguments):
            if index < first_kept:
                edits.append(replacement(script, argument.start, arguments[index + 1].start))
            elif argument.keyword in unwanted:
                edits.append(replacement(script, arguments[index - 1].value.end, argument.value.end))
    return apply(script, edits)
