"""The order of several studies' trials on one chip."""

from __future__ import annotations

import heapq
import math
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from autotune import values
from autotune.config.flags import NO_FLAGS, Flags
from autotune.errors import AutotuneError
from autotune.evaluation.score import Accuracy
from autotune.study.comparability import (
    float_values,
    have_same_accuracy,
    why_accuracy_differs,
    without_default_minimum,
)
from autotune.study.goal import goal_with
from autotune.study.paths import never_started, studies_in
from autotune.study.ranking import RankedTrial, Ranking, rank
from autotune.study.reader import Study, read_study


@dataclass(frozen=True)
class Contestant:
    name: str  # no other model on its chip has it
    study: Study
    ranking: Ranking
    on_other_chip: bool = False  # it has measurements from another chip, which are left out


class Row(NamedTuple):
    model: Contestant
    trial: RankedTrial


@dataclass(frozen=True)
class Comparison:
    arch: str
    models: list[Contestant]
    never_started: str | None = None  # of its batch

    @cached_property
    def samples(self) -> int | None:
        """The most samples that every float model was scored on. Accuracy is compared at that number."""
        counts = [set(known) for known in self._float_values.values() if known]
        return max(set.intersection(*counts), default=None) if counts else None

    @cached_property
    def _float_values(self) -> dict[str, dict[int, float]]:
        return {model.name: float_values(model.study) for model in self.models}

    @cached_property
    def why_accuracy_differs(self) -> str | None:
        why = why_accuracy_differs({model.name: model.study for model in self.models})
        if not why and self.samples is None and any(self._float_values.values()):
            return (
                "the models were scored on different numbers of samples. `autotune resume` scores the rest."
            )
        return why

    def value(self, model: Contestant, accuracy: Accuracy | None) -> float | None:
        """The metric, if it compares. One from other samples is scaled by the float model's values."""
        if self.why_accuracy_differs or not (accuracy and accuracy.metrics and self.samples):
            return None
        ours, of_float = next(iter(accuracy.metrics.values()))
        return ours * (self._float_values[model.name][self.samples] / of_float)

    def in_float(self, model: Contestant) -> float | None:
        """The float model's metric at its native resolution, if it compares."""
        return None if self.why_accuracy_differs else self._float_values[model.name].get(self.samples or 0)

    def interval(self, model: Contestant, accuracy: Accuracy | None) -> tuple[float, float] | None:
        """Around `value`. It covers what the variant loses, not the float model's own uncertainty."""
        if not (accuracy and (value := self.value(model, accuracy))):
            return None
        low, high = accuracy.interval or (accuracy.kept, accuracy.kept)
        return value * low / accuracy.kept, value * high / accuracy.kept

    @property
    def maximize(self) -> str | None:
        """What orders the rows, or None if the models have no common order."""
        aim, *others = {model.ranking.goal.maximize for model in self.models}
        is_blind = aim == "accuracy" and len(self.models) > 1 and self.why_accuracy_differs
        return None if others or is_blind else aim

    @cached_property
    def built(self) -> list[Row]:
        """Best first. Each study's trials keep their own order, with its rules for ties."""
        each = [[Row(model, trial) for trial in model.ranking.built] for model in self.models]
        return list(heapq.merge(*each, key=self._place if self.maximize else lambda row: ()))

    def _place(self, row: Row) -> tuple[float, ...]:
        trial = row.trial
        tier = trial.meets_goal, trial.is_verified, trial.is_measured, trial.fps_source != "preview"
        fps, value = trial.fps, self.value(row.model, trial.result.score.accuracy)
        figures = (fps, value) if self.maximize == "fps" else (value, fps)
        return tuple(math.inf if each is None else -each for each in (*tier, *figures))

    @property
    def ranked(self) -> list[tuple[int | None, Row]]:
        """Every finished trial with its place. Without a common order, that is its place in its own study."""
        built = [(n if self.maximize else row.trial.rank, row) for n, row in enumerate(self.built, 1)]
        rest = (
            Row(model, each) for model in self.models for each in model.ranking.rows if each.status != "ok"
        )
        return [*built, *((None, row) for row in rest)]

    @property
    def winner(self) -> Row | None:
        return self.built[0] if self.maximize and self.built and self.built[0].trial.meets_goal else None


def compare(studies: Sequence[Study], flags: Flags = NO_FLAGS) -> list[Comparison]:
    """One comparison for each chip."""
    named, comparisons = list(zip(_names(studies), studies, strict=True)), []
    for arch in sorted({study.spec.arch for study in studies}):
        own = [(name, study) for name, study in named if study.spec.arch == arch]
        by_metric = len(own) > 1 and have_same_accuracy([study for _, study in own])
        comparisons.append(Comparison(arch, [_model(*each, flags, by_metric=by_metric) for each in own]))
    return comparisons


def _model(name: str, study: Study, flags: Flags, *, by_metric: bool) -> Contestant:
    goal, default = goal_with(study.spec, flags)
    measured = [each for each in study.measurements if values.is_same_chip(study.spec.arch, each.chip)]
    own = replace(study, measurements=measured)
    ranking = rank(own, without_default_minimum(goal, default) if by_metric else goal)
    return Contestant(name, own, ranking, on_other_chip=len(measured) < len(study.measurements))


def _names(studies: Sequence[Study]) -> list[str]:
    """The model's own name, or where that is not enough, the name of its study's folder."""
    files = {(study.spec.name, study.spec.model.origin) for study in studies}
    shared = {name for name, count in Counter(name for name, _ in files).items() if count > 1}
    on_chip = Counter((study.spec.name, study.spec.arch) for study in studies)
    shared |= {name for (name, _), count in on_chip.items() if count > 1}
    names = [
        study.path.parent.name.removesuffix(f"-{study.spec.arch}")
        if study.spec.name in shared
        else study.spec.name
        for study in studies
    ]
    taken = Counter((name, study.spec.arch) for name, study in zip(names, studies, strict=True))
    return [
        name if taken[name, study.spec.arch] == 1 else str(study.path)
        for name, study in zip(names, studies, strict=True)
    ]


def is_batch(path: str | os.PathLike[str]) -> bool:
    return bool(studies_in(Path(os.path.expanduser(path))))


def read_comparisons(path: str | os.PathLike[str], flags: Flags = NO_FLAGS) -> list[Comparison]:
    """A batch's folder or one study, under any goal flags. `flags.arch` picks the chips."""
    if members := studies_in(folder := Path(os.path.expanduser(path))):
        found = compare([read_study(member) for member in members], flags)
        found = [replace(each, never_started=never_started(folder)) for each in found]
    else:
        study = read_study(path)
        model = Contestant(study.spec.name, study, rank(study, goal_with(study.spec, flags)[0]))
        found = [Comparison(study.spec.arch, [model])]
    held, wanted = [each.arch for each in found], flags.chips()
    if missing := [arch for arch in wanted if arch not in held]:
        raise AutotuneError(f"--arch: {path} has no study for {missing[0]}. Choose from: {', '.join(held)}.")
    return [each for each in found if each.arch in (wanted or held)]
