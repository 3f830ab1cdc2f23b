"""Remedies as a trial's parameter. Each is a name, or `name:NODE,NODE` if it applies to ONNX nodes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any
from urllib.parse import quote, unquote

from autotune import values
from autotune.recipe import repairs
from autotune.recipe.knobs import Params
from autotune.recipe.recipe import Recipe

REMEDY = "remedy"  # the parameter; its remedies are joined by +
LAYERS_16BIT, LAYERS_4BIT, LAYERS_CLIPPED = _OF_NODES = ("layers_16bit", "layers_4bit", "layers_clipped")
LEVELS = {"level_3": "3", "level_4": "4"}
SLOW = (repairs.LONGER_TUNING, *LEVELS)
COST_SPEED = (repairs.WIDE_OUTPUTS, LAYERS_16BIT)


def remedy_for(name: str, nodes: Iterable[str]) -> str:
    return f"{name}:{','.join(map(quote, nodes))}"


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
