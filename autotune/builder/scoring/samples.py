"""The samples of a stage that autotune computes itself, and a model's answers for them on the disk."""

from __future__ import annotations

import math
import os
import shutil
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import onnx

from autotune.builder.stages.stage import Request, Stored
from autotune.data.dataset import Dataset
from autotune.model import onnx_file
from autotune.model.graph import Graph, fold
from autotune.model.runner import Runner
from autotune.runtime.inputs import InputSpec
from autotune.runtime.steps import entering
from autotune.runtime.tasks.base import Array, Prediction, TaskSpec, Tensors, View
from autotune.runtime.tasks.registry import task_for
from autotune.threads import mapped

DATA, MODEL = "data.zip", "model.onnx"
# It gets all samples as a stream, so that it may work on several at once, or replay stored outputs.
StreamedModel = Callable[[Iterable[Tensors]], Iterable[Tensors]]


class HostRequest(Request):
    """A stage that autotune computes itself, on the samples at one resolution."""

    inputs: list[InputSpec]
    samples: tuple[int, int] | None = None  # the part of the held-out samples, if not all

    @cached_property
    def dataset(self) -> Dataset:
        dataset = Dataset(Path(DATA))
        dataset.held_out = range(*self.samples) if self.samples else dataset.held_out
        return dataset

    @cached_property
    def graph(self) -> Graph:
        return fold(onnx_file.read_onnx(Path(MODEL)))

    def frames(self, indices: range, view: View | None = None) -> Iterator[Tensors]:
        """Each sample's tensors before the first step."""
        names = [spec.name for spec in self.inputs]
        said = time.monotonic()
        for done, sample in enumerate(self.dataset.samples(indices, self.inputs, view)):
            if time.monotonic() - said > 1:  # the last line of a stage's log is its progress
                said = time.monotonic()
                os.write(1, f"sample {done}/{len(indices)}\n".encode())
            yield entering(self.inputs, dict(zip(names, sample, strict=True)))

    def run(self) -> Stored:
        raise NotImplementedError


def streamed(model: onnx.ModelProto) -> StreamedModel:
    return partial(mapped, Runner(model, for_stream=True))


def preprocessed(dataset: Dataset, indices: range, inputs: Sequence[InputSpec]) -> Iterator[Tensors]:
    """The samples as the float model takes them."""
    for sample in dataset.samples(indices, inputs):
        yield {spec.name: spec.for_model(array) for spec, array in zip(inputs, sample, strict=True)}


def decoded(
    task: TaskSpec,
    outputs: Iterable[Tensors],
    dataset: Dataset,
    taken: InputSpec,
    indices: range | None = None,
    view: View | None = None,
) -> Iterator[Prediction]:
    """The answers for these samples, or else for the held-out ones. `taken` is the model's first input."""
    decoder = task_for(task)
    for tensors, place in zip(outputs, dataset.placements(taken, indices, view), strict=True):
        yield decoder.decode(tensors, taken.size, place)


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


class Stacker(ExitStack):
    """Joins each output's samples along the first axis. An output whose shape varies is left out."""

    def __init__(self) -> None:
        super().__init__()
        self._stacks: dict[str, tuple[IO[bytes], list[tuple[tuple[int, ...], str]]]] = {}

    def passing(self, samples: Iterable[Mapping[str, Array]]) -> Iterator[Any]:
        for tensors in samples:
            for name, array in tensors.items():
                if name not in self._stacks:
                    self._stacks[name] = self.enter_context(tempfile.TemporaryFile(dir=".")), []  # noqa: SIM115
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
