"""Starting a program over SSH, on the device or on the compiler's machine."""

import re
import shlex
from collections.abc import Sequence

_OPTIONS = (
    *("BatchMode=yes", "ConnectTimeout=10", "ServerAliveInterval=5"),
    *("RemoteCommand=none", "ClearAllForwardings=yes"),  # what a user's config sets up for logging in
    "ControlMaster=no",  # other connections would end with this one
)


def is_destination(host: str) -> bool:
    return bool(re.fullmatch(r"[\w\[][\w.@:%+/\[\]-]*", host))


def ssh_command(host: str, words: Sequence[str], *, patience: int = 15) -> list[str]:
    """The connection ends after `patience` seconds without an answer."""
    options = (*_OPTIONS, f"ServerAliveCountMax={patience // 5}")
    flags = [part for option in options for part in ("-o", option)]
    return ["ssh", "-T", *flags, "--", host, f"exec {quoted(words)}"]


def quoted(words: Sequence[str]) -> str:
    """The program's name may start with ~/, for the home folder on the other side."""
    if words[0].startswith("~/"):
        return '"$HOME"' + shlex.join([words[0][1:], *words[1:]])
    return shlex.join(words)
