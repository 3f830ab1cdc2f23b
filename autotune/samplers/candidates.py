"""The rows that a search may propose, coded for fast lookup and for modelling."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from autotune.samplers.gaussian_process import Array, Indices, Mask

Value = bool | int | float | str | None

_RANDOM_ROWS = 500
_ROWS_ONE_CHANGE_AWAY = 100
_ROWS_TWO_CHANGES_AWAY = 30


def plain(value: Any) -> Any:
    """Return a built-in value in place of a numpy one, and None for every spelling of "missing"."""
    if isinstance(value, np.generic):
        value = value.item()
    return None if value is pd.NA or (isinstance(value, float) and math.isnan(value)) else value


class Feature(NamedTuple):
    """A coordinate for each value of a column: a position from 0 to 1 if ordered, else an integer label."""

    coordinates: Array
    ordered: bool = True
    hint: bool = False


class Column:
    """One knob. A value's code is its index in `values`."""

    def __init__(self, name: str, values: list[Value], *, may_be_ordered: bool) -> None:
        self.name = name
        self.values = values
        self.codes = {value: code for code, value in enumerate(values)}
        ordered = may_be_ordered and not any(isinstance(value, str) for value in values)
        labels = Feature(np.arange(len(values), dtype=float), ordered=False)
        features = _number_features(values) if ordered else [labels]
        self.features = [feature for feature in features if np.ptp(feature.coordinates) > 0]


class Candidates:
    """The distinct rows of a frame. A point is one code for each column, and need not be a row."""

    def __init__(self, frame: pd.DataFrame) -> None:
        _check_frame(frame)
        coded = [_code_column(name, frame[name]) for name in frame.columns]
        self.columns = {column.name: column for column, _ in coded}
        features = [feature for column in self.columns.values() for feature in column.features]
        self.ordered = np.array([feature.ordered for feature in features], dtype=bool)
        self.hints = np.array([feature.hint for feature in features], dtype=bool)
        codes = np.stack([column_codes for _, column_codes in coded])
        self._hash_weights = np.random.default_rng(0).integers(2**64, size=len(codes), dtype=np.uint64)
        hashes = self._hashes(codes.T)
        distinct = ~hashes.duplicated()
        self._row_hashes = hashes[distinct]
        self._codes_by_column = np.ascontiguousarray(codes[:, distinct])

    def __len__(self) -> int:
        return len(self._row_hashes)

    def params(self, row: int) -> dict[str, Value]:
        codes = self._codes_by_column[:, row]
        return {c.name: c.values[code] for c, code in zip(self.columns.values(), codes, strict=True)}

    def points(self, rows: Indices) -> Indices:
        return self._codes_by_column[:, rows].T.astype(np.intp)

    def locate(self, settings: Sequence[Mapping[str, Any]]) -> tuple[Indices, Mask]:
        """Return each setting's point, and whether it has one: it may lack a column or a known value."""
        points = np.zeros((len(settings), len(self.columns)), dtype=np.intp)
        for index, (name, column) in enumerate(self.columns.items()):
            when_absent = 0 if len(column.values) == 1 else -1
            points[:, index] = [_code(column, s[name]) if name in s else when_absent for s in settings]
        return points, np.asarray((points >= 0).all(axis=1))

    def other_than(self, points: Indices) -> Mask:
        rows = self._row_hashes.get_indexer(self._hashes(points))
        others = np.ones(len(self), dtype=bool)
        others[rows[rows >= 0]] = False
        return others

    def matching(self, params: Mapping[str, Any]) -> Mask:
        matches = np.ones(len(self), dtype=bool)
        for column, codes in zip(self.columns.values(), self._codes_by_column, strict=True):
            if column.name in params:
                matches &= codes == _code(column, params[column.name])
        return matches

    def features(self, points: Indices) -> Array:
        columns = zip(self.columns.values(), points.T, strict=True)
        return np.column_stack([f.coordinates[codes] for column, codes in columns for f in column.features])

    def shortlist(self, allowed: Mask, leaders: Indices, rng: np.random.Generator) -> Indices:
        """Return a bounded number of allowed rows, shuffled: some at random, and some near each leader."""

        def some(rows: Mask, count: int) -> Indices:
            found = np.flatnonzero(rows)
            return found if len(found) <= count else rng.choice(found, count, replace=False)

        groups = [some(allowed, _RANDOM_ROWS)]
        for leader in leaders.astype(self._codes_by_column.dtype):
            changes = (self._codes_by_column != leader[:, None]).sum(axis=0, dtype=np.uint16)
            groups.append(some(allowed & (changes == 1), _ROWS_ONE_CHANGE_AWAY))
            groups.append(some(allowed & (changes == 2), _ROWS_TWO_CHANGES_AWAY))
        return rng.permutation(np.unique(np.concatenate(groups)))

    def _hashes(self, points: NDArray[np.integer[Any]]) -> "pd.Index[int]":
        # Numbering the points of the full grid would overflow with many columns.
        hashes = np.zeros(len(points), dtype=np.uint64)
        for codes, weight in zip(points.T, self._hash_weights, strict=True):
            hashes += codes.astype(np.uint64) * weight
        return pd.Index(hashes)


def _code(column: Column, value: Any) -> int:
    try:
        code = column.codes.get(value)
    except TypeError:  # A list or the like, which no column holds.
        return -1
    return column.codes.get(plain(value), -1) if code is None else code


def _check_frame(frame: pd.DataFrame) -> None:
    if not isinstance(frame, pd.DataFrame):
        raise ValueError(f"candidates must be a pandas DataFrame, not {type(frame).__name__}.")
    if frame.empty:
        raise ValueError(f"candidates is empty: it has {len(frame)} rows and {frame.shape[1]} columns.")
    for name in frame.columns:
        if not isinstance(name, str):
            raise ValueError(f"Column names must be strings, as parameter names are, but one is {name!r}.")
    if frame.columns.has_duplicates:
        raise ValueError(
            f"candidates has two columns named {frame.columns[frame.columns.duplicated()][0]!r}."
        )


def _code_column(name: str, cells: "pd.Series[Any]") -> tuple[Column, NDArray[np.signedinteger[Any]]]:
    unsuitable = f"Column {name!r} may hold only numbers, booleans, strings and None"
    try:
        codes, distinct = pd.factorize(cells, use_na_sentinel=False)
    except TypeError as error:
        raise ValueError(f"{unsuitable} ({error}).") from None
    values = [plain(value) for value in distinct]
    for value in values:
        if not isinstance(value, Value):
            raise ValueError(f"{unsuitable}, not {value!r}.")
    column = Column(name, values, may_be_ordered=not isinstance(cells.dtype, pd.CategoricalDtype))
    return column, codes.astype(np.min_scalar_type(-len(values)))


def _number_features(values: list[Value]) -> list[Feature]:
    numbers = np.array(values, dtype=float)
    present = ~np.isnan(numbers)

    def spread(known: Array) -> Array:
        coordinates = np.full(len(numbers), 0.5)
        coordinates[present] = _unit_range(known)
        return coordinates

    known = numbers[present]
    if len(known) == 0:
        return []
    position = _unit_range(known.argsort().argsort().astype(float))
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


def _unit_range(values: Array) -> Array:
    return (
        np.asarray((values - values.min()) / np.ptp(values)) if np.ptp(values) else np.full(len(values), 0.5)
    )
