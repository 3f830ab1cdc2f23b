"""A first run of the float model: which task it has, and whether it finds anything."""

from __future__ import annotations

from collections.abc import Mapping

from autotune.data.dataset import Dataset
from autotune.errors import AutotuneError
from autotune.evaluation.pipeline import Pipeline, Step, preprocessed
from autotune.findings import Finding
from autotune.model.inputs import InputSpec
from autotune.preflight.preprocessing import written
from autotune.tasks.base import Layout, TaskSpec
from autotune.tasks.detection import CONFIDENT, confident
from autotune.tasks.registry import recognize_layout, task_for

_ENOUGH_BOXES = 10


def detect_layout(
    model: Step, dataset: Dataset, inputs: list[InputSpec], metadata: Mapping[str, str]
) -> Layout:
    for outputs in model(preprocessed(dataset, dataset.held_out, inputs)):
        if any(array.any() for array in outputs.values()):  # a model with its own NMS may give only zeros
            return recognize_layout(outputs, inputs[0].shape, metadata)
    raise _nothing("gives only zeros for", dataset, inputs[0])


def check_detections(model: Step, dataset: Dataset, inputs: list[InputSpec], task: TaskSpec) -> list[Finding]:
    boxes = 0
    for found in Pipeline(inputs, [model], task_for(task)).predictions(dataset):
        boxes += len(confident(found.values))
        if boxes >= _ENOUGH_BOXES:
            return []
    if not boxes:
        raise _nothing(f"detects nothing above {max(CONFIDENT, task.least_score):g} in", dataset, inputs[0])
    warning = (
        f"Agreement rests on only {boxes} of the float model's boxes. Check the preprocessing, and "
        "give photos that show what the model was trained on."
    )
    return [Finding("warning", warning)]


class NothingDetected(AutotuneError):
    pass


def _nothing(does: str, dataset: Dataset, spec: InputSpec) -> NothingDetected:
    settings = f"mean {written(spec.mean)}, std {written(spec.std)} and channels {spec.channels}"
    return NothingDetected(
        f"The float model {does} the {len(dataset.held_out)} held-out samples. The preprocessing "
        f"is the likely cause: check {settings if spec.mean else 'how the arrays were scaled'}. "
        "Otherwise, use photos that show what the model was trained on.",
        key=("calibration",),
    )
