"""How a trial looks in Optuna: its parameters, state, objectives and constraint."""

import math
from collections.abc import Mapping
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState, create_trial

from autotune import values as typed
from autotune.builder.recipe.knobs import KNOBS, RESOLUTION, Params
from autotune.builder.recipe.repairs import parse_repair
from autotune.errors import suggestion
from autotune.search.results.goal import Verdict
from autotune.search.study.spec import StudySpec
from autotune.search.study.trial import (
    OWN_TUNING,
    REMEDY,
    REPAIR,
    TrialResult,
    parse_remedy,
    remedies_of,
    repairs_of,
    with_remedies,
    with_repairs,
)

RESULT = "result"  # the user attribute that autotune reads; all the rest follows from it
STATES = {
    "waiting": TrialState.WAITING,
    "running": TrialState.RUNNING,
    "ok": TrialState.COMPLETE,
    "failed": TrialState.PRUNED,
    "pruned": TrialState.PRUNED,
    "interrupted": TrialState.FAIL,
}


def objectives(spec: StudySpec) -> list[str]:
    return ["fps", "snr_db", "accuracy_kept" if spec.accuracy else "agreement"]


def knob_distributions(spec: StudySpec) -> dict[str, BaseDistribution]:
    return {knob: CategoricalDistribution(labels) for knob, labels in spec.labels.items()}


def parameters(spec: StudySpec, params: Params) -> tuple[dict[str, Any], dict[str, BaseDistribution]]:
    """Optuna's parameters for a trial's, and their distributions.

    A categorical cannot gain choices, so each repair or remedy is a parameter: its place in the order.
    """
    knobs = {knob: each for knob, each in knob_distributions(spec).items() if knob in params}
    places = {f"{REPAIR}.{repair}": place for place, repair in enumerate(repairs_of(params), 1)}
    places |= {f"{REMEDY}.{remedy}": place for place, remedy in enumerate(remedies_of(params), 1)}
    places |= {OWN_TUNING: 1} if OWN_TUNING in params else {}
    distributions = {name: IntDistribution(place, place) for name, place in places.items()}
    return {**{knob: params[knob] for knob in knobs}, **places}, {**knobs, **distributions}


def read_enqueued(spec: StudySpec, trial: FrozenTrial) -> dict[str, str]:
    """The parameters that the user fixed. Raises ValueError for one that the study does not have."""
    params, repairs, remedies = {}, {}, []
    for name, value in trial.system_attrs.get("fixed_params", {}).items():
        if name.startswith(f"{REPAIR}."):
            repairs[parse_repair(name.partition(".")[2])] = typed.number(value)
        elif name.startswith(f"{REMEDY}."):
            remedies.append(parse_remedy(name.partition(".")[2]))
        elif name == OWN_TUNING:
            params[name] = "yes"
        elif name not in spec.space:
            raise ValueError(f"This study has no knob '{name}'.{suggestion(name, spec.space)}")
        else:
            choices = spec.labels[name]
            choice = value if value in choices or name not in KNOBS else KNOBS[name].parse(value)
            params[name] = spec.native if (name, choice) == (RESOLUTION, "native") else choice
            if params[name] not in choices:
                raise ValueError(f"{name} cannot be '{value}' in this study. It has: {', '.join(choices)}.")
    return with_remedies(with_repairs(params, sorted(repairs, key=repairs.__getitem__)), remedies)


def values(row: Verdict) -> list[float] | None:
    """The objectives of a trial that built. An unknown one counts as the worst."""
    known = (row.fps, row.score.snr_db, row.score.main_accuracy)
    return [-math.inf if value is None else value for value in known] if row.result.status == "ok" else None


def constraints(row: Verdict) -> dict[str, float]:
    """The goal, as the number of ways in which a trial that built misses it."""
    return {"goal": float(len(row.misses) or not row.meets_goal)} if row.result.status == "ok" else {}


def user_attrs(result: TrialResult, row: Verdict | None) -> dict[str, Any]:
    source = {"fps_source": row.fps_source} if row and row.fps_source else {}
    return {RESULT: result.model_dump(mode="json"), "seconds": result.seconds, **source}


def frozen(
    spec: StudySpec, result: TrialResult, row: Verdict | None = None, other: Mapping[str, Any] | None = None
) -> FrozenTrial:
    """A whole trial. `other` holds the user attributes that it had before."""
    params, distributions = parameters(spec, result.params)
    return create_trial(
        state=STATES[result.status],
        values=values(row) if row else None,
        params=params,
        distributions=distributions,
        user_attrs={**(other or {}), **user_attrs(result, row)},
        constraints=constraints(row) if row else None,
    )
