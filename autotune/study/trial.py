"""A trial: why it was proposed, and what its build gave."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal

from autotune.builder.result import BuildResult
from autotune.recipe.knobs import END_NODES, RESOLUTION, Params
from autotune.recipe.recipe import Recipe
from autotune.stages.stage import Stored
from autotune.study.remedy import remedies_of

# Besides its knobs and its remedies, a trial may have these two parameters.
REPAIR = "repair"  # its repairs, joined by +
OWN_TUNING = "own_tuning"  # it keeps the script's lines that override its level

Role = Literal[
    "baseline",
    "probe",
    "search",
    "repair",
    "retry",
    "max",
    "polish",
    "screen",
    "enqueued",
    "remedy",
    "reused",
]
GraphKey = tuple[str, str]


def graph_of(params: Params) -> GraphKey:
    return params[RESOLUTION], params[END_NODES]


def repairs_of(params: Params) -> list[str]:
    return params[REPAIR].split("+") if REPAIR in params else []


def with_repairs(params: Params, more: Iterable[str]) -> dict[str, str]:
    joined = "+".join(dict.fromkeys([*repairs_of(params), *more]))
    return {**params, REPAIR: joined} if joined else dict(params)


class Proposal(Stored):
    params: dict[str, str]  # these alone define the build
    role: Role = "search"
    reason: str = ""  # a code; render.wording has its sentence
    parent: int | None = None  # the trial that this one repairs or remedies
    skip_compile_if_inaccurate: bool = False

    @property
    def graph(self) -> GraphKey:
        return graph_of(self.params)

    @property
    def resolution(self) -> str:
        return self.params[RESOLUTION]

    @property
    def repairs(self) -> list[str]:
        return repairs_of(self.params)

    @property
    def remedies(self) -> list[str]:
        return remedies_of(self.params)

    def proposal(self) -> Proposal:
        return Proposal(**{name: getattr(self, name) for name in Proposal.model_fields})


class TrialResult(Proposal, BuildResult):
    trial: int
    recipe: Recipe | None = None  # from its start on. A row that only screens a resolution has none
    counted: bool = True  # towards --trials
    started: float = 0
    is_confirmed: bool = False  # its last round had only samples that did not choose it
    outdated: bool = False  # it waits to be built again
