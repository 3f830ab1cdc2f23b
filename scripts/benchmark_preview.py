"""Time one preview variant against onnxruntime's quantize_static followed by the same evaluation.

Both sides run in this process, start from the files of a prepared size, and end with SNR and agreement on
the held-out photos. The preview reuses the size's calibration ranges; their one-off cost is printed too.
"""

import argparse
import logging
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import onnx
from onnxruntime import quantization

from autotune.builder.compilers.preview import Preview
from autotune.builder.compilers.registry import PREVIEW
from autotune.builder.config.flags import Flags
from autotune.builder.config.loader import load_search
from autotune.builder.inputs import SOURCE, Prepare
from autotune.builder.scoring.samples import MODEL, preprocessed
from autotune.builder.scoring.score import Score
from autotune.builder.scoring.stage import PREDICTIONS, REFERENCE, Backend, ChosenBackend, Scoring
from autotune.builder.sensitivity import Ranges
from autotune.model.parts import Division
from autotune.model.quantization.layers import Precision
from autotune.model.quantization.quantizer import Quantizer
from autotune.model.quantization.ranges import CALIBRATION_SAMPLES
from autotune.preflight.resolve import resolve

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
LEAST_SPEEDUP = 3


class Samples(quantization.CalibrationDataReader):
    def __init__(self, feeds: Iterator[dict]) -> None:
        self.feeds = feeds

    def get_next(self) -> dict | None:
        return next(self.feeds, None)


def with_quantize_static(stage: Scoring) -> Score:
    """The product's own stage, with only its quantizer replaced."""

    def body(quantizer: Quantizer) -> onnx.ModelProto:
        onnx.save(quantizer.network.cut.body(), "body.onnx")
        indices = stage.dataset.calibration[:CALIBRATION_SAMPLES]
        samples = Samples(preprocessed(stage.dataset, indices, stage.inputs))
        options = {"per_channel": True, "activation_type": quantization.QuantType.QUInt8}
        quantization.quantize_static("body.onnx", "static.onnx", samples, **options)
        return onnx.load("static.onnx")

    with mock.patch.object(Quantizer, "body", body):
        return stage.run()


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    started = time.perf_counter()
    reply = work()
    return time.perf_counter() - started, reply


def prepared_stage(model: Path, photos: Path) -> Scoring:
    """Leaves the stage's files in the working folder."""
    search, origin = load_search(model, Flags(calib=photos, arch="hailo8l", resolution="native"))
    spec = resolve(search, origin, Path.cwd(), PREVIEW, lambda: PREVIEW.find(search.arch, None)).spec
    division = Division([], next(iter(spec.cuts.values())), [])
    os.rename(MODEL, SOURCE)
    Prepare(inputs=spec.inputs).run()
    common = {"inputs": spec.inputs, "task": spec.task}
    Scoring(**common, backend=ChosenBackend.of(Backend())).run()
    os.rename(PREDICTIONS, REFERENCE)
    print(f"Ranges, once a size: {timed(Ranges(**common, end_nodes=division.end_nodes).run)[0]:.2f} s")
    return Scoring(**common, division=division, backend=ChosenBackend.of(Preview(precision=Precision())))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, default=DATA / "models" / "toy_yolo11n_320x320.onnx")
    parser.add_argument("--photos", type=Path, default=DATA / "images")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    model, photos = options.model.absolute(), options.photos.absolute()
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        stage, ratios = prepared_stage(model, photos), []
        for _ in range(options.rounds):  # in turns, so that other load falls on both sides
            ours = timed(stage.run)
            theirs = timed(lambda: with_quantize_static(stage))
            for name, (seconds, reply) in (("preview", ours), ("quantize_static", theirs)):
                snr, agreement = reply.snr_db, reply.agreement
                print(f"{name:16} {seconds:6.2f} s  SNR {snr:.1f} dB  agreement {agreement:.3f}")
            ratios.append(theirs[0] / ours[0])
    print(f"The preview is {statistics.median(ratios):.1f} times faster (median).")
    return int(statistics.median(ratios) < LEAST_SPEEDUP)


if __name__ == "__main__":
    sys.exit(main())
