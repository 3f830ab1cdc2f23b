"""Finding a model's own head layers for an NMS file that was written for another model.

A Model Zoo file names `conv55` because that is the head's number in the Zoo's export. Another size or export
of the family has other numbers, but the same strides and channel counts.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from autotune.alls import editing, nms
from autotune.alls.references import LayerMention, bare, references
from autotune.alls.retarget import Layers
from autotune.alls.syntax import Script

_WITH_SCORES = ("cls_layer", "objectness_layer", "encoded_layer")
_MOST_NAMED = 5


def with_own_heads(
    script: Script, config: nms.NmsConfig | None, layers: Layers
) -> tuple[Script, nms.NmsConfig | None, list[str]]:
    """Rename the heads if the file's are not this model's, and only one output fits each. Add notes."""
    if not config or not any(map(nms.path_argument, script.find("nms_postprocess"))):
        return script, config, []
    names = _own_names(nms.settings_in(script, config), layers)
    if all(old == new for old, new in names.items()):
        return script, config, []
    decoders = [
        decoder | {key: _by_role(str(decoder[key]), names) for key in nms.LAYER_KEYS if decoder.get(key)}
        for decoder in config["bbox_decoders"]
    ]
    moved = ", ".join(f"{old} is {new}" for old, new in names.items() if old != new)
    notes = [f"The NMS file's head layers are not this model's. By stride and channel count, {moved}."]
    named = list(references(script, None))
    if not _is_corrected(named, decoders):
        edits = [(each.offset, each.offset + len(each.name), _by_role(each.name, names)) for each in named]
        script = editing.apply(script, edits)
        others = dict.fromkeys(name for each in named if (name := bare(each.name)) not in names)
        if doubtful := [name for name in others if name in layers and "put_layer" not in name]:
            notes.append(
                f"The script's other names, such as {', '.join(doubtful[:_MOST_NAMED])}, are used as "
                "written. In this model they may be other layers than the script means."
            )
    return script, {**config, "bbox_decoders": decoders}, notes


def _own_names(settings: nms.NmsConfig, layers: Layers) -> dict[str, str]:
    """The output that each of the file's names stands for. It is empty if any of them is in doubt."""
    inputs = [layer.shape for layer in layers.values() if layer.type == "input_layer"]
    if len(inputs) != 1 or not (size := inputs[0]):
        return {}
    outputs = {
        layer.inputs[0]: layer.shape
        for layer in layers.values()
        if layer.type == "output_layer" and layer.inputs and layer.shape and len(layer.shape) == 3
    }
    names: dict[str, str] = {}
    for decoder in settings.get("bbox_decoders", []):
        if not isinstance(stride := decoder.get("stride"), int):
            return {}
        for key in filter(decoder.get, nms.LAYER_KEYS):
            fitting = [
                name
                for name, (*grid, channels) in outputs.items()
                if channels == _channels(settings, decoder, key)
                and all(abs(side - cells * stride) < stride for side, cells in zip(size, grid, strict=False))
            ]
            written = bare(str(decoder[key]))
            if len(fitting) != 1 or written in names or fitting[0] in names.values():
                return {}
            names[written] = fitting[0]
    return names


def _channels(settings: nms.NmsConfig, decoder: Mapping[str, Any], key: str) -> int | None:
    classes, bins, anchors = settings.get("classes"), settings.get("regression_length", 1), decoder.get("w")
    if not (isinstance(classes, int) and isinstance(bins, int)):
        return None
    return {
        "reg_layer": 4 * bins,
        "cls_layer": classes,
        "objectness_layer": 1,
        "combined_layer": 4 * bins + classes,
        "encoded_layer": len(anchors) * (5 + classes) if isinstance(anchors, list) else None,
    }[key]


def _is_corrected(named: list[LayerMention], decoders: list[dict[str, Any]]) -> bool:
    """Whether the user has already put this model's names into the script, and left only the file."""
    scores = {bare(decoder[key]) for decoder in decoders for key in _WITH_SCORES if decoder.get(key)}
    activated = (
        each for each in named if each.statement and each.statement.command == "change_output_activation"
    )
    return bool(scores) and scores == {bare(each.name) for each in activated}


def _by_role(written: str, names: Mapping[str, str]) -> str:
    scope, slash, name = written.rpartition("/")
    return scope + slash + names.get(name, name)
