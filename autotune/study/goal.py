"""The goal's floors on accuracy, which can be judged before compiling."""

from __future__ import annotations

import math

from autotune.config.schema import Goal
from autotune.diagnosis.explanation import LOW_SNR_DB


def rounded_down(value: float, digits: int) -> str:
    """So that a figure just under its floor is never shown as equal to it."""
    return f"{math.floor(round(value * 10**digits, 6)) / 10**digits:.{digits}f}"


def accuracy_misses(goal: Goal, agreement: float | None, snr_db: float | None, *, native: bool) -> list[str]:
    misses = []
    if goal.min_agreement is not None:
        if agreement is not None and agreement < goal.min_agreement:
            misses.append(f"agreement {rounded_down(agreement, 3)} is under {goal.min_agreement:g}")
        elif agreement is None and goal.score_command:
            misses.append("score_command gave no score")
        elif agreement is None and not native:  # SNR is blind to what a smaller input loses
            misses.append("agreement is unknown at this size")
        elif agreement is None and snr_db is None:
            misses.append("neither agreement nor SNR is known")
    least_snr = LOW_SNR_DB if goal.min_snr_db is None and agreement is None else goal.min_snr_db
    if least_snr is not None and snr_db is not None and snr_db < least_snr:
        misses.append(f"SNR {rounded_down(snr_db, 1)} dB is under {least_snr:g}")
    elif goal.min_snr_db is not None and snr_db is None and agreement is None and not misses:
        misses.append("SNR is unknown")
    return misses
