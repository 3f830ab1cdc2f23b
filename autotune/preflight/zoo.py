"""A Model Zoo network, merged with its `base` files, and what `init --zoo` takes over from it."""

import functools
import importlib.util
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import AfterValidator, AliasPath, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from autotune import values
from autotune.builder.config.loader import Origin, is_network
from autotune.builder.config.schema import Outputs, SearchFile
from autotune.builder.config.yaml_reader import read_yaml
from autotune.errors import AutotuneError
from autotune.hailo.alls import settings
from autotune.hailo.alls.settings import conversions_in, require_emulated
from autotune.hailo.alls.syntax import Script, parse
from autotune.model import onnx_file
from autotune.model.runner import Runner
from autotune.model.tflite import read_tflite
from autotune.preflight.problem.own_script import read_own_script
from autotune.preflight.problem.preprocessing import takes_photos
from autotune.preflight.problem.source_model import OnnxSource, SourceModel, load_model
from autotune.preflight.problem.task_detection import stated_in
from autotune.runtime.inputs import FROM_YUV, PACKED
from autotune.runtime.tasks.base import Layout
from autotune.runtime.tasks.box_layouts import box_layouts, lacks_anchors, with_metadata

_MOST_BASES = 30  # in one chain
_FOLDERS_UP = 4
_SCRIPT_FOLDERS = {"hailo10h": "hailo15h"}
_Names = Annotated[
    list[str], BeforeValidator(lambda names: [names] if isinstance(names, str) else names or [])
]
_Word = Annotated[str, AfterValidator(str.lower)]
_Numbers = list[Annotated[float, BeforeValidator(values.number)]]
CUT = "zoo"
_LETTERBOX_GREY = 114
# The Zoo's preprocessing functions, by `meta_arch`.
_FITS = {
    **dict.fromkeys(("yolo_v5", "centernet", "mobilenet_ssd_ar", "retinaface"), "letterbox"),
    **dict.fromkeys(("yolo_v3", "regnet_detection", "mobilenet_ssd", "face_ssd", "detr"), "stretch"),
    **dict.fromkeys(("basic_resnet", "mobilenet", "efficientnet"), "crop"),
}
_DECODED_AS_YOLOV5 = ("yolo_v5", "yolov5_seg")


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


class Imported(NamedTuple):
    search: SearchFile
    source: SourceModel
    notes: list[str]  # on what is not taken over


def import_network(path: Path, search: SearchFile, origin: Origin) -> Imported:
    """The search with the network's script, nodes, preprocessing and anchors, where they fit the model."""
    network, notes = read_network(path), list[str]()
    search, script = _with_script(search, network, path, notes)
    search, source = _with_nodes(search, origin, network, notes)
    if takes_photos(source.inputs[0]):
        stated = _preprocessing(network, script, source, notes)
        search = search.model_copy(update={"calibration": search.calibration.model_copy(update=stated)})
    if isinstance(source, OnnxSource):
        search = search.model_copy(update={"outputs": _outputs(network, source, notes)})
    if network.archs and search.arch not in network.archs:
        notes.append(f"The Zoo lists this network for {', '.join(network.archs)}, and not for {search.arch}.")
    return Imported(search, source, [*notes, *_graph_edits(network, script or parse(""))])


def _with_script(
    search: SearchFile, network: ZooNetwork, path: Path, notes: list[str]
) -> tuple[SearchFile, Script | None]:
    """A script from --script wins. The Zoo's is left out if `check` would refuse it."""
    if search.script or not network.script:
        own = read_own_script(search)
        return search, own.script if own else None
    if not (found := find_script(network.script, search.arch, path)):
        notes.append(
            f"The script {network.script} was not found for {search.arch}, so autotune writes its own. "
            "To use it, pass --script, or copy the Zoo's cfg/ folder beside the YAML."
        )
        return search, None
    scripted = search.model_copy(update={"script": found})
    try:
        own = read_own_script(scripted)
        script = own.script if own else parse("")
        require_emulated(script)
    except AutotuneError as error:
        notes.append(f"The script {found} is left out, so autotune writes its own. {error}")
        return search, None
    return scripted, script


def _with_nodes(
    search: SearchFile, origin: Origin, network: ZooNetwork, notes: list[str]
) -> tuple[SearchFile, SourceModel]:
    is_onnx = search.model.suffix.lower() != ".tflite"
    if is_onnx:
        model = onnx_file.read_onnx(search.model)
        names, inputs = onnx_file.names(model), set(onnx_file.declared_inputs(model))
    else:
        tflite = read_tflite(search.model)
        names, inputs = {*tflite.tensors, *tflite.inputs}, set(tflite.inputs)

    def usable(nodes: list[str], kind: str, instead: str) -> list[str]:
        if lacking := [node for node in nodes if node not in names]:
            notes.append(f"The model lacks the Zoo's {kind} nodes {', '.join(lacking)}. {instead}")
        return [] if lacking else nodes

    proposed = "The proposed end nodes are used, so the script's layer names may not fit."
    proposed = proposed if search.script else "The proposed end nodes are used."
    starts = usable(network.start_nodes, "start", "The chip's part starts at the inputs.")
    starts, ends = [] if set(starts) <= inputs else starts, usable(network.end_nodes, "end", proposed)
    for start_nodes, end_nodes in dict.fromkeys([(tuple(starts), tuple(ends)), ((), tuple(ends))]):
        space = search.space.model_copy(update={"end_nodes": {CUT: list(end_nodes)} if end_nodes else None})
        cut = search.model_copy(update={"start_nodes": list(start_nodes) or None, "space": space})
        if start_nodes or end_nodes:
            try:
                return cut, load_model(cut, Origin())
            except AutotuneError as error:
                kind, instead = ("start", "The inputs are used.") if start_nodes else ("end", proposed)
                notes.append(f"The Zoo's {kind} nodes do not fit this model. {error} {instead}")
    return search, load_model(search, origin)


def _preprocessing(
    network: ZooNetwork, script: Script | None, source: SourceModel, notes: list[str]
) -> dict[str, Any]:
    # The Zoo feeds RGB photos, so a swap on the chip means that the model takes BGR.
    swaps = network.bgr2rgb or (script is not None and "bgr_to_rgb" in conversions_in(script))
    fit = _FITS.get(network.preprocessing)
    stated = {"channels": "bgr" if swaps else "rgb", "fit": fit}
    if network.preprocessing and not fit:
        notes.append(f"The preprocessing '{network.preprocessing}' is unknown. Check calibration.fit.")
    padded_alike = network.preprocessing == "yolo_v5" and network.centered
    if fit == "letterbox" and not (padded_alike and network.padding_color == _LETTERBOX_GREY):
        notes.append("The Zoo pads photos in another way. autotune centres them on grey (114).")
    if source.starts_inside:
        notes.append("The Zoo's normalization is for its start nodes, and not for the model's input.")
        return stated
    mean, std = network.mean, network.std
    on_host = not network.normalize_in_net and (any(mean) or set(std) - {1})
    if script and settings.normalizations(script):
        if on_host:
            notes.append("The Zoo also normalizes on the host. Only the script's normalization is used.")
        return stated
    if script and network.normalize_in_net and not network.fold_normalization:
        mean, std = [0], [1]  # only the script's line counts, and it has none
    elif fit and not (mean or std):
        mean, std = [0], [1]
    channels = source.inputs[0].shape[2]
    if all(len(each) == channels or len(set(each)) == 1 for each in (mean, std)) and min(std) > 0:
        return stated | {"mean": mean, "std": std}
    notes.append(f"The YAML has no mean and std for an input with {channels} channels.")
    return stated


def _outputs(network: ZooNetwork, source: OnnxSource, notes: list[str]) -> Outputs:
    """State anchors only if the graph lacks them, and the classes only if the outputs leave them open."""
    size, random = source.inputs[0].size, np.random.default_rng(0)
    if not size or len(source.inputs) > 1:
        return Outputs()
    sample = {spec.name: spec.for_model(random.random(spec.shape)) for spec in source.inputs}
    outputs = Runner(source.graph.whole())(sample)

    def readings(section: Outputs) -> list[Layout]:
        return list(box_layouts(outputs, size, with_metadata(stated_in(section), source.metadata)))

    if not (found := readings(Outputs())) or not lacks_anchors(found[0]):
        return Outputs()
    if found[0].kind == "ssd":
        squares = [[side for each in level for side in (each, each)] for level in network.prior_sizes]
        levels = sorted(zip(network.prior_strides, squares, strict=False))
    else:
        sizes = network.anchor_sizes if network.postprocessing in _DECODED_AS_YOLOV5 else []
        levels = sorted(zip(network.strides, sizes, strict=False))
    try:
        section = Outputs(strides=[stride for stride, _ in levels], anchors=[each for _, each in levels])
        fitting = [each for each in readings(section) if each.anchors == stated_in(section).anchors]
        fitting = [each for each in fitting if each.strides == stated_in(section).strides]
    except ValueError:
        fitting = []
    if not fitting:
        notes.append("The model holds no anchors, and the YAML has none that fit. Set outputs.anchors.")
        return Outputs()
    notes.append("outputs.anchors are the Zoo's. If your training changed the anchors, correct them.")
    counts = {each.classes - each.background for each in fitting}
    is_open = len(counts) > 1 and network.classes in counts
    return section.model_copy(update={"classes": network.classes if is_open else None})


def _graph_edits(network: ZooNetwork, script: Script) -> Iterator[str]:
    """Name the edits that the Zoo's own code makes, unless the script makes them too."""
    conversions = set(conversions_in(script))
    in_script = {
        "bgr2rgb": "bgr_to_rgb" in conversions,
        "yuv2rgb": bool(conversions & FROM_YUV),
        **{packing: packing in map(PACKED.get, conversions) for packing in ("yuy2", "nv12", "rgbx")},
        "input_resize": bool(settings.outer_size(script)),
        **dict.fromkeys(("flip", "channels_remove", "split_output"), False),
        **dict.fromkeys(("change_activations", "integrated_postprocessing"), False),
    }
    for edit in (edit for edit, is_made in in_script.items() if getattr(network, edit) and not is_made):
        yield f"The Zoo's code makes the edit {edit} (hn_editor). This search builds without it."
    if network.start_node_shapes:
        yield "parser.start_node_shapes is not used. Set space.resolution instead."
