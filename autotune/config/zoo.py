"""A Model Zoo network YAML, merged with its `base` files, and the script that it names."""

from __future__ import annotations

import functools
import importlib.util
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, AliasPath, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from autotune import values
from autotune.config.other_files import is_network
from autotune.config.yaml_reader import read_yaml
from autotune.errors import AutotuneError

_MOST_BASES = 30  # in one chain
_FOLDERS_UP = 4
_SCRIPT_FOLDERS = {"hailo10h": "hailo15h"}

_Names = Annotated[
    list[str], BeforeValidator(lambda names: [names] if isinstance(names, str) else names or [])
]
_Word = Annotated[str, AfterValidator(str.lower)]
_Numbers = list[Annotated[float, BeforeValidator(values.number)]]


def _at(path: str, default: Any = None) -> Any:
    first, *rest = path.split(".")
    return Field(default, validation_alias=AliasPath(first, *(int(p) if p.isdigit() else p for p in rest)))


class ZooNetwork(BaseModel):
    """The keys that autotune takes over, or must say that it cannot."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    start_nodes: _Names = _at("parser.nodes.0", [])
    end_nodes: _Names = _at("parser.nodes.1", [])
    start_node_shapes: Any = _at("parser.start_node_shapes")
    normalize_in_net: bool = _at("parser.normalization_params.normalize_in_net", False)
    fold_normalization: bool = _at("parser.normalization_params.fold_normalization", False)
    mean: _Numbers = _at("parser.normalization_params.mean_list", [])
    std: _Numbers = _at("parser.normalization_params.std_list", [])
    preprocessing: _Word = _at("preprocessing.meta_arch", "")
    padding_color: float = _at("preprocessing.padding_color", 0)
    centered: bool = _at("preprocessing.centered", True)
    script: str = _at("paths.alls_script", "")
    postprocessing: _Word = _at("postprocessing.meta_arch", "")
    anchor_sizes: list[_Numbers] = _at("postprocessing.anchors.sizes", [])
    strides: list[int] = _at("postprocessing.anchors.strides", [])
    prior_sizes: list[_Numbers] = _at("postprocessing.anchors.min_sizes", [])
    prior_strides: list[int] = _at("postprocessing.anchors.steps", [])
    classes: int = _at("evaluation.classes", 0)
    archs: _Names = _at("info.supported_hw_arch", [])
    bgr2rgb: bool = _at("hn_editor.bgr2rgb", False)
    yuv2rgb: bool = _at("hn_editor.yuv2rgb", False)
    yuy2: bool = _at("hn_editor.yuy2", False)
    nv12: bool = _at("hn_editor.nv12", False)
    rgbx: bool = _at("hn_editor.rgbx", False)
    flip: bool = _at("hn_editor.flip", False)
    input_resize: bool = _at("hn_editor.input_resize.enabled", False)
    channels_remove: bool = _at("hn_editor.channels_remove.enabled", False)
    split_output: bool = _at("hn_editor.output_scheme.split_output", False)
    change_activations: bool = _at("hn_editor.output_scheme.change_activations.enabled", False)
    integrated_postprocessing: bool = _at("hn_editor.output_scheme.integrated_postprocessing.enabled", False)


def read_network(path: Path) -> ZooNetwork:
    """Read a network YAML. A value of its own wins over its bases', and a later base over an earlier one."""
    merged = _with_bases(path, (), {})
    if not is_network(merged):
        raise AutotuneError(f"{path} is not a Model Zoo network YAML. Name a file from cfg/networks/.")
    settings = _resolved(merged, merged)
    nodes = settings["parser"].get("nodes", []) if isinstance(settings.get("parser"), dict) else []
    if not isinstance(nodes, list) or len(nodes) not in (0, 2):
        raise AutotuneError(f"{path}: parser.nodes must be [start, end]. Each is null, a name or a list.")
    try:
        return ZooNetwork.model_validate(settings)
    except ValidationError as error:
        fault = error.errors()[0]
        key = ".".join(part for part in fault["loc"] if isinstance(part, str))
        problem = fault["msg"].removeprefix("Value error, ").rstrip(".")
        raise AutotuneError(f"{path}: {key}: {problem}. Correct it in this file or in its base.") from None


def find_script(name: str, arch: str, network_file: Path) -> Path | None:
    """Find a script as the Zoo does, the chip's own before the generic one. One beside the YAML is first."""
    name, folders = os.path.expanduser(name.replace("\\", "/")), list(_cfg_folders(network_file))
    inside = (f"alls/{_SCRIPT_FOLDERS.get(arch, arch)}/base", "alls/generic")
    places = [folders[0], *(folder / each for folder in folders for each in inside)]
    return next((place / name for place in places if os.path.isfile(place / name)), None)


def _cfg_folders(file: Path) -> Iterator[Path]:
    """Where the Zoo's cfg/ folder may be: around the file, in a clone nearby, or in the installed Zoo."""
    for folder in (*Path(os.path.abspath(file)).parents[:_FOLDERS_UP], *file.resolve().parents[:2], Path()):
        yield folder
        yield from (folder / f"{'hailo_model_zoo/' * depth}cfg" for depth in range(3))
    if installed := importlib.util.find_spec("hailo_model_zoo"):
        yield from (Path(folder, "cfg") for folder in installed.submodule_search_locations or ())


def _with_bases(path: Path, children: tuple[Path, ...], done: dict[Path, dict[str, Any]]) -> dict[str, Any]:
    real = Path(os.path.realpath(path))
    if real in children or len(children) > _MOST_BASES:
        chain = " -> ".join(file.name for file in (*children, real))
        raise AutotuneError(f"The base files never end: {chain}. Remove one of these base entries.")
    if real not in done:
        raw, lines = read_yaml(path, "Model Zoo YAML")
        if not isinstance(raw, dict):
            raise AutotuneError(f"{path} is not a Model Zoo YAML: it has no `key: value` lines.")
        names = raw.get("base") or []
        bases = [
            _with_bases(_find_base(name, path, lines[("base",)], children), (*children, real), done)
            for name in (names if isinstance(names, list) else [names])
        ]
        done[real] = functools.reduce(_merged, [*bases, raw])
    return done[real]


def _find_base(name: object, file: Path, line: int, children: tuple[Path, ...]) -> Path:
    if not isinstance(name, str) or not name:
        raise AutotuneError(f"{file}:{line}: base must list file names, such as base/yolov8.yaml.")
    base = Path(os.path.expanduser(name.replace("\\", "/")))
    places = [folder / base for each in (*children[:1], file) for folder in _cfg_folders(each)]
    # Files that were copied into one folder. A network may have the same name as its base.
    places += [file.with_name(base.name)] if base.name not in ("", file.name) else []
    if found := next(filter(os.path.isfile, places), None):
        return found
    raise AutotuneError(
        f"{file}:{line}: its base file {name} was not found. That path starts in the Model Zoo's cfg/ "
        "folder. Name the YAML inside the Zoo's cfg/networks/, or copy the Zoo's cfg/ folder beside it."
    )


def _merged(base: Any, child: Any) -> Any:
    """Mappings merge, and all else is replaced. A key with nothing after it changes no mapping."""
    if isinstance(base, dict) and (isinstance(child, dict) or child == ""):
        return base | {key: _merged(base.get(key), value) for key, value in dict(child).items()}
    return child


def _resolved(value: Any, root: dict[str, Any]) -> Any:
    """The value with its `${a.b}` references followed, and without the keys that have no value."""
    if isinstance(value, dict):
        entries = ((key, _resolved(each, root)) for key, each in value.items())
        return {key: each for key, each in entries if each not in (None, "")}

    def target(path: str) -> Any:
        found: Any = root
        for key in path.split("."):
            found = found.get(key) if isinstance(found, dict) else None
        return found

    for _ in range(_MOST_BASES):  # references may form a ring
        if not (isinstance(value, str) and (match := re.search(r"\$\{([\w.]+)\}", value))):
            break
        found = target(match[1])
        value = found if match[0] == value else value.replace(match[0], str(found)[:200], 1)
    return value
