"""The order of several studies' trials on one chip, and whether they answer the same question."""

import heapq
import math
import os
import zipfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

from autotune import values
from autotune.builder.config.flags import NO_FLAGS, Flags
from autotune.builder.config.schema import Goal
from autotune.builder.scoring.score import Accuracy
from autotune.errors import AutotuneError
from autotune.files import value_hash
from autotune.runtime.tasks.registry import class_count, detects, task_name
from autotune.search.results.goal import goal_with, safest_first
from autotune.search.results.ranking import RankedTrial, Ranking, rank
from autotune.search.study.reader import Study, never_started, read_study, studies_in


def why_accuracy_differs(studies: dict[str, Study]) -> str | None:
    """Why these studies' metrics do not compare, or None if they do. The keys are the names to use."""
    measures = {name: study.spec.accuracy for name, study in studies.items()}
    if without := [name for name, each in measures.items() if not (each and each.basis == "labels")]:
        return (
            f"there is no score on labels for {', '.join(without)}, and a share of one float model says "
            "nothing about another. Give all of them the same labels with --val."
        )
    if listed := differences({name: each.metric for name, each in measures.items() if each}):
        return f"the metrics differ ({listed})."
    if not _have_same_labels(list(studies.values())):
        return "the validation photos or their labels differ. Give all of them the same --val."
    tasks = {name: study.spec.task for name, study in studies.items() if detects(study.spec.task)}
    if listed := differences({n: f"score {t.least_score:g}, IoU {t.iou:g}" for n, t in tasks.items()}):
        return (
            f"the NMS thresholds differ ({listed}), and they change the metric. Start the models in one "
            "`autotune run`, with the same thresholds in any script of your own."
        )
    return None


def differences(values: dict[str, str]) -> str | None:
    """Each name with its value, unless all the values are equal."""
    listed = "; ".join(f"{name}: {value}" for name, value in values.items())
    return listed if len(set(values.values())) > 1 else None


def have_same_accuracy(studies: Sequence[Study]) -> bool:
    return why_accuracy_differs({str(number): study for number, study in enumerate(studies)}) is None


def _have_same_labels(studies: list[Study]) -> bool:
    specs = [(study.files, study.spec) for study in studies]
    try:
        found = {
            _held_out_hash(files / s.data.input.path, s.data.sha256, s.held_out_count) for files, s in specs
        }
    except (OSError, zipfile.BadZipFile):  # a study that was copied without its files
        found = {value_hash((s.validation or s.data).fingerprint, s.held_out_count) for _, s in specs}
    return len(found) == 1


@lru_cache
def _held_out_hash(archive: Path, sha256: str, count: int) -> str:
    """Covers the samples and their labels as they were given, whatever numbers a model has for the classes.

    The archive's `sha256` only keeps the cache from answering for an earlier file of that name.
    """
    with zipfile.ZipFile(archive) as opened:
        numbered = ((each.filename.partition(".")[0], each) for each in opened.infolist())
        held_out = (each for number, each in numbered if number.isdigit() and int(number) < count)
        return value_hash(sorted((each.filename, each.file_size, each.CRC) for each in held_out))


def float_values(study: Study) -> dict[int, float]:
    """The float model's metric at its native resolution, by the number of samples."""
    scores = [*study.float_scores.values(), *(each.score for each in study.trials.values())]
    scores += [check.score for check in study.chip_checks.values() if check.score]
    found = (score.accuracy for score in scores)
    return {each.samples: next(iter(each.metrics.values()))[1] for each in found if each and each.metrics}


def without_default_minimum(goal: Goal, default: str | None) -> Goal:
    """The most accurate of several models may be one that keeps only a small share of its own accuracy."""
    return goal.model_copy(update={default: None}) if default and not goal.wants_speed else goal


def rival_groups(studies: Sequence[Study]) -> Iterator[list[Study]]:
    """Split studies into the groups of which a user needs only the best. Unrelated ones stand alone."""
    rest = list(studies)
    while rest:
        group = [rest.pop(0)]
        for study in rest:
            if all(_are_rivals(study, other) for other in group):
                group.append(study)
        rest = [study for study in rest if all(study is not other for other in group)]
        yield group


def _are_rivals(one: Study, other: Study) -> bool:
    ours, theirs = one.spec, other.spec
    if (ours.arch, ours.compiler) != (theirs.arch, theirs.compiler):
        return False
    goals = [without_default_minimum(each.goal, each.default_minimum).model_dump() for each in (ours, theirs)]
    if goals[0] != goals[1]:
        return False
    if have_same_accuracy([one, other]):
        return True
    if not (ours.is_one_of_several and theirs.is_one_of_several):
        return False  # search files without labels are separate jobs, however alike they look
    # Without labels, only speed can decide, and only between models that seem to do the same job.
    jobs = {
        ((each.validation or each.data).fingerprint, task_name(each.task), class_count(each.task))
        for each in (ours, theirs)
    }
    names = {tuple(each.class_names) for each in (ours, theirs) if each.class_names}
    has_classes = class_count(ours.task) is not None
    return ours.goal.wants_speed and has_classes and len(jobs) == 1 and len(names) < 2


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
        if not self.maximize:
            return [row for rows in each for row in rows]
        tiers = defaultdict(list)
        for row in (row for rows in each for row in rows):
            trial = row.trial
            tiers[
                trial.meets_goal, trial.is_verified, trial.is_measured, trial.fps_source != "preview"
            ].append(trial)
        groups = (group for tier in sorted(tiers, reverse=True) for group in safest_first(tiers[tier]))
        ordered: list[Row] = []
        for ids in (set(map(id, group)) for group in groups):
            ordered += heapq.merge(
                *([row for row in rows if id(row.trial) in ids] for rows in each), key=self._place
            )
        return ordered

    def _place(self, row: Row) -> tuple[float, ...]:
        pace, value = row.trial.pace(self.maximize), self.value(row.model, row.trial.score.accuracy)
        figures = (value, *pace) if self.maximize == "accuracy" else (*pace, value)
        return tuple(math.inf if each is None else -each for each in figures)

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
