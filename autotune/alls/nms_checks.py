"""Mistakes in the NMS settings, in the command or in its file."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Iterator
from pathlib import Path

from autotune.alls import nms
from autotune.alls.references import bare
from autotune.alls.syntax import Script, Statement
from autotune.errors import AutotuneError
from autotune.files import read_text
from autotune.findings import Finding

_NMS_KEY = re.compile(r"\b(?:bbox_decoders|nms_scores_th|nms_iou_th|max_proposals_per_class|image_dims)\b")
_WRONG_LAYER_NAMES = (
    (re.compile(r"(?:^|/)output_layer\d+$"), "an output layer. Name the convolution before it"),
    (re.compile(r"^/"), "an ONNX name. Use the name that the parser gave it, such as conv41"),
)


def is_nms_file(path: Path) -> bool:
    """A search file may be JSON too, so the keys decide."""
    if path.suffix.lower() != ".json":
        return False
    text = read_text(path, "file", most_bytes=nms.MOST_BYTES)
    return bool(_NMS_KEY.search(text)) and '"model"' not in text


def check_nms_file(path: Path) -> list[Finding]:
    try:
        config = nms.read_config(path)
    except AutotuneError as error:
        return [Finding("error", str(error))]
    note = f"{path} is an NMS file. To check it together with its script, run `autotune check SCRIPT.alls`."
    problems = [*_file_problems(config), *_value_problems(config)]
    return [Finding("note", note), *(Finding("error", f"{path}: {problem}") for problem in problems)]


def check_nms_command(script: Script, folder: Path | None) -> Iterator[Finding]:
    """Without `folder`, the file is not read."""
    try:
        path = nms.config_path(script, folder) if folder else None
        config = nms.read_config(path) if path else None
        settings = nms.settings_in(script, config)
    except AutotuneError as error:
        yield Finding("error", str(error))
        path, config, settings = None, None, {}
    for statement in script.find("nms_postprocess"):
        yield from _check_engine(statement, config)
        if config and statement.word("engine") != "nn_core":
            yield from _check_widths(script, config)
    if path and config is not None:
        yield from (Finding("error", f"{path.name}: {problem}") for problem in _file_problems(config))
    yield from (Finding("error", problem) for problem in _value_problems(settings))


def _check_engine(statement: Statement, config: nms.NmsConfig | None) -> Iterator[Finding]:
    if statement.word("engine") != "nn_core":
        return
    named = {statement.word("meta_arch"), *(value.text for value in statement.positional)}
    # The Model Zoo's files for the chip have input_division_factor, so there the engine is a choice.
    by_mistake = "input_division_factor" not in config if config else not nms.path_argument(statement)
    if "yolov8" in named:
        yield Finding("error", "The NMS of yolov8 cannot run on the chip. Write engine=cpu.")
    elif "yolov5" in named and by_mistake:
        yield Finding(
            "warning",
            "For yolov5, engine=nn_core applies the score threshold but not the IoU one, "
            "so each object gets several boxes. Write engine=cpu.",
        )


def _check_widths(script: Script, config: nms.NmsConfig) -> Iterator[Finding]:
    """A head is widened by its own name, or by that of its output layer."""
    count = sum(key in decoder for decoder in config.get("bbox_decoders", []) for key in nms.LAYER_KEYS)
    outputs = [f"output_layer{number + 1}" for number in range(count)]
    names, is_wide = [*map(bare, nms.layer_names(config)), *outputs], dict[str, bool]()
    for statement in script.find("quantization_param"):
        if (mode := statement.word("precision_mode")) and statement.positional:
            for leaf in statement.positional[0].leaves():
                # A mode may end with the width of the output, as a8_w8_a16 does.
                matches = fnmatch.filter(names, bare(leaf.text.strip("{} ")))
                is_wide |= dict.fromkeys(matches, re.findall(r"a(\d+)", mode)[-1:] == ["16"])
    if 0 < len(wide := [name for name in is_wide if is_wide[name]]) < count:
        yield Finding(
            "warning",
            f"Only some of the {count} NMS heads get 16 bits: {', '.join(wide)}. HailoRT refuses NMS over "
            "heads of mixed widths. Give 16 bits to all of them, or to none.",
        )


def _file_problems(config: nms.NmsConfig) -> Iterator[str]:
    if "bbox_decoders" not in config:
        yield "'bbox_decoders' is missing. Add it: a list with the stride and layer names of each scale."
    for form, problem in _WRONG_LAYER_NAMES:
        if name := next(filter(form.search, nms.layer_names(config)), None):
            yield f"'{name}' is {problem}."


def _value_problems(settings: nms.NmsConfig) -> Iterator[str]:
    for key in ("nms_scores_th", "nms_iou_th"):
        if not 0 <= settings.get(key, 0) <= 1:
            yield f"{key} must be between 0 and 1, not {settings[key]:g}."
    for key in ("classes", "max_proposals_per_class"):
        if settings.get(key, 1) < 1:
            yield f"{key} must be at least 1, not {settings[key]:g}."
