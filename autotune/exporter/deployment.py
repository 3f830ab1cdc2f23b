"""What a built variant takes and gives, and what is left to do on the host."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import asdict
from typing import Any

from autotune.alls.conversions import conversions_in
from autotune.alls.settings import has_nms, outer_size
from autotune.alls.syntax import Script
from autotune.device.hef import Hef, read_hef
from autotune.errors import AutotuneError
from autotune.exporter.build import Build
from autotune.model.inputs import InputSpec
from autotune.tasks.registry import detects

_FITS = {
    "letterbox": "Scale each frame to fit {}, centre it, and pad with grey 114",
    "stretch": "Stretch each frame to {}",
    "crop": "Scale each frame to cover {}, and crop its centre",
}
_BEHIND_NMS = (
    "Output: HailoRT runs the NMS, and gives each class's boxes as y_min, x_min, y_max, x_max "
    "and score, in fractions of the input. Map them back to the frame."
)


def input_formats(build: Build) -> list[dict[str, Any]]:
    script = build.script
    return [
        _input_format(spec, script, "NCHW" if build.spec.has_front and spec.channels_first else "NHWC")
        for spec in build.spec.inputs_at(build.recipe.resolution)
    ]


def _input_format(spec: InputSpec, script: Script, layout: str) -> dict[str, Any]:
    if spec.size is None or not spec.mean:
        return {"name": spec.name, "shape": list(spec.shape), "range": "as in the calibration data"}
    height, width = outer_size(script) or spec.size
    return {
        "name": spec.name,
        "shape": [spec.shape[2], height, width] if layout == "NCHW" else [height, width, spec.shape[2]],
        "layout": layout,
        "channels": _channels(spec, script),
        "range": "0-255" if spec.normalized_on_chip else "normalized on the host",
        "mean": spec.mean,
        "std": spec.std,
        "fit": spec.fit,
    }


def _channels(spec: InputSpec, script: Script) -> str:
    """What the HEF takes, which the script's conversions turn into what the model takes."""
    conversions = conversions_in(script)
    if conversions == ["bgr_to_rgb"]:
        return spec.channels[::-1]
    if conversions:
        return conversions[-1].partition("_to_")[0]
    return "grey" if spec.shape[2] == 1 else spec.channels


def hef_of(build: Build) -> Hef | None:
    with suppress(AutotuneError):
        if hef := build.verdict.result.hef:
            return read_hef(build.files / hef)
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
    if hef:
        return [asdict(stream) for stream in hef.outputs]
    return [{"name": node} for node in build.recipe.end_nodes]


def input_steps(build: Build) -> list[str]:
    formats = input_formats(build)
    pairs = zip(formats, build.spec.inputs, strict=True)
    return [_input_step(taken, spec, named=len(formats) > 1) for taken, spec in pairs]


def host_steps(build: Build, tail_inputs: list[dict[str, Any]], *, has_front: bool) -> list[str]:
    steps = input_steps(build)
    if has_front:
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
    if spec.normalized_on_chip:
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
