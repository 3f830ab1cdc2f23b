"""A variant as a model script: the user's own, with only what the variant asks for changed."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field

from autotune.alls import editing, nms, settings
from autotune.alls.commands import placements, stage_of
from autotune.alls.retarget import Layers, Renaming, retarget
from autotune.alls.syntax import Script, Statement, parse
from autotune.model.heads import Head
from autotune.recipe import knobs
from autotune.recipe.repairs import FORCED_CONTEXTS, NO_PLACEMENTS, apply_repair
from autotune.study.spec import StudySpec
from autotune.study.trial import Proposal

NMS_SCORE, NMS_IOU, NMS_PROPOSALS = 0.2, 0.7, 100  # the Model Zoo's values for YOLO
_MOST_CALIBSET = 256
_TIED_TO_END_NODES = ("nms_postprocess", "change_output_activation", "logits_layer")


@dataclass
class ModelScript:
    script: Script
    nms_config: nms.NmsConfig | None
    notes: list[str] = field(default_factory=list)

    @property
    def has_nms(self) -> bool:
        return bool(self.script.find("nms_postprocess"))

    def for_optimizing(self) -> Script:
        """Compile lines would be stored in the HAR, and leak into every variant that shares it."""
        return editing.without(self.script, [s for s in self.script.statements if stage_of(s) != "optimize"])


def extra_lines(params: knobs.Params) -> str:
    return "\n".join(lines for knob, lines in params.items() if knob.startswith(knobs.EXTRA) and lines)


def names_layers(spec: StudySpec, params: knobs.Params) -> bool:
    """Whether the user's lines may name layers, which needs a parse of the graph that they meant."""
    return spec.script_file is not None or bool(extra_lines(params))


def write_script(
    spec: StudySpec, variant: Proposal, layers: Layers | None = None, home: Layers | None = None
) -> ModelScript:
    """`layers` are this variant's as parsed, and `home` the home graph's. A preview has neither."""
    params = variant.params
    recipe = ModelScript(parse(spec.script), copy.deepcopy(spec.nms_config))
    _drop_overrides(recipe, spec, variant)
    recipe.script = editing.append(recipe.script, extra_lines(params))
    if layers is not None and home is not None:
        _follow_graph(recipe, Renaming(home, layers, spec.net_name))
    if layers is None and spec.script_file and params[knobs.CUT] != spec.base_graph[1]:
        recipe.notes.append(
            "A preview has no parse, so the script's layer names were not carried to this cut."
        )
    if layers is not None and params[knobs.CUT] in spec.heads and not recipe.has_nms:
        _add_nms(recipe, spec.heads[params[knobs.CUT]], layers)
    _settle_nms(recipe, spec, params[knobs.RESOLUTION])
    script = settings.with_knobs(recipe.script, params)
    own_count = settings.number(script.setting(settings.CONFIG, "calibset_size", "calibration"))
    count = min(spec.calibration_count, int(own_count or _MOST_CALIBSET))
    script = editing.set_argument(script, settings.CONFIG, "calibset_size", str(count), "calibration")
    unchecked = params[knobs.LEVEL] == "0" and settings.noise_analysis_policy(script) is None
    if recipe.has_nms and unchecked:  # behind NMS, the noise analysis is the only source of SNR
        script = editing.set_argument(script, settings.CONFIG, "policy", "enabled", "checker_cfg")
    for repair in variant.repairs:
        script = apply_repair(script, repair)
    recipe.script = script
    if (pins := placements(script)) and not _keeps_placements(spec, variant):
        recipe.script = editing.without(script, pins)
        recipe.notes.append(
            f"Dropped {len(pins)} placement lines, which fit only the graph and quantization that they "
            "were made for."
        )
    return recipe


def _keeps_placements(spec: StudySpec, variant: Proposal) -> bool:
    script = parse(spec.script)
    own = {**spec.baseline, **settings.knobs_in(script)}
    requantized = (
        any(variant.params[knob] != own[knob] for knob in (knobs.LEVEL, knobs.COMPRESSION))
        or any(stage_of(line) == "optimize" for line in parse(extra_lines(variant.params)).statements)
        or set(variant.repairs) - {FORCED_CONTEXTS, NO_PLACEMENTS}
        or _overrides(script, spec, variant)
    )
    return variant.graph == spec.base_graph and not requantized


def _overrides(script: Script, spec: StudySpec, variant: Proposal) -> list[Statement]:
    """The tuning lines that this variant does without."""
    if variant.is_baseline_or_its_repair or len(spec.space[knobs.LEVEL]) == 1:
        return []
    if variant.role == "probe":
        return script.find(settings.TUNING)
    return settings.overriding_lines(script, variant.params[knobs.LEVEL])


def _drop_overrides(recipe: ModelScript, spec: StudySpec, variant: Proposal) -> None:
    level, lines = variant.params[knobs.LEVEL], _overrides(recipe.script, spec, variant)
    reason = (
        "a probe does no tuning"
        if variant.role == "probe"
        else f"it would override optimization level {level}"
    )
    recipe.notes += [f"Dropped `{' '.join(recipe.script.source(line).split())}`: {reason}." for line in lines]
    recipe.script = editing.without(recipe.script, lines)


def _follow_graph(recipe: ModelScript, rename: Renaming) -> None:
    recipe.script, dropped = retarget(recipe.script, rename)
    recipe.notes += [f"Dropped `{line}`: its layer is not in this cut." for line in dropped]
    for decoder in (recipe.nms_config or {}).get("bbox_decoders", []):
        decoder.update({key: rename(str(decoder[key])) for key in nms.LAYER_KEYS if decoder.get(key)})
    old, new = (
        {node for name in _feeders(side) for node in side[name]["nodes"]} for side in (rename.old, rename.new)
    )
    if old != new:
        tied = [line for command in _TIED_TO_END_NODES for line in recipe.script.find(command)]
        tied = [line for line in tied if line.feature.rpartition("/")[2] not in _feeders(rename.new)]
        recipe.notes += [
            f"Dropped {line.command}: it needs the end nodes that it was written for." for line in tied
        ]
        recipe.script = editing.without(recipe.script, tied)


def _feeders(layers: Layers) -> list[str]:
    return [name for layer in layers.values() if layer["type"] == "output_layer" for name in layer["inputs"]]


def _add_nms(recipe: ModelScript, head: Head, layers: Layers) -> None:
    layer_of = {
        node: name for name, layer in layers.items() if layer["type"] == "conv" for node in layer["nodes"]
    }
    if not all(node in layer_of for branch in head.branches for node in branch.nodes.values()):
        recipe.notes.append("No NMS was added: the parsed model does not say which layers are the head's.")
        return
    decoders = []
    for index, branch in enumerate(head.branches):
        names = {key: layer_of[node] for key, node in branch.nodes.items()}
        decoders.append(
            {"name": f"bbox_decoder{index + 1}", **branch.anchors, "stride": branch.stride, **names}
        )
        if "cls_layer" in names:
            recipe.script = editing.append(
                recipe.script, f"change_output_activation({names['cls_layer']}, sigmoid)"
            )
    recipe.nms_config = {
        "nms_scores_th": NMS_SCORE,
        "nms_iou_th": NMS_IOU,
        "image_dims": None,
        "max_proposals_per_class": NMS_PROPOSALS,
        "classes": head.classes,
        "background_removal": False,
        **(
            {"regression_length": head.regression_length, "background_removal_index": 0}
            if head.regression_length
            else {}
        ),
        "bbox_decoders": decoders,
    }
    if head.meta_arch == "yolov5":
        recipe.script = editing.append(recipe.script, "change_output_activation(sigmoid)")
    recipe.script = editing.append(
        recipe.script, f'nms_postprocess("{nms.FILE_NAME}", meta_arch={head.meta_arch}, engine=cpu)'
    )


def _settle_nms(recipe: ModelScript, spec: StudySpec, resolution: str) -> None:
    """The NMS file always lies beside the script, so that the relative path resolves anywhere."""
    paths = [
        path for statement in recipe.script.find("nms_postprocess") if (path := nms.path_argument(statement))
    ]
    if not paths or recipe.nms_config is None:
        recipe.nms_config = None
        return
    recipe.script = editing.apply(
        recipe.script, [(path.start, path.end, f'"{nms.FILE_NAME}"') for path in paths]
    )
    if size := spec.size_of(resolution):
        recipe.nms_config["image_dims"] = list(size)
