"""An export as a Python object: frames in, and answers in plain JSON out."""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from autotune.errors import AutotuneError
from autotune.runtime.frames import Frame, PreparedFrame, sample_of
from autotune.runtime.inputs import InputSpec
from autotune.runtime.steps import chip_steps, entering, host_step
from autotune.runtime.tasks.base import (
    Array,
    Layout,
    Prediction,
    Task,
    TaskSpec,
    Tensors,
    are_chances,
    softmax,
)
from autotune.runtime.tasks.detection import NMS_OUTPUT, Detection
from autotune.runtime.tasks.registry import recognize_layout, task_for
from autotune.runtime.tasks.similarity import Semantic, Vector
from autotune.values import Size

Item = dict[str, Any]
Label = Callable[[int], str]
_TOP_CLASSES = 5
_MOST_VALUES = 8192  # that are printed of one output
MANIFEST, LABELS_FILE = "manifest.json", "labels.txt"
_USUAL_MIN_SCORE = 0.2


def objects(prediction: Prediction, photo: Size, label: Label, min_score: float) -> list[Item]:
    """List a detector's objects, best first."""
    found, parts, scale = [], prediction.parts, [photo.width, photo.height]
    for row in np.argsort(-prediction.values[:, 4], kind="stable"):
        *box, score, number = prediction.values[row]
        if score < min_score:
            break
        item = {"box": _rounded(np.multiply(box, scale * 2), 2), **_named(int(number), label, score=score)}
        if "keypoints" in parts:
            item["keypoints"] = _rounded(parts["keypoints"][row] * [*scale, 1], 2)
        if "corners" in parts:
            item["corners"] = _rounded(parts["corners"][row] * scale, 2)
        if "masks" in parts:
            item["mask"] = run_lengths(parts["masks"][row])
        found.append(item)
    return found


def top_classes(prediction: Prediction, label: Label) -> list[Item]:
    scores = prediction.values if are_chances(prediction.values) else softmax(prediction.values)
    best = np.argsort(-scores, kind="stable")[:_TOP_CLASSES]
    return [_named(int(number), label, score=scores[number]) for number in best]


def regions(prediction: Prediction, label: Label) -> list[Item]:
    """List the classes of a semantic map, with the largest first."""
    classes = prediction.parts["classes"]
    found = [
        {
            **_named(int(number), label, share=(classes == number).mean()),
            "mask": run_lengths(classes == number),
        }
        for number in np.unique(classes)
    ]
    return sorted(found, key=lambda item: -item["share"])


def summaries(outputs: Tensors) -> dict[str, Item]:
    """Describe each output: by its values, or by their range if they are many."""
    described: dict[str, Item] = {}
    for name, array in outputs.items():
        values = np.nan_to_num(np.asarray(array, np.float32))
        if values.size <= _MOST_VALUES:
            facts: Item = {"values": values.ravel().tolist()}
        else:
            facts = {"min": float(values.min()), "mean": float(values.mean()), "max": float(values.max())}
        described[name] = {"shape": list(values.shape), **facts}
    return described


def run_lengths(mask: Array) -> Item:
    """Encode a mask as COCO's uncompressed RLE: runs down the columns, starting with the zeros."""
    changes = np.flatnonzero(np.diff(mask.ravel("F").astype(np.int8), prepend=0))
    return {"size": list(mask.shape), "counts": np.diff([0, *changes, mask.size]).tolist()}


def _named(number: int, label: Label, **values: float) -> Item:
    return {
        **{key: _rounded(value, 4) for key, value in values.items()},
        "class": number,
        "label": label(number),
    }


def _rounded(values: Any, digits: int) -> Any:
    return np.asarray(values, np.float64).round(digits).tolist()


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
                yield objects(self.decode(sample, outputs), sample.photo, self.label, self._min_score)
            elif self.task.name == Vector.name:
                yield top_classes(self.decode(sample, outputs), self.label)
            elif self.task.name == Semantic.name:
                yield regions(self.decode(sample, outputs), self.label)
            else:
                yield summaries(outputs)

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
