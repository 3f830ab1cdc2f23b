"""The list of tasks."""

from __future__ import annotations

from collections.abc import Mapping

from autotune.runtime.tasks.base import Layout, Task, TaskSpec, Tensors
from autotune.runtime.tasks.detection import Detection
from autotune.runtime.tasks.instances import OrientedBoxes, Pose, Segmentation
from autotune.runtime.tasks.similarity import Dense, Embedding, OtherVectors, Semantic, Unknown, Vector

# The first that fits a model wins. A task that shares its kinds with an earlier one is named in the layout.
TASKS: tuple[type[Task], ...] = (
    *(Detection, Segmentation, Pose, OrientedBoxes),
    *(Vector, Embedding, OtherVectors),
    *(Dense, Semantic, Unknown),
)


def recognize_layout(outputs: Tensors, input_shape: tuple[int, ...], metadata: Mapping[str, str]) -> Layout:
    """The most likely layout, from the structure of one sample's outputs."""
    recognizers = dict.fromkeys(task.recognize for task in TASKS)
    return next(filter(None, (recognize(outputs, input_shape, metadata) for recognize in recognizers)))


def task_for(spec: TaskSpec) -> Task:
    layout = spec.layout
    return next(task for task in TASKS if layout.kind in task.kinds and layout.task in ("", task.name))(spec)


def task_name(spec: TaskSpec) -> str:
    return task_for(spec).name


def detects(spec: TaskSpec) -> bool:
    return spec.layout.kind in Detection.kinds


def class_count(spec: TaskSpec) -> int | None:
    """The number of classes that a prediction can name, or None where the outputs do not show it."""
    return max(0, spec.layout.classes - spec.layout.background) or None
