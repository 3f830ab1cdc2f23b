"""Collecting a user's calibration data into a dataset."""

from __future__ import annotations

import hashlib
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import joblib
import numpy as np

from autotune.data import arrays, dataset, photos
from autotune.errors import AutotuneError
from autotune.files import replacing, require_file, similar_path
from autotune.model.inputs import InputSpec
from autotune.model.runtime import Array
from autotune.values import Size

_ARRAY_SUFFIXES = (".npy", ".npz")
_NO_RANDOM = "Random calibration would make SNR meaningless, so real samples are required."


def sources_in(path: Path) -> tuple[list[Path], list[Path]]:
    """List the photos and array files at `path`, in an order that looks random but never changes."""
    if not os.path.exists(path):
        raise AutotuneError(f"The calibration data {path} does not exist.{similar_path(path)}")
    files = photos.find_files(path) if path.is_dir() else [path]
    files.sort(key=lambda file: hashlib.sha256(os.fsencode(file.relative_to(path))).digest())
    pictures = [file for file in files if file.suffix.lower() in photos.SUFFIXES]
    array_files = [file for file in files if file.suffix.lower() in _ARRAY_SUFFIXES]
    # Arrays among photos are labels or caches, and a single image among arrays is a preview.
    pictures, array_files = ([], array_files) if array_files and len(pictures) < 2 else (pictures, [])
    if not pictures and not array_files:
        others = [suffix for suffix, _ in Counter(file.suffix for file in files).most_common(4) if suffix]
        seen = f", only {', '.join(others)} files" if others else ""
        raise AutotuneError(
            f"{path} holds no images (JPEG, PNG, BMP, TIFF, WebP), .npy or .npz{seen}. {_NO_RANDOM}"
        )
    return pictures, array_files


def holds_model_ready_floats(path: Path, inputs: Sequence[InputSpec]) -> bool:
    """Return whether the data is already preprocessed: arrays that are not raw pixels."""
    array_files = sources_in(path)[1]
    return bool(array_files) and not arrays.looks_raw(arrays.load_arrays(array_files[0], inputs)[0])


def collect(path: Path, inputs: Sequence[InputSpec], most_calibration: int, target: Path) -> list[str]:
    """Write the dataset to `target`, and return warnings."""
    pictures, array_files = sources_in(path)
    most = most_calibration + dataset.MOST_HELD_OUT
    if pictures and (len(inputs) > 1 or inputs[0].size is None or inputs[0].shape[2] not in (1, 3)):
        shapes = ", ".join(f"{spec.name} (N, {', '.join(map(str, spec.shape))})" for spec in inputs)
        raise AutotuneError(
            f"This model does not take a single photo. Give an .npz with an array per input: {shapes}."
        )
    with replacing(target) as partial, dataset.writing(partial) as writer:
        warnings = _add_photos(writer, pictures, path, most)
        _add_arrays(writer, array_files, inputs, most)
        if (count := len(writer.index)) < 2:
            found = f"{path} contains {count} usable samples (without duplicates), and at least 2 are needed."
            raise AutotuneError(" ".join([found, *warnings, _NO_RANDOM]))
    return warnings


def _examine(file: Path) -> tuple[bytes, Size] | str:
    try:
        if not file.is_file() or file.stat().st_size > photos.MOST_FILE_BYTES:
            return "it is not a regular file, or is over 512 MB"
        data = file.read_bytes()
        return data, photos.decode(data, at_least=64)[1]
    except (OSError, ValueError) as error:
        return str(error)


def _add_photos(writer: dataset.DatasetWriter, files: list[Path], root: Path, most: int) -> list[str]:
    skipped, seen = [], set[bytes]()
    with joblib.Parallel(n_jobs=-1, prefer="threads") as parallel:
        for start in range(0, len(files), 32):
            batch = files[start : start + 32]
            for file, found in zip(batch, parallel(map(joblib.delayed(_examine), batch)), strict=True):
                name = file.name if file == root else str(file.relative_to(root))
                if isinstance(found, str):
                    skipped.append(f"Skipped {name}: {found}.")
                # A copy of a held-out photo among the calibration ones would make the scores too high.
                elif (digest := hashlib.sha256(found[0]).digest()) not in seen and len(seen) < most:
                    seen.add(digest)
                    writer.add_photo(name, *found)
            if len(seen) >= most:
                break
    return skipped[:5] + [f"Skipped {len(skipped) - 5} more unusable images."] * (len(skipped) > 5)


def _add_arrays(
    writer: dataset.DatasetWriter, files: list[Path], inputs: Sequence[InputSpec], most: int
) -> None:
    seen = set[bytes]()
    for name, sample in _array_samples(files, inputs):
        if (digest := hashlib.sha256(b"".join(array.tobytes() for array in sample)).digest()) not in seen:
            seen.add(digest)
            writer.add_arrays(name, sample)
        if len(seen) >= most:
            break


def _array_samples(files: list[Path], inputs: Sequence[InputSpec]) -> Iterator[tuple[str, list[Array]]]:
    for file in files:
        require_file(file, "calibration data")
        found = arrays.load_arrays(file, inputs)
        conversions = [arrays.raw_conversion(a, spec, file) for a, spec in zip(found, inputs, strict=True)]
        # Samples are often saved in order of time or class, so a shuffle keeps the held-out part typical.
        for index in np.random.RandomState(0).permutation(len(found[0])):
            sample = [
                _stored(arrays.read_sample(array, index) * scale + offset, spec, file)
                for array, (scale, offset), spec in zip(found, conversions, inputs, strict=True)
            ]
            yield f"{file.name}[{index}]", sample


def _stored(sample: Array, spec: InputSpec, file: Path) -> Array:
    arrays.require_finite(sample, file)
    if spec.mean and spec.size and spec.shape[2] in (1, 3):
        return np.asarray(sample.round().clip(0, 255), np.uint8)
    if sample.shape != spec.shape:
        raise AutotuneError(
            f"{file} has samples of shape {sample.shape}, and input '{spec.name}' needs {spec.shape}. "
            "Only raw pixels with a known mean and std can be resized."
        )
    return sample.astype(np.float32)
