"""Failing a build on a wrong layer name before any time goes into optimizing."""

from __future__ import annotations

from contextlib import suppress

from autotune.alls import nms
from autotune.alls.head_names import with_own_heads
from autotune.alls.references import LayerMention, inner_layers, nearest_layers, unknown_layers
from autotune.alls.retarget import Layers, last_layers
from autotune.alls.syntax import Script, parse, position, read_script_text
from autotune.builder.job import BuildContext
from autotune.diagnosis.causes import INNER_LAYER, INNER_NMS_LAYER, UNKNOWN_LAYER, UNKNOWN_NMS_LAYER
from autotune.errors import AutotuneError
from autotune.recipe.recipe import Recipe
from autotune.stages.stage import Failure, StageFailed

_MOST_NAMED = 5
_LONGEST_LINE = 200


def require_own_layers(context: BuildContext, recipe: Recipe, layers: Layers) -> None:
    """Check the user's whole file against the parse that it is for. A variant may lack some of its lines."""
    if file := context.spec.script_file:
        with suppress(AutotuneError):  # the recipe's own lines are still checked
            script = parse(read_script_text(context.chain.files / file.input.path))
            # The recipe's class count is the model's, and the file's may not be.
            classes = nms.settings_in(parse(recipe.script), recipe.nms_config).get("classes")
            if script.setting("nms_postprocess", "classes") and classes:
                script = nms.with_setting(script, None, "classes", classes)[0]
            script, config, _ = with_own_heads(script, recipe.nms_config, layers)
            _require(script, config, layers, file.origin, as_cut=recipe.end_nodes == recipe.script_end_nodes)


def require_layers(recipe: Recipe, layers: Layers) -> None:
    """Raise StageFailed if the recipe's script or NMS file names a layer that the parse cannot have."""
    _require(parse(recipe.script), recipe.nms_config, layers, None, as_cut=True)


def _require(
    script: Script, config: nms.NmsConfig | None, layers: Layers, file: str | None, *, as_cut: bool
) -> None:
    """`as_cut` says that the build ends where this parse does."""
    wrong: dict[str, LayerMention] = {}
    unknown = unknown_layers(script, config, layers) if layers else []
    for reference in unknown or (inner_layers(script, config, layers) if as_cut else ()):
        wrong.setdefault(reference.name, reference)
    if not wrong:
        return
    first, *others = wrong.values()
    statement = first.statement or script.find("nms_postprocess")[0]
    line = " ".join(script.source(statement).split())[:_LONGEST_LINE]
    number = position(script.text, first.offset or statement.start)[0]
    place = f"line {number} of {file}, `{line}`" if file else f"the line `{line}`"
    place = place if first.statement else f"the NMS file of {place}"
    usable = layers if unknown else {name: layers[name] for name in last_layers(layers) if name in layers}
    summary = (
        f"The parsed model has no {'layer' if unknown else 'output'} '{first.name}', which is named in "
        f"{place}. The nearest names are {', '.join(nearest_layers(first.name, usable))}."
    )
    if others:
        more = f" and {len(others) - _MOST_NAMED} more" if len(others) > _MOST_NAMED else ""
        summary += f" It also lacks {', '.join(each.name for each in others[:_MOST_NAMED])}{more}."
    if first.statement:
        kind, cause = "script_invalid_reference", UNKNOWN_LAYER if unknown else INNER_LAYER
    else:
        kind, cause = "nms_config", UNKNOWN_NMS_LAYER if unknown else INNER_NMS_LAYER
        heads = {name: layers[name].shape for name in last_layers(layers) if name in layers}
        listed = (f"{name} ({'x'.join(map(str, shape))})" if shape else name for name, shape in heads.items())
        summary += f" Its outputs are {', '.join(listed)}."
    raise StageFailed(Failure(stage="script", kind=kind, cause=cause, summary=summary, layer=first.name))
