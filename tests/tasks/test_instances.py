import numpy as np
import pytest

from autotune.runtime.tasks import boxes
from autotune.runtime.tasks.base import TaskSpec
from autotune.runtime.tasks.registry import recognize_layout, task_for
from autotune.values import Size

SIZE, LETTERBOXED = Size(100, 200), (50, 0, 100, 100)
LEFT_HALF = np.where(np.arange(50) < 25, 1.0, -1.0) * np.ones((25, 1))
PROTOTYPES = {"prototypes": np.stack([LEFT_HALF, -LEFT_HALF])[None]}


def yolov8(*extras, centred=True):
    rows = np.tile([100.0, 50, 40, 20, 0.001, 0.001, *extras], (120, 1))
    rows[7, 5] = 0.9
    return {"output": rows.T[None]}


def yolo26(*extras, centred=False):
    rows = np.zeros((1, 300, 6 + len(extras)))
    rows[0, 0] = *((100, 50, 40, 20) if centred else (80, 40, 120, 60)), 0.9, 1, *extras
    return {"output": rows}


@pytest.fixture(params=[yolov8, yolo26])
def build(request):
    return request.param


def predictions(*outputs, **metadata):
    metadata["names"] = "{0: 'cat', 1: 'dog'}"
    task = task_for(TaskSpec(recognize_layout(outputs[0], (*SIZE, 3), metadata), 0.05, 0.7))
    found = [task.decode(each, SIZE, LETTERBOXED) for each in outputs]
    return found[0], [task.score([each], found[:1])["agreement"] for each in found[1:]]


def test_a_mask_is_cropped_to_its_box_and_a_wrong_one_is_noticed(build):
    found, agreement = predictions(*(build(*weights) | PROTOTYPES for weights in ((2, 0), (3, 1), (0, 2))))

    expected = np.zeros((1, 160, 160), bool)
    expected[0, 64:96, 48:80] = True
    assert np.count_nonzero(found.parts["masks"] ^ expected) == 0
    assert agreement == [1, 0]


def test_keypoints_lie_in_the_photo_and_wrong_ones_are_noticed(build):
    points = [(90, 45, 0.9, 5, 5, 0.1), (91, 45, 0.9, 150, 90, 0.1), (110, 55, 0.9, 5, 5, 0.1)]

    found, agreement = predictions(*(build(*each) for each in points), kpt_shape="[2, 3]")

    np.testing.assert_allclose(found.parts["keypoints"], [[[0.4, 0.45, 0.9], [-0.45, 0.05, 0.1]]], 1e-5)
    assert agreement == [1, 0]


def test_an_angle_turns_the_box_and_a_wrong_one_is_noticed(build):
    angles = (np.pi / 2, -np.pi / 2 + 0.05, 0)

    found, agreement = predictions(*(build(angle, centred=True) for angle in angles), task="obb")

    np.testing.assert_allclose(found.values, [[0.4, 0.3, 0.6, 0.7, 0.9, 1]], 1e-5)
    np.testing.assert_allclose(
        found.parts["corners"], [[[0.6, 0.3], [0.6, 0.7], [0.4, 0.7], [0.4, 0.3]]], 1e-5
    )
    assert agreement == [1, 0]


def test_crossed_boxes_do_not_suppress_each_other():
    outputs = yolov8(np.pi / 4)
    outputs["output"][0, 5:, 8:10] = [[0.8, 0.7], [-np.pi / 4, np.pi / 4 + 0.05]]
    assert predictions(outputs, task="obb")[0].values[:, 4] == pytest.approx([0.9, 0.8])


@pytest.mark.parametrize(
    ("other", "angle", "iou"),
    [
        ([0, 0, 2, 2], 0, 1),
        ([0, 0, 2, 2], np.pi / 4, 0.5**0.5),
        ([1, 0, 3, 2], 0, 1 / 3),
        ([2, 0, 4, 2], 0, 0),
        ([0.5, 0.5, 1.5, 1.5], 1, 0.25),
    ],
)
def test_rotated_iou_by_hand(other, angle, iou):
    square, turned = boxes.turned(np.array([[0, 0, 2, 2], other]), np.array([0, angle]))[:, None]
    assert boxes.exact_overlaps(square, turned) == pytest.approx([iou], abs=1e-5)


def test_suppression_in_blocks_equals_one_box_at_a_time():
    random = np.random.default_rng(0)
    places = boxes.corners(random.uniform([0, 0, 20, 20], [60, 60, 40, 40], (600, 4)))
    found = np.column_stack([places, np.linspace(1, 0, 600), random.integers(2, size=600)])
    kept = found[:1]
    for row in found[1:, None]:
        kept = kept if boxes.overlaps(row, kept).max() > 0.5 else np.vstack([kept, row])

    np.testing.assert_array_equal(boxes.suppress(found[::-1], 0.5), kept)


@pytest.mark.parametrize("as_numbers", [False, True])
def test_a_semantic_map_covers_the_photo_without_its_padding(as_numbers):
    numbers = np.repeat([3, 0, 4, 3], 50) * np.ones((1, 100, 1), int)

    found, _ = predictions({"output": numbers if as_numbers else np.eye(5)[numbers]})

    np.testing.assert_array_equal(found.parts["classes"][:, 2:-2], np.tile(np.repeat([0, 4], 126), (256, 1)))
