"""The photos of a report, with the float model's answers and a trial's drawn on them."""

import base64
import math
import zipfile
from collections import Counter
from dataclasses import dataclass

import cv2
import numpy as np
from PIL import ImageOps

from autotune.builder.scoring.samples import Predictions
from autotune.builder.scoring.stage import PREDICTIONS
from autotune.data.dataset import Dataset
from autotune.errors import AutotuneError
from autotune.runtime.drawing import drawn
from autotune.runtime.frames import PreparedFrame
from autotune.runtime.model import Item, objects, regions, top_classes
from autotune.runtime.tasks.base import Array, Prediction
from autotune.runtime.tasks.detection import CONFIDENT
from autotune.runtime.tasks.registry import detects, task_name
from autotune.runtime.tasks.similarity import Dense, Semantic, Vector
from autotune.search.study.reader import Study
from autotune.search.study.spec import StudySpec
from autotune.search.study.trial import TrialResult
from autotune.values import Size

_PHOTOS, _MOST_COMPARED, _CLASSES = 4, 64, 3
_LONGEST_SIDE = 400


@dataclass(frozen=True)
class Drawing:
    caption: str
    jpeg: str  # base64


def has_drawings(spec: StudySpec) -> bool:
    has_photos = bool(spec.inputs[0].mean and spec.inputs[0].size)
    return detects(spec.task) or (
        has_photos and task_name(spec.task) in (Vector.name, Semantic.name, Dense.name)
    )


def _answer(spec: StudySpec, prediction: Prediction, size: Size) -> list[Item]:
    if detects(spec.task):
        return objects(prediction, size, spec.class_name, CONFIDENT)
    if task_name(spec.task) == Vector.name:
        return top_classes(prediction, spec.class_name)[:_CLASSES]
    return regions(prediction, spec.class_name) if "classes" in prediction.parts else []


def _map(prediction: Prediction, like: Prediction, size: Size) -> Array:
    """A picture or a depth map, at the contrast of `like`."""
    channels = 1 if math.isqrt(len(like.values)) ** 2 == len(like.values) else 3
    side, (low, high) = math.isqrt(len(like.values) // channels), np.percentile(like.values, [1, 99])
    shades = ((prediction.values - low) * 255 / (high - low or 1)).clip(0, 255).astype(np.uint8)
    bgr = shades.reshape(channels, side, side)[::-1].transpose(1, 2, 0).copy()
    return np.asarray(cv2.resize(bgr, size[::-1]))


def comparisons(study: Study, result: TrialResult) -> list[Drawing]:
    """The photos with the most answers, and the one on which the two differ most."""
    spec, native = study.spec, study.float_scores.get(study.spec.native)
    if not (has_drawings(spec) and result.score.folder and native):
        return []
    try:
        folders = (study.files / folder for folder in (result.score.folder, native.folder))
        variant, original = (Predictions(min(each.glob(f"*{PREDICTIONS}"))) for each in folders)
        dataset = Dataset(study.files / "inputs" / spec.data.name)
        indices = range(min(len(variant), len(original), _MOST_COMPARED))
        ours, theirs = (
            [Counter(item["class"] for item in _answer(spec, side[at], dataset.sizes[at])) for at in indices]
            for side in (variant, original)
        )
    except (OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile, AutotuneError):
        return []  # lost or damaged
    is_map = task_name(spec.task) == Dense.name
    if is_map and ("pixels" not in original[0].parts or len(spec.task.layout.outputs) > 1):
        return []  # many channels make no picture
    worst = max(indices, key=lambda at: ((ours[at] - theirs[at]) + (theirs[at] - ours[at])).total())
    fullest, found = sorted(indices, key=lambda at: -theirs[at].total()), []
    for index in list(dict.fromkeys([*fullest[: _PHOTOS - 1], worst, *fullest]))[:_PHOTOS]:
        picture = ImageOps.contain(dataset.picture(index), (_LONGEST_SIDE, _LONGEST_SIDE))
        size = Size(picture.height, picture.width)
        for whose, predictions in ((f"Trial {result.trial}", variant), ("Float model", original)):
            answer = _answer(spec, predictions[index], size)
            if is_map:
                image = _map(predictions[index], original[index], size)
            else:
                image = drawn(PreparedFrame({}, size, (0, 0, 0, 0), picture), answer)
            jpeg = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, 80])[1].tobytes()
            caption = f"{whose}, {dataset.names[index]}"
            if task_name(spec.task) == Vector.name:
                caption += f", {answer[0]['label']} {answer[0]['score']:.2f}"
            found.append(Drawing(caption, base64.b64encode(jpeg).decode()))
    return found
