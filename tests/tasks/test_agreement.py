import numpy as np
import pytest

from autotune.runtime.tasks import boxes
from autotune.runtime.tasks.base import Layout, Prediction, TaskSpec
from autotune.runtime.tasks.detection import NMS_OUTPUT
from autotune.runtime.tasks.registry import recognize_layout, task_for
from autotune.values import Size

SIZE, WHOLE, LETTERBOXED = Size(100, 200), (0, 0, 200, 100), (50, 0, 100, 100)
NAMES = {"names": "{0: 'cat', 1: \"dog's\", 2: 'cup'}"}
COUNT = 120
CENTRED, CORNERS = np.tile([100.0, 50, 40, 20], (COUNT, 1)), np.tile([80.0, 40, 120, 60], (COUNT, 1))
SCORES = np.full((COUNT, 3), 0.001)
SCORES[7:9, 1] = 0.9, 0.8  # two boxes on one object, of which NMS keeps the first
BEST = SCORES.max(axis=1, keepdims=True)
PROTOTYPES = np.ones((1, 32, 25, 50))


def table(*parts):
    return np.hstack(parts)[None]


def noise(*shape):
    return np.random.default_rng(0).normal(size=shape)


def by_columns(*parts):
    return table(*parts).transpose(0, 2, 1)


TOP_K = np.zeros((1, 300, 6))
TOP_K[0, 0] = 80, 40, 120, 60, 0.9, 1
DETECTORS = {
    "v8": ("yolov8", [by_columns(CENTRED, SCORES)], {}),
    "v8 in fractions": ("yolov8", [by_columns(CENTRED / [200, 100, 200, 100], SCORES)], {}),
    "v8 transposed": ("yolov8", [table(CENTRED, SCORES)], NAMES),
    "seg": ("yolov8", [by_columns(CENTRED, SCORES, noise(COUNT, 32)), PROTOTYPES], {}),
    "pose": ("yolov8", [by_columns(CENTRED, SCORES, 99 * noise(COUNT, 51))], NAMES),
    "v5": ("yolov5", [table(CENTRED, BEST, np.tile([0.01, 1, 0.01], (COUNT, 1)))], NAMES),
    "v5 seg": ("yolov5", [table(CENTRED, BEST, SCORES / BEST, noise(COUNT, 32)), PROTOTYPES], {}),
    "v10": ("top_k", [TOP_K], NAMES),
    "corners and scores": ("boxes_and_scores", [SCORES[None], CORNERS[None]], {}),
    "centres and scores": ("boxes_and_scores", [CENTRED[None] / [200, 100, 200, 100], SCORES[None]], {}),
}


def task_of(layout):
    return task_for(TaskSpec(layout, 0.05, 0.7))


def recognized(arrays, metadata=None):
    outputs = {f"output{at}": array for at, array in enumerate(arrays)}
    return task_of(recognize_layout(outputs, (*SIZE, 3), metadata or {})), outputs


@pytest.mark.parametrize("name", DETECTORS)
def test_every_detector_gives_the_same_box_in_the_photo(name):
    kind, arrays, metadata = DETECTORS[name]
    task, outputs = recognized(arrays, metadata)
    assert task.layout.kind == kind
    np.testing.assert_allclose(
        task.decode(outputs, SIZE, LETTERBOXED).values, [[0.3, 0.4, 0.7, 0.6, 0.9, 1]], 1e-5
    )


def test_a_background_class_is_no_object():
    task, outputs = recognized([np.hstack([1 - BEST, BEST])[None], CORNERS[None]])
    assert task.decode(outputs, SIZE, WHOLE).values[:, 4:].tolist() == [[pytest.approx(0.9), 0]]


def test_a_one_class_v5_is_not_taken_for_a_list_of_chosen_boxes():
    assert recognized([table(CENTRED, BEST, np.ones((COUNT, 1)))])[0].layout.kind == "yolov5"


@pytest.mark.parametrize(
    ("arrays", "kind"),
    [
        ([noise(1, 1000)], "vector"),
        ([noise(1, 512, 1, 1), noise(1, 2)], "vector"),
        ([noise(1, 21, 25, 50)], "dense"),
        ([noise(1, 25, 50, 21)], "dense"),
        ([noise(1, 100, 200)], "dense"),
        ([noise(1, 40, 97)], "unknown"),
        ([np.random.default_rng(0).random((1, 40, 97))], "unknown"),
        ([noise(1, COUNT, 4), SCORES[None]], "unknown"),
        ([np.zeros((1, 300, 6))], "unknown"),
        ([np.zeros((0, 300, 6))], "unknown"),
    ],
)
def test_other_outputs_are_no_detections(arrays, kind):
    assert recognized(arrays)[0].layout.kind == kind


def test_the_chips_nms_output_has_y_first():
    output = np.zeros((3, 5, 10))
    output[1, :, 0] = 0.4, 0.4, 0.6, 0.6, 0.9
    output[2, :, 0] = 0.1, 0.0, 0.2, 0.2, 0.9  # in the padding
    found = task_of(Layout(NMS_OUTPUT, (NMS_OUTPUT,))).decode({NMS_OUTPUT: output}, SIZE, LETTERBOXED)
    np.testing.assert_allclose(found.values, [[0.3, 0.4, 0.7, 0.6, 0.9, 1]])


def box(left, score=0.9, kind=0):
    return [left, 0, left + 10, 10, score, kind]


@pytest.mark.parametrize(
    ("found", "precision"),
    [
        ([box(0), box(20)], 1),
        ([box(0)], 0.5),
        ([box(0), box(20, kind=1)], 0.5),
        ([box(0), box(20), box(50, 0.1)], 1),
        ([box(0, 0.9), box(1, 0.8), box(20, 0.7)], (1 + 2 / 3) / 2),
        ([box(50, 0.99), box(0), box(20)], 2 / 3),
        ([box(4), box(23)], 0.25),
        ([], 0),
    ],
)
def test_average_precision_by_hand(found, precision):
    truth = [np.array([box(0), box(20)])]
    assert boxes.average_precision([np.reshape(found, (-1, 6))], truth, 0.5) == pytest.approx(precision)


def test_suppression_is_per_class():
    kept = boxes.suppress(np.array([box(1, 0.5), box(0, 0.9), box(0, 0.4, kind=1), box(6, 0.3)]), 0.7)
    assert kept[:, 4].tolist() == [0.9, 0.4, 0.3]


def test_only_confident_boxes_must_be_found_again():
    task, reference = task_of(Layout("yolov8", ())), [Prediction(np.array([box(0), box(20, 0.2)]))]
    assert task.score([Prediction(np.array([box(1)]))], reference) == {"agreement": 1, "map_50_95": 0.7}


def cosine(predictions, reference):
    return (
        task_of(Layout("vector", ()))
        .score([*map(Prediction, predictions)], [*map(Prediction, reference)])
        .get("agreement")
    )


def test_what_all_samples_share_earns_no_agreement():
    reference = noise(20, 50) + 100 * np.arange(50)
    assert cosine(reference, reference) == 1
    assert cosine(reference[::-1], reference) < 0.1
    assert cosine(reference + noise(50, 20).T, reference) == pytest.approx(0.5**0.5, abs=0.05)


def test_cosine_of_odd_outputs():
    ragged = [noise(3), noise(0), noise(5), noise(2)]
    assert cosine(ragged, ragged) == cosine(np.ones((5, 3)), np.ones((5, 3))) == 1
    assert cosine(ragged[::-1], ragged) is None
    task, outputs = recognized([np.array([[np.nan, np.inf, -np.inf]])])
    assert 0 <= cosine([task.decode(outputs, SIZE, WHOLE).values], [noise(3)]) <= 1


def test_maps_agree_across_sizes_and_padding():
    def ramp(height, width):
        rows, columns = (np.indices((height, width)) + 0.5) / [[[height]], [[width]]]
        return np.sin(5 * rows) + columns**2

    task, outputs = recognized([ramp(50, 100)[None, None]])
    padded = np.pad(ramp(20, 40), [(10, 10), (0, 0)], "edge")[None, None]
    smaller = task.decode({"output0": padded}, Size(80, 80), (0, 20, 80, 40))
    assert task.score([smaller], [task.decode(outputs, SIZE, WHOLE)])["agreement"] > 0.999
