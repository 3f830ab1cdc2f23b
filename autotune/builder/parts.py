"""A recipe's parts: the whole model, or the pieces of a split one, each with a recipe of its own."""

import re
from collections.abc import Sequence

from autotune.builder.context import BuildContext, ChipPart
from autotune.builder.inputs import Extracted, Extraction, ExtractParts
from autotune.builder.recipe.recipe import Recipe
from autotune.builder.recipe.remedies import USUAL_CALIBSET
from autotune.builder.stages.stage import Failure, StageFailed
from autotune.hailo.alls import settings, syntax
from autotune.hailo.alls.commands import placements
from autotune.hailo.alls.layer_names import names_in
from autotune.hailo.alls.syntax import Script, parse
from autotune.runtime.inputs import normalization_lines

FRAME_FPS = (
    "FPS is for a whole frame: every run of every HEF, plus {:.2f} ms for the host steps. Those were timed "
    "on the machine that built the HEFs, not on the device. Switching between HEFs is not counted."
)
# These change what the whole model takes or gives.
_FOR_WHOLE_MODEL = (
    *("input_conversion", "resize", "transpose"),
    *("nms_postprocess", "change_output_activation", "logits_layer"),
)
_ONE_LAYER = re.compile(r".*/.*|[a-z_]+\d+")


def chip_parts(context: BuildContext, recipe: Recipe) -> tuple[list[ChipPart], Extraction]:
    if not recipe.is_split:
        return [ChipPart(recipe=recipe, inputs=context.spec.chip_inputs)], Extraction()
    request = ExtractParts(
        inputs=context.spec.inputs_at(recipe.resolution), parts=recipe.parts, on_host=recipe.on_host
    )
    done = context.on_host(request, Extraction, context.model(recipe.resolution, recipe.repairs))
    extraction, parts = done.reply, []
    if not extraction.parts:
        summary = f"No split around {recipe.on_host[-1]} leaves enough work for the chip."
        raise StageFailed(Failure(stage="parse", kind="parse_unsupported_op", summary=summary))
    for number, part in enumerate(extraction.parts, 1):
        script, notes = _own_lines(context, recipe, part)
        extraction.notes += notes
        own = Recipe(
            arch=recipe.arch,
            net_name=f"{recipe.net_name}_{number}",
            resolution=recipe.resolution,
            start_nodes=[],
            end_nodes=list(dict.fromkeys(part.outputs.values())),
            settings=recipe.settings,
            script=script.text,
            repairs=recipe.repairs,
            layers_16bit=[node for node in recipe.layers_16bit if node in part.nodes],
            layers_4bit=[node for node in recipe.layers_4bit if node in part.nodes],
            layers_clipped=[node for node in recipe.layers_clipped if node in part.nodes],
        )
        parts.append(
            ChipPart(
                recipe=own,
                inputs=part.inputs,
                number=number,
                repeats=part.repeats,
                parameters=part.parameters,
                file=done.files[f"part.{number}.onnx"],
            )
        )
    extraction.notes.append(FRAME_FPS.format(1000 * extraction.host_seconds))
    return parts, extraction


def share_4bit(parts: Sequence[ChipPart], shares: Sequence[float | None]) -> float | None:
    known = [share * part.parameters for share, part in zip(shares, parts, strict=True) if share is not None]
    return sum(known) / (sum(part.parameters for part in parts) or 1) if len(known) == len(parts) else None


def _own_lines(context: BuildContext, recipe: Recipe, part: Extracted) -> tuple[Script, list[str]]:
    """Return the recipe's script as it applies to one part, and notes on the lines that it loses."""
    script, specs = parse(recipe.script), {spec.name: spec for spec in context.spec.inputs}
    script = syntax.without(script, [*script.find("normalization"), *placements(script)])
    lost = [
        line
        for line in script.statements
        if line.command in _FOR_WHOLE_MODEL or any(map(_ONE_LAYER.fullmatch, names_in([line])))
    ]
    notes = [
        f"Dropped `{' '.join(script.source(line).split())}`: it is written for the model in one piece."
        for line in lost
    ]
    normalization = normalization_lines([specs.get(name) for name in part.inputs])
    script = parse(normalization + syntax.without(script, lost).text)
    if part.repeats > 1:  # the script counts frames, and the DFC counts slices
        frames = settings.number(script.setting(settings.CONFIG, "calibset_size", "calibration"))
        slices = str(int(frames or USUAL_CALIBSET) * part.repeats)
        script = syntax.set_argument(script, settings.CONFIG, "calibset_size", slices, "calibration")
    return script, notes
