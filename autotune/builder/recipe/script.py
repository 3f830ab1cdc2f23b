"""Writing a recipe's model script: its own lines, with only its settings, repairs and remedies changed."""

import copy
import json
from dataclasses import dataclass, field

from autotune import values
from autotune.builder.recipe import knobs
from autotune.builder.recipe.recipe import Recipe
from autotune.builder.recipe.remedies import USUAL_CALIBSET, with_remedies
from autotune.builder.recipe.repairs import REMEDIES, apply_repair
from autotune.hailo.alls import nms, settings, syntax
from autotune.hailo.alls.commands import stage_of
from autotune.hailo.alls.layer_names import Layers
from autotune.hailo.alls.syntax import Script, parse
from autotune.model.heads import Head

NMS_SCORE, NMS_IOU, NMS_PROPOSALS = 0.2, 0.7, 100  # the Model Zoo's values for YOLOv8


@dataclass(frozen=True)
class ModelScript:
    script: Script
    nms_config: nms.NmsConfig | None
    notes: list[str] = field(default_factory=list)

    @property
    def has_nms(self) -> bool:
        return settings.has_nms(self.script)

    def for_optimizing(self) -> Script:
        """The script without its compile lines, which the DFC would store in a HAR that others share."""
        return syntax.without(self.script, [s for s in self.script.statements if stage_of(s) != "optimize"])


def write_script(
    recipe: Recipe, calibration_count: int, head: Head | None = None, layers: Layers | None = None
) -> ModelScript:
    """`layers` come from a parse. Without them, no NMS can be added for `head`."""
    own = parse(recipe.script)
    written = ModelScript(_with_sigmoids(own, recipe.sigmoid_after, layers or {}), recipe.nms_config)
    if recipe.add_nms and head and layers is not None and not written.has_nms:
        written = _with_nms(written.script, head, layers)
    script, config = _with_nms_file(written, recipe.resolution)
    script = knobs.write_settings(script, recipe.settings)
    own_count = settings.number(script.setting(settings.CONFIG, "calibset_size", "calibration"))
    count = min(calibration_count, int(own_count or USUAL_CALIBSET))
    script = syntax.set_argument(script, settings.CONFIG, "calibset_size", str(count), "calibration")
    unchecked = settings.level_in(script) == "0" and settings.noise_analysis_policy(script) is None
    if written.has_nms and unchecked:  # behind NMS, the noise analysis is the only source of SNR
        script = syntax.set_argument(script, settings.CONFIG, "policy", "enabled", "checker_cfg")
    for repair in (repair for repair in recipe.repairs if repair not in REMEDIES):
        script = apply_repair(script, repair, layers or {})
    script, notes = with_remedies(script, own, recipe, calibration_count, layers)
    return ModelScript(script, config, [*written.notes, *notes])


def nms_text(config: nms.NmsConfig) -> str:
    """The NMS file. A HEF holds a YOLO's anchors as whole numbers, and protobuf refuses even 10.0."""
    config = copy.deepcopy(config)
    for decoder in config.get("bbox_decoders", ()):
        if "encoded_layer" in decoder:
            for side in decoder.keys() & {"w", "h"}:
                decoder[side] = [max(1, round(anchor)) for anchor in decoder[side]]
    return json.dumps(config, indent=2)


def _convs_by_node(layers: Layers) -> dict[str, str]:
    return {node: name for name, layer in layers.items() if layer.type == "conv" for node in layer.nodes}


def _with_sigmoids(script: Script, nodes: list[str], layers: Layers) -> Script:
    for layer in filter(None, map(_convs_by_node(layers).get, nodes)):
        script = syntax.append(script, f"change_output_activation({layer}, sigmoid)")
    return script


def _with_nms(script: Script, head: Head, layers: Layers) -> ModelScript:
    layer_of = _convs_by_node(layers)
    if not all(node in layer_of for branch in head.branches for node in branch.nodes.values()):
        note = "No NMS was added: the parsed model does not say which layers are the head's."
        return ModelScript(script, None, [note])
    decoders = []
    for number, branch in enumerate(head.branches, 1):
        names = {key: layer_of[node] for key, node in branch.nodes.items()}
        decoders.append({"name": f"bbox_decoder{number}", **branch.anchors, "stride": branch.stride, **names})
        # As in the Model Zoo, a combined layer gets no such line: it also holds the boxes.
        scores = [branch.nodes[key] for key in ("objectness_layer", "cls_layer") if key in names]
        script = _with_sigmoids(script, scores, layers)
    by_family: dict[str, nms.NmsConfig] = {
        "yolov8": {
            "background_removal": False,
            "regression_length": head.regression_length,
            "background_removal_index": 0,
        },
        "yolov5": {"background_removal": False},
        "yolox": {"number_of_detection_heads": len(decoders)},
    }
    config = {
        "nms_scores_th": NMS_SCORE,
        "nms_iou_th": NMS_IOU,
        "image_dims": None,
        "max_proposals_per_class": NMS_PROPOSALS,
        "classes": head.classes,
        **by_family[head.meta_arch],
        "bbox_decoders": decoders,
    }
    if head.meta_arch == "yolov5":
        script = syntax.append(script, "change_output_activation(sigmoid)")
    line = f'nms_postprocess("{nms.FILE_NAME}", meta_arch={head.meta_arch}, engine=cpu)'
    return ModelScript(syntax.append(script, line), config)


def _with_nms_file(written: ModelScript, resolution: str) -> tuple[Script, nms.NmsConfig | None]:
    """Name the NMS file that lies beside the script, and give it the input's size."""
    script, config = written.script, written.nms_config
    paths = [path for statement in script.find("nms_postprocess") if (path := nms.path_argument(statement))]
    config = config if paths else None
    script = syntax.apply(script, [(path.start, path.end, f'"{nms.FILE_NAME}"') for path in paths if config])
    size = values.size_or_none(resolution)
    return nms.with_setting(script, config, "image_dims", list(size)) if size else (script, config)
