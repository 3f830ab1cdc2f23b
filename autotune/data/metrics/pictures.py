"""Agreement for a model that gives a picture. Its cosine is mostly the photo itself, whatever it does."""

from collections.abc import Iterable

import cv2
import numpy as np

from autotune.runtime.tasks.base import Array, Placement, Prediction
from autotune.runtime.tasks.similarity import some_pixels
from autotune.values import Size

_UNLIKE_THE_INPUT = 0.5  # an output is, if the enlarged input leaves this share of its variance


def against_interpolation(
    predictions: Iterable[Prediction], truth: Iterable[Prediction], photos: Iterable[tuple[Array, Placement]]
) -> float:
    """The share that a variant keeps of what the float model adds to the enlarged input.

    So plain interpolation gets 0. An output that is no picture of the input gets 1, and keeps its cosine.
    """
    error = added = variance = 0.0
    for found, wanted, (pixels, placement) in zip(predictions, truth, photos, strict=True):
        height, width = wanted.parts["shape"].tolist()
        enlarged = cv2.resize(pixels.astype(np.float32), (width, height), interpolation=cv2.INTER_CUBIC)
        plain = some_pixels(np.atleast_3d(enlarged).transpose(2, 0, 1), Size(*pixels.shape[:2]), placement)
        # The output may have another range, or other colours.
        terms = np.column_stack([*plain.reshape(len(plain), -1), np.ones(plain[0].size)])
        exact = wanted.parts["pixels"].reshape(len(wanted.parts["pixels"]), -1).T.astype(np.float64)
        added += np.square(terms @ np.linalg.lstsq(terms, exact, rcond=None)[0] - exact).sum()
        variance += np.square(exact - exact.mean(axis=0)).sum()
        error += np.square(found.parts["pixels"] - wanted.parts["pixels"]).sum(dtype=np.float64)
    return round(max(1 - error / added, 0), 5) if 0 < added < _UNLIKE_THE_INPUT * variance else 1
