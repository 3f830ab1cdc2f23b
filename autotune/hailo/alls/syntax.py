"""Parsing a model script, and editing it so that all else stays as the user wrote it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from autotune.errors import AutotuneError
from autotune.files import read_text

HEADER = "# autotune:"  # starts each line of an exported script's header
MOST_BYTES = 8 << 20
_MOST_DEPTH = 20
_INVISIBLE = {0xA0: " ", 0x202F: " ", 0x200B: "", 0xFEFF: ""}
_GAP = re.compile(r"\s*(?:#[^\r\n]*\s*)*")
_TOKEN = re.compile(
    r"""(?P<word>[A-Za-z0-9_./*+-]+)|(?P<string>"[^"\r\n]*"|'[^'\r\n]*')|(?P<glob>\{[^{}]*\})|[][(),=]"""
)
Edit = tuple[int, int, str]
_REST_OF_LINE = re.compile(r"[ \t]*(\r\n|\n|\r|\Z)")
_COMMENT = re.compile(r"""["][^"\r\n]*"|'[^'\r\n]*'|\{[^{}]*\}|(#[^\r\n]*(?:\r\n|\n|\r))""")


class ScriptSyntaxError(AutotuneError):
    def __init__(self, text: str, offset: int, problem: str, source: str) -> None:
        line, column = position(text, offset)
        super().__init__(f"{source}:{line}:{column}: {problem}")


@dataclass(frozen=True)
class Value:
    kind: str  # word, string, glob or list
    text: str  # a string's is without its quotes
    start: int
    end: int
    items: tuple[Value, ...] = ()

    def leaves(self) -> Iterator[Value]:
        if self.kind != "list":
            yield self
        for item in self.items:
            yield from item.leaves()


@dataclass(frozen=True)
class Argument:
    keyword: str | None
    value: Value
    start: int


@dataclass(frozen=True)
class Statement:
    targets: tuple[Value, ...]
    name: Value
    arguments: tuple[Argument, ...]
    start: int
    end: int

    @property
    def command(self) -> str:
        """`place` for the method form `context5.place`."""
        return self.name.text.rpartition(".")[2]

    @property
    def positional(self) -> list[Value]:
        return [argument.value for argument in self.arguments if argument.keyword is None]

    @property
    def feature(self) -> str:
        """The first positional argument, which selects what some commands configure."""
        return next((value.text for value in self.positional), "")

    def get(self, keyword: str) -> Value | None:
        return next((argument.value for argument in self.arguments if argument.keyword == keyword), None)

    def word(self, keyword: str) -> str | None:
        value = self.get(keyword)
        return value.text if value else None


@dataclass(frozen=True)
class Script:
    text: str
    statements: tuple[Statement, ...]

    def __str__(self) -> str:
        return self.text

    def find(self, command: str, feature: str | None = None) -> list[Statement]:
        return [s for s in self.statements if s.command == command and feature in (None, s.feature)]

    def setting(self, command: str, keyword: str, feature: str | None = None) -> str | None:
        """The value in force, which is the last one written."""
        written = [statement.word(keyword) for statement in self.find(command, feature)]
        return next((value for value in reversed(written) if value is not None), None)

    def source(self, statement: Statement) -> str:
        return self.text[statement.start : statement.end]


def position(text: str, offset: int) -> tuple[int, int]:
    breaks = text.count("\n", 0, offset) + text.count("\r", 0, offset) - text.count("\r\n", 0, offset)
    return breaks + 1, offset - max(text.rfind("\n", 0, offset), text.rfind("\r", 0, offset))


def read_script_text(path: Path) -> str:
    return without_invisibles(read_text(path, "model script", most_bytes=MOST_BYTES))


def without_invisibles(text: str) -> str:
    """Remove the invisible characters that come with text pasted from a web page."""
    return text.translate(_INVISIBLE)


def parse(text: str, source: str = "script") -> Script:
    parser = _Parser(text, source)
    statements = []
    while parser.token.kind != "end":
        statements.append(parser.statement())
    return Script(text, tuple(statements))


class _Parser:
    def __init__(self, text: str, source: str) -> None:
        self.text, self.source = text, source
        self.token = Value("start", "", 0, 0)
        self.take()

    def take(self) -> Value:
        taken = self.token
        gap = _GAP.match(self.text, taken.end)
        start = gap.end() if gap else taken.end
        if match := _TOKEN.match(self.text, start):
            inner = match[0][1:-1] if match.lastgroup == "string" else match[0]
            self.token = Value(match.lastgroup or match[0], inner, start, match.end())
        elif start == len(self.text):
            self.token = Value("end", "", taken.end, start)
        else:
            self.stray_character(start, taken)
        return taken

    def stray_character(self, offset: int, before: Value) -> NoReturn:
        character = self.text[offset]
        if character == "%" and re.fullmatch(r"\d{1,3}(\.\d+)?", before.text):
            self.fail(before.start, f"Write {float(before.text) / 100:g}, not {before.text}%.")
        if character in "\u2018\u2019\u201c\u201d":
            self.fail(offset, 'This is a curly quote. Use a straight one: ".')
        if character in "\"'{":
            self.fail(offset, f"This {character} is never closed. Close it.")
        self.fail(offset, f"Unexpected character {character!r}. Remove it.")

    def fail(self, offset: int, problem: str) -> NoReturn:
        raise ScriptSyntaxError(self.text, offset, problem, self.source)

    def expect(self, kinds: tuple[str, ...], wanted: str) -> Value:
        if self.token.kind not in kinds:
            found = "the end of the script" if self.token.kind == "end" else repr(self.token.text[:40])
            self.fail(self.token.start, f"Expected {wanted}, but found {found}.")
        return self.take()

    def skip(self, kind: str) -> bool:
        found = self.token.kind == kind
        if found:
            self.take()
        return found

    def statement(self) -> Statement:
        names = [self.expect(("word", "glob"), "a command")]
        while self.skip(","):
            names.append(self.expect(("word",), "a layer name"))
        if len(names) > 1 or names[0].kind == "glob" or self.token.kind == "=":
            self.expect(("=",), "'='")
            names.append(self.expect(("word",), "a command"))
        self.expect(("(",), f"'(' after {names[-1].text[:40]!r}")
        arguments = [] if self.token.kind == ")" else [self.argument()]
        while self.skip(","):
            arguments.append(self.argument())
        end = self.expect((")",), "',' or ')'").end
        return Statement(tuple(names[:-1]), names[-1], tuple(arguments), names[0].start, end)

    def argument(self) -> Argument:
        first = self.value(0)
        if first.kind == "word" and self.skip("="):
            return Argument(first.text, self.value(0), first.start)
        return Argument(None, first, first.start)

    def value(self, depth: int) -> Value:
        first = self.expect(("word", "string", "glob", "["), "a value")
        if first.kind != "[":
            return first
        if depth > _MOST_DEPTH:
            self.fail(first.start, f"Lists are nested over {_MOST_DEPTH} deep. Check the brackets.")
        items = [] if self.token.kind == "]" else [self.value(depth + 1)]
        while self.skip(","):
            items.append(self.value(depth + 1))
        return Value("list", "", first.start, self.expect(("]",), "',' or ']'").end, tuple(items))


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
