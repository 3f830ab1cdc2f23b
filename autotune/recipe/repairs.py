"""The script changes that a repair can make. `name:layer` applies one to a layer."""

from __future__ import annotations

import re
from collections.abc import Callable

from autotune import values
from autotune.alls import editing, settings
from autotune.alls.commands import placements
from autotune.alls.syntax import Script

NO_TUNING = "no_tuning"
NO_PLACEMENTS = "no_placements"
FORCED_CONTEXTS = "forced_contexts"
SMALL_BATCH = "small_batch"
NO_NOISE_ANALYSIS = "no_noise_analysis"
SIXTEEN_BITS = "16_bits"
POOL_REDUCTION = "pool_reduction"

_SMALL_BATCH_SIZE = "2"


def layer_of(repair: str) -> str:
    return repair.partition(":")[2]


def with_layer(repair: str, layer: str | None) -> str:
    return f"{repair.partition(':')[0]}:{layer}" if layer else repair


def apply_repair(script: Script, repair: str) -> Script:
    return _EDITS[repair.partition(":")[0]](script, layer_of(repair))


def parse_repair(value: object) -> str:
    name, _, layer = str(value).strip().partition(":")
    name = values.one_of(name, tuple(_EDITS))
    if (name in (SIXTEEN_BITS, POOL_REDUCTION)) != bool(re.fullmatch(r"\w+", layer)):
        raise ValueError(f"'{value}' is not a repair. Only 16_bits and pool_reduction take `:LAYER`.")
    return with_layer(name, layer)


def _with_small_batch(script: Script) -> Script:
    if settings.level_in(script) == "2" and not script.find(settings.TUNING, "finetune"):
        script = editing.append(script, f"{settings.TUNING}(finetune, policy=enabled)")
    for method in ("finetune", "adaround"):
        if script.find(settings.TUNING, method):
            script = editing.set_argument(script, settings.TUNING, "batch_size", _SMALL_BATCH_SIZE, method)
    script = editing.set_argument(script, settings.CONFIG, "batch_size", _SMALL_BATCH_SIZE, "calibration")
    return editing.set_argument(script, settings.FLAVOR, "batch_size", _SMALL_BATCH_SIZE)


_EDITS: dict[str, Callable[[Script, str], Script]] = {
    NO_TUNING: lambda script, _: editing.without(script, script.find(settings.TUNING)),
    NO_PLACEMENTS: lambda script, _: editing.without(script, placements(script)),
    FORCED_CONTEXTS: lambda script, _: editing.set_argument(
        script, "context_switch_param", "mode", "enabled"
    ),
    SMALL_BATCH: lambda script, _: _with_small_batch(script),
    NO_NOISE_ANALYSIS: lambda script, _: editing.set_argument(
        script, settings.CONFIG, "policy", "disabled", "checker_cfg"
    ),
    SIXTEEN_BITS: lambda script, layer: editing.append(
        script, f"quantization_param({layer}, precision_mode=a16_w16)"
    ),
    POOL_REDUCTION: lambda script, layer: editing.append(
        script,
        f"pre_quantization_optimization(global_avgpool_reduction, layers={layer}, division_factors=[4, 4])",
    ),
}
