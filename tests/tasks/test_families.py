"""Each family's outputs are built around one known box, which must come back at any resolution."""

import math

import numpy as np
import pytest

from autotune.runtime.tasks.base import Stated, TaskSpec
from autotune.runtime.tasks.box_layouts import box_layouts
from autotune.runtime.tasks.registry import class_count, recognize_layout, task_for, task_name
from autotune.values import Size

SIZE, OTHER_SIZE = Size(128, 192), Size(160, 96)
STRIDES, CLASSES = (8, 16, 32), 3
BOX = np.array([24.0, 40, 72, 72])  # of class 1, with a score of 0.9
CENTRE, SIDES = (BOX[:2] + BOX[2:]) / 2, BOX[2:] - BOX[:2]
CELL = np.array([2, 3])  # at stride 16
ANCHORS = ((10, 13, 16, 30, 33, 23), (30, 61, 62, 45, 59, 119), (116, 90, 156, 198, 373, 326))
LOW, HIGH = np.full(CLASSES, 0.001), np.array([0.001, 0.9, 0.001])


def logit(chances):
    return np.log(np.divide(chances, np.subtract(1, chances)))


def levels(size, usual, special, per_cell=1, strides=STRIDES):
    """For each stride, (height, width, anchors, values). The last anchor but one in CELL is special."""
    found = [
        np.tile(np.array(usual, float), (*(math.ceil(side / s) for side in size), per_cell, 1))
        for s in strides
    ]
    found[strides.index(16)][CELL[1], CELL[0], per_cell - 2] = special
    return found


def tables(found):
    return [level.reshape(1, -1, level.shape[-1]) for level in found]


def maps(found):
    return [level.reshape(1, *level.shape[:2], -1).transpose(0, 3, 1, 2) for level in found]


def joined(found):
    return [np.concatenate(tables(found), axis=1)]


def split(found, *edges):
    return [part for level in found for part in np.split(level, edges, axis=-1)]


def yolox(size):
    return levels(
        size, [-0.2, 0.5, 1, 1, 0.001, 0.3, 0.3, 0.3], [*(CENTRE / 16 - CELL), *np.log(SIDES / 16), 1, *HIGH]
    )


def yolov5(size, activation):
    special = [*((CENTRE / 16 - CELL + 0.5) / 2), *(np.sqrt(SIDES / [62, 45]) / 2), 1 - 1e-7, *HIGH]
    return levels(size, activation([0.4, 0.5, 0.5, 0.6, 0.001, 0.3, 0.3, 0.3]), activation(special), 3)


def reach(offset):
    return np.concatenate([CELL + offset - BOX[:2] / 16, BOX[2:] / 16 - CELL - offset])


def distribution(distances, bins):
    return np.log((1 - np.abs(np.arange(bins) - distances[:, None])).clip(1e-7)).ravel() + 8


def gfl(size, bins, activation=np.asarray, offset=0.5, strides=STRIDES):
    usual = [*distribution(np.full(4, 1.5), bins), *activation(LOW)]
    return levels(size, usual, [*distribution(reach(offset), bins), *activation(HIGH)], strides=strides)


def scores_first(found):
    return [np.roll(level, CLASSES, axis=-1) for level in found]


def queries(usual, special):
    return np.vstack([special, np.tile(usual, (99, 1))])[None]


def detr(size, usual, special):
    return [
        queries(usual, special),
        queries([0.5, 0.5, 0.1, 0.1], np.r_[CENTRE, SIDES] / np.tile(size[::-1], 2)),
    ]


def decoded(size, usual, special):
    return joined(levels(size, usual, special))[0]


def ssd(size):
    special = [
        *((CENTRE - (CELL + 0.5) * 16) / [62, 45] / 0.1),
        *(np.log(SIDES / [62, 45]) / 0.2),
        0.098,
        *HIGH,
    ]
    return split(joined(levels(size, [0, 0, -1, -1, 0.997, *LOW], special, 3)), 4)


def padded(*rows):
    return np.vstack([*rows, np.zeros((20, len(rows[0])))])[None]


WITH_ANCHORS = Stated(strides=STRIDES, anchors=ANCHORS)
FAMILIES = {
    "yolox": ("yolox", lambda size: joined(yolox(size))),
    "yolox maps": ("yolox", lambda size: maps(split(yolox(size), 4, 5))),
    "yolov5 without its grid": (
        "yolov5_raw",
        lambda size: joined([np.moveaxis(each, 2, 0) for each in yolov5(size, np.asarray)]),
    ),
    "yolov5 heads": ("yolov5_raw", lambda size: maps(yolov5(size, logit))),
    "yolov7 heads": (
        "yolov5_raw",
        lambda size: [np.moveaxis(each, 2, 0)[None] for each in yolov5(size, logit)],
    ),
    "yolov6": (
        "yolov5",
        lambda size: [decoded(size, [*size[::-1], 9, 9, 1, *LOW], [*CENTRE, *SIDES, 1, *HIGH])],
    ),
    "yolov8 heads": ("distances", lambda size: maps(split(gfl(size, 16, logit), 64))),
    "yolov8 joined heads": ("distances", lambda size: maps(gfl(size, 16, logit))),
    "yolov8 heads, channels last": (
        "distances",
        lambda size: [each[None, :, :, 0] for each in gfl(size, 16, logit)],
    ),
    "yolov8 rows": (
        "yolov8",
        lambda size: [decoded(size, [*size[::-1], 9, 9, *LOW], [*CENTRE, *SIDES, *HIGH])],
    ),
    "yolo26 heads": (
        "distances",
        lambda size: maps(split(levels(size, [1, 1, 1, 1, *logit(LOW)], [*reach(0.5), *logit(HIGH)]), 4)),
    ),
    "nanodet": ("distances", lambda size: tables(split(gfl(size, 8), 32))[::-1]),
    "nanodet heads": ("nanodet", lambda size: maps(scores_first(gfl(size, 8, logit)))),
    "nanodet-plus": (
        "nanodet",
        lambda size: joined(scores_first(gfl(size, 8, offset=0, strides=(*STRIDES, 64)))),
    ),
    "scrfd": (
        "distances",
        lambda size: [
            each[0] for each in tables(split(levels(size, [1, 1, 1, 1, *LOW], [*reach(0), *HIGH], 2), 4))
        ],
    ),
    "damo": (
        "boxes_and_scores",
        lambda size: split([decoded(size, [0, 0, *size[::-1], *LOW], [*BOX, *HIGH])], 4),
    ),
    "picodet": (
        "boxes_and_scores",
        lambda size: [queries([0, 0, 9, 9], BOX), queries(LOW, HIGH).swapaxes(1, 2)],
    ),
    "ssd": ("ssd", ssd),
    "detr": ("detr", lambda size: detr(size, [-5, -5, -5, 6], np.log([*HIGH, 0.098]))),
    "rt-detr": ("detr", lambda size: detr(size, logit(LOW), logit(HIGH))),
    "yolov7 with nms": ("top_k", lambda size: [np.array([[0, *BOX, 1, 0.9]])]),
    "caffe with nms": ("top_k", lambda size: [padded([0, 1, 0.9, *(BOX / np.tile(size[::-1], 2))])[None]]),
    "paddle with nms": ("top_k", lambda size: [np.array([[1, 0.9, *BOX]]), np.array([1])]),
    "mmdeploy with nms": ("top_k", lambda size: [padded([*BOX, 0.9]), padded([1])[..., 0]]),
    "counted": (
        "top_k",
        lambda size: [
            np.array([[1]]),
            np.array([[BOX, BOX + 9]]),
            np.array([[0.9, 0.8]]),
            np.array([[1, 2]]),
        ],
    ),
}


def named(arrays):
    return {f"output{at}": array for at, array in enumerate(arrays)}


@pytest.mark.parametrize("size", [SIZE, OTHER_SIZE], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_the_box_comes_back_at_any_resolution(family, size):
    kind, build = FAMILIES[family]
    stated = WITH_ANCHORS if kind in ("yolov5_raw", "ssd") else Stated()
    spec = TaskSpec(next(box_layouts(named(build(SIZE)), SIZE, stated)), 0.05, 0.6)

    found = task_for(spec).decode(named(build(size)), size, (0, 0, size.width, size.height))

    assert (spec.layout.kind, task_name(spec)) == (kind, "detection")
    assert class_count(spec) == (None if kind == "top_k" else CLASSES)
    np.testing.assert_allclose(found.values, [[*(BOX / np.tile(size[::-1], 2)), 0.9, 1]], atol=1e-3)


@pytest.mark.parametrize(
    "family", [name for name, (kind, _) in FAMILIES.items() if kind in ("yolov5_raw", "ssd")]
)
def test_anchors_are_not_guessed(family):
    assert recognize_layout(named(FAMILIES[family][1](SIZE)), (*SIZE, 3), {}).kind == "unknown"


def test_a_text_model_is_no_detector():
    letters = np.full((1, 40, 6625), 1e-6)
    letters[0, range(40), range(40)] = 1 - 6624e-6
    assert recognize_layout({"text": letters}, (48, 320, 3), {}).kind == "unknown"


@pytest.mark.parametrize("task", ["segmentation", "pose"])
def test_raw_heads_may_have_masks_or_keypoints(task):
    point = (CENTRE / 16 - CELL) / 2
    extras = maps(levels(SIZE, [0] * 6, [*point, 9, *point, -9]))
    prototypes = [np.ones((1, 6, 32, 48)) * np.eye(6)[2, :, None, None]] if task == "segmentation" else []
    outputs = named([*maps(split(gfl(SIZE, 16, logit), 64)), *extras, *prototypes])
    spec = TaskSpec(
        recognize_layout(outputs, (*SIZE, 3), {} if prototypes else {"kpt_shape": "[2, 3]"}), 0.05, 0.6
    )

    parts = task_for(spec).decode(outputs, SIZE, (0, 0, 192, 128)).parts

    assert task_name(spec) == task
    if prototypes:
        assert parts["masks"].mean() == pytest.approx(SIDES.prod() / 128 / 192, rel=0.05)
    else:
        np.testing.assert_allclose(parts["keypoints"], [[[0.25, 0.4375, 1], [0.25, 0.4375, 0]]], atol=1e-3)
