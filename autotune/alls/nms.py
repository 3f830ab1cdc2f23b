"""The JSON file that `nms_postprocess` names."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from autotune.alls.syntax import Script, Statement, Value
from autotune.errors import AutotuneError
from autotune.files import read_text

FILE_NAME = "nms_config.json"
LAYER_KEYS = ("reg_layer", "cls_layer", "objectness_layer", "encoded_layer", "combined_layer")
_LONGEST_PATH = 4096
_NUMBER_KEYS = ("nms_scores_th", "nms_iou_th", "max_proposals_per_class", "classes")
_WHOLE_KEYS = ("classes", "image_dims", "max_proposals_per_class", "regression_length", "stride")

NmsConfig = dict[str, Any]


def path_argument(statement: Statement) -> Value | None:
    return statement.get("config_path") or next((v for v in statement.positional if v.kind == "string"), None)


def config_path(script: Script, folder: Path) -> Path | None:
    for statement in script.find("nms_postprocess"):
        if written := path_argument(statement):
            if len(written.text) > _LONGEST_PATH:
                raise AutotuneError(f"The NMS path {written.text[:40]}... is too long. Check its quotes.")
            return folder / os.path.expanduser(written.text.replace("\\", "/"))
    return None


def read_config(path: Path) -> NmsConfig:
    return parse_config(read_text(path, "NMS file", most_bytes=1 << 20), str(path))


def parse_config(text: str, path: str) -> NmsConfig:
    def unique(pairs: list[tuple[str, Any]]) -> NmsConfig:
        mapping: NmsConfig = {}
        for name, value in pairs:
            if name in mapping:
                raise AutotuneError(f"{path}: duplicate key '{name}'. Keep one of the two.")
            mapping[name] = _whole(value) if name in _WHOLE_KEYS else value
        return mapping

    try:
        config = json.loads(text.replace("\u00a0", " "), object_pairs_hook=unique)
    except json.JSONDecodeError as error:
        cure = "JSON needs straight double quotes and decimal points, and has no comments or trailing commas."
        raise AutotuneError(f"{path}:{error.lineno}:{error.colno}: {error.msg}. {cure}") from None
    except (RecursionError, ValueError):
        raise AutotuneError(f"{path} is too deeply nested or too large for an NMS file.") from None
    if problem := _shape_problem(config):
        raise AutotuneError(f"{path}: {problem}")
    return dict(config)


def _whole(value: Any) -> Any:
    """80.0 is 80, as a spreadsheet or a script may have written it."""
    if isinstance(value, list):
        return [item if isinstance(item, list) else _whole(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e12  # Python's JSON also lets NaN through


def _shape_problem(config: Any) -> str | None:
    if not isinstance(config, dict):
        return "an NMS file holds one JSON object, in { }."
    for key in _NUMBER_KEYS:
        if not _is_number(config.get(key, 0)):
            return f"'{key}' must be a number, without quotes."
    dims = config.get("image_dims", [1, 1])
    if not (isinstance(dims, list) and len(dims) == 2 and all(map(_is_number, dims))):
        return "'image_dims' must be [height, width], as numbers."
    decoders = config.get("bbox_decoders", [])
    if not (isinstance(decoders, list) and all(isinstance(decoder, dict) for decoder in decoders)):
        return "'bbox_decoders' must be a list of objects."
    return None


def layer_names(config: NmsConfig) -> list[str]:
    decoders = config.get("bbox_decoders", [])
    return [str(decoder[key]) for decoder in decoders for key in LAYER_KEYS if decoder.get(key)]
