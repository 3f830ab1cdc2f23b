"""A search from its file and flags, with every fault traced to the line or flag that caused it."""

import os
import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from autotune.builder.config.flags import NO_FLAGS, Flags, flag_for
from autotune.builder.config.schema import SearchFile, keys_of
from autotune.builder.config.yaml_reader import read_yaml
from autotune.errors import AutotuneError, Key, suggestion

SectionT = TypeVar("SectionT", bound=BaseModel)
_MODEL_SUFFIXES = (".onnx", ".tflite", ".pt", ".pth", ".h5", ".keras", ".pb", ".har", ".hef", ".safetensors")
_SECTIONS = ("calibration", "space", "goal", "budget", "limits", "device")
_ZOO_SECTIONS = {"base", "network", "parser", "paths", "preprocessing", "postprocessing", "hn_editor"}


@dataclass
class Origin:
    """Where each setting came from."""

    file: Path | None = None
    lines: dict[Key, int] = field(default_factory=dict)
    flags: dict[Key, str] = field(default_factory=dict)
    doubts: list[str] = field(default_factory=list)  # valid values that may not be what was meant
    folder: Path | None = None  # where score_command runs, if not beside the file

    @property
    def score_folder(self) -> Path:
        return self.folder or (self.file.absolute().parent if self.file else Path.cwd())

    def of(self, key: Key) -> str:
        for length in range(len(key), 0, -1):
            if key[:length] in self.flags:
                return f"{self.flags[key[:length]]}: "
            if key[:length] in self.lines:
                name = ".".join(part for part in key if isinstance(part, str))
                return f"{self.file}:{self.lines[key[:length]]}: {name}: "
        return f"{self.file}: " if self.file else ""

    @contextmanager
    def blame(self, *key: str | int) -> Iterator[None]:
        """Prefix an error from the block with the place of its own key, or else of this one."""
        try:
            yield
        except AutotuneError as error:
            raise AutotuneError(f"{self.of(error.key or key)}{error}") from None


def is_model(path: Path) -> bool:
    """Formats that autotune cannot read count too, so that the model reader can say how to convert them."""
    return path.suffix.lower() in _MODEL_SUFFIXES


def load_search(source: Path, flags: Flags = NO_FLAGS) -> tuple[SearchFile, Origin]:
    """`source` is a search file or a model."""
    source = Path(os.path.expanduser(source))
    refuse_other_file(source)
    if is_model(source):
        origin, folder, raw = Origin(), Path.cwd(), {"model": str(source)}
    elif source.suffix.lower() == ".alls":
        raise AutotuneError(f"{source} is a model script. Name the model, and pass --script {source}.")
    else:
        raw, lines = read_yaml(source)
        origin, folder = Origin(source, lines), source.absolute().parent
        if not isinstance(raw, dict):
            raise AutotuneError(
                f"{source}: {_why_no_search(raw)} `autotune init MODEL` writes a search file."
            )
    settings = _with_shorthands(raw)
    _apply_flags(settings, flags, origin)
    search = validate(SearchFile, settings, origin, (), folder)
    sizes = search.space.resolution or []
    if len(sizes) == 2 and not re.search(r"[^\d\s,'\[\]]", str(settings["space"]["resolution"])):
        # Ultralytics writes one resolution as [height, width].
        height, width = (size.partition("x")[0] for size in sizes)
        origin.doubts.append(
            f"{origin.of(('space', 'resolution'))}These are two resolutions, {sizes[0]} and {sizes[1]}. "
            f"For one rectangle, write {height}x{width}."
        )
    return search, origin


def override(section: SectionT, name: str, flags: Flags) -> SectionT:
    """A stored section, such as the goal, with the flags that concern it applied."""
    settings, origin = {name: section.model_dump()}, Origin()
    _apply_flags(settings, flags, origin)
    return validate(type(section), settings[name], origin, (name,), Path.cwd())


def _why_no_search(raw: object) -> str:
    if not raw:
        return "the file is empty."
    if isinstance(raw, str) and raw.lower().startswith(tuple(f"{key}:" for key in keys_of(None))):
        return "each colon needs a space after it, as in `model: best.onnx`."
    return "this is neither a search file nor an .onnx or .tflite model."


def _with_shorthands(raw: Mapping[str, Any]) -> dict[str, Any]:
    settings = {key: value for key, value in raw.items() if value or key not in _SECTIONS}
    for section, key in (("calibration", "data"), ("device", "host")):
        if isinstance(settings.get(section), str):
            settings[section] = {key: settings[section]}
    settings.setdefault("calibration", {})
    return settings


def _apply_flags(settings: dict[str, Any], flags: Flags, origin: Origin) -> None:
    if flags.sets_the_clock and isinstance(settings.get("budget"), dict):
        settings["budget"].update(hours=None, until=None)
    for key, flag, value in flags.given():
        section = settings if len(key) == 1 else settings.setdefault(str(key[0]), {})
        if isinstance(section, dict):
            section[str(key[-1])] = value
            origin.flags[key] = flag


def validate(model: type[SectionT], settings: Any, origin: Origin, prefix: Key, folder: Path) -> SectionT:
    try:
        return model.model_validate(settings, context={"folder": folder})
    except ValidationError as error:
        # A misspelt key also makes the right one look missing, so unknown keys come first.
        faults = sorted(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
        top = SearchFile if prefix else model
        messages = [_describe(fault, (*prefix, *fault["loc"]), origin, top) for fault in faults[:10]]
        raise AutotuneError("\n".join(dict.fromkeys(messages))) from None


def _describe(fault: Mapping[str, Any], key: Key, origin: Origin, top: type[BaseModel]) -> str:
    if fault["type"] == "missing":
        flag = f", or pass {flag_for(key)}" if flag_for(key) else ""
        dotted = ".".join(map(str, key))
        where = "a search file" if top is SearchFile else "the file"
        return f"{origin.of(())}'{dotted}' is missing. Set it in {where}{flag}."
    if fault["type"] == "extra_forbidden":
        return f"{origin.of(key)}Unknown key '{key[-1]}'.{_fix_for_unknown(key, top)}"
    if fault["type"] == "model_type":
        return f"{origin.of(key)}Give indented `key: value` lines here.{suggestion('', keys_of(key[0], top))}"
    if fault["type"] == "dict_type":
        return f"{origin.of(key)}Give indented `name: value` lines here."
    return origin.of(key) + str(fault["msg"]).removeprefix("Value error, ")


def _fix_for_unknown(key: Key, top: type[BaseModel]) -> str:
    name, section = str(key[-1]), key[0] if len(key) > 1 else None
    if name[:1].isdigit():
        return " Inside { }, a comma separates entries: decimals need a point, and lists need [ ]."
    if name.partition(":")[0] in keys_of(section, top):
        return " The colon needs a space after it."
    if name in keys_of(None, top):
        return " It belongs at the top level, without indentation."
    homes = [home for home in keys_of(None, top) if name in keys_of(home, top)]
    return f" It belongs under '{homes[0]}:'." if homes else suggestion(name, keys_of(section, top))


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
