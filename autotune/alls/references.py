"""The layer names in a script or NMS file that a parsed network cannot have."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterator
from dataclasses import dataclass

from autotune.alls import nms
from autotune.alls.commands import COMMANDS, stage_of
from autotune.alls.retarget import Layers, last_layers
from autotune.alls.syntax import Script, Statement, Value

# The commands that change the parsed network: the place of the layer, and the arguments there are with it.
_MODIFYING = {
    "normalization": (2, 3),
    "input_conversion": (0, 2),
    "resize": (0, 1),
    "change_output_activation": (0, 2),
    "logits_layer": (0, 1),
}
_PER_LAYER = ("quantization_param", "compilation_param")
# Optimization and allocation add layers of other kinds, and layers named after these, such as conv1_s2d.
_ONLY_FROM_PARSER = ("conv", "deconv", "fc", "maxpool", "avgpool", "matmul", "input_layer", "output_layer")
_TYPO_LIKENESS = 0.75


@dataclass(frozen=True)
class LayerMention:
    name: str  # as written
    statement: Statement | None = None  # None in the NMS file
    offset: int = 0


def references(script: Script, config: nms.NmsConfig | None) -> Iterator[LayerMention]:
    """Each single layer that is named. Globs, placement lines and unknown commands are left to the DFC."""
    for statement in script.statements:
        if statement.command in COMMANDS and stage_of(statement) != "placement":
            words = (leaf for value in _layer_values(statement) for leaf in value.leaves())
            yield from (
                LayerMention(word.text, statement, word.start)
                for word in words
                if word.kind == "word" and "*" not in word.text
            )
    if any(map(nms.path_argument, script.find("nms_postprocess"))):
        yield from map(LayerMention, nms.layer_names(config or {}))


def unknown_layers(script: Script, config: nms.NmsConfig | None, layers: Layers) -> list[LayerMention]:
    known = {*layers, *(bare(target.text) for each in script.statements for target in each.targets)}
    nodes = {node for layer in layers.values() for node in layer.nodes}
    # NMS on the chip adds outputs.
    adds_outputs = any(each.word("engine") != "cpu" for each in script.find("nms_postprocess"))
    kinds = [kind for kind in _ONLY_FROM_PARSER if kind != "output_layer" or not adds_outputs]

    def may_come_later(reference: LayerMention) -> bool:
        if not reference.statement or reference.statement.command in _MODIFYING or reference.name in nodes:
            return False
        name = bare(reference.name)
        if not (parts := re.fullmatch(r"(\D+)(\d+)(.*)", name)):
            return "nms" in name  # every other name that the DFC makes has a number
        kind, number, suffix = parts.groups()
        if kind in kinds:
            return suffix.startswith("_") and kind + number in known
        return kind in _ONLY_FROM_PARSER or not difflib.get_close_matches(
            kind.lower(), [each for each in kinds if abs(len(each) - len(kind)) < 2], 1, _TYPO_LIKENESS
        )

    named = references(script, config)
    return [each for each in named if bare(each.name) not in known and not may_come_later(each)]


def inner_layers(script: Script, config: nms.NmsConfig | None, layers: Layers) -> list[LayerMention]:
    """The layers that are named as outputs, but lie inside the network."""
    ends = last_layers(layers)
    inner = {name for name, layer in layers.items() if layer.type != "output_layer"} - set(ends)
    named = (each for each in references(script, config) if ends and bare(each.name) in inner)
    return [
        each for each in named if not each.statement or each.statement.command == "change_output_activation"
    ]


def nearest_layers(written: str, layers: Layers) -> list[str]:
    """The layer made from an ONNX node of this name, or else those with the most similar names."""
    if made_from := [name for name, layer in layers.items() if written in layer.nodes]:
        return made_from
    kind, number = _kind_and_number(bare(written))
    kinds = difflib.get_close_matches(kind[:200], {_kind_and_number(name)[0] for name in layers}, 1, 0.5)
    alike = [name for name in layers if _kind_and_number(name)[0] in kinds]
    return sorted(alike, key=lambda name: abs(_kind_and_number(name)[1] - number))[:3] or last_layers(layers)


def _layer_values(statement: Statement) -> list[Value]:
    given = statement.positional
    if statement.command in _MODIFYING:
        place, least = _MODIFYING[statement.command]
        return [given[place]] if len(given) >= least else []
    listed = [value for key in ("layers", "loss_layer_names") if (value := statement.get(key))]
    return listed + (given[:1] if statement.command in _PER_LAYER else [])


def bare(name: str) -> str:
    return name.rpartition("/")[2]


def _kind_and_number(name: str) -> tuple[str, int]:
    parts = re.match(r"(\D*)(\d{0,9})", name.lower())
    return (parts[1], int(parts[2] or 0)) if parts else (name, 0)
