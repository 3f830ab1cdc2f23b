"""Lines that must not be wrapped. The command line starts with these alone."""

from collections.abc import Iterable


class Verbatim(str):
    """A quotation or a path, which is never wrapped."""


class Command(Verbatim):
    """A command for the user to copy."""


def section(title: str, lines: Iterable[str], *, verbatim: bool = False) -> list[str]:
    body = [Verbatim(f"    {line}") if verbatim else f"  {line}" for line in lines]
    return ["", f"{title}:", *body] if body else []
