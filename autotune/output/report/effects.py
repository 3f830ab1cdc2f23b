"""What each knob did, by one linear fit over all the trials. No two need differ in one knob alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from autotune.builder.recipe import knobs
from autotune.output.text import wording
from autotune.output.text.table import varied_knobs
from autotune.search.results.ranking import RankedTrial, Ranking
from autotune.search.study.reader import Study

Choice = tuple[str, str]  # a knob, and one of its choices
# Where the trials cannot tell two knobs apart, a change is shared by the squares of their usual effects.
_USUAL = {knobs.RESOLUTION: 3}
_REMEDIES = "remedies"


@dataclass(frozen=True)
class Change:
    value: float
    is_shared: bool  # with other knobs, which always changed along with it


@dataclass(frozen=True)
class Effect:
    knob: str
    meaning: str
    choice: str
    is_reference: bool
    tried: int
    built: int
    fps: Change | None  # a ratio
    accuracy: Change | None  # a difference


def _choices(row: RankedTrial) -> dict[str, str]:
    return {**row.result.params, _REMEDIES: "some" if row.result.remedies else "none"}


def _fitted(
    observed: Sequence[tuple[RankedTrial, float]], labels: dict[str, list[str]]
) -> dict[Choice, Change]:
    """Each choice against its knob's first."""
    seen = {item for row, _ in observed for item in _choices(row).items()}
    columns = [
        (knob, label)
        for knob, each in labels.items()
        for label in each[1:]
        if {(knob, label), (knob, each[0])} <= seen
    ]
    if not columns:
        return {}
    scales = np.array([_USUAL.get(knob, 1) for knob, _ in columns])
    design = (
        np.array([[_choices(row)[knob] == label for knob, label in columns] for row, _ in observed]) * scales
    )
    design = design - design.mean(axis=0)
    inverse = np.linalg.pinv(design, 1e-9)
    values, alone = scales * (inverse @ [value for _, value in observed]), np.diag(inverse @ design)
    return {
        column: Change(float(value), share < 0.999)
        for column, value, share in zip(columns, values, alone, strict=True)
    }


def effects(study: Study, ranking: Ranking) -> list[Effect]:
    rows = [row for row in ranking.rows if row.result.counted and row.status != "interrupted"]
    spec, table = study.spec, {knob.name: knob for knob in knobs.knobs_of(study.spec.space)}
    listed = {knob: [spec.baseline[knob], *spec.space[knob]] for knob in varied_knobs(study, rows)}
    listed[_REMEDIES] = ["none", "some"]
    tried = {item for row in rows for item in _choices(row).items()}
    labels = {
        knob: [label for label in dict.fromkeys(each) if (knob, label) in tried]
        for knob, each in listed.items()
    }
    labels = {knob: each for knob, each in labels.items() if len(each) > 1}
    source = next((row.fps_source for row in ranking.built), None)  # a measurement never meets an estimate
    of_speed = _fitted(
        [(row, math.log(row.fps)) for row in rows if row.fps and row.fps_source == source],
        {knob: each for knob, each in labels.items() if knob != knobs.OPTIMIZATION_LEVEL},
    )
    of_accuracy = _fitted(
        [(row, value) for row in rows if (value := row.score.main_accuracy) is not None],
        {
            knob: each
            for knob, each in labels.items()
            if knob not in table or table[knob].affects != "compile"
        },
    )
    found = []
    for knob, label in ((knob, label) for knob, each in labels.items() for label in each):
        own, speed = [row for row in rows if _choices(row)[knob] == label], of_speed.get((knob, label))
        found.append(
            Effect(
                knob,
                table[knob].description if knob in table else "16 bits, clipping or more calibration.",
                wording.choice(spec, knob, label),
                label == labels[knob][0],
                len(own),
                sum(row.status == "ok" for row in own),
                speed and Change(math.exp(speed.value), speed.is_shared),
                of_accuracy.get((knob, label)),
            )
        )
    return found
