"""A study's own copy of its calibration data: one archive, split once, and resized when it is read."""

from __future__ import annotations

import io
import json
import zipfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image

from autotune.data import photos
from autotune.errors import AutotuneError
from autotune.model.inputs import InputSpec
from autotune.model.runtime import Array
from autotune.values import Size

MOST_HELD_OUT = 128
_INDEX = "index.json"
_BATCH = 16

Sample = list[Array]  # one array per input


def held_out_count(total: int) -> int:
    return min(MOST_HELD_OUT, max(1, total // 5))


@contextmanager
def writing(path: Path) -> Iterator[DatasetWriter]:
    with zipfile.ZipFile(path, "w") as archive:
        writer = DatasetWriter(archive)
        yield writer
        writer.store(_INDEX, json.dumps(writer.index).encode())


class DatasetWriter:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self.index: list[tuple[str, Size | None]] = []

    def store(self, member: str, data: bytes) -> None:
        self._archive.writestr(zipfile.ZipInfo(member), data)  # undated, so equal data gives an equal file

    def add_photo(self, name: str, data: bytes, size: Size) -> None:
        self.store(f"{len(self.index)}.photo", data)
        self.index.append((name, size))

    def add_arrays(self, name: str, sample: Sample) -> None:
        for input_index, array in enumerate(sample):
            buffer = io.BytesIO()
            np.save(buffer, np.ascontiguousarray(array))
            self.store(f"{len(self.index)}.{input_index}.npy", buffer.getvalue())
        self.index.append((name, Size(*sample[0].shape[:2]) if sample[0].ndim == 3 else None))


class Dataset:
    """Reads the archive. The held-out samples come first, and are never used for calibration."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with zipfile.ZipFile(path) as archive:
            index = json.loads(archive.read(_INDEX))
            self.has_photos = "0.photo" in archive.namelist()
        self.names: list[str] = [name for name, _ in index]
        self.sizes = [Size(*(size or (1, 1))) for _, size in index]
        self.held_out = range(held_out_count(len(index)))
        self.calibration = range(len(self.held_out), len(index))

    def placements(self, spec: InputSpec) -> list[tuple[int, int, int, int]]:
        return [photos.placement(self.sizes[i], spec.size or Size(1, 1), spec.fit) for i in self.held_out]

    def picture(self, index: int) -> Image.Image:
        with zipfile.ZipFile(self._path) as archive:
            if self.has_photos:
                return photos.decode(archive.read(f"{index}.photo"))[0]
            return _as_image(np.load(io.BytesIO(archive.read(f"{index}.0.npy")))).convert("RGB")

    def samples(self, indices: range, inputs: Sequence[InputSpec]) -> Iterator[Sample]:
        """Yield raw samples at the inputs' resolution, with only a few in memory at a time."""
        with zipfile.ZipFile(self._path) as archive, ThreadPoolExecutor() as threads:
            for start in range(0, len(indices), _BATCH):
                batch = indices[start : start + _BATCH]
                yield from threads.map(lambda index: self._sample(archive, index, inputs), batch)

    def _sample(self, archive: zipfile.ZipFile, index: int, inputs: Sequence[InputSpec]) -> Sample:
        spec, size = inputs[0], inputs[0].size
        if self.has_photos and size:
            image, photo = photos.decode(archive.read(f"{index}.photo"), at_least=2 * max(size))
            pixels = photos.fitted(image.convert("L") if spec.shape[2] == 1 else image, photo, size, spec.fit)
            return [pixels[..., ::-1] if spec.channels == "bgr" else pixels]
        sample = [np.load(io.BytesIO(archive.read(f"{index}.{at}.npy"))) for at in range(len(inputs))]
        if size and sample[0].shape != spec.shape:
            if sample[0].dtype != np.uint8:
                raise AutotuneError(
                    f"The calibration arrays cannot be resized to {size}: only raw pixels with a known "
                    "mean and std can be resized. Give photos instead, or keep the model's own resolution."
                )
            return [photos.fitted(_as_image(sample[0]), self.sizes[index], size, spec.fit)]
        return sample


def _as_image(pixels: Array) -> Image.Image:
    if pixels.dtype != np.uint8:  # only for showing: the scale of such data is unknown
        pixels = np.atleast_3d((pixels - pixels.min()) * 255 / (np.ptp(pixels) or 1)).astype(np.uint8)
    return Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0])


def save_samples(samples: Iterator[Sample], count: int, paths: Sequence[Path]) -> None:
    """Write one .npy per input, without holding the samples in memory."""
    for path in paths:
        path.write_bytes(b"")
    for index, sample in enumerate(samples):
        for path, array in zip(paths, sample, strict=True):
            with path.open("ab") as file:
                if index == 0:
                    header = {
                        "descr": array.dtype.str,
                        "fortran_order": False,
                        "shape": (count, *array.shape),
                    }
                    np.lib.format.write_array_header_1_0(file, header)
                file.write(array.tobytes())
