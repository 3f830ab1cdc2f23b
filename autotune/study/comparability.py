"""Whether the results of several studies answer the same question."""

from __future__ import annotations

import zipfile
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path

from autotune.config.schema import Goal
from autotune.files import value_hash
from autotune.study.reader import Study
from autotune.tasks.registry import class_count, detects, task_name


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
    return goal.model_copy(update={default: None}) if default and goal.maximize == "accuracy" else goal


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
    return ours.goal.maximize == "fps" and has_classes and len(jobs) == 1 and len(names) < 2
