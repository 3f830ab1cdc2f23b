"""The score stage: scoring what the DFC's emulator returned."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from autotune.compilers.dfc.matching import FAITHFUL_ERROR, Match, activated, match_outputs
from autotune.evaluation.chip_sample import ChipSample
from autotune.evaluation.evaluator import CutScoring, Evaluator, Scored
from autotune.evaluation.pipeline import Step, preprocessed, tail_steps
from autotune.evaluation.snr import SnrMeter
from autotune.evaluation.storage import Rows
from autotune.model.cuts import Cut, cut_at
from autotune.model.graph import label
from autotune.model.runtime import Array, Runner, Tensors
from autotune.tasks.base import Layout, Prediction
from autotune.tasks.detection import NMS_OUTPUT, confident
from autotune.tasks.registry import detects, recognize_layout


class Score(CutScoring):
    stage = "score"
    outputs: int
    nms: bool

    def run(self) -> Scored:
        floats, rounded = (
            [Rows(f"{part}.{index}.npy") for index in range(self.outputs)] for part in ("float", "quantized")
        )
        shapes, evaluator = [array.shape for array in floats], Evaluator(self)
        complete = {shape[:1] for shape in shapes} == {(len(self.dataset.held_out),)}
        if not complete or shapes != [array.shape for array in rounded]:
            return _unreadable(floats)
        if self.nms and [shape[2:3] for shape in shapes] != [(5,)]:
            return _unreadable(floats)
        if not self.dataset.held_out.start:
            ChipSample.keep(floats, rounded, nms=self.nms)
        if self.nms:
            return self._behind_nms(evaluator, floats[0], rounded[0])
        return (self._against_onnx if evaluator.truth else self._against_own_floats)(
            evaluator, floats, rounded
        )

    def _behind_nms(self, evaluator: Evaluator, floats: Rows, rounded: Rows) -> Scored:
        def replay(outputs: Rows) -> Step:
            return lambda _: ({NMS_OUTPUT: output} for output in outputs)

        evaluator.task = replace(self.task, layout=Layout(NMS_OUTPUT, (NMS_OUTPUT,)))
        # A model that ends at its raw heads has no boxes of its own; only the DFC's float model has.
        if not (detects(self.task) or (self.native and self._take_as_truth(evaluator, replay(floats)))):
            return Scored(
                notes=["Agreement is unknown: the native resolution has no float boxes to compare."]
            )
        return evaluator.score(evaluator.pipeline(replay(rounded)))

    def _take_as_truth(self, evaluator: Evaluator, floats: Step) -> bool:
        """Compare with the DFC's float emulation from here on, unless that detects nothing."""
        truth = evaluator.predict(evaluator.pipeline(floats), "truth.scratch")
        if detects(evaluator.task) and not any(len(confident(found.values)) for found in truth):
            return False
        if self.command and evaluator.truth is None:  # it must work on the float model first
            evaluator.score(evaluator.pipeline(floats))
        evaluator.truth = truth
        return True

    def _against_onnx(self, evaluator: Evaluator, floats: list[Rows], rounded: list[Rows]) -> Scored:
        graph, cut = self.graph, cut_at(self.graph, self.end_nodes, self.start_nodes)
        [first] = preprocessed(self.dataset, self.dataset.held_out[:1], self.inputs)
        matches = match_outputs(
            [array[0] for array in floats], Runner(graph.between(graph.inputs, cut.ends))(first)
        )
        if matches is None:
            return _unreadable(floats).model_copy(update={"snr_db": _snr(_numbered(floats), floats, rounded)})
        nodes = {tensor: label(graph.producers[tensor]) for tensor in matches}
        scored = score_cut(evaluator, cut, matches, zip(*rounded, strict=True))
        if strays := [nodes[tensor] for tensor, match in matches.items() if match.error > FAITHFUL_ERROR]:
            scored.notes.append(
                f"The DFC's float model differs from the ONNX at {', '.join(strays)}. "
                "Check the script's normalization, and `autotune inspect` for dropped operators."
            )
        scored.snr_db = _snr(
            {match.index: nodes[tensor] for tensor, match in matches.items()}, floats, rounded
        )
        return scored

    def _against_own_floats(self, evaluator: Evaluator, floats: list[Rows], rounded: list[Rows]) -> Scored:
        """Score a TFLite model, which does not run in onnxruntime."""
        names = _numbered(floats)

        def replay(arrays: list[Rows]) -> Step:
            return lambda _: (
                {name: np.squeeze(arrays[index][at])[None] for index, name in names.items()}
                for at in range(len(arrays[0]))
            )

        layout = recognize_layout(next(iter(replay(floats)(()))), self.inputs[0].shape, {})
        evaluator.task = replace(self.task, layout=layout)
        scored = Scored(notes=["The float model detects nothing. Check the preprocessing."])
        if self._take_as_truth(evaluator, replay(floats)):
            scored = evaluator.score(evaluator.pipeline(replay(rounded)))
        return scored.model_copy(update={"snr_db": _snr(names, floats, rounded)})


def score_cut(
    evaluator: Evaluator, cut: Cut, matches: Mapping[str, Match], outputs: Iterable[Sequence[Array]]
) -> Scored:
    """Score each sample's outputs, from the emulator or the chip, through the rest of the model."""
    added = {tensor: match.activation for tensor, match in matches.items() if match.activation != "none"}
    # Undoing a softmax would magnify its rounding, so where it ends the model the truth gets one too.
    keep_softmax = (
        not cut.tail_nodes and list(added.values()) == ["softmax"] and evaluator.task.layout.kind == "vector"
    )
    if keep_softmax:
        evaluator.truth = [Prediction(activated(each.values, "softmax")) for each in evaluator.truth or ()]

    def ends(arrays: Sequence[Array]) -> Tensors:
        return {
            tensor: (match.arranged if keep_softmax else match.before_activation)(arrays[match.index])
            for tensor, match in matches.items()
        }

    scored = evaluator.score(evaluator.pipeline(lambda _: map(ends, outputs), *tail_steps(cut)))
    axes = {tensor: order for tensor, match in matches.items() if (order := match.chip_axes)}
    return scored.model_copy(update={"activations": added, "output_axes": axes})


def _numbered(outputs: list[Rows]) -> dict[int, str]:
    return {index: f"output_layer{index + 1}" for index in range(len(outputs))}


def _unreadable(outputs: list[Rows]) -> Scored:
    shapes = [array.shape for array in outputs]
    return Scored(notes=[f"Agreement is unknown: autotune cannot read emulator outputs of shapes {shapes}."])


def _snr(names: Mapping[int, str], floats: list[Rows], rounded: list[Rows]) -> dict[str, float]:
    meter = SnrMeter()
    for index, name in names.items():
        for exact, quantized in zip(floats[index], rounded[index], strict=True):
            meter.add(name, exact, quantized)
    return meter.decibels()
