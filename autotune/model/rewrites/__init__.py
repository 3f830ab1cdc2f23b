"""Rewrites that turn nodes that the DFC refuses into equal ones that it accepts."""

from autotune.model.rewrites.deconv import can_avoid_deconv, deconv_warnings, without_deconv
from autotune.model.rewrites.rewriting import Rewritten, rewrite
from autotune.model.rewrites.table import REWRITES, WRAPPER

__all__ = [
    "REWRITES",
    "WRAPPER",
    "Rewritten",
    "can_avoid_deconv",
    "deconv_warnings",
    "rewrite",
    "without_deconv",
]
