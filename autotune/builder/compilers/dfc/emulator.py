"""The backend that replays what the DFC's emulator gave for each part."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import PrivateAttr

from autotune.builder.pipeline import is_undone
from autotune.builder.scoring.samples import HostRequest, Rows
from autotune.builder.scoring.score import Score
from autotune.builder.scoring.stage import Backend, SnrMeter, Unreadable
from autotune.builder.stages.cache import StageCache
from autotune.builder.stages.stage import Input
from autotune.model.graph import label
from autotune.model.parts import Step, joined
from autotune.runtime.self_test import EXPECTED, Reference, box_rows, without_partner
from autotune.runtime.steps import RAW
from autotune.runtime.tasks.base import Array, Tensors, activated, logits_of
from autotune.runtime.tasks.detection import NMS_OUTPUT

CHIP_SAMPLE = "chip_sample.npz"  # a few frames with the emulator's outputs, for the check on the chip
_CHIP_FRAMES = 4
FAITHFUL_ERROR = 0.05


class Emulator(Backend):
    source = "emulator"
    outputs: list[int]  # how many each part gave
    has_nms: bool = False
    threshold: float = 0  # of the score, behind NMS
    is_classifier: bool = False
    replays: str = "quantized"
    _reference: Reference = PrivateAttr(default_factory=lambda: Reference([], {}, is_float=False))

    def in_float(self) -> Backend:
        return Emulator(**{**dict(self), "replays": "float"})

    def run(
        self, stage: HostRequest, number: int, step: Step | None, frames: Iterable[Tensors], score: Score
    ) -> Iterator[Tensors]:
        repeats, meter, matches = step.repeats if step else 1, SnrMeter(), None
        floats, replayed = self._rows(number, len(stage.dataset.held_out) * repeats)
        chosen = self._for_the_chip(stage, replayed) if self.replays == "quantized" else []
        for at, tensors in enumerate(frames):
            matches = matches or self._matches(step, floats, tensors, score)
            own = range(at * repeats, (at + 1) * repeats)
            exact, outputs = (_arranged(matches, rows, own) for rows in (floats, replayed))
            if at in chosen:
                self._keep(chosen.index(at), _taken(stage, step, tensors), exact, outputs)
            for name, match in matches.items() if not self.has_nms else ():
                meter.add(_node_of(step, name), exact[name], outputs[name])
                if step and is_undone(match.activation, name, step.graph, is_classifier=self.is_classifier):
                    outputs[name] = logits_of(outputs[name], match.activation)
            score.snr_by_output |= meter.decibels()
            if number == len(self.outputs) and at == max(chosen, default=None):
                self._reference.save(Path(CHIP_SAMPLE))
            yield tensors | outputs if step else outputs

    def _rows(self, number: int, count: int) -> tuple[list[Rows], list[Rows]]:
        floats, replayed = (
            [Rows(f"{number}.{kind}.{index}.npy") for index in range(self.outputs[number - 1])]
            for kind in ("float", self.replays)
        )
        shapes = [rows.shape for rows in floats]
        is_whole = {shape[:1] for shape in shapes} == {(count,)} and shapes == [
            rows.shape for rows in replayed
        ]
        if not is_whole or (self.has_nms and [shape[2:3] for shape in shapes] != [(5,)]):
            raise _unreadable(floats)
        return floats, replayed

    def _for_the_chip(self, stage: HostRequest, replayed: list[Rows]) -> list[int]:
        """The first samples of the first round. Behind NMS, those with the most boxes."""
        indices = [] if stage.dataset.held_out.start else list(stage.dataset.held_out)
        if self.has_nms:
            indices.sort(key=lambda at: -replayed[0][at][:, 4].sum())
        return sorted(indices[:_CHIP_FRAMES])

    def _matches(
        self, step: Step | None, floats: list[Rows], tensors: Tensors, score: Score
    ) -> dict[str, Match]:
        first = [rows[0] for rows in floats]
        if self.has_nms:
            return {NMS_OUTPUT: Match.as_it_is(0, first[0].shape)}
        if step is None:
            return {
                f"output_layer{at + 1}": Match.as_it_is(at, (1, *each.squeeze().shape))
                for at, each in enumerate(first)
            }
        if not (matches := match_outputs(first, step.first_repeat_in_float(tensors))):
            raise _unreadable(floats)
        for name, match in matches.items():
            if match.activation != "none":
                score.activations[name] = match.activation
            if match.chip_axes:
                score.output_axes[name] = match.chip_axes
        if strays := [
            _node_of(step, name) for name, match in matches.items() if match.error > FAITHFUL_ERROR
        ]:
            score.notes.append(
                f"The DFC's float model differs from the ONNX at {', '.join(strays)}. "
                "Check the script's normalization, and `autotune inspect` for dropped operators."
            )
        return matches

    def _keep(self, place: int, taken: Tensors, exact: Tensors, outputs: Tensors) -> None:
        frames, noise, _ = self._reference
        if place == len(frames):
            frames.append({})
        frames[place] |= taken
        for name, values in outputs.items():
            if self.has_nms:
                values, floats = box_rows(values), box_rows(exact[name])
                lone, sure = without_partner([floats], [values], self.threshold)
                own = lone / max(sure, 1)
            else:
                own = float(np.square(exact[name] - values, dtype=float).mean())
            frames[place][EXPECTED + name] = values
            noise[name] = (noise.get(name, 0) * place + own) / (place + 1)


def _arranged(matches: Mapping[str, Match], rows: list[Rows], repeats: range) -> Tensors:
    return joined(
        [{name: match.arranged(rows[match.index][at]) for name, match in matches.items()} for at in repeats]
    )


def _taken(stage: HostRequest, step: Step | None, tensors: Tensors) -> Tensors:
    raw = {spec.name for spec in stage.inputs if spec.normalized_on_chip}
    names = step.inputs if step else [spec.name for spec in stage.inputs]
    return {key: tensors[key] for key in (RAW + name if name in raw else name for name in names)}


def _node_of(step: Step | None, tensor: str) -> str:
    return label(step.graph.producers[tensor]) if step else tensor


def _unreadable(outputs: list[Rows]) -> Unreadable:
    return Unreadable(f"autotune cannot read emulator outputs of shapes {[rows.shape for rows in outputs]}.")


def chip_sample(files: Path, score: Score) -> Input | None:
    """The emulator's outputs that a score kept, if they are whole and of today's form."""
    outcome = StageCache(files).find(Path(score.folder).name)
    file = outcome.file(CHIP_SAMPLE) if outcome and CHIP_SAMPLE in outcome.files else None
    return file if file and Reference.load(files / file.path) else None


# The DFC's layouts are only partly documented, and a script may add an activation, so each reading is tried
# against onnxruntime on one sample.


@dataclass(frozen=True)
class Match:
    index: int  # among the emulator's outputs
    axes: tuple[int, ...]  # the order to put its axes in, once those of length 1 are gone
    shape: tuple[int, ...]
    activation: str
    error: float  # relative, between the DFC's float model and the ONNX

    @staticmethod
    def as_it_is(index: int, shape: tuple[int, ...]) -> Match:
        return Match(index, tuple(range(sum(side != 1 for side in shape))), shape, "none", 0)

    def arranged(self, emulated: Array) -> Array:
        return np.squeeze(emulated).transpose(self.axes).reshape(self.shape)

    @property
    def chip_axes(self) -> list[int] | None:
        """The ONNX axes after the batch, in the chip's order. None if the chip merges or splits some."""
        sides = self.shape[1:]
        long = [axis for axis, side in enumerate(sides) if side > 1]
        if len(long) != len(self.axes):
            return None
        ordered = [long[at] for at in np.argsort(self.axes)]
        return ordered + [axis for axis in range(len(sides)) if axis not in long]


def match_outputs(emulated: Sequence[Array], expected: Tensors) -> dict[str, Match] | None:
    """Both hold one sample. None if some tensor has no output of its size."""
    matches: dict[str, Match] = {}
    for position, (name, values) in enumerate(expected.items()):
        free = set(range(len(emulated))) - {match.index for match in matches.values()}
        readings = [match for index in sorted(free) for match in _readings(index, emulated[index], values)]
        if not readings:
            return None
        # The documented reading comes first, and stands unless another is clearly right.
        readings.sort(key=lambda match: match.index != position)
        best = min(readings, key=lambda match: match.error)
        matches[name] = best if best.error < min(0.5, readings[0].error / 2) else readings[0]
    return matches


def _readings(index: int, emulated: Array, expected: Array) -> Iterator[Match]:
    source, wanted = np.squeeze(emulated), np.squeeze(expected)
    if source.size != wanted.size:
        return
    channels_first = (source.ndim - 1, *range(source.ndim - 1)) if source.ndim else ()
    for axes in dict.fromkeys([channels_first, *itertools.permutations(range(source.ndim))]):
        if source.ndim == wanted.ndim and source.transpose(axes).shape != wanted.shape:
            continue
        values = source.transpose(axes).reshape(expected.shape)
        for activation in ("none", "sigmoid", "softmax"):
            target = activated(expected.astype(np.float32), activation, 1 if expected.ndim == 4 else -1)
            error = float(np.linalg.norm(values - target) / (np.linalg.norm(target) + 1e-12))
            yield Match(index, axes, expected.shape, activation, error if math.isfinite(error) else math.inf)
