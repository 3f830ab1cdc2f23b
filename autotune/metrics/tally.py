"""What a measure keeps of each sample, so that any choice of samples can be scored later."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from autotune.tasks.base import Array

Record = Mapping[str, Array]  # one sample's tables of numbers, by name
_LENGTHS = "lengths"


@dataclass(frozen=True, eq=False)
class Tally:
    records: tuple[Record, ...]

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, samples: slice) -> Tally:
        return Tally(self.records[samples])

    def take(self, indices: Iterable[int]) -> Tally:
        return Tally(tuple(self.records[index] for index in indices))

    @staticmethod
    def join(tallies: Iterable[Tally]) -> Tally:
        return Tally(tuple(record for tally in tallies for record in tally.records))

    def table(self, name: str) -> tuple[Array, Array]:
        """Return the rows of all samples, and the sample that each row belongs to."""
        tables = [record[name] for record in self.records]
        return np.concatenate(tables), np.repeat(np.arange(len(self)), [len(table) for table in tables])

    def save(self, path: Path) -> None:
        names = sorted(self.records[0]) if self.records else []
        arrays = {name: self.table(name)[0] for name in names}
        arrays[_LENGTHS] = np.array([[len(each[name]) for each in self.records] for name in names], np.int64)
        with path.open("wb") as file:
            np.savez_compressed(file, **arrays)  # type: ignore[arg-type, unused-ignore]

    @staticmethod
    def load(path: Path) -> Tally:
        with np.load(path, allow_pickle=False) as arrays:
            names = sorted(set(arrays) - {_LENGTHS})
            ends = arrays[_LENGTHS].cumsum(axis=-1)
            tables = [np.split(arrays[name], at[:-1]) for name, at in zip(names, ends, strict=True)]
        return Tally(tuple(dict(zip(names, each, strict=True)) for each in zip(*tables, strict=True)))
