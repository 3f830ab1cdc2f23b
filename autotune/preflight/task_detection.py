"""A first run of the float model: what its outputs mean, and whether it finds anything."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from autotune.data.dataset import Dataset
from autotune.errors import AutotuneError
from autotune.findings import Finding
from autotune.model.inputs import InputSpec
from autotune.model.runtime import Runner, Tensors
from autotune.preflight.preprocessing import written
from autotune.tasks.base import CONFIDENT, Judge
from autotune.tasks.layout import is_blank, recognize_layout

_ENOUGH_BOXES = 10


class NothingDetected(AutotuneError):
    pass


class FirstLook:
    def __init__(self, run: Runner, dataset: Dataset, inputs: list[InputSpec]) -> None:
        self._run, self._dataset, self._inputs = run, dataset, inputs

    def _outputs(self) -> Iterator[Tensors]:
        for sample in self._dataset.samples(self._dataset.held_out, self._inputs):
            pairs = zip(self._inputs, sample, strict=True)
            yield self._run({spec.name: spec.for_model(array) for spec, array in pairs})

    def with_layout(self, judge: Judge, metadata: Mapping[str, str]) -> Judge:
        """A model with its own NMS gives only zeros for an empty photo, which show no layout."""
        for outputs in self._outputs():
            if not is_blank(outputs):
                return replace(judge, layout=recognize_layout(outputs, self._inputs[0].shape, metadata))
        raise self._nothing("gives only zeros for")

    def check_detections(self, judge: Judge) -> list[Finding]:
        spec, boxes = self._inputs[0], 0
        for outputs, placement in zip(self._outputs(), self._dataset.placements(spec), strict=True):
            boxes += len(judge.confident(judge.answer(outputs, spec.size, placement)))
            if boxes >= _ENOUGH_BOXES:
                return []
        if not boxes:
            raise self._nothing(f"detects nothing above {max(CONFIDENT, judge.least_score):g} in")
        warning = (
            f"Agreement rests on only {boxes} of the float model's boxes. Check the preprocessing, and "
            "give photos that show what the model was trained on."
        )
        return [Finding("warning", warning)]

    def _nothing(self, does: str) -> NothingDetected:
        spec = self._inputs[0]
        settings = f"mean {written(spec.mean)}, std {written(spec.std)} and channels {spec.channels}"
        return NothingDetected(
            f"The float model {does} the {len(self._dataset.held_out)} held-out samples. The preprocessing "
            f"is the likely cause: check {settings if spec.mean else 'how the arrays were scaled'}. "
            "Otherwise, use photos that show what the model was trained on.",
            key=("calibration",),
        )
