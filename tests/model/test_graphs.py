import numpy as np
import onnx
import pytest
from PIL import Image

from autotune.model.runner import Runner
from autotune.runtime import photos
from autotune.values import Size
from tests import graphs


def overlap(boxes, box):
    shared = (np.minimum(boxes[:, 2:], box[2:]) - np.maximum(boxes[:, :2], box[:2])).clip(0).prod(1)
    return shared / ((boxes[:, 2:] - boxes[:, :2]).prod(1) + (box[2:] - box[:2]).prod() - shared)


@pytest.mark.parametrize(
    "build", [graphs.yolov8, graphs.yolov5, graphs.classifier, graphs.segmenter, graphs.two_inputs]
)
def test_built_models_are_valid_and_repeatable(build):
    onnx.checker.check_model(build(), full_check=True)
    assert build() == build()


@pytest.mark.parametrize("build", [graphs.yolov8, graphs.yolov5])
@pytest.mark.parametrize("fit", ["letterbox", "stretch"])
@pytest.mark.parametrize("size", [(64, 64), (48, 64), (32, 64), (96, 96)])
def test_built_detectors_find_the_blobs(build, fit, size):
    run, random, photo = Runner(build(size)), np.random.default_rng(0), Size(96, 128)
    left, top, width, height = photos.placement(photo, Size(*size), fit)
    found, right = [], []
    for _ in range(20):
        pixels, blobs = graphs.scene(photo, random)
        image = photos.fitted(Image.fromarray(pixels), photo, Size(*size), fit)
        rows = run({"images": image.transpose(2, 0, 1)[None] / 255})["output0"][0]
        rows, scores = (
            (rows.T, rows.T[:, 4:]) if build is graphs.yolov8 else (rows, rows[:, 5:] * rows[:, 4:5])
        )
        at, colours = np.nonzero(scores > 0.25)
        boxes = np.hstack([rows[at, :2] - rows[at, 2:4] / 2, rows[at, :2] + rows[at, 2:4] / 2])
        boxes = (boxes - [left, top] * 2) / ([width / photo.width, height / photo.height] * 2)
        hits = np.array([(overlap(boxes, np.array(blob[:4])) > 0.5) & (colours == blob[4]) for blob in blobs])
        found += list(hits.any(1))
        right += list(hits.any(0))
        assert np.median(scores) < 0.01
    assert np.mean(found) >= 0.95
    assert np.mean(right) >= 0.8
