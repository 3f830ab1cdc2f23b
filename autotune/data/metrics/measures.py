"""Which measure scores which task. Without labels, the float model labels another view of each photo."""

import math
from collections.abc import Sequence

import numpy as np

from autotune.data.metrics.base import Measure, Record, Tallies, Tally
from autotune.data.metrics.labelled import MeanAveragePrecision, MeanIoU, TopClass, curves_of, mean
from autotune.data.metrics.matching import run_lengths
from autotune.runtime.tasks.base import Array, Labels, Prediction, TaskSpec, View, are_chances, softmax
from autotune.runtime.tasks.boxes import IOU_STEPS, overlaps
from autotune.runtime.tasks.registry import task_name
from autotune.values import Size

_VIEWS = (View(scale=0.97),)
_LEAST_SCORE = 0.2  # in one view
SURE_SCORE = 0.5  # as a mean over the views
_SAME_OBJECT = 0.55  # IoU
# IoU 0.5 alone misses boxes that are badly placed. Above 0.7, a box that only differs counts as worse.
_STEPS_FOR_SIZE = slice(IOU_STEPS.index(0.7) + 1)
# Rounding moves the same boxes a little, and that costs at the stricter IoUs.
_STEPS_FOR_ROUNDING = slice(IOU_STEPS.index(0.9) + 1)
_SHARPER = 1.75  # a classifier's own chances favour its second choice too much
_PARTS = 10_000  # of a sample, since counts are whole numbers
_SEEN_KEYPOINT = 0.5
_KINDS = {"detection": "box", "segmentation": "mask", "pose": "keypoint", "oriented_boxes": "oriented"}


class EstimatedPrecision(MeanAveragePrecision):
    """The classes are pooled, so that a class with one box cannot swing the figure."""

    # One smaller view alone would favour the sizes near its own.
    views = (*_VIEWS, View(scale=1.03))

    def reference(self, predictions: Sequence[Prediction], size: Size) -> Labels:
        found = [each.values.reshape(-1, 6) for each in predictions]
        values, sources = _fused(found)
        names = predictions[sources[0][0]].parts if sources else ()
        parts = {name: [predictions[view].parts[name][row] for view, row in sources] for name in names}
        keypoints = np.array(parts["keypoints"]) if "keypoints" in parts else None
        if keypoints is not None:
            keypoints[..., 2] = keypoints[..., 2] >= _SEEN_KEYPOINT
        return Labels(
            size,
            classes=values[:, 5].astype(np.int64),
            boxes=values[:, :4],
            masks=[run_lengths(mask, size) for mask in parts["masks"]] if "masks" in parts else None,
            keypoints=keypoints,
            corners=np.array(parts["corners"]) if "corners" in parts else None,
        )

    def kept(self, tallies: Tallies, weights: Array) -> float:
        """What the size keeps in float, times what rounding keeps at that size."""
        ours, native, resized = (curves_of(each, self.kinds[0], True).areas(weights) for each in tallies)
        whole, unrounded = mean(native[_STEPS_FOR_SIZE]), mean(resized[_STEPS_FOR_ROUNDING])
        if not whole > 0:
            return math.nan
        by_rounding = mean(ours[_STEPS_FOR_ROUNDING]) / unrounded if unrounded else 0
        return mean(resized[_STEPS_FOR_SIZE]) / whole * by_rounding


def _fused(found: Sequence[Array]) -> tuple[Array, list[tuple[int, int]]]:
    """Average the boxes that the views are sure of. Also return the view and row of each one's best box."""
    sources = [
        (view, int(row))
        for view, each in enumerate(found)
        for row in np.flatnonzero(each[:, 4] >= _LEAST_SCORE)
    ]
    sources.sort(key=lambda source: -found[source[0]][source[1], 4])
    boxes = np.array([found[view][row] for view, row in sources]).reshape(-1, 6)
    views, free = np.array([view for view, _ in sources]), np.ones(len(boxes), bool)
    fused, bests = [], []
    for best, same in enumerate(overlaps(boxes, boxes) >= _SAME_OBJECT):
        if not free[best]:
            continue
        near = np.flatnonzero(same & free)
        members = near[np.unique(views[near], return_index=True)[1]]  # the best of each view
        free[members], scores = False, boxes[members, 4]
        if (score := scores.sum() / len(found)) >= SURE_SCORE:
            fused.append([*np.average(boxes[members, :4], axis=0, weights=scores), score, boxes[best, 5]])
            bests.append(sources[best])
    return np.array(fused).reshape(-1, 6), bests


class EstimatedTopClass(TopClass):
    """An answer counts by its chance of being right, which varies less than a hit or a miss does."""

    views = (View(), *_VIEWS)

    def reference(self, predictions: Sequence[Prediction], size: Size) -> Labels:
        scores = (each.values.astype(np.float64) for each in predictions)
        logits = (np.log(each.clip(1e-30)) if are_chances(each) else each for each in scores)
        chances = np.mean([softmax(_SHARPER * each) for each in logits], axis=0)
        return Labels(size, np.array([chances.argmax()]), chances=chances)

    def _record(self, prediction: Prediction, labels: Labels) -> Record:
        assert labels.chances is not None
        right = round(_PARTS * labels.chances[prediction.values.argmax()])
        return {"counts": np.array([[labels.classes[0], right, _PARTS, 1]], np.int64)}


class EstimatedIoU(MeanIoU):
    """Every pixel that changes counts as lost, so it errs low. Against another view, it was too high."""

    views = (View(),)

    def reference(self, predictions: Sequence[Prediction], size: Size) -> Labels:
        class_map = predictions[0].parts["classes"]
        return Labels(size, np.unique(class_map), class_map=class_map)

    def _value(self, tally: Tally, weights: Array) -> float:
        _, right, judged, labelled = self._totals(tally, weights)
        # A class of a few pixels is often the reference's own mistake, so it counts for less.
        return float(np.average(right / judged, weights=np.sqrt(labelled))) if len(judged) else math.nan


def labelled_measure(task_name: str, labels: Labels) -> Measure | None:
    """Return the measure for labels like this sample's, or None if they cannot score the task."""
    if task_name == "classification":
        plain = labels.boxes is None and labels.corners is None and labels.class_map is None
        return TopClass() if plain and len(labels.classes) == 1 else None
    if task_name == "semantic":
        return None if labels.class_map is None else MeanIoU()
    if task_name not in _KINDS:
        return None
    held = {
        "box": labels.boxes,
        "mask": labels.masks,
        "keypoint": labels.keypoints,
        "oriented": labels.corners,
    }
    kinds = tuple(kind for kind in dict.fromkeys((_KINDS[task_name], "box")) if held[kind] is not None)
    return MeanAveragePrecision(kinds) if kinds else None


def estimate_for(task_name: str) -> Measure | None:
    """Return the measure that needs no labels, or None if the task has no metric of its own."""
    if task_name == "classification":
        return EstimatedTopClass()
    if task_name == "semantic":
        return EstimatedIoU()
    return EstimatedPrecision((_KINDS[task_name],)) if task_name in _KINDS else None


def estimate_error(task: TaskSpec) -> float:
    """See docs/benchmarks.md."""
    return 0.09 if task_name(task) == "semantic" else 0.03
