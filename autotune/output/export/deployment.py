"""A finished build as an export sees it: what it takes and gives, and what is left to do on the host."""

from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from autotune.builder.compilers.dfc.compiler import Parsed
from autotune.builder.config.schema import Goal
from autotune.builder.parts import FRAME_FPS
from autotune.builder.recipe.layer_names import in_layers
from autotune.builder.recipe.recipe import Recipe
from autotune.builder.spec import BuildSpec
from autotune.builder.stages.cache import StageCache
from autotune.errors import AutotuneError
from autotune.hailo.alls.settings import conversions_in, has_nms, outer_size
from autotune.hailo.alls.syntax import Script, parse
from autotune.hailo.device.hef import Hef, read_hef
from autotune.model.split import end_nodes_of
from autotune.runtime.inputs import InputSpec
from autotune.runtime.steps import Entry
from autotune.runtime.tasks.registry import detects
from autotune.search.results.goal import Verdict

_FITS = {
    "letterbox": "Scale each frame to fit {}, centre it, and pad with grey 114",
    "stretch": "Stretch each frame to {}",
    "square": "Pad each frame to a square with grey 114, and stretch that to {}",
    "crop": "Scale each frame to cover {}, and crop its centre",
}
_RAW_RANGE = "0-255"
_BEHIND_NMS = (
    "Output: HailoRT runs the NMS, and gives each class's boxes as y_min, x_min, y_max, x_max "
    "and score, in fractions of the input. Map them back to the frame."
)


@dataclass(frozen=True)
class Build:
    title: str  # where it comes from
    spec: BuildSpec
    files: Path  # holds its inputs and stages
    recipe: Recipe
    goal: Goal
    verdict: Verdict
    manifest: dict[str, Any]  # its results, as the manifest's first keys

    @cached_property
    def script(self) -> Script:
        return parse(self.verdict.result.script)

    def portable_recipe(self) -> Recipe:
        """The recipe with the ONNX nodes of its layers, if a parse has told them."""
        if parts := self.verdict.result.parts:
            split = {"parts": parts, "on_host": [], "start_nodes": [], "end_nodes": end_nodes_of(parts)}
            return self.recipe.model_copy(update={**split, "add_nms": False, "script_end_nodes": None})
        # The build's own parse comes last, after that of the graph which its script was written for.
        runs = (run for run in self.verdict.result.stages if run.name == "parse")
        outcomes = (StageCache(self.files).record(Path(run.folder).name) for run in runs)
        layers = (each and not each.failure and Parsed.model_validate(each.reply).layers for each in outcomes)
        *_, base, own = [None, None, *(each or None for each in layers)]
        return self.recipe if own is None else in_layers(self.recipe, own, base)[0]


def input_formats(build: Build, pipeline: list[Entry]) -> list[dict[str, Any]]:
    """An input that only the host takes has the model's own layout, and is normalized there."""
    ports = {port["tensor"]: port for step in pipeline if step["on"] == "chip" for port in step["inputs"]}
    formats = []
    for spec in build.spec.inputs_at(build.recipe.resolution):
        layout = "NCHW" if spec.name not in ports and spec.channels_first else "NHWC"
        is_raw = spec.name in ports and ports[spec.name]["raw_pixels"]
        formats.append(_input_format(replace(spec, normalized_on_chip=is_raw), build.script, layout))
    return formats


def _input_format(spec: InputSpec, script: Script, layout: str) -> dict[str, Any]:
    if spec.size is None or not spec.mean:
        return {"name": spec.name, "shape": list(spec.shape), "range": "as in the calibration data"}
    height, width = outer_size(script) or spec.size
    return {
        "name": spec.name,
        "shape": [spec.shape[2], height, width] if layout == "NCHW" else [height, width, spec.shape[2]],
        "layout": layout,
        "channels": _channels(spec, script),
        "range": _RAW_RANGE if spec.normalized_on_chip else "normalized on the host",
        "mean": spec.mean,
        "std": spec.std,
        "fit": spec.fit,
        "resampling": spec.resampling,
    }


def _channels(spec: InputSpec, script: Script) -> str:
    """What the HEF takes, which the script's conversions turn into what the model takes."""
    conversions = conversions_in(script)
    if conversions == ["bgr_to_rgb"]:
        return spec.channels[::-1]
    if conversions:
        return conversions[-1].partition("_to_")[0]
    return "grey" if spec.shape[2] == 1 else spec.channels


def hef_of(build: Build, index: int = 0) -> Hef | None:
    with suppress(AutotuneError):
        if hefs := build.verdict.result.hefs:
            return read_hef(build.files / hefs[index])
    return None


def outputs(build: Build) -> list[dict[str, Any]]:
    """What HailoRT returns. Without a readable HEF, only the end nodes are known."""
    hef = hef_of(build)
    if has_nms(build.script):
        family = build.script.setting("nms_postprocess", "meta_arch")
        name = f"{hef.network}/{family}_nms_postprocess" if hef and family else "nms"
        if not (hef and hef.nms):
            return [{"name": name, "nms": True}]
        return [{"name": name, "shape": [hef.nms["classes"], 5, hef.nms["max_per_class"]], "nms": True}]
    streams: list[Entry] = []
    for index, nodes in enumerate(
        [part.end_nodes for part in build.verdict.result.parts] or [build.recipe.end_nodes]
    ):
        hef = hef_of(build, index)
        streams += [asdict(stream) for stream in hef.outputs] if hef else [{"name": node} for node in nodes]
    return streams


def host_steps(build: Build, pipeline: list[Entry], tail_inputs: list[Entry]) -> list[str]:
    formats, result = input_formats(build, pipeline), build.verdict.result
    pairs = zip(formats, build.spec.inputs, strict=True)
    steps = [_input_step(taken, spec, named=len(formats) > 1) for taken, spec in pairs]
    if result.parts:
        steps.append("Run these steps in order. `pipeline` in manifest.json names each one's tensors:")
        return [
            *steps,
            *map(_in_words, pipeline),
            *box_steps(build),
            FRAME_FPS.format(1000 * result.host_seconds),
        ]
    if pipeline[0]["on"] == "host":
        steps.append(
            "That input goes to front.onnx, in the model's own layout. "
            "The chip takes its outputs, with channels last."
        )
    if build.script.find("nms_postprocess"):
        return [*steps, _BEHIND_NMS]
    steps.append("Outputs, to be read as float32, with channels last:")
    steps += [f"  {_with_shape(stream)}" for stream in outputs(build)]
    if tail_inputs:
        steps.append("To get the model's own outputs, run tail.onnx. It takes:")
        steps += [f"  {_with_shape(taken)}{_from_chip(taken)}" for taken in tail_inputs]
    return steps + box_steps(build)


def box_steps(build: Build) -> list[str]:
    if build.spec.task.layout.kind == "top_k":  # the model has already chosen its boxes
        return ["Map the boxes back to the frame."]
    return ["Apply NMS on the host, and map the boxes back to the frame."] * detects(build.spec.task)


def _input_step(taken: dict[str, Any], spec: InputSpec, *, named: bool) -> str:
    if "fit" not in taken:
        layout = "as the model takes it" if spec.is_batch else "channels last"
        return f"Input {taken['name']}: shape {taken['shape']}, {layout}, with values {taken['range']}."
    height, width = taken["shape"][1:] if taken["layout"] == "NCHW" else taken["shape"][:2]
    if taken["range"] == _RAW_RANGE:
        values = "uint8 0-255; the chip normalizes it"
    else:
        values = f"as float (x - {list(taken['mean'])}) / {list(taken['std'])}"
    title = f"Input {taken['name']}" if named else "Input"
    fitting = _FITS[taken["fit"]].format(f"{height}x{width} (height x width)")
    return f"{title}: {fitting}. Feed it as {taken['layout']}, {taken['channels'].upper()}, {values}."


def _from_chip(taken: dict[str, Any]) -> str:
    """How to turn the chip's output into a tail's input."""
    if not taken.get("axes"):
        return ""
    source = f"from {taken['stream']}" if taken["stream"] else "from the chip"
    sides = [taken["shape"][1 + axis] for axis in taken["axes"]]
    order = sorted(range(len(sides)), key=taken["axes"].__getitem__)
    if order == sorted(order):
        return f"  {source}: reshape it"
    return f"  {source}: reshape it to {'x'.join(map(str, sides))}, and transpose by {tuple(order)}"


def _with_shape(tensor: dict[str, Any]) -> str:
    return f"{tensor['name']}  {'x'.join(map(str, tensor.get('shape', ())))}".rstrip()


def _in_words(step: Entry) -> str:
    if step["on"] == "host":
        return f"  {step['onnx']} on the host"
    times = f", once for each of the {step['repeats']} slices of its input" if step["repeats"] > 1 else ""
    return f"  {step['hef'] or step['onnx']} on the chip{times}"
