"""Settings coded as arrays, so that a million of them cost little to filter and to model."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from autotune.samplers.gaussian_process import Floats, Indices, Mask


def plain(value: Any) -> Any:
    """Return a built-in value in place of a numpy one, and None for every spelling of "missing"."""
    if isinstance(value, np.generic):
        value = value.item()
    return None if value is pd.NA or (isinstance(value, float) and math.isnan(value)) else value


class Feature(NamedTuple):
    """A coordinate for each value of a column: a position from 0 to 1 if ordered, else an integer label."""

    coordinates: Floats
    ordered: bool = True
    hint: bool = False


class Column:
    """One knob. A value's code is its index in `values`."""

    def __init__(self, name: str, values: list[Any], *, may_be_ordered: bool = False) -> None:
        self.name, self.values = name, values
        self._codes = {value: code for code, value in enumerate(values)}
        ordered = may_be_ordered and not any(isinstance(value, str) for value in values)
        labels = Feature(np.arange(len(values), dtype=float), ordered=False)
        features = number_features(values) if ordered else [labels]
        self.features = [feature for feature in features if np.ptp(feature.coordinates) > 0]

    def code(self, value: Any) -> int:
        """-1 for a value that the column lacks."""
        try:
            code = self._codes.get(value)
        except TypeError:  # A list or the like, which no column holds.
            return -1
        return self._codes.get(plain(value), -1) if code is None else code


class CodedSpace:
    def __init__(self, columns: Iterable[Column]) -> None:
        self.columns = {column.name: column for column in columns}
        self.index = {name: index for index, name in enumerate(self.columns)}
        features = [feature for column in self.columns.values() for feature in column.features]
        self.ordered = np.array([feature.ordered for feature in features], dtype=bool)
        self.hints = np.array([feature.hint for feature in features], dtype=bool)
        # Numbering the points of the full grid would overflow with many columns.
        self.hash_weights = np.random.default_rng(0).integers(2**62, size=len(self.columns))

    def locate(self, settings: Sequence[Mapping[str, Any]]) -> tuple[Points, Mask]:
        """Return each setting's point, and whether it has one: it may lack a column or a known value."""
        codes = np.zeros((len(settings), len(self.columns)), dtype=np.intp)
        for index, (name, column) in enumerate(self.columns.items()):
            when_absent = 0 if len(column.values) == 1 else -1
            codes[:, index] = [column.code(s[name]) if name in s else when_absent for s in settings]
        return Points(self, codes), np.asarray((codes >= 0).all(axis=1))

    def coded(self, settings: Iterable[Mapping[str, Any]]) -> Points:
        """Return the points of settings that are known to lie in the space."""
        return self.locate(list(settings))[0]


@dataclass(frozen=True)
class Points:
    space: CodedSpace
    codes: NDArray[np.signedinteger[Any]]  # a row for each point, and a column for each knob

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: Mask | Indices) -> Points:
        return Points(self.space, self.codes[rows])

    def params(self, row: int) -> dict[str, Any]:
        pairs = zip(self.space.columns.values(), self.codes[row], strict=True)
        return {column.name: column.values[code] for column, code in pairs}

    def of(self, name: str) -> NDArray[np.signedinteger[Any]]:
        return self.codes[:, self.space.index[name]]

    def values(self, name: str, value_of: Callable[[Any], object]) -> Floats:
        by_code = np.array([value_of(value) for value in self.space.columns[name].values], float)
        return by_code.take(self.of(name))

    def has(self, name: str, wanted: Collection[Any]) -> Mask:
        return np.array([value in wanted for value in self.space.columns[name].values]).take(self.of(name))

    def matching(self, params: Mapping[str, Any]) -> Mask:
        matches = np.ones(len(self), dtype=bool)
        for name in self.space.columns.keys() & params:
            matches &= self.of(name) == self.space.columns[name].code(params[name])
        return matches

    def changed(self, name: str, codes: Indices | int) -> Points:
        copy = self.codes.copy()
        copy[:, self.space.index[name]] = codes
        return Points(self.space, copy)

    def features(self) -> Floats:
        columns = zip(self.space.columns.values(), self.codes.T, strict=True)
        return np.column_stack([f.coordinates[codes] for column, codes in columns for f in column.features])

    def _hashes(self, among: Iterable[str]) -> NDArray[np.int64]:
        hashes = np.zeros(len(self), dtype=np.int64)
        for name in among:
            hashes += self.of(name).astype(np.int64) * self.space.hash_weights[self.space.index[name]]
        return hashes

    @cached_property
    def hashes(self) -> pd.Index[int]:
        return pd.Index(self._hashes(self.space.columns))

    def rows_in(self, other: Points, among: Collection[str]) -> Indices:
        """Return for each point a row of `other` that has the same values in these columns, or -1."""
        ours, theirs = self._hashes(among), other._hashes(among)
        if not len(theirs):
            return np.full(len(ours), -1)
        order = theirs.argsort()
        rows = order[np.searchsorted(theirs, ours, sorter=order).clip(max=len(order) - 1)]
        return np.where(theirs[rows] == ours, rows, -1)

    def matches(self, other: Points, among: Collection[str]) -> Mask:
        return self.rows_in(other, among) >= 0


def number_features(values: list[Any]) -> list[Feature]:
    numbers = np.array(values, dtype=float)
    present = ~np.isnan(numbers)

    def spread(known: Floats) -> Floats:
        coordinates = np.full(len(numbers), 0.5)
        coordinates[present] = _unit_range(known)
        return coordinates

    known = numbers[present]
    if len(known) == 0:
        return []
    position = _unit_range(np.unique(known, return_inverse=True)[1].astype(float))
    features = [Feature((~present).astype(float))]
    if known.min() > 0 and known.max() < math.inf:
        # For sizes and counts, the step from 1 to 2 usually matters more than that from 63 to 64.
        position = (position + _unit_range(np.log(known))) / 2
        if len(known) > 2 and (known % 1 == 0).all() and known.max() < 2**53:
            # Hardware favours multiples of powers of two, so 64 may resemble 128 more than it does 80.
            whole = known.astype(np.int64)
            roundness = _unit_range(np.log2(whole & -whole))
            if not np.allclose(roundness, _unit_range(np.log(known))):
                features.append(Feature(spread(roundness), hint=True))
    return [Feature(spread(position)), *features]


def _unit_range(values: Floats) -> Floats:
    return (
        np.asarray((values - values.min()) / np.ptp(values)) if np.ptp(values) else np.full(len(values), 0.5)
    )
