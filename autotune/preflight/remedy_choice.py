"""Which remedies a search may try. None may change what the user has set."""

from __future__ import annotations

from autotune.alls import settings
from autotune.alls.syntax import Script, parse
from autotune.config.schema import SearchFile
from autotune.preflight.default_space import IMAGES_OF_LEVEL, SpaceContext, SpaceLists
from autotune.recipe import knobs, repairs
from autotune.recipe.remedies import can_apply, has_attention
from autotune.study.remedy import LAYERS_4BIT, LAYERS_16BIT, LAYERS_CLIPPED, LEVELS


def allowed_remedies(search: SearchFile, script: Script, space: SpaceLists, known: SpaceContext) -> list[str]:
    if search.remedies == "off":
        return []
    # The user's own choices may set the same things as the script.
    extra = [lines for knob, choices in space.items() if knob.startswith(knobs.EXTRA) for lines in choices]
    script = parse("\n".join([script.text, *extra]))
    tunes = known.compiler.makes_hef and not search.space.optimization_level
    tunes = tunes and settings.level_in(script) is None and not settings.is_tuned(script)
    applies = {
        repairs.WIDE_OUTPUTS: True,
        repairs.MORE_CALIBRATION: True,
        repairs.TRANSFORMER_LINES: known.compiler.makes_hef and known.cut and has_attention(known.cut.graph),
        repairs.LONGER_TUNING: tunes,
    }
    allowed = [name for name, does in applies.items() if does and can_apply(script, name, known.images)]
    allowed += [name for name, level in LEVELS.items() if tunes and known.images >= IMAGES_OF_LEVEL[level]]
    if known.cut:  # only an ONNX model's layers can be ranked
        allowed += [
            LAYERS_16BIT,
            LAYERS_CLIPPED,
            *[LAYERS_4BIT] * (settings.compression_in(script) in (None, "0")),
        ]
    return allowed
