"""Failing a build on a wrong layer name before optimizing, and on a HEF that is not the one asked for."""

from contextlib import suppress
from pathlib import Path

from autotune import values
from autotune.builder.context import BuildContext, ChipPart
from autotune.builder.recipe.recipe import Recipe
from autotune.builder.spec import BuildSpec
from autotune.builder.stages.stage import Failure, StageFailed
from autotune.errors import AutotuneError
from autotune.hailo.alls import layer_names, nms
from autotune.hailo.alls.layer_names import LayerMention, Layers
from autotune.hailo.alls.settings import outer_size
from autotune.hailo.alls.syntax import Script, parse, position, read_script_text
from autotune.hailo.device.hef import Hef, UnreadableHef, read_hef
from autotune.hailo.diagnosis.causes import INNER_LAYER, INNER_NMS_LAYER, UNKNOWN_LAYER, UNKNOWN_NMS_LAYER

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
            script, config, _ = layer_names.with_own_heads(script, recipe.nms_config, layers)
            _require(script, config, layers, file.origin, as_cut=recipe.end_nodes == recipe.script_end_nodes)


def require_layers(recipe: Recipe, layers: Layers) -> None:
    """Raise StageFailed if the recipe's script or NMS file names a layer that the parse cannot have."""
    _require(parse(recipe.script), recipe.nms_config, layers, None, as_cut=True)


def _require(
    script: Script, config: nms.NmsConfig | None, layers: Layers, file: str | None, *, as_cut: bool
) -> None:
    """`as_cut` says that the build ends where this parse does."""
    wrong: dict[str, LayerMention] = {}
    unknown = layer_names.unknown_layers(script, config, layers) if layers else []
    for reference in unknown or (layer_names.inner_layers(script, config, layers) if as_cut else ()):
        wrong.setdefault(reference.name, reference)
    if not wrong:
        return
    first, *others = wrong.values()
    statement = first.statement or script.find("nms_postprocess")[0]
    line = " ".join(script.source(statement).split())[:_LONGEST_LINE]
    number = position(script.text, first.offset or statement.start)[0]
    place = f"line {number} of {file}, `{line}`" if file else f"the line `{line}`"
    place = place if first.statement else f"the NMS file of {place}"
    usable = (
        layers
        if unknown
        else {name: layers[name] for name in layer_names.last_layers(layers) if name in layers}
    )
    summary = (
        f"The parsed model has no {'layer' if unknown else 'output'} '{first.name}', which is named in "
        f"{place}. The nearest names are {', '.join(layer_names.nearest_layers(first.name, usable))}."
    )
    if others:
        more = f" and {len(others) - _MOST_NAMED} more" if len(others) > _MOST_NAMED else ""
        summary += f" It also lacks {', '.join(each.name for each in others[:_MOST_NAMED])}{more}."
    if first.statement:
        kind, cause = "script_invalid_reference", UNKNOWN_LAYER if unknown else INNER_LAYER
    else:
        kind, cause = "nms_config", UNKNOWN_NMS_LAYER if unknown else INNER_NMS_LAYER
        heads = {name: layers[name].shape for name in layer_names.last_layers(layers) if name in layers}
        listed = (f"{name} ({'x'.join(map(str, shape))})" if shape else name for name, shape in heads.items())
        summary += f" Its outputs are {', '.join(listed)}."
    raise StageFailed(Failure(stage="script", kind=kind, cause=cause, summary=summary, layer=first.name))


def check_hef(path: Path, spec: BuildSpec, part: ChipPart) -> tuple[Hef | None, list[str]]:
    """What the HEF holds, and notes. A HEF that cannot be read gets only a note: its format may be new."""
    try:
        hef = read_hef(path)
    except UnreadableHef as error:
        return None, [f"The HEF's architecture and resolution were not confirmed: it {error.reason}."]
    recipe, script = part.recipe, part.script.script
    size, problem = values.size_or_none(recipe.resolution), None
    # A conversion packs its input in ways that are not documented.
    changes_input = spec.has_front or part.file or script.find("input_conversion") or script.find("transpose")
    taken = hef.inputs[0].shape if len(hef.inputs) == 1 and not changes_input else [0]
    if hef.is_for(recipe.arch) is False:
        problem = f"is for {hef.arch}, not {recipe.arch}"
    elif size and all(taken) and taken[:2] not in (list(size), outer_size(script)):
        problem = f"takes {'x'.join(map(str, taken[:2]))}, not {size} (height x width)"
    if problem:
        raise StageFailed(Failure(stage="compile", kind="unknown", summary=f"The HEF {problem}."))
    return hef, []
