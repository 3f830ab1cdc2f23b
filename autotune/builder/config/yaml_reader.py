"""YAML as plain strings, lists and mappings, with the line of every entry.

Scalars stay text: YAML's own typing reads `07:00` as 420 and `off` as false. Only `null` becomes None.
"""

import re
from pathlib import Path
from typing import Any

import yaml

from autotune.errors import AutotuneError, Key
from autotune.files import read_text

MOST_BYTES = 1 << 20
MOST_DEPTH = 20
MOST_VALUES = 20_000  # counted after aliases are expanded

_CURLY_QUOTES = re.compile("^[\u2018\u201c\u201e](.*)[\u2019\u201c\u201d]$", re.DOTALL)
_USUAL_FIX = "Check the indentation and brackets, and quote values that contain ': ' or '#'."
_FIXES = {  # by a part of PyYAML's message
    "escape": "Inside double quotes a backslash is an escape. Write paths with / or in single quotes.",
    "another document": "A {what} holds one YAML document. Remove the --- line.",
    "character '`'": "Remove the ``` lines around the text.",
    "cannot start any token": "Put the value in quotes.",
    "undefined alias": "Put a value that starts with * in quotes.",
}


class _Loader(yaml.BaseLoader):
    """Accepts tabs and no-break spaces wherever YAML needs a space, and keeps them inside values."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        indents = re.findall(r"^([ \xa0\u202f]+)[^\s#]", text, re.MULTILINE)
        self._tab_width = min([*map(len, indents), 4])  # one step of the file's own indentation

    def peek(self, index: int = 0) -> str:  # PyYAML finds the structure with this, but copies values directly
        return " " if (char := super().peek(index)) in "\t\xa0\u202f" else str(char)

    def forward(self, length: int = 1) -> None:
        for char in self.prefix(length):
            super().forward()
            self.column += -self.column % self._tab_width if char == "\t" else 0


def read_yaml(path: Path, what: str = "search file") -> tuple[Any, dict[Key, int]]:
    text = read_text(path, what, most_bytes=MOST_BYTES)
    text = re.sub("\r\n?", "\n", re.sub("[\u200b\ufeff]", "", text))  # web pages add zero-width characters
    try:
        _check_depth(text)
        root = yaml.compose(text, Loader=_Loader)
        lines: dict[Key, int] = {}
        return (None if root is None else _plain(root, (), lines)), lines
    except yaml.MarkedYAMLError as error:
        raise AutotuneError(f"{path}:{_describe(error, what)}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise AutotuneError(f"{path}:{line}: this line contains a control character. Remove it.") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise AutotuneError(f"{path}: not YAML ({str(error).splitlines()[0]}). Save it as text.") from None


def _describe(error: yaml.MarkedYAMLError, what: str) -> str:
    mark, problem = error.problem_mark or error.context_mark, str(error.problem).removeprefix("but ")
    line = mark.line + 1 if mark else 1
    # The parser notices an unclosed bracket or quote lines after the one to fix.
    if error.context_mark and error.context_mark.line + 1 < line and "block" not in str(error.context):
        problem += f" ({error.context} from line {error.context_mark.line + 1})"
    fix = error.note or next((fix for sign, fix in _FIXES.items() if sign in problem), _USUAL_FIX)
    return f"{line}: {problem}. {fix.format(what=what)}"


def _fault(problem: str, fix: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark, note=fix)


def _check_depth(text: str) -> None:
    depth = 0
    for seen, event in enumerate(yaml.parse(text, Loader=_Loader)):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MOST_DEPTH or seen > 3 * MOST_VALUES:
            raise _too_large(event.start_mark)


def _too_large(mark: Any) -> yaml.MarkedYAMLError:
    problem = f"over {MOST_VALUES} values or {MOST_DEPTH} levels of nesting, aliases included"
    return _fault(problem, "A {what} needs far fewer.", mark)


def _whole_characters(text: str) -> str:
    """Join surrogate pairs. JSON writers escape an emoji as two halves, and PyYAML does not join them."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _plain(node: yaml.Node, key: Key, lines: dict[Key, int]) -> Any:
    lines.setdefault(key, node.start_mark.line + 1)
    if len(lines) > MOST_VALUES or len(key) > MOST_DEPTH:
        raise _too_large(node.start_mark)
    if isinstance(node, yaml.ScalarNode):
        if node.style is None and node.value in ("~", "null", "Null", "NULL"):
            return None
        return node.value if node.style == "|" else _CURLY_QUOTES.sub(r"\1", _whole_characters(node.value))
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item, (*key, index), lines) for index, item in enumerate(node.value)]
    mapping: dict[str, Any] = {}
    for name_node, value_node in node.value:
        if not isinstance(name_node, yaml.ScalarNode):
            raise _fault("a key must be a plain name", "Remove its brackets.", name_node.start_mark)
        name = _whole_characters(name_node.value).strip()
        if len(key) < 2:  # deeper keys are names that the user chose
            name = re.sub(r"(?<=[a-z])[-\s](?=[a-z])", "_", name.lower())
        if name in mapping:
            problem = f"duplicate key '{name}', first given on line {lines[(*key, name)]}"
            raise _fault(problem, "Keep one of the two.", name_node.start_mark)
        lines[(*key, name)] = name_node.start_mark.line + 1
        mapping[name] = _plain(value_node, (*key, name), lines)
    return mapping
