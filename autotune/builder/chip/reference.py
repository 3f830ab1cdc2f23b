"""Frames with the outputs that a sound HEF gives, from the float model."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from autotune.builder.scoring.score import Score
from autotune.builder.spec import BuildSpec
from autotune.data.dataset import Dataset
from autotune.hailo.alls.settings import has_nms
from autotune.hailo.alls.syntax import Script
from autotune.model.graph import Graph, label
from autotune.model.runner import Runner
from autotune.runtime.inputs import InputSpec
from autotune.runtime.self_test import EXPECTED, USUAL_BOX_NOISE, Reference, float_boxes, sure_boxes
from autotune.runtime.steps import RAW, Entry, entering
from autotune.runtime.tasks.base import Array, TaskSpec, Tensors, activated
from autotune.runtime.tasks.detection import NMS_OUTPUT
from autotune.runtime.tasks.registry import detects, task_for
from autotune.threads import mapped
from autotune.values import Size

_FRAMES, _FRAMES_WITH_BOXES, _SAMPLES_SEEN = 2, 8, 32
_MOST_TRIES, _ENOUGH_BOXES = 128, 12
_PATIENCE = 24  # tries without a further clear box, once there is one
_CLEAR_SCORE = 0.3  # over the threshold; quantization may take a weaker box away
_USUAL_SNR_DB = 20


@dataclass(frozen=True)
class FloatAnswers:
    graph: Graph
    inputs: Sequence[InputSpec]
    steps: list[Entry]  # those on the chip
    task: TaskSpec
    score: Score  # of the build, in the emulator
    dataset: Dataset

    def on_own_samples(self) -> Reference:
        return self._reference(self._own())

    def on_generated_frames(self) -> Reference:
        own, random = self._own(), np.random.default_rng(0)
        return self._reference(generated(self.inputs, own, random) for _ in range(_MOST_TRIES))

    def _own(self) -> list[Tensors]:
        names, samples = [spec.name for spec in self.inputs], self.dataset.held_out[:_SAMPLES_SEEN]
        return [dict(zip(names, each, strict=True)) for each in self.dataset.samples(samples, self.inputs)]

    def _reference(self, samples: Iterable[Tensors]) -> Reference:
        graph, has_nms = self.graph, self.steps[0]["nms"]
        ports = [port for step in self.steps for port in step["inputs"]]
        taken = [RAW + port["tensor"] if port["raw_pixels"] else port["tensor"] for port in ports]
        ends = (
            graph.outputs if has_nms else [port["tensor"] for step in self.steps for port in step["outputs"]]
        )
        computed = [port["tensor"] for port in ports if port["tensor"] not in graph.inputs]
        run = Runner(graph.between(graph.inputs, list(dict.fromkeys([*computed, *ends]))), for_stream=True)
        frames = mapped(lambda tensors: tensors | run(tensors), map(partial(entering, self.inputs), samples))
        if has_nms:
            return self._with_boxes(frames, taken)
        return self._with_values(list(itertools.islice(frames, _FRAMES)), taken, ends)

    def _with_values(self, floats: list[Tensors], taken: list[str], ends: list[str]) -> Reference:
        frames, noise = [{name: each[name] for name in taken} for each in floats], {}
        for end in ends:
            added, axis = self.score.activations.get(end, "none"), 1 if floats[0][end].ndim == 4 else -1
            expected = [activated(each[end].astype(np.float32), added, axis) for each in floats]
            for frame, values in zip(frames, expected, strict=True):
                frame[EXPECTED + end] = values
            snr_db = self.score.snr_by_output.get(label(self.graph.producers[end]), _USUAL_SNR_DB)
            noise[end] = float(np.square(expected, dtype=float).mean() * 10 ** (-snr_db / 10))
        return Reference(frames, noise, is_float=True)

    def _with_boxes(self, floats: Iterable[Tensors], taken: list[str]) -> Reference:
        """Try frames until enough boxes are clear, and keep those with the most."""
        task, clear, key = task_for(self.task), self.task.least_score + _CLEAR_SCORE, EXPECTED + NMS_OUTPUT
        frames, counts = list[Tensors](), [0] * _PATIENCE
        for tensors in floats:
            frames.append(
                {name: tensors[name] for name in taken} | {key: float_boxes(task, tensors, self.inputs[0])}
            )
            frames.sort(key=lambda frame: -np.square(np.minimum(frame[key][:, 4] / clear, 1)).sum())
            del frames[_FRAMES_WITH_BOXES:]
            counts.append(sum((frame[key][:, 4] >= clear).sum() for frame in frames))
            if counts[-1] >= _ENOUGH_BOXES or counts[-1] == counts[-1 - _PATIENCE] > 0:
                break
        frames = [frame for frame in frames if sure_boxes([frame[key]], self.task.least_score)]
        return Reference(frames, {NMS_OUTPUT: USUAL_BOX_NOISE}, is_float=True)


def has_float_answers(spec: BuildSpec, script: Script) -> bool:
    """Only the DFC can run a TFLite model, or the NMS of a model that ends at its raw heads."""
    return not spec.is_tflite and (detects(spec.task) or not has_nms(script))


def generated(inputs: Sequence[InputSpec], own: list[Tensors], random: np.random.Generator) -> Tensors:
    """Of the user's samples, only the range, the mean and the deviation are used."""
    sample = {}
    for spec in inputs:
        known = np.stack([each[spec.name] for each in own[:4]])
        low, high = float(known.min()), float(known.max())
        if spec.size and spec.shape[2] in (1, 3) and known.dtype == np.uint8:
            values = _scene(spec.size, random)[..., : spec.shape[2]]
        else:
            values = random.normal(known.mean(), known.std(), spec.shape).clip(low, high)
        sample[spec.name] = values.astype(known.dtype)
    return sample


def _scene(size: Size, random: np.random.Generator) -> Array:
    """Shapes on a ground, in colours that are often pure. Detectors take some for balls, signs or screens."""

    def colour() -> tuple[int, ...]:
        pure = random.random() < 0.6
        return tuple(
            map(int, 40 + 190 * random.integers(2, size=3) if pure else random.integers(256, size=3))
        )

    image = Image.new("RGB", (size.width, size.height), (int(random.integers(30, 220)),) * 3)
    draw, columns = ImageDraw.Draw(image), int(random.integers(2, 5))
    cell = np.array([size.width, size.height]) / columns
    for place in itertools.product(range(columns), repeat=2):
        if random.random() < 0.4:
            continue
        centre, half = (np.add(place, 0.5)) * cell, cell.min() * random.uniform(0.3, 0.48, 2)
        paint = draw.ellipse if random.random() < 0.5 else draw.rectangle
        for shrink in (1, 0.8, 0.3)[: random.integers(1, 4)]:
            paint([*(centre - shrink * half), *(centre + shrink * half)], fill=colour())
    pixels = np.asarray(image.filter(ImageFilter.GaussianBlur(min(size) / 400)), float)
    return np.asarray((pixels + random.normal(0, 4, pixels.shape)).clip(0, 255))
