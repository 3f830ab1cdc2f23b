"""What a check found, or what a running search has to say."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

Severity = Literal["detail", "ok", "note", "warning", "error"]  # only `check` shows a detail


@dataclass(frozen=True)
class Finding:
    severity: Severity
    message: str

    def __str__(self) -> str:
        return f"Warning: {self.message}" if self.severity == "warning" else self.message


Notify = Callable[[Finding], None]
