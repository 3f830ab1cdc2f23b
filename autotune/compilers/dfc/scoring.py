"""Scoring what the DFC's emulator returned."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from autotune.compilers.dfc.matching import FAITHFUL_ERROR, activated, match_outputs
from autotune.evaluation.evaluator import Evaluator, tail_of
from autotune.evaluation.snr import SnrMeter
from autotune.model.cuts import cut_at
from autotune.model.graph import label
from autotune.model.runtime import Array, Runner, Tensors
from autotune.tasks.layout import Layout, recognize_layout


def score_emulated(evaluator: Evaluator) -> dict[str, Any]:
    floats, rounded = (
        [np.load(f"{part}.{index}.npy", mmap_mode="r") for index in range(evaluator.request["outputs"])]
        for part in ("float", "quantized")
    )
    shapes = [array.shape for array in floats]
    if shapes != [array.shape for array in rounded] or {shape[:1] for shape in shapes} != {
        (len(evaluator.placements),)
    }:
        return _unreadable(shapes)
    if evaluator.request["nms"]:
        return (
            _behind_nms(evaluator, floats[0], rounded[0])
            if [shape[2:3] for shape in shapes] == [(5,)]
            else _unreadable(shapes)
        )
    return (
        _against_onnx(evaluator, floats, rounded)
        if evaluator.reference
        else _against_own_floats(evaluator, floats, rounded)
    )


def _unreadable(shapes: list[tuple[int, ...]]) -> dict[str, Any]:
    return {
        "notes": [
            f"Agreement is unknown: the emulator's outputs have shapes that autotune cannot place, {shapes}."
        ]
    }


def _snr(names: dict[int, str], floats: list[Array], rounded: list[Array]) -> dict[str, float]:
    meter = SnrMeter()
    for index, name in names.items():
        for exact, quantized in zip(floats[index], rounded[index], strict=True):
            meter.add(name, exact, quantized)
    return meter.decibels()


def _behind_nms(evaluator: Evaluator, floats: Array, rounded: Array) -> dict[str, Any]:
    size = evaluator.inputs[0].size

    def boxes(outputs: Array) -> list[Array]:
        pairs = zip(outputs, evaluator.placements, strict=True)
        return [
            evaluator.judge.answer_behind_nms(output, size, placement) for output, placement in pairs if size
        ]

    if not evaluator.judge.layout.detects:
        # The model ends at its raw heads, so only the DFC's float model has boxes.
        evaluator.judge = replace(evaluator.judge, layout=Layout("top_k", ()))
        reference = boxes(floats)
        if not evaluator.request["native"] or not any(
            len(evaluator.judge.confident(found)) for found in reference
        ):
            return {
                "notes": [
                    "Agreement is unknown: there are no float boxes at the native size to compare with."
                ]
            }
        if (
            evaluator.request["command"] and evaluator.reference is None
        ):  # it has to work on the float model first
            evaluator.grade_answers(reference, [])
        evaluator.reference = reference
    return evaluator.grade_answers(boxes(rounded), [])


def _against_onnx(evaluator: Evaluator, floats: list[Array], rounded: list[Array]) -> dict[str, Any]:
    graph, request = evaluator.graph, evaluator.request
    cut = cut_at(graph, request["end_nodes"], request["start_nodes"])
    expected = Runner(graph.between(graph.inputs, cut.ends))(next(evaluator.feeds(range(1))))
    matches = match_outputs([array[0] for array in floats], expected)
    if matches is None:
        names = {index: f"output_layer{index + 1}" for index in range(len(floats))}
        return {**_unreadable([array.shape for array in floats]), "snr_db": _snr(names, floats, rounded)}
    nodes = {tensor: label(graph.producers[tensor]) for tensor in matches}
    added = {tensor: match.activation for tensor, match in matches.items() if match.activation != "none"}
    # Undoing a softmax would magnify its rounding, so where it ends the model the reference gets one too.
    keep_softmax = (
        not cut.tail_nodes and list(added.values()) == ["softmax"] and evaluator.judge.layout.kind == "vector"
    )
    if keep_softmax:
        evaluator.reference = [activated(logits, "softmax") for logits in evaluator.reference or ()]
    tail = tail_of(cut)

    def outputs() -> Iterator[Tensors]:
        for at in evaluator.dataset.held_out:
            yield tail(
                {
                    t: (m.arranged if keep_softmax else m.before_activation)(rounded[m.index][at])
                    for t, m in matches.items()
                }
            )

    grades = evaluator.grade(outputs())
    strays = [nodes[tensor] for tensor, match in matches.items() if match.error > FAITHFUL_ERROR]
    note = (
        f"The DFC's float model differs from the ONNX at {', '.join(strays)}. "
        "Check the script's normalization, and `autotune inspect` for operators that the parser drops."
    )
    snr_db = _snr({match.index: nodes[tensor] for tensor, match in matches.items()}, floats, rounded)
    return {
        **grades,
        "snr_db": snr_db,
        "activations": added,
        "notes": grades.get("notes", []) + ([note] if strays else []),
    }


def _against_own_floats(evaluator: Evaluator, floats: list[Array], rounded: list[Array]) -> dict[str, Any]:
    """A TFLite model does not run in onnxruntime, so the DFC's float emulation is the reference."""
    names = {index: f"output_layer{index + 1}" for index in range(len(floats))}

    def samples(arrays: list[Array]) -> Iterator[Tensors]:
        for at in evaluator.dataset.held_out:
            yield {name: np.squeeze(arrays[index][at])[None] for index, name in names.items()}

    evaluator.judge = replace(
        evaluator.judge, layout=recognize_layout(next(samples(floats)), evaluator.inputs[0].shape, {})
    )
    reference = evaluator.answers(samples(floats))
    if evaluator.judge.layout.detects and not any(
        len(evaluator.judge.confident(found)) for found in reference
    ):
        return {
            "snr_db": _snr(names, floats, rounded),
            "notes": ["The float model detects nothing. Check the preprocessing."],
        }
    if evaluator.request["command"]:  # it has to work on the float model first
        evaluator.grade_answers(reference, list(samples(floats)))
    evaluator.reference = reference
    return {**evaluator.grade(samples(rounded)), "snr_db": _snr(names, floats, rounded)}
