"""Held-out photos with the original model's boxes and a trial's."""

from __future__ import annotations

import base64
import io
import zipfile
from dataclasses import dataclass
from typing import Any

from autotune.data.dataset import Dataset
from autotune.errors import AutotuneError
from autotune.evaluation.scoring import PREDICTIONS
from autotune.evaluation.storage import Predictions
from autotune.study.reader import Study
from autotune.study.trial import TrialResult
from autotune.tasks.detection import confident
from autotune.tasks.registry import detects

_PHOTOS = 4
_LONGEST_SIDE = 520


@dataclass(frozen=True)
class PhotoPair:
    name: str
    jpeg: str  # base64
    original: list[Any]  # x1, y1, x2, y2 in fractions, score, class
    variant: list[Any]


def comparisons(study: Study, result: TrialResult) -> list[PhotoPair]:
    """The photos with the most boxes, and the one on which the two differ most."""
    native = study.float_scores.get(study.spec.native)
    if not (detects(study.spec.task) and result.score.folder and native):
        return []
    try:
        original, variant = (
            [confident(found.values) for found in Predictions(study.files / folder / PREDICTIONS)]
            for folder in (native.folder, result.score.folder)
        )
        dataset = Dataset(study.files / "inputs" / study.spec.data.name)
    except (OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile, AutotuneError):  # lost or damaged
        return []
    worst = max(range(len(original)), key=lambda index: abs(len(original[index]) - len(variant[index])))
    fullest = sorted(range(len(original)), key=lambda index: -len(original[index]))
    found = []
    for index in list(dict.fromkeys([*fullest[: _PHOTOS - 1], worst, *fullest]))[:_PHOTOS]:
        picture, buffer = dataset.picture(index), io.BytesIO()
        picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
        picture.save(buffer, "JPEG", quality=80)
        found.append(
            PhotoPair(
                dataset.names[index],
                base64.b64encode(buffer.getvalue()).decode(),
                original[index].tolist(),
                variant[index].tolist(),
            )
        )
    return found
