"""The rows of a DataFrame as the points that a search may propose."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from autotune.samplers.gaussian_process import Indices, Mask
from autotune.samplers.space import CodedSpace, Column, Points, plain

ParamValue = bool | int | float | str | None

_RANDOM_ROWS = 500
_ROWS_ONE_CHANGE_AWAY = 100
_ROWS_TWO_CHANGES_AWAY = 30


def distinct_rows(frame: pd.DataFrame) -> Points:
    _check_frame(frame)
    columns, codes = zip(*(_code_column(name, frame[name]) for name in frame.columns), strict=True)
    rows = Points(CodedSpace(columns), np.stack(codes).T)
    return Points(rows.space, np.asfortranarray(rows.codes[~rows.hashes.duplicated()]))  # read by column


def other_than(candidates: Points, tried: Points) -> Mask:
    rows = candidates.hashes.get_indexer(tried.hashes)
    others = np.ones(len(candidates), dtype=bool)
    others[rows[rows >= 0]] = False
    return others


def shortlist(candidates: Points, allowed: Mask, leaders: Points, rng: np.random.Generator) -> Indices:
    """Return a bounded number of allowed rows, shuffled: some at random, and some near each leader."""

    def some(rows: Mask, count: int) -> Indices:
        found = np.flatnonzero(rows)
        return found if len(found) <= count else rng.choice(found, count, replace=False)

    groups = [some(allowed, _RANDOM_ROWS)]
    for leader in leaders.codes.astype(candidates.codes.dtype):
        changes = (leader[:, None] != candidates.codes.T).sum(axis=0, dtype=np.uint16)
        groups.append(some(allowed & (changes == 1), _ROWS_ONE_CHANGE_AWAY))
        groups.append(some(allowed & (changes == 2), _ROWS_TWO_CHANGES_AWAY))
    return rng.permutation(np.unique(np.concatenate(groups)))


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
        if not isinstance(value, ParamValue):
            raise ValueError(f"{unsuitable}, not {value!r}.")
    column = Column(name, values, may_be_ordered=not isinstance(cells.dtype, pd.CategoricalDtype))
    return column, codes.astype(np.min_scalar_type(-len(values)))
