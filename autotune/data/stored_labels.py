"""Labels as members of a study's archive."""

from __future__ import annotations

import io
import json
import zipfile
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import overload

import numpy as np
from PIL import Image

from autotune.data.labels.class_maps import IGNORED
from autotune.tasks.base import Array, Labels
from autotune.values import Size

_ARRAYS = ("classes", "boxes", "crowd", "areas", "keypoints", "corners", "sigmas")
_MAPS_SEEN = 64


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
        return Labels(Size(*content["size"]), masks=content["masks"], **arrays)
