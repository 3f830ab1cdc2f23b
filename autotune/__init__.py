"""Searches Hailo model scripts overnight, and ranks the HEFs that build."""

from importlib import import_module
from typing import TYPE_CHECKING

from autotune.errors import AutotuneError, NoWinner

if TYPE_CHECKING:
    from autotune.app.api import build, evaluate, explain, export, results, resume, run
    from autotune.samplers.candidate import CandidateSampler

__all__ = [
    "AutotuneError",
    "CandidateSampler",
    "NoWinner",
    "build",
    "evaluate",
    "explain",
    "export",
    "results",
    "resume",
    "run",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        # Loaded on first use, so that the command line starts quickly.
        if name not in __all__:
            raise AttributeError(f"module 'autotune' has no attribute {name!r}")
        module = "autotune.samplers.candidate" if name == "CandidateSampler" else "autotune.app.api"
        return getattr(import_module(module), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
