"""Timing an export's whole pipeline, and each of its steps."""

from __future__ import annotations

import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import cv2
import numpy as np

from autotune.runtime.frames import Frame, sample_of
from autotune.runtime.model import ExportedModel
from autotune.runtime.sources import Source
from autotune.values import Size

T = TypeVar("T")
_SECONDS, _SAMPLES = 1.5, 5
ADVICE = {
    "chip": "The chip is the slowest step. Search a smaller resolution, or try a larger --batch-size.",
    "read": "Reading the frames is the slowest step. Ask the camera for smaller ones, or for more a second.",
    "fit": "Fitting the frames is the slowest step. Ask the camera for frames of about the model's size.",
    "decode": "Decoding is the slowest step. Search a smaller resolution, or NMS for plain boxes.",
    "model": "The float model on the CPU is the slowest step. Run a HEF on the chip.",
}


def _rate(results: Iterable[object]) -> float:
    """Results in a second, after the first few, which fill the pipeline."""
    moments = list[float]()
    for _ in results:
        moments.append(time.perf_counter())
        if moments[-1] - moments[0] > _SECONDS and len(moments) > _SAMPLES:
            break
    settled = moments[len(moments) // 4 :]
    return (len(settled) - 1) / (settled[-1] - settled[0]) if len(settled) > 1 else math.inf


def _timed(work: Callable[[], T]) -> tuple[T, float]:
    """The result, and the median time in ms."""
    times = []
    for _ in range(_SAMPLES):
        started, result = time.perf_counter(), work()
        times.append(time.perf_counter() - started)
    return result, 1000 * statistics.median(times)


def _camera_frame(model: ExportedModel, source: Source | None, size: Size) -> tuple[Frame, float]:
    """A frame as a camera gives it, and the ms that it takes to read one."""
    frames = iter(source or [np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)])
    first = next(frames)
    if source and isinstance(first, np.ndarray):
        return first, 1000 / _rate(frames)
    sample = sample_of(first, model.inputs)
    if sample.image is None:
        return sample.arrays, 0
    return cv2.resize(np.asarray(sample.image)[..., ::-1], size[::-1])[..., ::-1], 0


def benchmark(model: ExportedModel, source: Source | None, size: Size) -> dict[str, Any]:
    """Without a video or a camera, it uses a photo or a generated frame at this size."""
    frame, read = _camera_frame(model, source, size)
    sample, fit = _timed(lambda: sample_of(frame, model.inputs))
    [(_, tensors)] = model.through_steps([sample])
    step = "chip" if model.chip_steps else "model"
    ms = {"read": read, "fit": fit, step: 1000 / _rate(model.through_steps(itertools.repeat(sample)))}
    ms["decode"] = _timed(lambda: model.answer(sample, tensors))[1]
    fps = min(_rate(model.answers(itertools.repeat(frame))), 1000 / read if read else math.inf)
    return {
        "fps": round(fps, 1),
        "latency_ms": round(_timed(lambda: model(frame))[1], 2),
        "bottleneck": "chip" if ms.get("chip", 0) > max(read, fit + ms["decode"]) else "host",
        "ms": {name: round(value, 3) for name, value in ms.items()},
        "batch_size": model.batch_size,
    }


def slowest_step(result: dict[str, Any]) -> str:
    on_host = {name: value for name, value in result["ms"].items() if name != "chip"}
    return "chip" if result["bottleneck"] == "chip" else max(on_host, key=on_host.__getitem__)
