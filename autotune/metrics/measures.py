"""Which measure scores which task."""

from __future__ import annotations

from autotune.metrics.base import Estimate, LabelledMeasure
from autotune.metrics.estimates import EstimatedIoU, EstimatedPrecision, EstimatedTopClass
from autotune.metrics.labelled import MeanAveragePrecision, MeanIoU, TopClass
from autotune.tasks.base import Labels

_KINDS = {"detection": "box", "segmentation": "mask", "pose": "keypoint", "oriented_boxes": "oriented"}


def labelled_measure(task_name: str, labels: Labels) -> LabelledMeasure | None:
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


def estimate_for(task_name: str) -> Estimate | None:
    """Return the measure that needs no labels, or None if the task has no metric of its own."""
    if task_name == "classification":
        return EstimatedTopClass()
    if task_name == "semantic":
        return EstimatedIoU()
    return EstimatedPrecision((_KINDS[task_name],)) if task_name in _KINDS else None
