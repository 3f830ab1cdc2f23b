"""Checking the chip against the answers that the emulator gave for a few stored samples."""

from __future__ import annotations

import json
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from autotune.errors import AutotuneError
from autotune.inference.frames import Sample
from autotune.inference.model import ExportedModel
from autotune.tasks.base import AGREEMENT, Prediction
from autotune.values import Size

SAMPLES_FILE = "samples.npz"
LEAST_AGREEMENT = 0.9  # the emulator is not bit-exact, so equality is too much to ask


def write_samples(path: Path, cases: Sequence[tuple[Sample, Prediction]]) -> None:
    places = [[sample.photo, sample.placement] for sample, _ in cases]
    arrays: dict[str, Any] = {"places": json.dumps(places)}
    for at, (sample, prediction) in enumerate(cases):
        arrays[f"{at}.values"] = prediction.values
        arrays |= {f"{at}.input.{index}": array for index, array in enumerate(sample.arrays.values())}
        arrays |= {f"{at}.part.{name}": array for name, array in prediction.parts.items()}
    np.savez_compressed(path, **arrays)


def _read_samples(path: Path, names: list[str]) -> tuple[list[Sample], list[Prediction]]:
    samples, predictions = [], []
    with np.load(path) as stored:
        for at, (photo, placement) in enumerate(json.loads(str(stored["places"]))):
            arrays = {name: stored[f"{at}.input.{index}"] for index, name in enumerate(names)}
            parts = {key.rpartition(".")[2]: stored[key] for key in stored if key.startswith(f"{at}.part.")}
            samples.append(Sample(arrays, Size(*photo), tuple(placement)))
            predictions.append(Prediction(stored[f"{at}.values"], parts))
    return samples, predictions


def self_test(model: ExportedModel) -> dict[str, Any]:
    """Run the stored samples, and the first one again, since some faults depend on earlier frames."""
    try:
        samples, expected = _read_samples(model.folder / SAMPLES_FILE, [spec.name for spec in model.inputs])
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        raise AutotuneError(
            f"{SAMPLES_FILE} is missing or damaged. Copy the whole folder. An export has this file only if "
            "the emulator's answers were stored, and for a detector only if it found something."
        ) from None
    *results, (_, again) = model.run([*samples, samples[0]])
    agreement = model.task.score([model.decode(*each) for each in results], expected).get(AGREEMENT, 0.0)
    repeatable = all(np.array_equal(array, results[0][1][name]) for name, array in again.items())
    passed = agreement >= LEAST_AGREEMENT and repeatable
    return {"passed": passed, "agreement": agreement, "minimum": LEAST_AGREEMENT, "repeatable": repeatable}


def advice_for(result: Mapping[str, Any]) -> str:
    """What a failed self-test means, and what to try."""
    if result["repeatable"]:
        found = (
            f"the chip's answers agree with the emulator's by only {result['agreement']:.2f}. "
            "Check that every file of this folder comes from the same export."
        )
    else:
        found = "the same frame gave two different answers. Check the device's power supply and cooling."
    return (
        f"The self-test failed: {found} If that is not the cause, this HEF is wrong on the chip, so do "
        "not use it. `autotune measure STUDY --device HOST` checks the study's HEFs there and finds the best "
        "one that is right. Then export again."
    )
