"""A study's own copy of its samples and labels: one archive, split once, and resized when it is read."""

from __future__ import annotations

import io
import json
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from itertools import compress
from pathlib import Path
from typing import overload

import numpy as np
import pillow_heif
from PIL import Image

from autotune.data.labels.folders import IGNORED
from autotune.data.labels.names import numbers_by_name
from autotune.errors import AutotuneError
from autotune.findings import Finding
from autotune.runtime import photos
from autotune.runtime.inputs import InputSpec
from autotune.runtime.tasks.base import Array, Labels, Placement, View
from autotune.threads import mapped
from autotune.values import Size

MOST_HELD_OUT = 1024
_ENOUGH_HELD_OUT = 128
_IMAGES_AT_LEVEL_3 = 256
_INDEX = "index.json"
_HEADER = "held_out."
Sample = list[Array]  # one array per input
_ARRAYS = ("classes", "boxes", "crowd", "areas", "keypoints", "corners", "sigmas")
_MAPS_SEEN = 64


pillow_heif.register_heif_opener()  # not in `photos`, since an export runs that file with Pillow alone


def _a_fifth(total: int) -> int:
    return min(_ENOUGH_HELD_OUT, max(1, total // 5))


def held_out_count(total: int, calibration_wanted: int) -> int:
    """How many samples of a plain folder score. Calibration keeps what its levels need."""
    if total - calibration_wanted >= _ENOUGH_HELD_OUT:
        return min(total - calibration_wanted, MOST_HELD_OUT)
    spare = total - _IMAGES_AT_LEVEL_3 if total * 0.8 >= _IMAGES_AT_LEVEL_3 else min(total - 64, total // 2)
    return max(_a_fifth(total), min(spare, _ENOUGH_HELD_OUT))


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
        self._header: dict[str, object] = {}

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

    def add_class_map(self, index: int, class_map: Array) -> None:
        self.store(*class_map_member(index, class_map))

    def describe(
        self, labels: Sequence[Labels], class_names: Sequence[str], class_ids: Sequence[int]
    ) -> None:
        """The labels are those of the first samples."""
        for index, each in enumerate(labels):
            self.store(*labels_member(index, each))
        self._header = {
            "labelled": bool(labels),
            "class_names": list(class_names),
            "class_ids": list(class_ids),
        }

    def divide(self, held_out: list[int], calibration: list[int], scenes: list[int]) -> None:
        """Say which samples are used, and the scene of each held-out one."""
        header = {**self._header, "count": len(held_out), "order": held_out + calibration, "scenes": scenes}
        self.store(f"{_HEADER}0.json", json.dumps(header).encode())


class Dataset:
    """Reads the archive. The held-out samples come first."""

    def __init__(self, path: Path) -> None:
        self._archive = archive = zipfile.ZipFile(path)  # stays open: its list of members is slow to read
        self._members = set(archive.namelist())
        stored = json.loads(archive.read(_INDEX))
        header = json.loads(archive.read(headers[-1])) if (headers := _headers(archive)) else {}
        self._order: Sequence[int] = header.get("order", range(len(stored)))
        index = [stored[at] for at in self._order]
        self.names: list[str] = [name for name, _ in index]
        self.sizes = [Size(*(size or (1, 1))) for _, size in index]
        self.held_out = range(header.get("count", _a_fifth(len(index))))  # older studies store none
        self.calibration = range(len(self.held_out), len(index))
        self.scenes: Sequence[int] = header.get("scenes", self.held_out)  # of the held-out samples
        self.class_names: list[str] = header.get("class_names", [])
        self.class_ids: list[int] = header.get("class_ids", [])
        self.labels: StoredLabels | None = None  # of the held-out samples
        if header.get("labelled"):
            self.labels = StoredLabels(archive, len(self.held_out), header.get("numbers"))

    def placements(
        self, spec: InputSpec, indices: Sequence[int] | None = None, view: View | None = None
    ) -> list[Placement]:
        """Return each photo's place in the input. Without `indices`, those of all held-out samples."""
        chosen = self.held_out if indices is None else indices
        return [photos.placement(self.sizes[i], spec.size or Size(1, 1), spec.fit, view) for i in chosen]

    def picture(self, index: int) -> Image.Image:
        if f"{self._order[index]}.photo" in self._members:
            return photos.decode(self._archive.read(f"{self._order[index]}.photo"))[0]
        return as_image(self._array(index, 0)).convert("RGB")

    def samples(
        self, indices: Sequence[int], inputs: Sequence[InputSpec], view: View | None = None
    ) -> Iterator[Sample]:
        """Yield raw samples at the inputs' resolution, with only a few in memory at a time."""
        return mapped(lambda index: self._sample(index, inputs, view), indices)

    def _array(self, index: int, input_index: int) -> Array:
        return np.asarray(np.load(io.BytesIO(self._archive.read(f"{self._order[index]}.{input_index}.npy"))))

    def _sample(self, index: int, inputs: Sequence[InputSpec], view: View | None) -> Sample:
        spec, size = inputs[0], inputs[0].size
        if f"{self._order[index]}.photo" in self._members and size:
            image, photo = photos.decode_for(self._archive.read(f"{self._order[index]}.photo"), spec)
            return [photos.as_input(image, photo, spec, view)]
        sample = [self._array(index, at) for at in range(len(inputs))]
        if size and sample[0].shape != spec.shape:
            if sample[0].dtype != np.uint8:
                raise AutotuneError(
                    f"The calibration arrays cannot be resized to {size}: only raw pixels with a known "
                    "mean and std can be resized. Give photos instead, or keep the model's own resolution."
                )
            image, how = as_image(sample[0]), spec.resampling
            return [photos.fitted(image, self.sizes[index], size, spec.fit, view, resampling=how)]
        return [_viewed(a, view) if view and each.size else a for a, each in zip(sample, inputs, strict=True)]


def _viewed(array: Array, view: View) -> Array:
    size = Size(*array.shape[:2])
    if array.dtype == np.uint8:
        return photos.fitted(as_image(array), size, size, "stretch", view)
    # The scale of such data is unknown, so each channel's mean stands for grey.
    channels = [
        photos.fitted(Image.fromarray(channel), size, size, "stretch", view, grey=float(channel.mean()))
        for channel in array.transpose(2, 0, 1)
    ]
    return np.dstack(channels)


def _headers(archive: zipfile.ZipFile) -> list[str]:
    """List the descriptions of the held-out part. A ZIP member cannot be replaced, so the last one counts."""
    return [name for name in archive.namelist() if name.startswith(_HEADER)]


def renumber_classes(path: Path, names: Sequence[str]) -> list[Finding]:
    """Give the archive's labels the class numbers of a model. Every later `Dataset` sees them.

    A class that the model lacks gets a number beyond the model's.
    """
    data = Dataset(path)
    if not data.labels or not names:
        return []
    mine = data.class_names or [""] * (data.labels.highest_class() + 1)
    found, same = numbers_by_name(mine, names), list(range(len(mine)))
    others = [at for at in same if found[at] is None]
    if len(names) == 1 < len(mine) == len(others) and data.labels[0].class_map is None:
        numbers, lacking = [0] * len(mine), []
        note = "The model has one class, so all labels count as that class, as with single_cls=True."
    elif all(found[at] in (None, at) for at in same) and len(mine) in (len(names), len(others)):
        for at in others:
            if at < len(names) and names[at] and mine[at]:
                warning = (
                    f"{len(others)} class names of the labels are not the model's, so they are matched by "
                    f"number. Check that '{mine[at]}' is the model's '{names[at]}'."
                )
                return [Finding("warning", warning)]
        return []
    else:
        numbers = [len(names) + others.index(at) if new is None else new for at, new in enumerate(found)]
        lacking = [mine[at] for at in others]
        note = "The labels' classes are matched to the model's by their names."
    if numbers == same:
        return []
    _renumber(path, numbers, [*names, *lacking])
    return [Finding("note", note)]


def keep_classes(path: Path, kept: list[int], names: list[str]) -> None:
    """Drop the labels of all other classes, and number these from 0."""
    if (data := Dataset(path)).labels:
        count = max(len(data.class_names), data.labels.highest_class() + 1)
        _renumber(path, [kept.index(at) if at in kept else -1 for at in range(count)], names)


def _renumber(path: Path, numbers: list[int], names: list[str]) -> None:
    with zipfile.ZipFile(path, "a") as archive:
        headers = _headers(archive)
        header = json.loads(archive.read(headers[-1]))
        numbers = [numbers[stored] for stored in header.get("numbers", range(len(numbers)))]
        header |= {"class_names": names, "class_ids": [], "numbers": numbers}
        DatasetWriter(archive).store(f"{_HEADER}{len(headers)}.json", json.dumps(header).encode())


def as_image(pixels: Array) -> Image.Image:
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


def labels_member(index: int, labels: Labels) -> tuple[str, bytes]:
    arrays = {
        name: (array.dtype.name, array.shape, array.ravel().tolist())
        for name in _ARRAYS
        if (array := getattr(labels, name)) is not None
    }
    content = {"size": labels.size, "masks": labels.masks, "arrays": arrays}
    return f"{index}.labels.json", json.dumps(content).encode()


def class_map_member(index: int, class_map: Array) -> tuple[str, bytes]:
    Image.fromarray(class_map).save(buffer := io.BytesIO(), "PNG", compress_level=1)
    return f"{index}.classes.png", buffer.getvalue()


class StoredLabels(Sequence[Labels]):
    """Reads a sample's labels when they are asked for. Class maps are large, so they are not kept."""

    def __init__(self, archive: zipfile.ZipFile, count: int, numbers: Sequence[int] | None) -> None:
        self._archive, self._indices = archive, range(count)
        self._has_maps = "0.classes.png" in archive.namelist()
        self._objects = cache(self._read_objects)
        self._numbers = numbers  # for each stored class, the model's number

    def __len__(self) -> int:
        return len(self._indices)

    @overload
    def __getitem__(self, at: int) -> Labels: ...
    @overload
    def __getitem__(self, at: slice) -> list[Labels]: ...
    def __getitem__(self, at: int | slice) -> Labels | list[Labels]:
        if isinstance(at, slice):
            return [self[index] for index in self._indices[at]]
        objects = self._objects(index := self._indices[at])
        if not self._has_maps:
            return objects
        class_map = np.array(Image.open(io.BytesIO(self._archive.read(f"{index}.classes.png"))))
        if self._numbers:
            table = np.full(1 << 16, IGNORED, np.min_scalar_type(max(self._numbers)))
            table[: len(self._numbers)], table[IGNORED] = self._numbers, IGNORED
            class_map = table[class_map]
        return replace(objects, class_map=class_map)

    def highest_class(self) -> int:
        """Class maps are slow to read, so only the first ones count. It is -1 if there is no label."""
        highest = [self._objects(index).classes.max(initial=-1) for index in self._indices]
        for index in self._indices[:_MAPS_SEEN]:
            if (classes := self[index].class_map) is not None:
                highest.append(classes[classes != IGNORED].max(initial=0))
        return int(max(highest))

    def _read_objects(self, index: int) -> Labels:
        content = json.loads(self._archive.read(f"{index}.labels.json"))
        arrays = {
            name: np.array(values, kind).reshape(shape)
            for name, (kind, shape, values) in content["arrays"].items()
        }
        if self._numbers:
            arrays["classes"] = np.array(self._numbers)[arrays["classes"]]
        if (stays := arrays["classes"] >= 0).all():
            return Labels(Size(*content["size"]), masks=content["masks"], **arrays)
        arrays = {name: each if name == "sigmas" else each[stays] for name, each in arrays.items()}
        masks = content["masks"] and list(compress(content["masks"], stays))
        return Labels(Size(*content["size"]), masks=masks, **arrays)
