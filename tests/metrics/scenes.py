"""Random labels of every kind, and a noisy detector for them."""

import numpy as np

from autotune.data.metrics.base import Tallies, accuracy_kept
from autotune.runtime.tasks.base import Labels, Prediction
from autotune.values import Size

SIZE = Size(120, 160)
PIXELS = np.array([SIZE.width, SIZE.height])


def corners_of(boxes):
    return boxes[:, [0, 1, 2, 1, 2, 3, 0, 3]].reshape(-1, 4, 2)


def random_boxes(random, count):
    starts = random.uniform(0, 0.6, (count, 2))
    return np.hstack([starts, starts + random.uniform(0.15, 0.4, (count, 2))])


def scenes(count, points=17):
    truth = []
    for photo in range(count):
        random = np.random.default_rng(photo)
        objects = (photo + 5) % 8
        boxes, classes = random_boxes(random, objects), random.integers(3, size=objects)
        crowd, marked = random.random((2, objects)) < [[0.15], [0.85]]
        sides = boxes[:, 2:] - boxes[:, :2]
        places = boxes[:, None, :2] + random.random((objects, points, 2)) * sides[:, None]
        seen = (random.random((objects, points, 1)) < 0.7) * marked[:, None, None] * 2
        truth.append(
            Labels(
                SIZE,
                classes,
                boxes,
                crowd,
                areas=(sides * PIXELS).prod(axis=1),
                masks=[[(each * PIXELS).ravel().tolist()] for each in corners_of(boxes)],
                keypoints=np.concatenate([places, seen], axis=2),
                corners=corners_of(boxes),
            )
        )
    return truth


def detected(truth, noise, seed=0):
    """Each object is found twice, the second time with a low score, beside three false boxes."""
    random, predictions = np.random.default_rng(seed), []
    x, y = ((np.arange(side // 4) + 0.5) / (side // 4) for side in PIXELS)
    for labels in truth:
        objects, points = labels.keypoints.shape[:2]
        boxes = np.vstack([labels.boxes, labels.boxes, random_boxes(random, 3)])
        boxes += random.normal(0, noise, boxes.shape)
        scores = np.r_[random.uniform(0.3, 1, objects), random.uniform(0, 0.45, objects + 3)]
        classes = np.r_[labels.classes, labels.classes, random.integers(5, size=3)]
        keypoints = np.vstack([labels.keypoints, labels.keypoints, random.random((3, points, 3))])
        keypoints += random.normal(0, noise, keypoints.shape)
        left, top, right, bottom = boxes.T[..., None, None]
        masks = (left < x) & (x < right) & (top < y[:, None]) & (y[:, None] < bottom)
        parts = {"masks": masks, "keypoints": keypoints, "corners": corners_of(boxes)}
        predictions.append(Prediction(np.column_stack([boxes, scores, classes]), parts))
    return predictions


def kept(measure, variant, native, scenes=None):
    """The value and the interval of a variant at the native resolution."""
    return accuracy_kept(measure, Tallies(variant, native, native), scenes or range(len(native)))
