"""Carrying layer names from one parse of a model to another.

The DFC numbers layers as it meets them, so `conv42` is another layer after another cut. The ONNX nodes that a
layer was made from stay the same.
"""

from __future__ import annotations

import fnmatch
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from autotune.alls import editing
from autotune.alls.commands import stage_of
from autotune.alls.syntax import Script, Statement, Value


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
            edits.append(editing.removal(script, statement))
            dropped.append(" ".join(script.source(statement).split()))
        else:
            edits += changes
    return editing.apply(script, edits), dropped


def _statement_edits(script: Script, statement: Statement, rename: Renaming) -> list[editing.Edit] | None:
    def source(value: Value) -> str:
        return script.text[value.start : value.end]

    def listing(value: Value, items: Iterable[str]) -> editing.Edit:
        return editing.replacement(script, value.start, value.end, f"[{', '.join(items)}]")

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
