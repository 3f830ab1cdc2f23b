"""How pixels become the model's input: from the search file, script or export, never by a guess."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from autotune.builder.config.schema import Calibration
from autotune.data.collection import holds_model_ready_floats, value_ranges
from autotune.errors import AutotuneError
from autotune.hailo.alls import settings
from autotune.hailo.alls.checks import in_unit_range
from autotune.hailo.alls.syntax import Script
from autotune.model.graph import channels_last
from autotune.runtime.inputs import InputSpec

_UNKNOWN = """The model's preprocessing is unknown, and a wrong guess would spoil every result. \
State it in a search file (`autotune init MODEL` writes one){or_labels}:

calibration:
  data: {data}
  mean: [0, 0, 0]   # in 0-255 units; ImageNet's is [123.675, 116.28, 103.53]
  std: [1, 1, 1]    # 1 for raw 0-255, 255 for 0-1; ImageNet's is [58.395, 57.12, 57.375]
  channels: rgb     # or bgr, as models from OpenCV and Caffe take
  fit: stretch      # or letterbox, crop"""

MeanAndStd = tuple[list[float], list[float]]


class ModelFamily(NamedTuple):
    """A kind of model that takes RGB in 0-1."""

    evidence: str
    fit: str
    is_certain: bool = False


YOLO = ModelFamily("its YOLO head", "letterbox")


class UnknownPreprocessing(AutotuneError):
    pass


def bare_inputs(shapes: Mapping[str, tuple[int, ...]], *, nhwc: bool = False) -> list[InputSpec]:
    specs = []
    for name, shape in shapes.items():
        if len(shape) == 4 and shape[0] > 1 and not nhwc:
            specs.append(InputSpec(name, shape, channels_first=True))
            continue
        first = len(shape) == 4 and not nhwc and not channels_last(shape)
        specs.append(InputSpec(name, (*shape[2:], shape[1]) if first else shape[1:], channels_first=first))
    return specs


def takes_photos(spec: InputSpec) -> bool:
    return spec.size is not None and spec.shape[2] in (1, 3)


def family_of(metadata: Mapping[str, str], *, has_yolo_head: bool) -> ModelFamily | None:
    if {"stride", "names"} <= set(metadata) or "ultralytics" in metadata.get("author", "").lower():
        fit = "crop" if metadata.get("task") == "classify" else "letterbox"
        return ModelFamily("its Ultralytics metadata", fit, is_certain=True)
    return YOLO if has_yolo_head else None


def infer_inputs(
    inputs: list[InputSpec],
    calibration: Calibration,
    script: Script | None,
    family: ModelFamily | None,
    *,
    starts_inside: bool,
    has_labels: bool = False,
) -> tuple[list[InputSpec], str]:
    """The inputs with their preprocessing, and a sentence that states it."""
    specs, sentences = [], []
    fit = calibration.fit or (family.fit if family else "stretch")
    for index, bare in enumerate(inputs):
        spec = replace(bare, channels=calibration.channels or "rgb", fit=fit)
        scripted = _scripted(script, index)
        if scripted and takes_photos(spec) and in_unit_range(*scripted) and not calibration.std:
            mean, std = (tuple(255 * value for value in values) for values in scripted)
            raise AutotuneError(
                "The normalization looks like 0-1 units, but the chip takes 0-255 pixels. "
                f"Write normalization({written(mean)}, {written(std)}).",
                key=("script",),
            )
        # With start nodes inside the graph, the script's line stands for the part that was cut off.
        from_script = None if starts_inside else scripted
        known, source = from_script, "the script's normalization"
        if not known and family and takes_photos(spec):
            known, source = ([0.0], [255.0]), family.evidence
        if _is_stated_for(spec, inputs, calibration):
            known, source = _stated(calibration, known, from_script, spec), "your settings"
        if known and spec.size:
            mean, std = _per_channel(known[0], spec, "mean"), _per_channel(known[1], spec, "std")
            on_chip = bool(scripted) or (script is None and not starts_inside)
            spec = replace(spec, mean=mean, std=std, normalized_on_chip=on_chip)
            sentences.append(assumption(spec, source, named=len(inputs) > 1))
            if takes_photos(spec) and not (family or calibration.fit):
                sentences.append(
                    "That fit is only the default. If training had another, set calibration.fit."
                )
        specs.append(spec)
    if sentences:
        rest = [f"'{spec.name}' goes to the model as it is." for spec in specs if not spec.mean]
        return specs, " ".join([*sentences, *rest])
    if calibration.mean or calibration.std:
        raise AutotuneError(
            "mean and std fit no input of this model: they need an image with a channel for each value. "
            "Correct them, or remove them and give arrays as the model takes them.",
            key=("calibration", "mean" if calibration.mean else "std"),
        )
    if takes_photos(specs[0]) and not holds_model_ready_floats(calibration.data, specs):
        or_labels = "" if has_labels else ", or give labelled photos with --val"
        raise UnknownPreprocessing(
            _UNKNOWN.format(data=calibration.data, or_labels=or_labels), key=("calibration",)
        )
    ranges = " and ".join(value_ranges(calibration.data, specs))
    sentence = f"The calibration arrays go to the model as they are, with values from {ranges}."
    if takes_photos(specs[0]):
        sentence += (
            " Check that training gave it the same range. If it also applied a mean and std, set "
            "calibration.mean and calibration.std, and give the photos or their 0-255 pixels."
        )
    return specs, sentence


def _is_stated_for(spec: InputSpec, inputs: list[InputSpec], calibration: Calibration) -> bool:
    """Among several inputs, three colours' values are not meant for a depth map."""
    stated = [values for values in (calibration.mean, calibration.std) if values]
    if not stated or not spec.size:
        return False
    fits = all(len(values) in (1, spec.shape[2]) for values in stated)
    return len(inputs) == 1 or (takes_photos(spec) and fits)


def assumption(spec: InputSpec, source: str, *, named: bool = False) -> str:
    colours = {1: "grey", 3: spec.channels.upper()}.get(spec.shape[2], f"{spec.shape[2]}-channel")
    where = f" for '{spec.name}'" if named else ""
    formula = f"(x - {written(spec.mean)}) / {written(spec.std)}"
    return f"Assuming {formula}{where}, from {source}. The model gets {colours} pixels, fitted by {spec.fit}."


def written(values: tuple[float, ...] | None) -> str:
    return f"[{', '.join(f'{value:.10g}' for value in values or ())}]"


def _scripted(script: Script | None, index: int) -> MeanAndStd | None:
    for mean, std, layer in settings.normalizations(script) if script else ():
        number = re.search(r"input_layer(\d+)$", layer or "")
        if number is None or int(number[1]) == index + 1:
            return mean, std
    return None


def _stated(
    calibration: Calibration, known: MeanAndStd | None, scripted: MeanAndStd | None, spec: InputSpec
) -> MeanAndStd:
    mean, std = calibration.mean or (known and known[0]), calibration.std or (known and known[1])
    if not mean or not std:
        raise AutotuneError(
            "Give both mean and std, in 0-255 units.", key=("calibration", "mean" if mean else "std")
        )
    if min(std) <= 0:
        raise AutotuneError("std must be above 0. Write 1 for raw 0-255 pixels.", key=("calibration", "std"))
    if in_unit_range(mean, std) and not scripted:
        scaled_mean, scaled_std = (written(tuple(255 * value for value in values)) for values in (mean, std))
        raise AutotuneError(
            "These look like 0-1 units, but mean and std are in 0-255 units. "
            f"Write mean: {scaled_mean} and std: {scaled_std}.",
            key=("calibration", "std"),
        )
    for name, ours, theirs in zip(("mean", "std"), (mean, std), scripted or (), strict=False):
        if not np.allclose(_per_channel(ours, spec, name), _per_channel(theirs, spec, name), 0, 0.01):
            raise AutotuneError(
                f"This is {ours}, but the script's normalization has {theirs}. Remove one of the two.",
                key=("calibration", name),
            )
    return mean, std


def _per_channel(values: list[float], spec: InputSpec, name: str) -> tuple[float, ...]:
    channels = spec.shape[2]
    if len(values) != channels and len(set(values)) > 1:
        raise AutotuneError(
            f"The {name} {values} has {len(values)} values, and input '{spec.name}' has {channels} "
            "channels. Give one for each. Inside [ ], decimals need a point.",
            key=("calibration", name),
        )
    return tuple(values if len(values) == channels else values[:1] * channels)
