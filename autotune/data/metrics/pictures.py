"""Agreement for a model that gives a picture. Its cosine is mostly the photo itself, whatever it does."""

from collections.abc import Iterable

import cv2
import numpy as np

from autotune.runtime.tasks.base import Array, Placement, Prediction
from autotune.runtime.tasks.similarity import some_pixels
from autotune.values import Size

_WORTH_OF_THE_MODEL = 0.1  # so plain interpolation gets 0.9, and half of its error gets 0.95


def against_interpolation(
    predictions: Iterable[Prediction], truth: Iterable[Prediction], photos: Iterable[tuple[Array, Placement]]
) -> float:
    """Compare a variant's error with that of the enlarged input, with colours fitted to the output."""
    error = plain_error = 0.0
    for found, wanted, (pixels, placement) in zip(predictions, truth, photos, strict=True):
        height, width = wanted.parts["shape"].tolist()
        enlarged = cv2.resize(pixels.astype(np.float32), (width, height), interpolation=cv2.INTER_CUBIC)
        plain = some_pixels(np.atleast_3d(enlarged).transpose(2, 0, 1), Size(*pixels.shape[:2]), placement)
        exact = wanted.parts["pixels"].astype(np.float64)
        terms = np.column_stack([*plain.reshape(len(plain), -1), np.ones(plain[0].size)])
        columns = exact.reshape(len(exact), -1).T
        plain_error += np.square(terms @ np.linalg.lstsq(terms, columns, rcond=None)[0] - columns).sum()
        error += np.square(found.parts["pixels"] - exact).sum()
    return round(max(1 - _WORTH_OF_THE_MODEL * error / plain_error, 0), 5) if plain_error else 1
