"""The share of the float model's accuracy that a variant keeps."""

from __future__ import annotations

import numpy as np

from autotune.metrics.base import Measure
from autotune.metrics.tally import Tally

_RESAMPLES = 300
_INTERVAL = (0.05, 0.95)


def accuracy_kept(
    measure: Measure, variant: Tally, reference: Tally
) -> tuple[float, tuple[float, float]] | None:
    """Divide the two values, with a paired bootstrap's 90% interval. It is None if the reference scores 0."""
    if len(variant) != len(reference):
        raise ValueError(
            f"The tallies hold {len(variant)} and {len(reference)} samples, so they are no pair."
        )
    whole = measure.value(reference)
    if not whole > 0:
        return None
    value, count = measure.value(variant) / whole, len(variant)
    random = np.random.RandomState(0)  # unlike the newer generators, its numbers never change
    ratios = []
    for _ in range(_RESAMPLES):
        weights = np.bincount(random.randint(count, size=count), minlength=count)
        if (drawn := measure.value(reference, weights)) > 0:
            ratios.append(measure.value(variant, weights) / drawn)
    low, high = np.quantile(ratios, _INTERVAL).tolist()
    return value, (min(low, value), max(high, value))
