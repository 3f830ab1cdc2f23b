"""What a study keeps of an earlier search of its model."""

from __future__ import annotations

from autotune.stages.stage import Stored


class EarlierTrial(Stored):
    """It only steers the forecast, and is never shown as a result."""

    params: dict[str, str]
    has_failed: bool
    log_fps: float | None = None
    losses: dict[str, float] = {}  # what quantization took, by metric
