"""An estimate of the disk space that a search needs."""

from __future__ import annotations

import math
import shutil
from collections.abc import Iterator
from pathlib import Path

from autotune.alls import settings as script_settings
from autotune.alls.syntax import parse
from autotune.compilers.registry import COMPILERS
from autotune.findings import Finding
from autotune.preflight.resolve import Resolved
from autotune.recipe import knobs
from autotune.study.recipes import bias_correction_samples
from autotune.study.state import RunSettings

_USUAL_TRIALS = 45
_HAR_PER_MODEL = 6  # a quantized HAR holds the weights in several forms
_CACHE_PER_VALUE = 74  # bytes of bias correction's cache for each input value; the larger of two reports


def disk_findings(resolved: Resolved, settings: RunSettings, inputs: Path) -> Iterator[Finding]:
    """`inputs` holds the study's copies, on the disk that the study will be on."""
    copies = sum(file.stat().st_size for file in inputs.iterdir())
    more = _bytes_of_stages(resolved, settings, (inputs / resolved.spec.model.name).stat().st_size)
    free, size = (
        shutil.disk_usage(inputs).free,
        f"Disk: this search needs about {max(0.1, (copies + more) / 2**30):.1f} GB",
    )
    if more > free:
        fix = "Free some space, put --study on another disk, or lower limits.disk."
        yield Finding("warning", f"{size}, and only {(copies + free) / 2**30:.1f} GB are free. {fix}")
    else:
        yield Finding("ok", f"{size}, and {(copies + free) / 2**30:.0f} GB are free.")


def _bytes_of_stages(resolved: Resolved, settings: RunSettings, model: int) -> float:
    spec = resolved.spec
    shares = [spec.pixel_share(resolution) for resolution in spec.labels[knobs.RESOLUTION]]
    if not COMPILERS[spec.compiler].makes_hef:
        return model * len(shares)
    levels, trials = (
        spec.labels[knobs.OPTIMIZATION_LEVEL],
        min(settings.budget.trials or _USUAL_TRIALS, spec.space_size),
    )
    used = {
        script_settings.images_used(script_settings.with_level(parse(spec.script), level)) for level in levels
    }
    counts = {min(spec.calibration_count, max(count, 256)) for count in used}
    values = sum(math.prod(each.shape) for each in spec.inputs)
    sample = values * (1 if spec.inputs[0].normalized_on_chip else 4)
    kept = (
        sum(shares) * (model + sample * (sum(counts) + spec.held_out_count)) + trials * model * _HAR_PER_MODEL
    )
    # A running trial's files cannot be evicted. It optimizes first, and then emulates in float and quantized.
    passing = max(
        bias_correction_samples(spec) * values * _CACHE_PER_VALUE * ("1" in levels),
        8 * resolved.output_values * spec.held_out_count,
    )
    running = max(shares) * (sample * (max(counts) + spec.held_out_count) + passing)
    return min(kept, settings.limits.disk) + running * (settings.jobs or 1) + trials * model
