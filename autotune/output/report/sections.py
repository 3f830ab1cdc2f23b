"""What a report works out by itself: each knob's effect, and the photos to show."""

import base64
import statistics
import zipfile
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

import cv2

from autotune.builder.recipe import knobs
from autotune.builder.scoring.samples import Predictions
from autotune.builder.scoring.stage import PREDICTIONS
from autotune.data.dataset import Dataset
from autotune.errors import AutotuneError
from autotune.output.text import wording
from autotune.output.text.table import varied_knobs
from autotune.runtime.drawing import drawn
from autotune.runtime.frames import PreparedFrame
from autotune.runtime.model import objects
from autotune.runtime.tasks.detection import CONFIDENT, confident
from autotune.runtime.tasks.registry import detects
from autotune.search.results.ranking import RankedTrial, Ranking
from autotune.search.study.reader import Study
from autotune.search.study.spec import StudySpec
from autotune.search.study.trial import TrialResult
from autotune.values import Size

_SPEED_ONLY = [name for name, knob in knobs.KNOBS.items() if knob.affects == "compile"]
_PHOTOS = 4
_LONGEST_SIDE = 520


@dataclass(frozen=True)
class Effect:
    knob: str
    choice: str
    is_reference: bool
    tried: int
    built: int
    best: RankedTrial | None
    fps_ratio: float | None
    accuracy_change: float | None


def effects(study: Study, ranking: Ranking) -> list[Effect]:
    rows = [row for row in ranking.rows if row.result.counted and row.status != "interrupted"]
    return [effect for knob in varied_knobs(study, rows) for effect in _effects_of(study.spec, knob, rows)]


def _effects_of(spec: StudySpec, knob: str, rows: list[RankedTrial]) -> Iterator[Effect]:
    """Each choice against the baseline's, or against the first that was tried."""
    by_choice = defaultdict(list)
    for row in rows:
        by_choice[row.result.params[knob]].append(row)
    labels = [
        label for label in dict.fromkeys([spec.baseline[knob], *spec.space[knob]]) if label in by_choice
    ]
    for label in labels:
        own, reference = by_choice[label], [] if label == labels[0] else by_choice[labels[0]]
        built = [row for row in own if row.status == "ok"]
        fps_ratio = _median_of_pairs(own, reference, {knob, knobs.OPTIMIZATION_LEVEL}, wording.gain)
        change = _median_of_pairs(own, reference, {knob, *_SPEED_ONLY}, _accuracy_change)
        yield Effect(
            knob,
            choice=label or "(none)",
            is_reference=label == labels[0],
            tried=len(own),
            built=len(built),
            best=next(iter(built), None),
            fps_ratio=None if knob == knobs.OPTIMIZATION_LEVEL else fps_ratio,
            accuracy_change=None if knob in _SPEED_ONLY else change,
        )


def _accuracy_change(row: RankedTrial, other: RankedTrial) -> float | None:
    ours, theirs = row.score.main_accuracy, other.result.score.main_accuracy
    return None if ours is None or theirs is None else ours - theirs


def _median_of_pairs(
    rows: list[RankedTrial],
    others: list[RankedTrial],
    free: Collection[str],
    compare: Callable[[RankedTrial, RankedTrial], float | None],
) -> float | None:
    """A pair may differ only in the `free` knobs."""

    def rest(row: RankedTrial) -> frozenset[tuple[str, str]]:
        return frozenset(item for item in row.result.params.items() if item[0] not in free)

    twins = {rest(other): other for other in reversed(others)}
    values = (compare(row, twins[rest(row)]) for row in rows if rest(row) in twins)
    known = [value for value in values if value is not None]
    return statistics.median(known) if known else None


@dataclass(frozen=True)
class Drawing:
    caption: str
    jpeg: str  # base64


def comparisons(study: Study, result: TrialResult) -> list[Drawing]:
    """The photos with the most boxes, and the one on which the two differ most."""
    native = study.float_scores.get(study.spec.native)
    if not (detects(study.spec.task) and result.score.folder and native):
        return []
    try:
        original, variant = (
            Predictions(study.files / folder / PREDICTIONS) for folder in (native.folder, result.score.folder)
        )
        counts = [[len(confident(each.values)) for each in side] for side in (original, variant)]
        dataset = Dataset(study.files / "inputs" / study.spec.data.name)
    except (OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile, AutotuneError):  # lost or damaged
        return []
    worst = max(range(len(original)), key=lambda index: abs(counts[0][index] - counts[1][index]))
    fullest, found = sorted(range(len(original)), key=lambda index: -counts[0][index]), []
    for index in list(dict.fromkeys([*fullest[: _PHOTOS - 1], worst, *fullest]))[:_PHOTOS]:
        picture = dataset.picture(index)
        picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
        size = Size(picture.height, picture.width)
        for whose, predictions in (("Original", original), (f"Trial {result.trial}", variant)):
            answer = objects(predictions[index], size, study.spec.class_name, CONFIDENT)
            image = drawn(PreparedFrame({}, size, (0, 0, 0, 0), picture), answer)
            jpeg = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, 85])[1].tobytes()
            found.append(
                Drawing(
                    f"{whose}, {dataset.names[index]}: {len(answer)} boxes", base64.b64encode(jpeg).decode()
                )
            )
    return found
