"""A study's variants as points."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator

import numpy as np

from autotune.recipe import knobs
from autotune.recipe.knobs import Params
from autotune.samplers.gaussian_process import Indices
from autotune.samplers.space import CodedSpace, Column, Points
from autotune.study.spec import StudySpec

_MOST_LISTED = 4000
_SAMPLED = 2000
_MOST_PARTS = 100  # a larger space is not used up by any search


class SearchSpace(CodedSpace):
    def __init__(self, spec: StudySpec) -> None:
        self.choices, self.labels, self._baseline = spec.space, spec.labels, spec.baseline
        super().__init__(Column(knob, labels) for knob, labels in self.labels.items())
        self._codes = {
            knob: {label: code for code, label in enumerate(each)} for knob, each in self.labels.items()
        }
        self.knobs = knobs.knobs_of(spec.space)
        self.cheapest_level = min(self.choices[knobs.OPTIMIZATION_LEVEL], key=int)

    def coded(self, settings: Iterable[Params]) -> Points:
        """A long study codes thousands of trials for each proposal, and here every choice is a string."""
        rows = list(settings)
        codes = [[known.get(row[knob], -1) for row in rows] for knob, known in self._codes.items()]
        return Points(self, np.array(codes, np.intp).T)

    def usual(self, knob: str) -> str:
        return self.nearest(self._baseline)[knob]

    def nearest(self, params: Params) -> dict[str, str]:
        return {
            knob: params[knob] if params[knob] in labels else labels[0]
            for knob, labels in self.choices.items()
        }

    def holds(self, params: Params) -> bool:
        return all(params[knob] in labels for knob, labels in self.choices.items()) and not knobs.conflict(
            params
        )

    def parts(
        self, leaders: Iterable[Params], random: np.random.Generator, fixed: Params
    ) -> Iterator[Points]:
        """Every legal variant with the `fixed` choices, in parts. Of a large space a sample comes first."""
        counts = [1 if knob in fixed else len(labels) for knob, labels in self.choices.items()]
        if math.prod(counts) <= _MOST_LISTED:
            yield self._legal(np.indices(counts).reshape(len(counts), -1).T, fixed)
            return
        near = (
            {**self.nearest(leader), knob: label}
            for leader in leaders
            for knob, labels in self.choices.items()
            for label in labels
        )
        sample = random.integers(counts, size=(_SAMPLED, len(counts)))
        yield self._legal(np.vstack([self.coded(near).codes, sample]), fixed)
        everything = itertools.islice(itertools.product(*map(range, counts)), _MOST_PARTS * _MOST_LISTED)
        while part := list(itertools.islice(everything, _MOST_LISTED)):
            yield self._legal(np.array(part), fixed)

    def _legal(self, codes: Indices, fixed: Params) -> Points:
        points = Points(self, codes)
        for knob in self.columns.keys() & fixed:
            points = points.changed(knob, self.columns[knob].code(fixed[knob]))
        names, legal = knobs.legal_combinations(self.labels)
        return points[points.matches(self.coded({**self._baseline, **each} for each in legal), names)]
