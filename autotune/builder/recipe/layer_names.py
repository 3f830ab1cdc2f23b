"""Keeping a recipe's lines on the same ONNX nodes when the layers are numbered or sized anew."""

import copy
import math

from autotune.builder.recipe.recipe import Recipe
from autotune.builder.recipe.repairs import layer_of, with_layer
from autotune.errors import AutotuneError
from autotune.hailo.alls import nms, syntax
from autotune.hailo.alls.commands import placements
from autotune.hailo.alls.layer_names import Layers, Renaming, last_layers, names_in, retarget, with_own_heads
from autotune.hailo.alls.syntax import parse

_TIED_TO_END_NODES = ("nms_postprocess", "change_output_activation", "logits_layer")


def in_layers(recipe: Recipe, layers: Layers, written_for: Layers | None) -> tuple[Recipe, list[str]]:
    """The recipe in the names of `layers`, with the nodes of each name, and notes on dropped lines.

    For a recipe that has no `layers` yet, `written_for` is the parse that its names come from.
    """
    notes: list[str] = []
    if recipe.layers is None:
        script, config, notes = with_own_heads(parse(recipe.script), recipe.nms_config, written_for or layers)
        recipe = recipe.model_copy(update={"script": script.text, "nms_config": config})
    if recipe.layers is not None:
        recipe, notes = _follow(recipe, layers)
    elif written_for is not None:
        rename = Renaming(written_for, layers, recipe.net_name)
        recipe, dropped = _renamed(recipe, rename)
        notes += [f"Dropped `{line}`: these end nodes leave its layer out." for line in dropped]
        if _end_nodes(written_for) != _end_nodes(layers):
            script = parse(recipe.script)
            tied = [line for command in _TIED_TO_END_NODES for line in script.find(command)]
            tied = [line for line in tied if line.feature.rpartition("/")[2] not in last_layers(layers)]
            notes += [f"Dropped {line.command}: it needs the end nodes it was written for." for line in tied]
            recipe = recipe.model_copy(update={"script": syntax.without(script, tied).text})
    named = {name for name in _named_layers(recipe) if name in layers}
    named |= {last for name in named if layers[name].type == "output_layer" for last in layers[name].inputs}
    pinned = {name: layer for name, layer in layers.items() if name in named}
    return recipe.model_copy(update={"layers": pinned, "script_end_nodes": None}), notes


def _follow(recipe: Recipe, layers: Layers) -> tuple[Recipe, list[str]]:
    """Carry the names of a recipe that has `layers` to another model's parse."""
    pinned = recipe.layers or {}
    rename = Renaming(pinned, layers, recipe.net_name)
    names = {name: rename(name) for name in pinned}
    if lost := [
        f"{', '.join(pinned[old].nodes or pinned[old].inputs)} ({old})" for old in names if not names[old]
    ]:
        raise AutotuneError(
            f"The recipe names nodes that this model lacks: {'; '.join(lost[:10])}. "
            "Export the model in the same way as before, or correct `layers` in the recipe."
        )
    moved = [f"{old} is now {new}" for old, new in names.items() if old != new]
    if not moved:
        return recipe, []
    script = parse(recipe.script)
    notes = [f"The layers have other numbers in this model: {', '.join(moved[:10])}."]
    notes += ["Dropped the placement lines, which fit only the old graph."] if placements(script) else []
    update = {
        "script": syntax.without(script, placements(script)).text,
        "repairs": [with_layer(repair, names.get(layer_of(repair))) for repair in recipe.repairs],
    }
    return _renamed(recipe.model_copy(update=update), rename)[0], notes


def _named_layers(recipe: Recipe) -> set[str]:
    """Every word of the recipe that may name a layer, without the network's name."""
    words = [*names_in(parse(recipe.script).statements), *nms.layer_names(recipe.nms_config or {})]
    return {word.rpartition("/")[2] for word in (*words, *map(layer_of, recipe.repairs))}


def _renamed(recipe: Recipe, rename: Renaming) -> tuple[Recipe, list[str]]:
    (script, dropped), config = retarget(parse(recipe.script), rename), copy.deepcopy(recipe.nms_config)
    for decoder in (config or {}).get("bbox_decoders", []):
        decoder.update({key: rename(str(decoder[key])) for key in nms.LAYER_KEYS if decoder.get(key)})
    return recipe.model_copy(update={"script": script.text, "nms_config": config}), dropped


def _end_nodes(layers: Layers) -> set[str]:
    return {node for name in last_layers(layers) for node in layers[name].nodes}


def with_fitting_factors(recipe: Recipe, layers: Layers) -> tuple[Recipe, list[str]]:
    """Lower each division factor until it divides its pool's input, and return notes on the changes."""
    script, edits, notes = parse(recipe.script), [], []
    for line in script.find("pre_quantization_optimization", "global_avgpool_reduction"):
        named, factors = line.get("layers"), line.get("division_factors")
        names = [leaf.text.rpartition("/")[2] for leaf in named.leaves()] if named else []
        shapes = [shape for name in names if name in layers and (shape := layers[name].shape)]
        if not factors or not shapes:
            continue
        for factor, sides in zip(factors.items, zip(*shapes, strict=False), strict=False):
            common, asked = math.gcd(*sides), int(factor.text[:9]) if factor.text.isdigit() else 0
            if asked and common % asked:
                fitting = max(each for each in range(1, min(asked, common) + 1) if common % each == 0)
                edits.append((factor.start, factor.end, str(fitting)))
                notes.append(f"At this resolution, {names[0]} is divided by {fitting} and not by {asked}.")
    return recipe.model_copy(update={"script": syntax.apply(script, edits).text}), notes
