import numpy as np
import pytest

from autotune.runtime.self_test import box_mismatch, box_rows, value_mismatch

RANDOM = np.random.default_rng(0)
VALUES = RANDOM.normal(0, 1, (4, 500))


def noise(decibels):
    return RANDOM.normal(0, 10 ** (-decibels / 20), VALUES.shape)


@pytest.mark.parametrize("decibels", [10, 24, 40])
def test_a_chip_that_rounds_in_its_own_way_matches(decibels):
    on_chip, emulated = VALUES + noise(decibels), VALUES + noise(decibels)
    assert value_mismatch(on_chip, emulated, 10 ** (-decibels / 10), step=0.001) is None


@pytest.mark.parametrize("offset", [0, -50])
def test_the_mildest_known_fault_differs(offset):
    assert "14 dB" in value_mismatch(VALUES + offset + noise(14), VALUES + offset, 10**-2.4, step=8 / 255)


def test_a_lost_peak_in_a_sparse_output_differs():
    emulated = np.zeros((4, 100_000))
    emulated[:, 7] = 0.9
    assert value_mismatch(np.zeros_like(emulated), emulated, 1e-9, step=1 / 255)
    assert value_mismatch(emulated + 2 / 255, emulated, 1e-9, step=1 / 255) is None


def test_the_next_class_is_no_rounding_error():
    classes = RANDOM.integers(0, 2, (4, 100)).astype(float)
    assert value_mismatch(1 - classes, classes, 0.01, step=1)


def test_values_that_are_not_numbers_differ():
    assert "not numbers" in value_mismatch(VALUES * np.nan, VALUES, 0.01, step=0.1)


def boxes(*rows):
    output = np.zeros((1, 2, 5, 10))
    for slot, (label, *values) in enumerate(rows):
        output[0, label, :, slot] = values
    return [box_rows(output[0])]


SURE, FAINT = (0, 0.1, 0.1, 0.5, 0.5, 0.9), (1, 0.6, 0.6, 0.9, 0.9, 0.22)


@pytest.mark.parametrize(
    ("on_chip", "differs"),
    [
        (boxes(FAINT, (0, 0.11, 0.1, 0.5, 0.52, 0.85)), False),
        (boxes(SURE), False),
        (boxes(), True),
        (boxes((1, *SURE[1:])), True),
        (boxes((*SURE[:5], 0.4)), True),
        (boxes(SURE, (0, 0.7, 0.7, 0.8, 0.8, 0.9), (1, 0.7, 0.7, 0.8, 0.8, 0.9)), True),
    ],
)
def test_boxes_need_a_partner_unless_they_are_near_the_threshold(on_chip, differs):
    emulated = boxes(SURE, FAINT)
    assert bool(box_mismatch(on_chip, emulated, noise=0, threshold=0.2)) == differs
