"""An export as a Python object: frames in, and answers in plain JSON out."""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from autotune.errors import AutotuneError
from autotune.runtime.chip import FRAMES_IN_FLIGHT, real
from autotune.runtime.frames import Frame, PreparedFrame, sample_of
from autotune.runtime.inputs import InputSpec
from autotune.runtime.sources import Source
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
    order = np.argsort(-prediction.values[:, 4], kind="stable")
    order = order[prediction.values[order, 4] >= min_score]
    values, parts, scale = prediction.values[order], prediction.parts, [photo.width, photo.height]
    classes = values[:, 5].astype(int).tolist()
    columns = {
        "box": _rounded(values[:, :4] * (scale * 2), 2),
        "score": _rounded(values[:, 4], 4),
        "class": classes,
        "label": list(map(label, classes)),
    }
    if "keypoints" in parts:
        columns["keypoints"] = _rounded(parts["keypoints"][order] * [*scale, 1], 2)
    if "corners" in parts:
        columns["corners"] = _rounded(parts["corners"][order] * scale, 2)
    if "masks" in parts:
        columns["mask"] = [run_lengths(parts["masks"][row]) for row in order]
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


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
    changes = np.flatnonzero(np.diff(mask.ravel("F"), prepend=False))
    return {"size": list(mask.shape), "counts": np.diff(changes, prepend=0, append=mask.size).tolist()}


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

    def __init__(
        self,
        folder: Path,
        *,
        cpu: bool = False,
        min_score: float | None = None,
        batch_size: int | None = None,
    ) -> None:
        self.folder, self._held = folder, ExitStack()
        try:
            manifest = json.loads((folder / MANIFEST).read_bytes())
            self.labels = (folder / LABELS_FILE).read_text("utf-8-sig").splitlines()
            preprocessing, self._decoding = manifest["preprocessing"], manifest["decoding"]
            self.inputs = [InputSpec(**_with_tuples(each)) for each in preprocessing["inputs"]]
            pipeline = _on_cpu(manifest, self.inputs) if cpu else manifest["pipeline"]
            layout = self._decoding["layout"] and Layout(**_with_tuples(self._decoding["layout"]))
            head = None if cpu else self._decoding["head"]
            self.batch_size = batch_size or manifest["batch_size"] or 1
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
        self._head = head and task_for(
            TaskSpec(Layout(**_with_tuples(head)), self.least_score, self._decoding["iou"])
        )
        self._normalized = {name for step in pipeline for name in _normalized_inputs(step)}
        with ExitStack() as held:  # an error in a later step must release the chip
            self.chip_steps = chip_steps(folder, on_chip, preprocessing, held, self.batch_size)
            chips = iter(self.chip_steps)
            needed = pipeline[:-1] if head else pipeline
            self._steps = [next(chips) if step in on_chip else host_step(folder, step) for step in needed]
            self._tail = cache(partial(host_step, folder, pipeline[-1]))
            self._held = held.pop_all()

    def __enter__(self) -> ExportedModel:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._held.close()

    def __call__(self, frame: Frame, *, bgr: bool = False) -> Any:
        """Return the answer for one frame. For many, `answers` is much faster."""
        [answer] = self.answers([frame], bgr=bgr)
        return answer

    def answers(self, frames: Iterable[Frame], *, bgr: bool = False) -> Iterator[Any]:
        """Yield each frame's answer in order. Meanwhile another thread fits the next few, for the chip."""
        return (answer for _, answer in self.with_frames(frames, bgr=bgr))

    def with_frames(
        self, frames: Iterable[Frame], *, bgr: bool = False
    ) -> Iterator[tuple[PreparedFrame, Any]]:
        depth = max(FRAMES_IN_FLIGHT, 2 * self.batch_size)
        if isinstance(frames, Source) and frames.is_live:  # a frame that waits for the chip grows stale
            depth = max(2, self.batch_size)
        for step in self.chip_steps:
            step.network.depth = depth
        for sample, tensors in self.through_steps(self._prepared(frames, bgr)):
            yield sample, self.answer(sample, tensors)

    def answer(self, sample: PreparedFrame, tensors: Tensors) -> Any:
        if self._head:
            found = self._head.decode(tensors, self.inputs[0].size, sample.placement)
            return objects(found, sample.photo, self.label, self._min_score)
        outputs = self._outputs(tensors)
        if isinstance(task := self.task, Detection):
            return objects(self.decode(sample, outputs), sample.photo, self.label, self._min_score)
        if task.name == Vector.name:
            return top_classes(self.decode(sample, outputs), self.label)
        return (
            regions(self.decode(sample, outputs), self.label)
            if task.name == Semantic.name
            else summaries(outputs)
        )

    def outputs(self, frames: Iterable[Frame], *, bgr: bool = False) -> Iterator[Tensors]:
        """Yield each frame's undecoded arrays, by name and in the ONNX model's layout."""
        return (self._outputs(tensors) for _, tensors in self.through_steps(self._prepared(frames, bgr)))

    def _prepared(self, frames: Iterable[Frame], bgr: bool) -> Iterator[PreparedFrame]:
        if isinstance(frames, (str, Path, int)):
            raise AutotuneError(
                f"This takes several frames. Pass Source({frames!r}), or call the model itself."
            )
        return (sample_of(frame, self.inputs, bgr=bgr and not isinstance(frames, Source)) for frame in frames)

    def _outputs(self, tensors: Tensors) -> Tensors:
        tensors = next(self._tail()([tensors])) if self._head else tensors
        names = [NMS_OUTPUT] if self.has_nms else self._decoding["outputs"]
        outputs = {name: real(tensors[name]) for name in names}
        self._layout = self._layout or recognize_layout(outputs, self.inputs[0].shape, {})
        return outputs

    def label(self, number: int) -> str:
        return self.labels[number] if 0 <= number < len(self.labels) else str(number)

    @property
    def task(self) -> Task:
        assert self._layout, "a TFLite model's layout is known after its first frame"
        return task_for(TaskSpec(self._layout, self.least_score, self._decoding["iou"]))

    def decode(self, sample: PreparedFrame, outputs: Tensors) -> Prediction:
        return self.task.decode(outputs, self.inputs[0].size, sample.placement)

    def through_steps(self, samples: Iterable[PreparedFrame]) -> Iterator[tuple[PreparedFrame, Tensors]]:
        """Pass the samples through the steps, except for a tail that `answer` does without."""
        waiting: deque[PreparedFrame] = deque()

        def enter(sample: PreparedFrame) -> Tensors:
            waiting.append(sample)
            return entering(self.inputs, sample.arrays, self._normalized)

        stream: Iterable[Tensors] = map(enter, samples)
        for step in self._steps:
            stream = step(stream)
        return ((waiting.popleft(), tensors) for tensors in stream)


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
