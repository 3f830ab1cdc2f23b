"""The variants that a planner chooses among, coded as arrays so that thousands cost little."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from autotune.recipe import knobs
from autotune.recipe.knobs import Params
from autotune.samplers.gaussian_process import Array, Indices, Mask
from autotune.study.spec import StudySpec

_MOST_LISTED = 4000
_SAMPLED = 2000


class Space:
    def __init__(self, spec: StudySpec) -> None:
        self.choices, self._baseline = spec.space, spec.baseline
        self.cheapest_level = min(self.choices[knobs.LEVEL], key=int)
        # The baseline may lie outside the space, so its choices are coded too, last.
        self.labels = {
            knob: list(dict.fromkeys([*labels, spec.baseline[knob]])) for knob, labels in self.choices.items()
        }
        self.column = {knob: index for index, knob in enumerate(self.choices)}
        self.hash_weights = np.random.default_rng(0).integers(2**62, size=len(self.choices))
        self._counts = [len(labels) for labels in self.choices.values()]

    def usual(self, knob: str) -> str:
        return self.nearest(self._baseline)[knob]

    def nearest(self, params: Params) -> dict[str, str]:
        return {
            knob: params[knob] if params[knob] in labels else labels[0]
            for knob, labels in self.choices.items()
        }

    def holds(self, params: Params) -> bool:
        return knobs.is_legal(params) and all(params[knob] in labels for knob, labels in self.choices.items())

    def coded(self, variants: Iterable[Params]) -> Pool:
        codes = [[labels.index(params[knob]) for knob, labels in self.labels.items()] for params in variants]
        return Pool(self, np.array(codes, np.intp).reshape(-1, len(self.labels)))

    def pools(self, leaders: Iterable[Params], random: np.random.Generator) -> Iterator[Pool]:
        """Every legal variant, in parts. Of a large space a sample comes first, and is usually enough."""
        if math.prod(self._counts) <= _MOST_LISTED:
            yield self._legal(np.indices(self._counts).reshape(len(self._counts), -1).T)
            return
        near = (
            {**self.nearest(leader), knob: label}
            for leader in leaders
            for knob, labels in self.choices.items()
            for label in labels
        )
        sample = random.integers(self._counts, size=(_SAMPLED, len(self._counts)))
        yield self._legal(np.vstack([self.coded(near).codes, sample]))
        everything = itertools.product(*map(range, self._counts))
        while part := list(itertools.islice(everything, _MOST_LISTED)):
            yield self._legal(np.array(part))

    def _legal(self, codes: Indices) -> Pool:
        pool = Pool(self, codes)
        unconstrained = pool.has(knobs.CAPS, ["default"]) & pool.has(knobs.FPS_TARGET, ["none"])
        return pool[unconstrained | ~pool.has(knobs.EFFORT, knobs.EXHAUSTIVE_EFFORTS)]


@dataclass(frozen=True)
class Pool:
    space: Space
    codes: Indices  # a row for each variant, and a column for each knob

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: Mask) -> Pool:
        return Pool(self.space, self.codes[rows])

    def params(self, row: int) -> dict[str, str]:
        return {
            knob: labels[code]
            for (knob, labels), code in zip(self.space.labels.items(), self.codes[row], strict=True)
        }

    def of(self, knob: str) -> Indices:
        return self.codes[:, self.space.column[knob]]

    def values(self, knob: str, value_of: Callable[[str], object]) -> Array:
        return np.array([value_of(label) for label in self.space.labels[knob]], float)[self.of(knob)]

    def has(self, knob: str, labels: Collection[str]) -> Mask:
        return np.array([label in labels for label in self.space.labels[knob]])[self.of(knob)]

    def changed(self, knob: str, codes: Indices | int) -> Pool:
        copy = self.codes.copy()
        copy[:, self.space.column[knob]] = codes
        return Pool(self.space, copy)

    def rows_in(self, other: Pool, among: Iterable[str]) -> Indices:
        """For each variant, a row of `other` that has the same choices for these knobs, or -1."""
        columns = [self.space.column[knob] for knob in among]
        ours, theirs = (pool.codes[:, columns] @ self.space.hash_weights[columns] for pool in (self, other))
        if not len(theirs):
            return np.full(len(ours), -1)
        order = theirs.argsort()
        rows = order[np.searchsorted(theirs, ours, sorter=order).clip(max=len(order) - 1)]
        return np.where(theirs[rows] == ours, rows, -1)

    def matches(self, other: Pool, among: Iterable[str]) -> Mask:
        return self.rows_in(other, among) >= 0
