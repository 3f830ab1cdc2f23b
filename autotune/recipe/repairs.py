"""The script changes that a repair can make. `name:layer` applies one to a layer."""

from __future__ import annotations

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


def apply_repair(script: Script, repair: str) -> Script:
    name, _, layer = repair.partition(":")
    if name == NO_TUNING:
        return editing.without(script, script.find(settings.TUNING))
    if name == NO_PLACEMENTS:
        return editing.without(script, placements(script))
    if name == FORCED_CONTEXTS:
        return editing.set_argument(script, "context_switch_param", "mode", "enabled")
    if name == NO_NOISE_ANALYSIS:
        return editing.set_argument(script, settings.CONFIG, "policy", "disabled", "checker_cfg")
    if name == SIXTEEN_BITS:
        return editing.append(script, f"quantization_param({layer}, precision_mode=a16_w16)")
    if name == POOL_REDUCTION:
        arguments = f"global_avgpool_reduction, layers={layer}, division_factors=[4, 4]"
        return editing.append(script, f"pre_quantization_optimization({arguments})")
    return _with_small_batch(script)


def _with_small_batch(script: Script) -> Script:
    if script.setting(settings.FLAVOR, "optimization_level") == "2" and not script.find(
        settings.TUNING, "finetune"
    ):
        script = editing.append(script, f"{settings.TUNING}(finetune, policy=enabled)")
    for method in ("finetune", "adaround"):
        if script.find(settings.TUNING, method):
            script = editing.set_argument(script, settings.TUNING, "batch_size", _SMALL_BATCH_SIZE, method)
    script = editing.set_argument(script, settings.CONFIG, "batch_size", _SMALL_BATCH_SIZE, "calibration")
    return editing.set_argument(script, settings.FLAVOR, "batch_size", _SMALL_BATCH_SIZE)
