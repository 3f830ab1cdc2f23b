"""Matching one photo's boxes, masks, keypoints or oriented boxes to its labels, by COCO's rules."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from autotune.errors import AutotuneError
from autotune.runtime.tasks.base import Array, Labels, Prediction
from autotune.runtime.tasks.boxes import IOU_STEPS, exact_overlaps
from autotune.values import Size

_MOST_DETECTIONS = 100  # of one class in one photo
_MOST_POSES = 20
_BODY_SHARE = 0.53  # of its box, where the labels state no area; as in Ultralytics
Overlaps = Callable[[Array, Array], Array]  # of the detections and the objects at these indices
Matchable = tuple[Overlaps, Array, Array]  # and which objects are crowds, and which others are ignored


def cells(pixels: int, grid: int) -> Array:
    """Return the grid cell that holds each pixel's centre, along one side of the photo."""
    return (2 * np.arange(pixels) + 1) * grid // (2 * pixels)


def run_lengths(mask: Array, size: Size) -> Any:
    """Encode a mask as if its grid were enlarged to the photo. Enlarging it is slow for a large photo."""
    from pycocotools import mask as coco

    edges = np.diff(mask.T.astype(bool), axis=1, prepend=False, append=False)
    columns, rows = np.nonzero(edges[cells(size.width, mask.shape[1])])
    tops = np.searchsorted(cells(size.height, len(mask)), rows)
    places, times = np.unique(columns * size.height + tops, return_counts=True)
    counts = np.diff(places[times % 2 == 1], prepend=0, append=size.height * size.width)
    return coco.frPyObjects({"size": list(size), "counts": np.trim_zeros(counts, "b").tolist()}, *size)


def labelled_mask(label: Any, size: Size) -> Any:
    """Encode a label's polygons or run lengths at the photo's size. Return None if it has no outline."""
    from pycocotools import mask as coco

    if isinstance(label, Mapping):
        encoded = (
            label if isinstance(label["counts"], str | bytes) else coco.frPyObjects(label, *label["size"])
        )
        return encoded if tuple(label["size"]) == size else run_lengths(coco.decode(encoded), size)
    polygons = [
        np.ravel(points).tolist() for points in (() if label is None else label) if np.size(points) >= 6
    ]
    return coco.merge(coco.frPyObjects(polygons, *size)) if polygons else None


def polygon_overlaps(found: Array, truth: Array, crowd: Array) -> Array:
    """Return the IoU of every pair of oriented boxes. Against a crowd, it is the share that lies inside."""
    overlaps = np.zeros((len(found), len(truth)))
    lows = np.maximum(found.min(axis=1)[:, None], truth.min(axis=1))
    highs = np.minimum(found.max(axis=1)[:, None], truth.max(axis=1))
    rows, columns = np.nonzero((highs > lows).all(axis=-1))
    overlaps[rows, columns] = exact_overlaps(found[rows], truth[columns], crowd[columns])
    return overlaps


def match(kind: str, prediction: Prediction, labels: Labels) -> tuple[Array, Array]:
    """Return a table of the detections, and the class of each object that counts.

    A row holds the class, the score, and two sets of bits: the IoU steps at which the detection is
    a hit, and those at which it is ignored.
    """
    values, classes = prediction.values.reshape(-1, 6), np.asarray(labels.classes, np.int64)
    crowd = np.zeros(len(classes), bool) if labels.crowd is None else np.asarray(labels.crowd, bool)
    overlaps, crowd, ignored = _COMPARISONS[kind](prediction, labels, crowd)
    ignored = ignored | crowd
    order = np.argsort(-values[:, 4], kind="stable")
    tables = [np.zeros((0, 4))]
    for number in np.unique(values[:, 5]):
        found = order[values[order, 5] == number][: _MOST_POSES if kind == "keypoint" else _MOST_DETECTIONS]
        tables.append(table := np.zeros((len(found), 4)))
        table[:, :2] = values[found][:, [5, 4]]
        wanted = np.flatnonzero(classes == number)
        if len(wanted):
            table[:, 2:] = _matched(overlaps(found, wanted), crowd[wanted], ignored[wanted])
    return np.concatenate(tables), classes[~ignored]


def _evaluator(kind: str, found: list[dict[str, Any]], truth: list[dict[str, Any]]) -> Any:
    """Set up COCO's evaluator for one class in one photo. Its `evaluate` needs all photos, and prints."""
    from pycocotools.cocoeval import COCOeval

    evaluator = COCOeval(iouType=kind)
    evaluator._dts[0, 0], evaluator._gts[0, 0] = found, truth
    return evaluator


def _matched(overlaps: Array, crowd: Array, ignored: Array) -> Array:
    bits = np.zeros((len(overlaps), 2))
    near = np.flatnonzero(overlaps.max(axis=1) >= IOU_STEPS[0])
    if len(near):
        evaluator = _evaluator(
            "bbox",
            [{"id": row + 1, "score": -row, "area": 0} for row in near],
            [
                {"id": at + 1, "iscrowd": crowd[at], "ignore": ignored[at], "area": 0}
                for at in range(len(crowd))
            ],
        )
        evaluator.ious[0, 0] = overlaps[near]
        result = evaluator.evaluateImg(0, 0, (0, np.inf), len(near))
        hits, skipped = result["dtMatches"] > 0, result["dtIgnore"]
        bits[near] = (2 ** np.arange(len(IOU_STEPS)) @ np.array([hits & ~skipped, skipped])).T
    return bits


def _in_pixels(boxes: Array | None, labels: Labels) -> Array:
    """Return each box's left, top, width and height."""
    corners = np.zeros((len(labels.classes), 4)) if boxes is None else np.asarray(boxes, np.float64)
    corners = corners.reshape(-1, 4) * (labels.size[::-1] * 2)
    return np.column_stack([corners[:, :2], (corners[:, 2:] - corners[:, :2]).clip(0)])


def _boxes(prediction: Prediction, labels: Labels, crowd: Array) -> Matchable:
    from pycocotools import mask as coco

    mine, true = (
        _in_pixels(each, labels) for each in (prediction.values.reshape(-1, 6)[:, :4], labels.boxes)
    )
    return (lambda found, wanted: coco.iou(mine[found], true[wanted], crowd[wanted].tolist())), crowd, crowd


def _masks(prediction: Prediction, labels: Labels, crowd: Array) -> Matchable:
    from pycocotools import mask as coco

    true = [labelled_mask(each, labels.size) for each in labels.masks or [None] * len(crowd)]
    # An object without an outline cannot judge a mask, so whatever lies in its box is ignored.
    crowd = crowd | np.array([each is None for each in true], bool)
    boxes = _in_pixels(labels.boxes, labels)
    true = [
        each or coco.frPyObjects(box[None], *labels.size)[0] for each, box in zip(true, boxes, strict=True)
    ]

    def overlaps(found: Array, wanted: Array) -> Array:
        mine = [run_lengths(prediction.parts["masks"][row], labels.size) for row in found]
        return np.asarray(coco.iou(mine, [true[at] for at in wanted], crowd[wanted].tolist()))

    return overlaps, crowd, crowd


def _keypoints(prediction: Prediction, labels: Labels, crowd: Array) -> Matchable:
    boxes, scale = _in_pixels(labels.boxes, labels), [*labels.size[::-1], 1]
    areas = boxes[:, 2] * boxes[:, 3] * _BODY_SHARE if labels.areas is None else labels.areas
    marked = (
        np.zeros(len(crowd), bool) if labels.keypoints is None else (labels.keypoints[..., 2] > 0).any(-1)
    )

    def overlaps(found: Array, wanted: Array) -> Array:
        mine = prediction.parts["keypoints"][found] * scale
        points = mine.shape[1]
        true = np.zeros((len(crowd), points, 3)) if labels.keypoints is None else labels.keypoints * scale
        if true.shape[1] != points:
            raise AutotuneError(
                f"The model gives {points} keypoints for each object, but the labels have {true.shape[1]}. "
                "Use the data set that the model was trained on."
            )
        evaluator = _evaluator(
            "keypoints",
            [{"score": 0, "keypoints": each.ravel()} for each in mine],
            [{"keypoints": true[at].ravel(), "bbox": boxes[at], "area": areas[at]} for at in wanted],
        )
        if labels.sigmas is not None:
            evaluator.params.kpt_oks_sigmas = labels.sigmas
        elif points != len(evaluator.params.kpt_oks_sigmas):
            evaluator.params.kpt_oks_sigmas = np.full(points, 1 / points)
        return np.asarray(evaluator.computeOks(0, 0))

    return overlaps, crowd, ~np.asarray(marked)


def _oriented(prediction: Prediction, labels: Labels, crowd: Array) -> Matchable:
    true = labels.corners
    if true is None:
        left, top, right, bottom = np.reshape([] if labels.boxes is None else labels.boxes, (-1, 4)).T
        true = np.column_stack([left, top, right, top, right, bottom, left, bottom]).reshape(-1, 4, 2)

    # Stretching a photo changes no ratio of areas, so fractions serve as well as pixels.
    def overlaps(found: Array, wanted: Array) -> Array:
        return polygon_overlaps(prediction.parts["corners"][found], true[wanted], crowd[wanted])

    return overlaps, crowd, crowd


_COMPARISONS = {"box": _boxes, "mask": _masks, "keypoint": _keypoints, "oriented": _oriented}
