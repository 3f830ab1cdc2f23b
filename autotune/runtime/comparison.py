"""Whether a chip's output is right. The search's check and `infer.py --self-test` both ask here.

The emulator is not bit-exact, and how far a healthy chip is from it is not public. One report puts a healthy
chip within 3 quantization steps of the bit-exact emulator, and the known faults at 14 dB or less. So an
output differs only if it is far from the emulator's, and further than quantization itself explains.

The float model may stand in for the emulator. Quantization's own error is then allowed on top, so that what
passes against the emulator passes there too.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from autotune.runtime.tasks import boxes
from autotune.runtime.tasks.base import Array

UNSTEADY = "changes when the same frame is sent again"
SCORE_MARGIN = 0.1  # a box this near to the threshold may come and go
_HEALTHY_STEPS = 3
_HEALTHY_DB = 20
_TIMES_THE_NOISE = 2  # two independent roundings differ by 1.4 times the noise of each
_SAME_IOU, _SAME_SCORE = 0.5, 0.2
_HEALTHY_SHARE, _MOST_SHARE = 0.25, 0.75  # of the boxes that have no partner


def value_mismatch(
    on_chip: Array, expected: Array, noise: float, step: float, *, is_float: bool = False
) -> str | None:
    """Say how an output differs, if it does. `noise` is that of quantization, as a mean square."""
    if not np.isfinite(on_chip).all():
        return "has values that are not numbers" if np.isfinite(expected).all() else None
    error = np.abs(on_chip.astype(float) - expected)
    are_classes = np.array_equal(expected, np.round(expected))  # then the next value is another answer
    power = np.square(np.where(are_classes | (error > _HEALTHY_STEPS * step), error, 0)).mean()
    signal = expected.var(dtype=float)  # without the mean, which would hide wrong values around an offset
    allowed = max(_TIMES_THE_NOISE * math.sqrt(noise), math.sqrt(signal * 10 ** (-_HEALTHY_DB / 10)))
    if is_float:
        allowed += math.sqrt(noise)
    if math.sqrt(power) <= allowed:
        return None
    decibels = f", at an SNR of {10 * math.log10(signal / power):.0f} dB" if signal > 0 else ""
    return f"differs from {_whose(is_float)}{decibels}"


def box_mismatch(
    on_chip: Sequence[Array],
    expected: Sequence[Array],
    noise: float,
    threshold: float,
    *,
    is_float: bool = False,
) -> str | None:
    """Say how the frames' boxes differ, if they do. `noise` is the share that quantization changes."""
    lone, sure = without_partner(on_chip, expected, threshold, _SAME_SCORE * (2 if is_float else 1))
    allowed = max(_HEALTHY_SHARE, _TIMES_THE_NOISE * noise)
    if is_float:
        allowed += noise
    if lone <= min(allowed, _MOST_SHARE) * sure:
        return None
    return f"differs from {_whose(is_float)}: only one of the two has {lone} of the {sure} boxes"


def _whose(is_float: bool) -> str:
    return "the float model's" if is_float else "the emulator's"


def sure_boxes(frames: Sequence[Array], threshold: float) -> int:
    return sum(int((rows[:, 4] >= threshold + SCORE_MARGIN).sum()) for rows in frames)


def without_partner(
    first: Sequence[Array], second: Sequence[Array], threshold: float, same_score: float = _SAME_SCORE
) -> tuple[int, int]:
    """How many sure boxes of each side the other side lacks, and how many sure boxes there are."""
    lone = []
    for ours, theirs in zip(first, second, strict=True):
        alike = (boxes.overlaps(ours, theirs) >= _SAME_IOU) | _in_one_place(ours, theirs)
        alike &= np.abs(ours[:, 4, None] - theirs[:, 4]) <= same_score
        lone += [ours[~alike.any(1)], theirs[~alike.any(0)]]
    return sure_boxes(lone, threshold), sure_boxes([*first, *second], threshold)


def _in_one_place(ours: Array, theirs: Array) -> Array:
    """Boxes without area overlap nothing, not even themselves."""
    columns = [0, 1, 2, 3, 5]
    return np.asarray(np.abs(ours[:, None, columns] - theirs[:, columns]).max(2, initial=0) < 0.005)


def box_rows(output: Array) -> Array:
    """One frame's NMS output as rows of left, top, right, bottom, score and class, clipped to the input."""
    classes, slots = np.nonzero(output[:, 4] > 0)
    found = output[classes, :, slots]
    return np.column_stack([found[:, [1, 0, 3, 2]].clip(0, 1), found[:, 4], classes])
