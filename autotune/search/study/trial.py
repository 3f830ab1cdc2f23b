"""A trial: why it was proposed, and what its build gave."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Literal
from urllib.parse import quote, unquote

from autotune import values
from autotune.builder.recipe import repairs
from autotune.builder.recipe.knobs import END_NODES, RESOLUTION, Params
from autotune.builder.recipe.recipe import Recipe
from autotune.builder.result import BuildResult
from autotune.builder.stages.stage import Stored
from autotune.model.quantization.layers import ALL_THAT_CAN_BE_RAISED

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
    "hunt",
]
GraphKey = tuple[str, str]
REMEDY = "remedy"  # the parameter; its remedies are joined by +
LAYERS_16BIT, LAYERS_4BIT, LAYERS_CLIPPED = _OF_NODES = ("layers_16bit", "layers_4bit", "layers_clipped")
LEVELS = {"level_3": "3", "level_4": "4"}
SLOW = (repairs.LONGER_TUNING, *LEVELS)
COST_SPEED = (repairs.WIDE_OUTPUTS, LAYERS_16BIT)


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

    @property
    def is_hunt(self) -> bool:
        """Whether its compile is held to one context."""
        return self.reason == repairs.ONE_CONTEXT

    def proposal(self) -> Proposal:
        return Proposal(**{name: getattr(self, name) for name in Proposal.model_fields})


class TrialResult(Proposal, BuildResult):
    trial: int
    recipe: Recipe | None = None  # from its start on. A row that only screens a resolution has none
    counted: bool = True  # towards --trials
    started: float = 0
    outdated: bool = False  # it waits to be built again

    @property
    def is_miss(self) -> bool:
        """Whether it was a hunt for one context, and did not fit. That is no failure of its variant."""
        return self.is_hunt and self.status == "pruned" and not self.counted


def remedy_for(name: str, nodes: Iterable[str]) -> str:
    return f"{name}:{','.join(map(quote, nodes))}"


ALL_16BIT = remedy_for(LAYERS_16BIT, ALL_THAT_CAN_BE_RAISED)


def name_of(remedy: str) -> str:
    return remedy.partition(":")[0]


def nodes_of(remedy: str) -> list[str]:
    return [unquote(node) for node in remedy.partition(":")[2].split(",") if node]


def nodes_with(name: str, remedies: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(node for each in remedies if name_of(each) == name for node in nodes_of(each)))


def remedies_of(params: Params) -> list[str]:
    return params[REMEDY].split("+") if REMEDY in params else []


def with_remedies(params: Params, remedies: Iterable[str]) -> dict[str, str]:
    """The same parameters with exactly these remedies."""
    joined, rest = "+".join(dict.fromkeys(remedies)), {k: v for k, v in params.items() if k != REMEDY}
    return {**rest, REMEDY: joined} if joined else rest


def parse_remedy(text: str) -> str:
    name = values.one_of(name_of(text), (*_OF_NODES, *repairs.REMEDIES, *LEVELS))
    if (name in _OF_NODES) != bool(nodes_of(text)):
        raise ValueError(f"'{text}' is not a remedy. Only {', '.join(_OF_NODES)} take `:NODE,NODE`.")
    return remedy_for(name, nodes_of(text)) if name in _OF_NODES else name


def remedies_in(recipe: Recipe) -> list[str]:
    on_nodes = (remedy_for(name, nodes) for name in _OF_NODES if (nodes := getattr(recipe, name)))
    return [*(repair for repair in recipe.repairs if repair in repairs.REMEDIES), *on_nodes]


def recipe_fields(remedies: list[str]) -> dict[str, Any]:
    return {name: nodes_with(name, remedies) for name in _OF_NODES}
