"""Signal-to-noise ratio of quantized outputs, pooled over samples."""

from __future__ import annotations

import math
from collections import defaultdict

import numpy as np

from autotune.tasks.base import Array

_EXTREME_DB = 120.0  # keeps identical or ruined outputs finite, which JSON and Optuna need


class SnrMeter:
    def __init__(self) -> None:
        self._signal: dict[str, float] = defaultdict(float)
        self._noise: dict[str, float] = defaultdict(float)

    def add(self, output: str, exact: Array, quantized: Array) -> None:
        signal = np.asarray(exact, np.float64)
        self._signal[output] += float(np.square(signal).sum())
        self._noise[output] += float(np.square(signal - quantized).sum())

    def decibels(self) -> dict[str, float]:
        """An output that is always zero in float has no SNR, and is left out."""
        return {
            output: _decibels(signal, self._noise[output])
            for output, signal in self._signal.items()
            if 0 < signal < math.inf
        }


def _decibels(signal: float, noise: float) -> float:
    if not math.isfinite(noise):
        return -_EXTREME_DB
    if noise == 0:
        return _EXTREME_DB
    return round(max(-_EXTREME_DB, min(10 * math.log10(signal / noise), _EXTREME_DB)), 3)
