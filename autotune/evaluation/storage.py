"""Arrays for many samples on the disk, read and written one sample at a time."""

from __future__ import annotations

import math
import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from autotune.tasks.base import Array, Prediction


class Predictions(Sequence[Prediction]):
    """An .npz file with an array for each sample, and one for each of its parts."""

    def __init__(self, path: Path) -> None:
        self._archive = np.load(path)
        self._parts = {name.partition(".")[2] for name in self._archive.files} - {""}

    @classmethod
    def write(cls, path: Path, predictions: Iterable[Prediction]) -> Predictions:
        with zipfile.ZipFile(path, "w") as archive:
            for index, prediction in enumerate(predictions):
                for part, array in {"": prediction.values, **prediction.parts}.items():
                    info = zipfile.ZipInfo(f"arr_{index}{part and '.'}{part}.npy")
                    info.compress_type = (
                        zipfile.ZIP_DEFLATED if part else zipfile.ZIP_STORED
                    )  # masks are sparse
                    with archive.open(info, "w", force_zip64=True) as member:
                        np.save(member, array)
        return cls(path)

    def __len__(self) -> int:
        return len(self._archive.files) // (1 + len(self._parts))

    def __getitem__(self, index: Any) -> Any:
        name = f"arr_{range(len(self))[index]}"
        return Prediction(
            self._archive[name], {part: self._archive[f"{name}.{part}"] for part in self._parts}
        )


class Rows(Sequence[Array]):
    """An .npy file with a row for each sample. A memory map would keep every row that was read in memory."""

    def __init__(self, path: str) -> None:
        mapped = np.load(path, mmap_mode="r")
        self.shape: tuple[int, ...] = mapped.shape
        self._path, self._dtype, self._start = path, mapped.dtype, mapped.offset

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        count = math.prod(self.shape[1:])
        offset = self._start + range(len(self))[index] * count * self._dtype.itemsize
        return np.fromfile(self._path, self._dtype, count, offset=offset).reshape(self.shape[1:])


class Stacker:
    """Joins each output's samples along the first axis. An output whose shape varies is left out."""

    def __init__(self, files: ExitStack) -> None:
        self._files = files
        self._stacks: dict[str, tuple[IO[bytes], list[tuple[tuple[int, ...], str]]]] = {}

    def passing(self, samples: Iterable[Mapping[str, Array]]) -> Iterator[Any]:
        for tensors in samples:
            for name, array in tensors.items():
                if name not in self._stacks:
                    self._stacks[name] = self._files.enter_context(tempfile.TemporaryFile(dir=".")), []  # noqa: SIM115
                rows = np.ascontiguousarray(array)
                self._stacks[name][0].write(rows.tobytes())
                self._stacks[name][1].append((rows.shape, rows.dtype.str))
            yield tensors

    def save(self, path: Path, more: Mapping[str, Any]) -> None:
        """Write an .npz file. numpy.savez would take an output named `file` for its own argument."""
        with zipfile.ZipFile(path, "w") as archive:
            for name, array in more.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array, allow_pickle=False)
            for name, (file, kinds) in self._stacks.items():
                if len(set(kinds)) == 1 and name not in more:
                    shape, dtype = kinds[0]
                    sample = shape[1:] if shape[0] == 1 else shape  # some outputs have no batch axis
                    header = {"descr": dtype, "fortran_order": False, "shape": (len(kinds), *sample)}
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.lib.format.write_array_header_1_0(member, header)
                        file.seek(0)
                        shutil.copyfileobj(file, member)


@contextmanager
def stacking() -> Iterator[Stacker]:
    with ExitStack() as files:
        yield Stacker(files)
