"""The script changes that a repair can make. `name:layer` applies one to a layer.

A line that the compiler proposed is its own name, with LAYER in place of its layer.
"""

import math
import re
from collections.abc import Callable, Iterable
from urllib.parse import quote, unquote

from autotune import values
from autotune.hailo.alls import settings, syntax
from autotune.hailo.alls.commands import placements
from autotune.hailo.alls.layer_names import Layers, bare, last_layers, references
from autotune.hailo.alls.proposals import usable
from autotune.hailo.alls.syntax import Script, parse

NO_TUNING = "no_tuning"
NO_PLACEMENTS = "no_placements"
FORCED_CONTEXTS = "forced_contexts"
ONE_CONTEXT = "one_context"  # or a failure within seconds, which names what is lacking
SMALL_BATCH = "small_batch"
NO_NOISE_ANALYSIS = "no_noise_analysis"
SIXTEEN_BITS = "16_bits"
POOL_REDUCTION = "pool_reduction"
PROPOSED_LINES = "proposed_lines"  # only a trial's reason
ON_HOST = "on_host"  # splits the model around an ONNX node, and changes no script
WIDE_OUTPUTS = "16_bit_outputs"
MORE_CALIBRATION = "more_calibration"
LONGER_TUNING = "longer_tuning"
TRANSFORMER_LINES = "transformer_lines"
DECONV_AS_CONV = "deconv_as_conv"  # changes the graph in the prepare stage, and not the script
REMEDIES = (WIDE_OUTPUTS, MORE_CALIBRATION, LONGER_TUNING, TRANSFORMER_LINES)  # remedies.py writes these

_SMALL_BATCH_SIZE = "2"


def layer_of(repair: str) -> str:
    return repair.partition(":")[2]


def with_layer(repair: str, layer: str | None) -> str:
    return f"{repair.partition(':')[0]}:{layer}" if layer else repair


def on_host(node: str) -> str:
    """A node's name may hold the `+` that joins a trial's repairs."""
    return with_layer(ON_HOST, quote(node))


def host_nodes(repairs: Iterable[str]) -> list[str]:
    return [unquote(layer_of(repair)) for repair in repairs if repair.partition(":")[0] == ON_HOST]


def of_line(line: str) -> str | None:
    """The repair that adds a line. A repair follows only one layer to another parse."""
    script = parse(line.replace("e+", "e"))
    named = list(references(script, None))
    if len(named) > 1 or "+" in script.text:
        return None
    edits = [(each.offset, each.offset + len(each.name), "LAYER") for each in named]
    return with_layer(syntax.apply(script, edits).text, bare(named[0].name) if named else None)


def line_of(repair: str) -> str | None:
    name, _, layer = repair.partition(":")
    return usable(name.replace("LAYER", layer))


def apply_repair(script: Script, repair: str, layers: Layers) -> Script:
    if line := line_of(repair):
        return syntax.append(script, line)
    name, _, layer = repair.partition(":")
    return _LAYER_EDITS[name](script, layer, layers) if layer else _EDITS[name](script)


def parse_repair(value: object) -> str:
    if line_of(str(value)):
        return str(value)
    name, _, layer = str(value).strip().partition(":")
    name = values.one_of(name, (*_EDITS, *_LAYER_EDITS, *REMEDIES))
    if (name in _LAYER_EDITS) != bool(re.fullmatch(r"\w+", layer)):
        raise ValueError(f"'{value}' is not a repair. Only 16_bits and pool_reduction take `:LAYER`.")
    return with_layer(name, layer)


def _with_small_batch(script: Script) -> Script:
    if settings.level_in(script) == "2" and not script.find(settings.TUNING, "finetune"):
        script = syntax.append(script, f"{settings.TUNING}(finetune, policy=enabled)")
    for method in ("finetune", "adaround"):
        if script.find(settings.TUNING, method):
            script = syntax.set_argument(script, settings.TUNING, "batch_size", _SMALL_BATCH_SIZE, method)
    script = syntax.set_argument(script, settings.CONFIG, "batch_size", _SMALL_BATCH_SIZE, "calibration")
    return syntax.set_argument(script, settings.FLAVOR, "batch_size", _SMALL_BATCH_SIZE)


def _with_16_bits(script: Script, layer: str, layers: Layers) -> Script:
    heads = last_layers(layers)
    # HailoRT refuses NMS over heads of mixed widths.
    named = (
        f"[{', '.join(heads)}]" if settings.has_nms(script) and layer in heads and len(heads) > 1 else layer
    )
    return syntax.append(script, f"quantization_param({named}, precision_mode=a16_w16)")


def _with_pool_in_steps(script: Script, layer: str, layers: Layers) -> Script:
    """The factors must tile the pool exactly, so each is the side's divisor that is nearest to 4."""
    sides = ((layers[layer].shape if layer in layers else None) or [4, 4])[:2]
    divisors = ([n for n in range(1, side + 1) if side % n == 0] for side in sides)
    factors = [min(each, key=lambda n: abs(math.log(n / 4))) for each in divisors]
    arguments = f"global_avgpool_reduction, layers={layer}, division_factors={factors}"
    return syntax.append(script, f"pre_quantization_optimization({arguments})")


_LAYER_EDITS = {SIXTEEN_BITS: _with_16_bits, POOL_REDUCTION: _with_pool_in_steps}
_EDITS: dict[str, Callable[[Script], Script]] = {
    DECONV_AS_CONV: lambda script: script,
    NO_TUNING: lambda script: syntax.without(script, script.find(settings.TUNING)),
    NO_PLACEMENTS: lambda script: syntax.without(script, placements(script)),
    FORCED_CONTEXTS: lambda script: syntax.set_argument(script, "context_switch_param", "mode", "enabled"),
    ONE_CONTEXT: lambda script: syntax.set_argument(script, "context_switch_param", "mode", "disabled"),
    SMALL_BATCH: _with_small_batch,
    NO_NOISE_ANALYSIS: lambda script: syntax.set_argument(
        script, settings.CONFIG, "policy", "disabled", "checker_cfg"
    ),
}
