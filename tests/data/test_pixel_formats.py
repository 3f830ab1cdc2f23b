import numpy as np
import pytest

from autotune.errors import AutotuneError
from autotune.runtime.inputs import as_yuv, packed

# Two rows of four pixels. Y counts from 0, U from 100 and V from 200.
PIXELS = np.arange(8).reshape(2, 4, 1) + np.array([0, 100, 200])


def test_yuv_has_the_limited_range_of_bt_601():
    black_white_red = np.uint8([[0, 0, 0], [255, 255, 255], [255, 0, 0]])
    assert as_yuv(black_white_red).tolist() == [[16, 128, 128], [235, 128, 128], [81, 90, 240]]


def test_nv12_is_the_y_plane_and_then_pairs_of_u_and_v():
    assert packed(PIXELS, "nv12").ravel().tolist() == [*range(8), 100, 200, 102, 202]


def test_yuy2_gives_each_pair_of_pixels_one_u_and_one_v():
    assert packed(PIXELS, "yuy2")[0].ravel().tolist() == [0, 100, 1, 200, 2, 102, 3, 202]


def test_an_odd_side_cannot_be_packed():
    with pytest.raises(AutotuneError, match="even sides"):
        packed(PIXELS[:1], "nv12")
