"""How a recipe and its script quantize a model, as far as they say so without a parse."""

import re
from collections.abc import Iterator

from autotune.builder.recipe.recipe import Recipe
from autotune.builder.recipe.repairs import WIDE_OUTPUTS
from autotune.hailo.alls import settings
from autotune.hailo.alls.syntax import Script, Statement, Value
from autotune.model.quantization.precision import PERCENTILES, Precision

_BEFORE = "pre_quantization_optimization"
_TYPE_GLOB = re.compile(r"[a-z_]*\*")


def precision_of(recipe: Recipe, script: Script) -> tuple[Precision, list[str]]:
    """Read the precision, with a note on the script lines that cannot be followed."""
    named = {"a16_w16": [*recipe.layers_16bit], "a8_w4": [*recipe.layers_4bit], "a8_w8": []}
    clipped, outputs = [*recipe.layers_clipped], set(recipe.end_nodes * (WIDE_OUTPUTS in recipe.repairs))
    ends = {f"output_layer{number}": node for number, node in enumerate(recipe.end_nodes, 1)}
    skipped = []
    if script.setting(settings.CONFIG, "output_16bit", "globals") == "enabled":
        outputs.update(recipe.end_nodes)
    for line in script.find("quantization_param"):
        mode = line.word("precision_mode")
        for name in _names(line.positional[0]) if mode and line.positional else ():
            is_glob = name.startswith("{")
            if mode not in named or not (is_glob or name in ends):
                skipped.append(name)
                continue
            chosen = {node for end, node in ends.items() if name == end or _covers(name, end)}
            outputs = outputs | chosen if mode == "a16_w16" else outputs - chosen
            if is_glob:
                for names in named.values():  # the later line wins
                    names[:] = [old for old in names if not (old[0] == "{" and _covers(name, old[1:]))]
                named[mode].append(name)
    for line in script.find(_BEFORE, "activation_clipping"):
        for name in _names(line.get("layers")):
            (clipped if name.startswith("{") and _clips_as_usual(line) else skipped).append(name)
    level = settings.number(settings.level_in(script)) or 0
    equalization = script.setting(_BEFORE, "policy", "equalization")
    correction = script.setting(settings.TUNING, "policy", "bias_correction")
    precision = Precision(
        layers_16bit=tuple(sorted(set(named["a16_w16"]))),
        layers_4bit=tuple(sorted(set(named["a8_w4"]))),
        share_4bit=0 if recipe.layers_4bit else int(settings.compression_in(script) or 0) / 5,
        layers_clipped=tuple(sorted(set(clipped))),
        outputs_16bit=tuple(sorted(outputs)),
        equalize=equalization != "disabled" and (level >= 0 or equalization == "enabled"),
        correct_bias=correction != "disabled" and (level >= 1 or correction == "enabled"),
    )
    ignored = ", ".join(list(dict.fromkeys(skipped))[:5])
    note = (
        f"A preview ignores the script's precision or clipping of {ignored}. "
        "It follows only output layers and whole types such as {conv*}, in the usual modes."
    )
    return precision, [note] if skipped else []


def _covers(glob: str, name: str) -> bool:
    return glob.startswith("{") and name.startswith(glob[1:-2])


def _names(value: Value | None) -> Iterator[str]:
    """Yield the names without their scope. Only a glob for a whole type keeps its braces."""
    for leaf in value.leaves() if value else ():
        for part in leaf.text.strip("{}").split(","):
            name = part.strip().rpartition("/")[2]
            yield f"{{{name}}}" if _TYPE_GLOB.fullmatch(name) else name


def _clips_as_usual(line: Statement) -> bool:
    limits = line.get("clipping_values")
    numbers = tuple(settings.number(leaf.text) for leaf in limits.leaves()) if limits else ()
    return line.word("mode") == "percentile" and numbers == PERCENTILES
