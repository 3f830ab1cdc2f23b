"""The NMS settings: in the JSON file that `nms_postprocess` names, and in the command itself."""

import json
import os
from pathlib import Path
from typing import Any

from autotune.errors import AutotuneError
from autotune.files import read_text
from autotune.hailo.alls import syntax
from autotune.hailo.alls.syntax import Script, Statement, Value

FILE_NAME = "nms_config.json"
LAYER_KEYS = ("reg_layer", "cls_layer", "objectness_layer", "encoded_layer", "combined_layer")
COMMAND_KEYS = ("nms_scores_th", "nms_iou_th", "image_dims", "classes")
MOST_BYTES = 1 << 20
_LONGEST_PATH = 4096
_ZOO_FOLDER = "postprocess_config"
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
            return _found(folder / os.path.expanduser(written.text.replace("\\", "/")), folder)
    return None


def _found(path: Path, folder: Path) -> Path:
    """A Model Zoo script's path leads nowhere once the script is copied, so its file is sought nearby."""
    if _ZOO_FOLDER not in path.parts[-3:] or os.path.exists(path):
        return path
    around = [folder, *Path(os.path.abspath(folder)).parents[:3]]
    places = [folder, *(each / inner / _ZOO_FOLDER for each in around for inner in ("", "cfg"))]
    if found := next((place / path.name for place in places if os.path.isfile(place / path.name)), None):
        return found
    raise AutotuneError(
        f"The NMS file {path} does not exist. Copy {path.name} from the Model Zoo's cfg/{_ZOO_FOLDER}/ "
        "to the script's folder."
    )


def read_config(path: Path) -> NmsConfig:
    return parse_config(read_text(path, "NMS file", most_bytes=MOST_BYTES), str(path))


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
        fix = "JSON needs straight double quotes and decimal points, and has no comments or trailing commas."
        raise AutotuneError(f"{path}:{error.lineno}:{error.colno}: {error.msg}. {fix}") from None
    except (RecursionError, ValueError):
        raise AutotuneError(f"{path} is too deeply nested or too large for an NMS file.") from None
    if problem := _shape_problem(config):
        raise AutotuneError(f"{path}: {problem}")
    return dict(config)


def settings_in(script: Script, config: NmsConfig | None) -> NmsConfig:
    """The file's settings and the command's. Where both have one, the command's counts."""
    written = {
        key: _whole(_value_of(value)) if key in _WHOLE_KEYS else _value_of(value)
        for statement in script.find("nms_postprocess")
        for key in COMMAND_KEYS
        if (value := statement.get(key))
    }
    if problem := _shape_problem(written):
        raise AutotuneError(f"In nms_postprocess, {problem}")
    return {**(config or {}), **written}


def with_setting(
    script: Script, config: NmsConfig | None, key: str, value: Any
) -> tuple[Script, NmsConfig | None]:
    """Change a setting wherever it is written. A new one goes in the file, if there is a file."""
    in_command = script.setting("nms_postprocess", key) is not None
    if in_command:
        script = syntax.set_argument(script, "nms_postprocess", key, json.dumps(value))
    if config is not None and (key in config or not in_command):
        config = {**config, key: list(value) if isinstance(value, tuple) else value}
    return script, config


def _value_of(value: Value) -> Any:
    if value.kind == "list":
        return [_value_of(item) for item in value.items]
    try:
        return float(value.text) if value.kind == "word" else value.text
    except ValueError:
        return value.text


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
