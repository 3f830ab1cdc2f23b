"""The agreement of a model that gives a picture."""

import cv2
import numpy as np
import pytest

from autotune.data.metrics.pictures import against_interpolation
from autotune.runtime.tasks.base import Layout, TaskSpec
from autotune.runtime.tasks.similarity import Dense
from autotune.values import Size

SIZE, WHOLE = Size(32, 32), (0, 0, 32, 32)
TASK = Dense(TaskSpec(Layout("dense", ("out",)), 0, 0))
RANDOM = np.random.default_rng(0)
PHOTO = cv2.GaussianBlur(RANDOM.uniform(0, 255, (32, 32, 3)), (0, 0), 2).astype(np.float32)
ENLARGED = cv2.resize(PHOTO, (96, 96), interpolation=cv2.INTER_CUBIC).transpose(2, 0, 1) / 255
DETAIL = RANDOM.normal(0, 0.005, ENLARGED.shape)


def agreement(found, exact):
    found, exact = ([TASK.decode({"out": each[None]}, SIZE, WHOLE)] for each in (found, exact))
    return TASK.score(found, exact)["agreement"], against_interpolation(found, exact, [(PHOTO, WHOLE)])


@pytest.mark.parametrize("found", [ENLARGED, ENLARGED + DETAIL + 0.01, ENLARGED + DETAIL + DETAIL[::-1]])
def test_a_variant_that_is_no_better_than_interpolation_has_a_high_cosine_and_no_agreement(found):
    cosine, kept = agreement(found, ENLARGED + DETAIL)

    assert cosine > 0.95 and kept < 0.1


def test_slight_rounding_passes():
    assert min(agreement(ENLARGED + DETAIL + DETAIL[::-1] / 10, ENLARGED + DETAIL)) > 0.98


def test_a_map_that_is_unlike_the_photo_keeps_its_cosine():
    depth = cv2.GaussianBlur(RANDOM.normal(size=(96, 96)), (0, 0), 3)[None]

    assert agreement(1.5 * depth, depth) == (pytest.approx(1), 1)
