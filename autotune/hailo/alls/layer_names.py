"""The layer names in a script or NMS file: checking them, and carrying them to another parse."""

import difflib
import fnmatch
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from autotune.hailo.alls import nms, syntax
from autotune.hailo.alls.commands import COMMANDS, stage_of
from autotune.hailo.alls.syntax import Script, Statement, Value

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
_WITH_SCORES = ("cls_layer", "objectness_layer", "encoded_layer")
_MOST_NAMED = 5


# The DFC numbers layers as it meets them, so `conv42` is another layer after another cut. The ONNX nodes that
# a layer was made from stay the same.


@dataclass(frozen=True)
class ParsedLayer:
    type: str | None
    nodes: list[str] = field(default_factory=list)  # of the ONNX graph
    inputs: list[str] = field(default_factory=list)  # layers
    shape: list[int] | None = field(default=None, compare=False)  # of its first input, without the batch


Layers = Mapping[str, ParsedLayer]  # by name, without the network's

_LAYER_KEYWORDS = (None, "layers", "loss_layer_names")
_PARALLEL_TO_LOSS_LAYERS = ("loss_types", "loss_factors")


def last_layers(layers: Layers) -> list[str]:
    """The layers that feed the outputs."""
    return [name for layer in layers.values() if layer.type == "output_layer" for name in layer.inputs]


class Renaming:
    def __init__(self, old: Layers, new: Layers, scope: str) -> None:
        self.old, self.new, self.scope = old, new, scope
        self._same = old == new
        self._by_node: dict[str, list[str]] = {}
        for name, layer in new.items():
            for node in layer.nodes:
                self._by_node.setdefault(node, []).append(name)

    def __call__(self, written: str) -> str | None:
        """The new spelling, or None if the layer is gone. Words that name no parsed layer stay."""
        scope, _, name = written.rpartition("/")
        prefix = f"{self.scope}/" if scope else ""
        if name not in self.old or self._same:
            return prefix + name
        layer = self.old[name]
        if layer.type == "output_layer":
            return self._output(layer, prefix)
        twins = [t for node in layer.nodes for t in self._by_node.get(node, ())]
        twins = [twin for twin in twins if self.new[twin].type == layer.type]
        if not twins:
            return prefix + name if not layer.nodes and self.new.get(name) == layer else None
        return prefix + (name if name in twins else Counter(twins).most_common(1)[0][0])

    def _output(self, layer: ParsedLayer, prefix: str) -> str | None:
        feeders = [self(feeder) for feeder in layer.inputs]
        outputs = (n for n, new in self.new.items() if new.type == "output_layer" and new.inputs == feeders)
        return next((prefix + name for name in outputs), None)


def _layer_arguments(statement: Statement) -> Iterator[tuple[str | None, Value]]:
    for argument in statement.arguments:
        if argument.keyword in _LAYER_KEYWORDS and argument.value.kind != "string":
            yield argument.keyword, argument.value


def names_in(statements: Iterable[Statement]) -> Iterator[str]:
    """The words that may name a layer."""
    for statement in statements:
        yield from (target.text for target in statement.targets)
        yield from (leaf.text for _, value in _layer_arguments(statement) for leaf in value.leaves())


def scope_in(script: Script, more_names: Iterable[str]) -> str | None:
    """The network name that a script's layer names carry, if they agree on one."""
    names = [*more_names, *names_in(script.statements)]
    scopes = {match[1] for name in names if (match := re.match(r"\{?(\w+)/", name))}
    return scopes.pop() if len(scopes) == 1 else None


def retarget(script: Script, rename: Renaming) -> tuple[Script, list[str]]:
    """The script with its layer names carried over, and the lines that no longer name any layer."""
    edits, dropped = [], []
    for statement in script.statements:
        if stage_of(statement) == "placement":
            continue
        changes = _statement_edits(script, statement, rename)
        if changes is None:
            edits.append(syntax.removal(script, statement))
            dropped.append(" ".join(script.source(statement).split()))
        else:
            edits += changes
    return syntax.apply(script, edits), dropped


def _statement_edits(script: Script, statement: Statement, rename: Renaming) -> list[syntax.Edit] | None:
    def source(value: Value) -> str:
        return script.text[value.start : value.end]

    def listing(value: Value, items: Iterable[str]) -> syntax.Edit:
        return syntax.replacement(script, value.start, value.end, f"[{', '.join(items)}]")

    changes = [(target, _rescoped(target.text, rename.scope)) for target in statement.targets]
    edits = []
    for keyword, value in _layer_arguments(statement):
        leaves = list(value.leaves())
        names = [source(leaf) if leaf.kind == "string" else _renamed(leaf, rename) for leaf in leaves]
        if leaves and not any(names):
            return None
        if all(names):
            changes += zip(leaves, filter(None, names), strict=True)
            continue
        edits.append(listing(value, filter(None, names)))
        for partner in map(statement.get, _PARALLEL_TO_LOSS_LAYERS if keyword == "loss_layer_names" else ()):
            if partner and len(partner.items) == len(names):
                edits.append(listing(partner, map(source, itertools.compress(partner.items, names))))
    return edits + [(old.start, old.end, new) for old, new in changes if new != source(old)]


def _rescoped(written: str, scope: str) -> str:
    return re.sub(r"^(\{?\s*)\w+/", lambda match: f"{match[1]}{scope}/", written)


def _renamed(leaf: Value, rename: Renaming) -> str | None:
    if leaf.kind == "word":
        return rename(leaf.text)
    pattern = leaf.text[1:-1].strip().rpartition("/")[2]
    lost_all = fnmatch.filter(rename.old, pattern) and not fnmatch.filter(rename.new, pattern)
    return None if lost_all else _rescoped(leaf.text, rename.scope)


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


# A Model Zoo file names `conv55` because that is the head's number in the Zoo's export. Another size or
# export of the family has other numbers, but the same strides and channel counts.


def with_own_heads(
    script: Script, config: nms.NmsConfig | None, layers: Layers
) -> tuple[Script, nms.NmsConfig | None, list[str]]:
    """Rename the heads if the file's are not this model's, and only one output fits each. Add notes."""
    if not config or not any(map(nms.path_argument, script.find("nms_postprocess"))):
        return script, config, []
    names = _own_names(nms.settings_in(script, config), layers)
    if all(old == new for old, new in names.items()):
        return script, config, []
    decoders = [
        decoder | {key: _by_role(str(decoder[key]), names) for key in nms.LAYER_KEYS if decoder.get(key)}
        for decoder in config["bbox_decoders"]
    ]
    moved = ", ".join(f"{old} is {new}" for old, new in names.items() if old != new)
    notes = [f"The NMS file's head layers are not this model's. By stride and channel count, {moved}."]
    named = list(references(script, None))
    if not _is_corrected(named, decoders):
        edits = [(each.offset, each.offset + len(each.name), _by_role(each.name, names)) for each in named]
        script = syntax.apply(script, edits)
        others = dict.fromkeys(name for each in named if (name := bare(each.name)) not in names)
        if doubtful := [name for name in others if name in layers and "put_layer" not in name]:
            notes.append(
                f"The script's other names, such as {', '.join(doubtful[:_MOST_NAMED])}, are used as "
                "written. In this model they may be other layers than the script means."
            )
    return script, {**config, "bbox_decoders": decoders}, notes


def _own_names(settings: nms.NmsConfig, layers: Layers) -> dict[str, str]:
    """The output that each of the file's names stands for. It is empty if any of them is in doubt."""
    inputs = [layer.shape for layer in layers.values() if layer.type == "input_layer"]
    if len(inputs) != 1 or not (size := inputs[0]):
        return {}
    outputs = {
        layer.inputs[0]: layer.shape
        for layer in layers.values()
        if layer.type == "output_layer" and layer.inputs and layer.shape and len(layer.shape) == 3
    }
    names: dict[str, str] = {}
    for decoder in settings.get("bbox_decoders", []):
        if not isinstance(stride := decoder.get("stride"), int):
            return {}
        for key in filter(decoder.get, nms.LAYER_KEYS):
            fitting = [
                name
                for name, (*grid, channels) in outputs.items()
                if channels == _channels(settings, decoder, key)
                and all(abs(side - cells * stride) < stride for side, cells in zip(size, grid, strict=False))
            ]
            written = bare(str(decoder[key]))
            if len(fitting) != 1 or written in names or fitting[0] in names.values():
                return {}
            names[written] = fitting[0]
    return names


def _channels(settings: nms.NmsConfig, decoder: Mapping[str, Any], key: str) -> int | None:
    classes, bins, anchors = settings.get("classes"), settings.get("regression_length", 1), decoder.get("w")
    if not (isinstance(classes, int) and isinstance(bins, int)):
        return None
    return {
        "reg_layer": 4 * bins,
        "cls_layer": classes,
        "objectness_layer": 1,
        "combined_layer": 4 * bins + classes,
        "encoded_layer": len(anchors) * (5 + classes) if isinstance(anchors, list) else None,
    }[key]


def _is_corrected(named: list[LayerMention], decoders: list[dict[str, Any]]) -> bool:
    """Whether the user has already put this model's names into the script, and left only the file."""
    scores = {bare(decoder[key]) for decoder in decoders for key in _WITH_SCORES if decoder.get(key)}
    activated = (
        each for each in named if each.statement and each.statement.command == "change_output_activation"
    )
    return bool(scores) and scores == {bare(each.name) for each in activated}


def _by_role(written: str, names: Mapping[str, str]) -> str:
    scope, slash, name = written.rpartition("/")
    return scope + slash + names.get(name, name)
