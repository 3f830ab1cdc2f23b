"""An export as a model: frames go in, and answers come out."""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from autotune.errors import AutotuneError
from autotune.runtime import answers
from autotune.runtime.frames import Frame, PreparedFrame, sample_of
from autotune.runtime.inputs import InputSpec
from autotune.runtime.steps import chip_steps, entering, host_step
from autotune.runtime.tasks.base import Layout, Prediction, Task, TaskSpec, Tensors
from autotune.runtime.tasks.detection import NMS_OUTPUT, Detection
from autotune.runtime.tasks.registry import recognize_layout, task_for
from autotune.runtime.tasks.similarity import Semantic, Vector

MANIFEST, LABELS_FILE = "manifest.json", "labels.txt"
_USUAL_MIN_SCORE = 0.2


class ExportedModel:
    """Holds the chip until it is closed. Use it in a `with` block."""

    def __init__(self, folder: Path, *, cpu: bool = False, min_score: float | None = None) -> None:
        self.folder, self._held = folder, ExitStack()
        try:
            manifest = json.loads((folder / MANIFEST).read_bytes())
            self.labels = (folder / LABELS_FILE).read_text("utf-8-sig").splitlines()
            preprocessing, self._decoding = manifest["preprocessing"], manifest["decoding"]
            self.inputs = [InputSpec(**_with_tuples(each)) for each in preprocessing["inputs"]]
            pipeline = _on_cpu(manifest, self.inputs) if cpu else manifest["pipeline"]
            layout = self._decoding["layout"] and Layout(**_with_tuples(self._decoding["layout"]))
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise AutotuneError(
                f"{folder} is not a whole export ({error}). Copy the whole folder, or export it again."
            ) from None
        on_chip = [step for step in pipeline if step["on"] == "chip"]
        self.has_nms, self.least_score = any(step["nms"] for step in on_chip), self._decoding["least_score"]
        if min_score is None:  # NMS in a HEF has the threshold that the user chose
            min_score = 0 if self.has_nms else _USUAL_MIN_SCORE
        self._min_score = min_score
        self.has_float_boxes = bool(layout) and layout.kind in Detection.kinds
        if self.has_nms:
            layout = Layout(NMS_OUTPUT, (NMS_OUTPUT,))
        self._layout: Layout | None = layout
        self._normalized = {name for step in pipeline for name in _normalized_inputs(step)}
        with ExitStack() as held:  # an error in a later step must release the chip
            self.chip_steps = chip_steps(folder, on_chip, preprocessing, held)
            chips = iter(self.chip_steps)
            self._steps = [next(chips) if step in on_chip else host_step(folder, step) for step in pipeline]
            self._held = held.pop_all()

    def __enter__(self) -> ExportedModel:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._held.close()

    def __call__(self, frame: Frame) -> Any:
        """Return the answer for one frame. For many, `answers` is much faster."""
        [answer] = self.answers([frame])
        return answer

    def answers(self, frames: Iterable[Frame]) -> Iterator[Any]:
        """Yield each frame's answer in order. The chip works on the next few frames meanwhile."""
        for sample, outputs in self.run(sample_of(frame, self.inputs) for frame in frames):
            if isinstance(self.task, Detection):
                yield answers.objects(self.decode(sample, outputs), sample.photo, self.label, self._min_score)
            elif self.task.name == Vector.name:
                yield answers.top_classes(self.decode(sample, outputs), self.label)
            elif self.task.name == Semantic.name:
                yield answers.regions(self.decode(sample, outputs), self.label)
            else:
                yield answers.summaries(outputs)

    def outputs(self, frames: Iterable[Frame]) -> Iterator[Tensors]:
        """Yield each frame's undecoded arrays, by name and in the ONNX model's layout."""
        return (outputs for _, outputs in self.run(sample_of(frame, self.inputs) for frame in frames))

    def label(self, number: int) -> str:
        return self.labels[number] if 0 <= number < len(self.labels) else str(number)

    @property
    def task(self) -> Task:
        assert self._layout, "a TFLite model's layout is known after its first frame"
        return task_for(TaskSpec(self._layout, self.least_score, self._decoding["iou"]))

    def decode(self, sample: PreparedFrame, outputs: Tensors) -> Prediction:
        return self.task.decode(outputs, self.inputs[0].size, sample.placement)

    def run(self, samples: Iterable[PreparedFrame]) -> Iterator[tuple[PreparedFrame, Tensors]]:
        """Pass the samples through every step, and yield each one with the model's outputs."""
        waiting: deque[PreparedFrame] = deque()

        def enter(sample: PreparedFrame) -> Tensors:
            waiting.append(sample)
            return entering(self.inputs, sample.arrays, self._normalized)

        stream: Iterable[Tensors] = map(enter, samples)
        for step in self._steps:
            stream = step(stream)
        for tensors in stream:
            names = [NMS_OUTPUT] if self._layout and self._layout.kind == NMS_OUTPUT else None
            outputs = {name: tensors[name] for name in names or self._decoding["outputs"]}
            self._layout = self._layout or recognize_layout(outputs, self.inputs[0].shape, {})
            yield waiting.popleft(), outputs


def _on_cpu(manifest: dict[str, Any], inputs: list[InputSpec]) -> list[dict[str, Any]]:
    """The pipeline that runs the whole float model on the host."""
    model, outputs = manifest["build"]["model"], manifest["decoding"]["outputs"]
    if not model.endswith(".onnx"):
        raise AutotuneError(f"Only an ONNX model runs on the CPU, and this is {model}. Leave out --cpu.")
    return [{"on": "host", "onnx": model, "inputs": [spec.name for spec in inputs], "outputs": outputs}]


def _normalized_inputs(step: dict[str, Any]) -> list[str]:
    if step["on"] == "host":
        return list(step["inputs"])
    return [stream["tensor"] for stream in step["inputs"] if not stream.get("raw_pixels")]


def _with_tuples(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_tuples(each) for key, each in value.items()}
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value
