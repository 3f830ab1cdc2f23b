"""The list of tasks."""

from __future__ import annotations

from collections.abc import Mapping

from autotune.tasks.base import Layout, Task, TaskSpec, Tensors
from autotune.tasks.detection import Detection
from autotune.tasks.similarity import Dense, Unknown, Vector

TASKS: tuple[type[Task], ...] = (Detection, Vector, Dense, Unknown)  # the first that fits a model wins


def recognize_layout(outputs: Tensors, input_shape: tuple[int, ...], metadata: Mapping[str, str]) -> Layout:
    return next(filter(None, (task.recognize(outputs, input_shape, metadata) for task in TASKS)))


def task_for(spec: TaskSpec) -> Task:
    return next(task for task in TASKS if spec.layout.kind in task.kinds)(spec)


def detects(spec: TaskSpec) -> bool:
    return spec.layout.kind in Detection.kinds
