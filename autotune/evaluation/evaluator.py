"""The held-out samples at one size, and the grading of a model's outputs on them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from autotune.data.dataset import Dataset
from autotune.errors import AutotuneError
from autotune.evaluation.score_command import run_score_command, save_arrays
from autotune.model import onnx_file
from autotune.model.cuts import Cut
from autotune.model.graph import Graph, fold
from autotune.model.inputs import InputSpec
from autotune.model.runtime import Array, Runner, Tensors
from autotune.tasks.base import Judge
from autotune.tasks.layout import Layout

ANSWERS = "answers.npz"
CONTROL = "control.npz"  # what score_command got for the original model
_REFERENCE = Path("reference.npz")


def read_answers(path: Path) -> list[Array]:
    with np.load(path) as archive:
        return [archive[f"arr_{index}"] for index in range(len(archive.files))]


def tail_of(cut: Cut) -> Callable[[Tensors], Tensors]:
    return Runner(cut.tail()) if cut.tail_nodes else lambda ends: ends


class Evaluator:
    """Reads its files from the stage's working folder."""

    def __init__(self, request: dict[str, Any]) -> None:
        self.request = request
        self.inputs = [InputSpec(**{**spec, "shape": tuple(spec["shape"])}) for spec in request["inputs"]]
        self.dataset = Dataset(Path("data.zip"))
        self.placements = self.dataset.placements(self.inputs[0])

    @cached_property
    def graph(self) -> Graph:
        return fold(onnx_file.read_onnx(Path("model.onnx")))

    @cached_property
    def judge(self) -> Judge:
        settings = self.request["judge"]
        return Judge(**{**settings, "layout": Layout(**settings["layout"])})

    @cached_property
    def reference(self) -> list[Array] | None:
        """The original float model's answers, unless this is the stage that makes them."""
        return read_answers(_REFERENCE) if _REFERENCE.exists() else None

    def feeds(self, indices: range) -> Iterator[Tensors]:
        for sample in self.dataset.samples(indices, self.inputs):
            yield {spec.name: spec.for_model(array) for spec, array in zip(self.inputs, sample, strict=True)}

    def answers(self, outputs: Iterable[Tensors]) -> list[Array]:
        pairs = zip(outputs, self.placements, strict=True)
        return [self.judge.answer(tensors, self.inputs[0].size, placement) for tensors, placement in pairs]

    def grade(self, outputs: Iterable[Tensors]) -> dict[str, Any]:
        kept = list(outputs) if self.request["command"] else []
        return self.grade_answers(self.answers(kept or outputs), kept)

    def grade_answers(self, answers: list[Array], outputs: list[Tensors]) -> dict[str, Any]:
        if self.judge.layout.detects or self.reference is None:
            np.savez(ANSWERS, *answers)
        grades = self.judge.agreement(answers, self.reference or answers)
        if self.request["command"]:
            grades |= self._own_score(self._for_command(answers, outputs))
        return grades

    def _own_score(self, arrays: dict[str, Any]) -> dict[str, Any]:
        """A command that also fails on the original model's outputs is broken, and no variant is to blame."""
        command = self.request["command"]
        score = partial(run_score_command, command["line"], command["folder"])
        if self.reference is None:
            save_arrays(Path(CONTROL), arrays)
            return {"agreement": score(arrays)}
        with suppress(AutotuneError):
            return {"agreement": score(arrays)}
        with np.load(CONTROL) as original:
            score(original)
        try:
            return {"agreement": score(arrays)}  # the fault may have passed
        except AutotuneError as error:
            return {"agreement": None, "notes": [str(error)]}

    def _for_command(self, answers: list[Array], outputs: list[Tensors]) -> dict[str, Any]:
        held_out = self.dataset.held_out
        arrays: dict[str, Any] = {
            "sample_names": [self.dataset.names[i] for i in held_out],
            "placements": self.placements,
        }
        for name in outputs[0] if outputs else ():
            if len({tensors[name].shape for tensors in outputs}) == 1:
                arrays[name] = np.concatenate([np.atleast_1d(tensors[name]) for tensors in outputs])
        if self.judge.layout.detects:
            scales = [[size.width, size.height] * 2 + [1, 1] for size in self.dataset.sizes]
            arrays["detections"] = np.concatenate(
                [np.insert(answers[i] * scales[i], 0, i, axis=1) for i in held_out]
            )
        return arrays
