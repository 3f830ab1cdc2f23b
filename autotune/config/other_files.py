"""Files that people give in place of a search file or a model, and the command to use instead."""

from __future__ import annotations

import os
import shlex
from contextlib import suppress
from pathlib import Path

from autotune.config.yaml_reader import read_yaml
from autotune.errors import AutotuneError

_ZOO_SECTIONS = {"base", "network", "parser", "paths", "preprocessing", "postprocessing", "hn_editor"}


def refuse_other_file(path: Path) -> None:
    """Raise if the file is a HAR, a Model Zoo network YAML or an Ultralytics data.yaml."""
    name, suffix, raw = shlex.quote(str(path)), path.suffix.lower(), None
    if suffix == ".har":
        raise AutotuneError(
            f"{path} is a HAR, which is already parsed, so its resolution and end nodes are fixed. Give the "
            "ONNX or TFLite file that it came from: `autotune init MODEL.onnx --script SCRIPT.alls`, or "
            "`autotune init MODEL.onnx --zoo NETWORK.yaml` if the Model Zoo made it."
        )
    if suffix in (".yaml", ".yml") and os.path.isfile(path):
        with suppress(AutotuneError):  # its real reader reports that
            raw = read_yaml(path)[0]
    if not isinstance(raw, dict) or raw.keys() & {"model", "arch", "calibration", "recipe_format"}:
        return
    if is_network(raw):
        raise AutotuneError(
            f"{path} is a Model Zoo network YAML. Write a search file from it with "
            f"`autotune init MODEL.onnx --zoo {name}`."
        )
    if raw.keys() & {"train", "val"}:
        raise AutotuneError(
            f"{path} is an Ultralytics data set. Name the model, and pass the data with --calib: "
            f"`autotune run MODEL.onnx --calib {name} --arch ARCH`."
        )


def is_network(raw: object) -> bool:
    return isinstance(raw, dict) and "model" not in raw and bool(_ZOO_SECTIONS & raw.keys())
