"""The script lines that win accuracy back. None of them overrides what the script already sets."""

import fnmatch
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from autotune.builder.recipe.recipe import Recipe
from autotune.builder.recipe.repairs import LONGER_TUNING, MORE_CALIBRATION, TRANSFORMER_LINES, WIDE_OUTPUTS
from autotune.hailo.alls import settings, syntax
from autotune.hailo.alls.layer_names import Layers, last_layers
from autotune.hailo.alls.syntax import Script, Statement, Value
from autotune.model.cuts import LAYOUT_OPS
from autotune.model.graph import Graph
from autotune.model.quantization.layers import EVERY_LAYER, is_glob

USUAL_CALIBSET, _LARGE_CALIBSET = 256, 1024
_TUNING_BATCH, _MOST_TUNING_IMAGES = 8, 4000
_PRE = "pre_quantization_optimization"
_16_BITS = "quantization_param({}, precision_mode=a16_w16)"
_4_BITS = "quantization_param({}, precision_mode=a8_w4)"
_CLIPPING = _PRE + "(activation_clipping, layers={}, mode=percentile, clipping_values=[0.01, 99.99])"
# The Model Zoo gives these precisions to no other types, and 16 bits on a softmax have crashed the compiler.
_TYPES_16BIT, _TYPES_4BIT = ("conv", "dw", "ew_add"), ("conv",)
_PORTS = ("input_layer", "output_layer")
# The command, its feature, its arguments, and the layers that the model must have.
_FOR_TRANSFORMERS = (
    (_PRE, "ew_add_fusing", "policy=disabled", "ew_add*"),
    (_PRE, "matmul_correction", "layers={matmul*}, correction_type=zp_comp_block", "matmul*"),
    (settings.CONFIG, "negative_exponent", "layers={*}, rank=0", "matmul*"),
    (
        _PRE,
        "layer_norm_decomposition",
        "equalization=disabled, bit_decomposition_mode=uniform_precision",
        "layer_normalization*",
    ),
)
_WHY_WIDE_OUTPUTS = "16-bit outputs, which keep small differences between values"
NEEDS_PARSE = "Layer names are not known yet. `autotune build` writes this line from recipe.yaml:"
DEFAULT_WIDE_OUTPUTS = (
    "# 16-bit outputs, as in the Model Zoo's scripts for a one-to-one head\n"
    f"{_16_BITS.format('{output_layer*}')}\n"
)


def can_apply(script: Script, repair: str, calibration_count: int) -> bool:
    """Return whether the remedy can change a build. `script` is a recipe's own, before any remedy."""
    if repair == MORE_CALIBRATION:
        is_open = script.setting(settings.CONFIG, "calibset_size", "calibration") is None
        return is_open and calibration_count > USUAL_CALIBSET
    if repair == LONGER_TUNING:
        adaround = script.setting(settings.TUNING, "policy", "adaround") == "enabled"
        is_open = not (adaround or script.find(settings.TUNING, "finetune"))
        return is_open and calibration_count >= _TUNING_BATCH
    if repair == TRANSFORMER_LINES:
        return not all(script.find(command, feature) for command, feature, *_ in _FOR_TRANSFORMERS)
    return repair == WIDE_OUTPUTS and _precision(script, "output_layer1") is None


def has_attention(graph: Graph) -> bool:
    """Return whether a softmax weighs another computed tensor in a matrix product."""
    for node in graph.nodes:
        if node.op_type in ("Attention", "MultiHeadAttention"):
            return True
        if node.op_type in ("MatMul", "Einsum") and graph.constants.keys().isdisjoint(node.input):
            for source in map(graph.producers.get, node.input):
                while source is not None and source.op_type in (*LAYOUT_OPS, "Cast", "Dropout"):
                    source = graph.producers.get(source.input[0])
                if source is not None and source.op_type == "Softmax":
                    return True
    return False


def with_remedies(
    script: Script, own: Script, recipe: Recipe, calibration_count: int, layers: Layers | None
) -> tuple[Script, list[str]]:
    """Add the recipe's remedies to `script`, and return notes on those that are left out.

    `own` is the recipe's own script. Without `layers`, a line that needs their names is a comment.
    """
    writer = _Writer(script, layers)
    steps: dict[str, Callable[[], None]] = {
        MORE_CALIBRATION: lambda: writer.calibrate(calibration_count),
        LONGER_TUNING: lambda: writer.tune(calibration_count),
        TRANSFORMER_LINES: writer.suit_transformer,
    }
    for repair in (repair for repair in steps if repair in recipe.repairs):
        if can_apply(own, repair, calibration_count):
            steps[repair]()
        else:
            writer.notes.append(f"Left out {repair}: the script sets this, or there is too little data.")
    if WIDE_OUTPUTS in recipe.repairs:
        writer.widen_outputs(recipe.end_nodes)
    writer.widen(recipe.layers_16bit)
    writer.narrow(recipe.layers_4bit)
    writer.clip(recipe.layers_clipped)
    return writer.script, writer.notes


@dataclass
class _Writer:
    script: Script
    layers: Layers | None
    notes: list[str] = field(default_factory=list)

    def calibrate(self, images: int) -> None:
        count = str(min(images, _LARGE_CALIBSET))
        script = syntax.set_argument(self.script, settings.CONFIG, "calibset_size", count, "calibration")
        at = next(s.start for s in script.find(settings.CONFIG, "calibration") if s.get("calibset_size"))
        newline = "\r\n" if "\r\n" in script.text else "\n"
        self.script = syntax.apply(script, [(at, at, f"# More images, for better value ranges{newline}")])

    def tune(self, images: int) -> None:
        """Replace the line that the small_batch repair may have added, and keep its batch size."""
        batch = self.script.setting(settings.FLAVOR, "batch_size")
        self.script = syntax.without(self.script, self.script.find(settings.TUNING, "finetune"))
        arguments = f"learning_rate=0.0001, epochs=8, dataset_size={min(images, _MOST_TUNING_IMAGES)}"
        arguments += f", batch_size={batch}" if batch else ""
        why = "Longer fine-tuning, as in the Model Zoo, to win accuracy back"
        self._add(why, [], f"{settings.TUNING}(finetune, policy=enabled, {arguments})")

    def suit_transformer(self) -> None:
        for command, feature, arguments, needed in _FOR_TRANSFORMERS:
            is_needed = self.layers is None or fnmatch.filter(self.layers, needed)
            if is_needed and not self.script.find(command, feature):
                line = f"{command}({feature}, {arguments})"
                self._add("As in the Model Zoo's transformers", [], line, known=self.layers is not None)

    def widen_outputs(self, end_nodes: Sequence[str]) -> None:
        layers, has_nms = self.layers or {}, settings.has_nms(self.script)
        if has_nms and self.layers is None:
            self._add_for(_WHY_WIDE_OUTPUTS, end_nodes, _16_BITS, [])
        elif has_nms:  # NMS takes the place of the output layers, so the heads are named
            self._widen_heads(_WHY_WIDE_OUTPUTS)
        else:
            outputs = [name for name, layer in layers.items() if layer.type == "output_layer"]
            outputs = outputs or [f"output_layer{number}" for number in range(1, len(end_nodes) + 1)]
            free = [name for name in outputs if self._is_free_output(name)]
            if kept := [name for name in outputs if name not in free]:
                self._note("16 bits", kept, "the script already sets the precision")
            if free:
                self._add(_WHY_WIDE_OUTPUTS, end_nodes, _16_BITS.format(_listed(free)))

    def widen(self, nodes: Sequence[str]) -> None:
        chosen = self._find(nodes, "16 bits", _TYPES_16BIT)
        chosen = self._unless(chosen, "16 bits", [name for name in chosen if _precision(self.script, name)])
        layers = self.layers or {}
        heads = last_layers(layers) if settings.has_nms(self.script) else []
        # A layer in 16 bits also widens the head that it feeds.
        near = {*heads, *(name for head in heads for name in layers[head].inputs)}.intersection(chosen)
        why = "16 bits, since 8 bits lose too much accuracy here"
        if near and not self._can_widen_heads():
            chosen = self._unless(chosen, "16 bits", near, "NMS needs 16 bits in all heads or in none")
        self._add_for(why, nodes if self.layers is None else _nodes(chosen), _16_BITS, chosen)
        if near.intersection(chosen):
            self._widen_heads("16 bits for the other heads, since NMS needs them in all heads or in none")

    def narrow(self, nodes: Sequence[str]) -> None:
        if nodes:
            self.script = settings.with_compression(self.script, "0")
        chosen = self._find(nodes, "4 bits", _TYPES_4BIT)
        chosen = self._unless(chosen, "4 bits", [name for name in chosen if self._width(name)])
        why = "4-bit weights where they cost the least accuracy, in place of the DFC's own choice"
        self._add_for(why, nodes if self.layers is None else _nodes(chosen), _4_BITS, chosen)

    def clip(self, nodes: Sequence[str]) -> None:
        why = "Clipping, since rare large values make the 8-bit steps too coarse here"
        if EVERY_LAYER in nodes and not (
            self.script.find(_PRE, "activation_clipping") or _forced(self.script)
        ):
            self._add(why, [], _CLIPPING.format(EVERY_LAYER))
            return
        chosen = self._find(nodes, "clipping", None)
        chosen = self._unless(chosen, "clipping", [name for name in chosen if _is_clipped(self.script, name)])
        self._add_for(why, nodes if self.layers is None else _nodes(chosen), _CLIPPING, chosen)

    def _width(self, name: str) -> str | None:
        """Return the precision that the script gives the layer, or else the output that it feeds."""
        layers = (self.layers or {}).items()
        outputs = (other for other, layer in layers if layer.type == "output_layer" and name in layer.inputs)
        return next(filter(None, (_precision(self.script, each) for each in (name, *outputs))), None)

    def _is_free_output(self, name: str) -> bool:
        feeders = self.layers[name].inputs if self.layers and name in self.layers else []
        modes = [_precision(self.script, feeder) for feeder in feeders]
        return not _precision(self.script, name) and all(mode is None or _is_wide(mode) for mode in modes)

    def _can_widen_heads(self) -> bool:
        layers = self.layers or {}
        return all(
            _is_wide(mode) if (mode := self._width(head)) else layers[head].type in _TYPES_16BIT
            for head in last_layers(layers)
        )

    def _widen_heads(self, why: str) -> None:
        """HailoRT refuses NMS over heads of mixed widths."""
        layers = self.layers or {}
        if not self._can_widen_heads():
            self.notes.append("Left out 16-bit outputs: NMS needs 16 bits in all heads or in none.")
        elif heads := [head for head in dict.fromkeys(last_layers(layers)) if not self._width(head)]:
            nodes = [node for head in heads for node in layers[head].nodes[:1]]
            self._add(why, nodes, _16_BITS.format(_listed(heads)))

    def _find(self, nodes: Sequence[str], what: str, types: Sequence[str] | None) -> dict[str, list[str]]:
        """Return the layers that hold these nodes, in the parse's order, and each one's nodes."""
        if self.layers is None:
            return {}
        inner = {name: layer for name, layer in self.layers.items() if layer.type not in _PORTS}
        held = {
            name: own
            for name, layer in inner.items()
            if (
                own := [
                    n
                    for n in nodes
                    if n in layer.nodes or (is_glob(n) and fnmatch.fnmatchcase(name, n[1:-1]))
                ]
            )
        }
        chosen = {name: own for name, own in held.items() if types is None or inner[name].type in types}
        self._note(
            what,
            [n for n in nodes if n not in _nodes(held) and not is_glob(n)],
            "no layer on the chip holds the node",
        )
        unsuited = [node for node in _nodes(held) if node not in _nodes(chosen)]
        self._note(what, unsuited, f"this is known to work only for the layer types {', '.join(types or ())}")
        return chosen

    def _unless(
        self,
        chosen: dict[str, list[str]],
        what: str,
        names: Iterable[str],
        why: str = "the script already sets this for the layer",
    ) -> dict[str, list[str]]:
        dropped = set(names)
        self._note(what, _nodes({name: own for name, own in chosen.items() if name in dropped}), why)
        return {name: own for name, own in chosen.items() if name not in dropped}

    def _note(self, what: str, nodes: Sequence[str], why: str) -> None:
        if nodes:
            self.notes.append(f"Left out {what} for {_quoted(nodes)}: {why}.")

    def _add_for(self, why: str, nodes: Sequence[str], line: str, names: Iterable[str]) -> None:
        if nodes:
            known = self.layers is not None
            self._add(why, nodes, line.format(_listed(names) if known else "LAYERS"), known=known)

    def _add(self, why: str, nodes: Sequence[str], line: str, *, known: bool = True) -> None:
        comment = f"# {why}: {_quoted(nodes)}" if nodes else f"# {why}"
        lines = [comment, line] if known else [comment, f"# {NEEDS_PARSE}", f"# {line}"]
        self.script = syntax.append(self.script, "\n".join(lines))


def _nodes(chosen: dict[str, list[str]]) -> list[str]:
    return list(dict.fromkeys(node for nodes in chosen.values() for node in nodes))


def _listed(names: Iterable[str]) -> str:
    return f"[{', '.join(names)}]"


def _quoted(nodes: Sequence[str]) -> str:
    """A node's name may hold a line break, which would end a comment."""
    return ", ".join(map(json.dumps, nodes))


def _selects(selector: Value | None, layer: str) -> bool:
    """Return whether a name, a list or a glob takes in the layer. No selector means every layer."""
    if selector is None:
        return True
    patterns = (part for leaf in selector.leaves() for part in leaf.text.strip("{}").split(","))
    return any(fnmatch.fnmatchcase(layer, pattern.strip().rpartition("/")[2]) for pattern in patterns)


def _precision(script: Script, layer: str) -> str | None:
    """Return the precision mode that the script gives a layer. A later line narrows an earlier one."""
    for line in reversed(script.find("quantization_param")):
        if line.get("precision_mode") and _selects(next(iter(line.positional), None), layer):
            return line.word("precision_mode")
    if settings.number(script.setting(settings.CONFIG, "auto_16bit_weights_ratio")) == 1:
        return "a16_w16"
    stated = script.setting(settings.CONFIG, "output_16bit") if layer.startswith("output_layer") else None
    return stated and ("a8_w8" if stated.lower() in ("disabled", "false") else "a16_w16")


def _is_wide(mode: str | None) -> bool:
    """A mode's third part is the width of its output. Without one, the first part is."""
    return mode is not None and [*mode.split("_"), mode[:3]][:3][-1] == "a16"


def _is_clipped(script: Script, layer: str) -> bool:
    selectors = [line.get("layers") for line in script.find(_PRE, "activation_clipping")]
    selectors += [next(iter(line.positional), None) for line in _forced(script)]
    return any(_selects(selector, layer) for selector in selectors)


def _forced(script: Script) -> list[Statement]:
    return [line for line in script.find("quantization_param") if line.get("force_range_out")]
