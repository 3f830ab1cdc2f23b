"""A commented search file, fitted to a model."""

import json
import os
import textwrap
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader
from pydantic import ValidationError

from autotune.builder.compilers.registry import DFC
from autotune.builder.config.flags import Flags
from autotune.builder.config.loader import Origin, is_model, load_search, refuse_other_file
from autotune.builder.config.programs import PROGRAMS
from autotune.builder.config.schema import SearchFile, Space
from autotune.builder.recipe import knobs
from autotune.data.collection import holds_model_ready_floats, sources_in
from autotune.data.sources import splits
from autotune.data.split import is_photo
from autotune.errors import AutotuneError
from autotune.files import scratch_folder_here, write_text
from autotune.hailo.alls.syntax import Script, parse
from autotune.hailo.sandbox.beside.survey import gpus
from autotune.preflight.problem import preprocessing
from autotune.preflight.problem.float_model import examine
from autotune.preflight.problem.own_script import read_own_script
from autotune.preflight.problem.source_model import OnnxSource, SourceModel, can_resize, load_model
from autotune.preflight.space import graphs, script_knobs
from autotune.preflight.zoo import import_network
from autotune.runtime.inputs import InputSpec
from autotune.runtime.photos import decode

SCHEMA_FILE = "search.schema.json"
_PHOTOS_SAMPLED = 32
_AMPLE_IMAGES = 1024


def search_schema() -> dict[str, Any]:
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", **SearchFile.model_json_schema()}
    for section in (schema, *schema["$defs"].values()):
        for key, entry in section["properties"].items():
            forms = [] if key in section.get("required", ()) else [{"type": "null"}]  # left blank
            if key in ("calibration", "device"):  # just its main value
                forms.append({"type": "string"})
            if forms:
                hints = {name: entry.pop(name) for name in ("description", "default") if name in entry}
                section["properties"][key] = {**hints, "anyOf": [entry, *forms]}
    return schema


def write_search_file(
    model: Path, output: Path, flags: Flags, *, force: bool, zoo: Path | None = None
) -> list[str]:
    """Write the file, and return what the user must still fill in or know. `zoo` is a network YAML."""
    _check_names(model, output, force=force)
    usual = replace(flags, arch=flags.arch or "hailo8l", calib=flags.calib or "photos")
    search, origin = load_search(model, usual)
    if zoo:
        search, source, zoo_notes = import_network(zoo, search, origin)
    else:
        source, zoo_notes = load_model(search, origin), []
    if search.program and (
        problems := PROGRAMS[search.program].problems(search.arch, search.classes or source.class_names)
    ):
        raise AutotuneError(" ".join(["--for:", *problems]))
    with origin.blame("script"):
        own = read_own_script(search)
    script = own.script if own else None
    heads, spec, assumption = source.heads(), source.inputs[0], None
    family = preprocessing.family_of(source.metadata, has_yolo_head=bool(heads))
    scripted = script and script.find("normalization") and not source.starts_inside
    if preprocessing.takes_photos(spec) and (family or scripted or search.calibration.std):
        (spec, *_), assumption = preprocessing.infer_inputs(
            source.inputs, search.calibration, script, family, starts_inside=source.starts_inside
        )
    data = search.calibration.data if flags.calib else None
    is_open = not (scripted or search.calibration.std or (family and family.is_certain))
    if data and is_open and can_resize(source, raw_pixels=True):
        spec, assumption = _from_labels(search, origin, source) or (spec, assumption)
    with origin.blame("calibration", "data"):
        fed_as_it_is = not assumption and bool(data and holds_model_ready_floats(data, source.inputs))
        aspect = _aspect(data) if data and spec.fit != "crop" else None
    must_ask = preprocessing.takes_photos(spec) and not assumption and not fed_as_it_is
    cuts = list(source.cuts.items()) if isinstance(source, OnnxSource) or search.space.end_nodes else []
    cuts = [] if source.splits else cuts  # a list of nodes cannot state a split, so the search proposes it
    text = _render(
        output,
        search=search,
        spec=spec,
        assumption=assumption,
        must_ask=must_ask,
        space=_choices(search, script or parse(""), source),
        sizes=source.sizes(aspect) if can_resize(source, raw_pixels=not fed_as_it_is) else [source.native],
        cuts=dict(cuts[:1] if script and script.find("nms_postprocess") else cuts),
        has_head=bool(heads),
        zoo=zoo,
        zoo_notes=zoo_notes,
    )
    output.absolute().parent.mkdir(parents=True, exist_ok=True)
    write_text(output, text)
    if force or not output.with_name(SCHEMA_FILE).exists():
        write_text(output.with_name(SCHEMA_FILE), json.dumps(search_schema(), indent=2) + "\n")
    to_do = {
        f"Set arch, which now says {search.arch}.": not flags.arch and not zoo,
        f"The script and arch are for {search.arch}. For another chip, run init again with --arch.": bool(zoo)
        and not flags.arch,
        "Set calibration.data.": not data,
        "Set calibration.mean, std and channels: the model does not say what it takes.": must_ask,
    }
    return [*zoo_notes, *(task for task, is_open in to_do.items() if is_open)]


def _from_labels(search: SearchFile, origin: Origin, source: SourceModel) -> tuple[InputSpec, str] | None:
    """The preprocessing that a search would choose by the labels, and a sentence that states it."""
    with suppress(AutotuneError):  # `check` names what is wrong with the data
        held_out = splits(search.calibration.data, search.validation)[1]
        if held_out and held_out.read_labels:
            with scratch_folder_here() as folder:
                examined = examine(search, origin, source, folder)
            return examined.spec.inputs[0], examined.assumption
    return None


def _check_names(model: Path, output: Path, *, force: bool) -> None:
    refuse_other_file(model)
    if not is_model(model):
        raise AutotuneError(f"{model} is no .onnx or .tflite file. Name the model itself.")
    if os.path.isdir(output) or is_model(output) or output.suffix.lower() == ".alls":
        raise AutotuneError(f"-o {output} is no name for a search file. Give one such as search.yaml.")
    if os.path.lexists(output) and not force:
        raise AutotuneError(f"{output} exists. Choose another name with -o, or pass --force.")


def _choices(search: SearchFile, script: Script, source: SourceModel) -> dict[str, list[str]]:
    """The default choices as YAML, without a value of the script's that a search file cannot state."""
    known = script_knobs.SpaceContext(
        _AMPLE_IMAGES, source.parameters, source.workload, bool(gpus()), DFC, source.first_cut
    )
    space = script_knobs.script_knobs(search, script, known)[0]
    written: dict[str, list[str]] = {knob: [] for knob in space}
    for knob, labels in space.items():
        for label in labels:
            value = knobs.as_written({knob: label})[knob]
            with suppress(ValidationError):
                Space.model_validate({knob: [value]})
                written[knob].append(json.dumps(value).replace('"', ""))
    return written


def _render(output: Path, **facts: Any) -> str:
    def quoted(text: str) -> str:
        return json.dumps(text, ensure_ascii=False)

    def relative(path: Path) -> str:
        # `..` leads out of a linked folder's target, not back along the link.
        return quoted(os.path.relpath(path.parent.resolve() / path.name, output.absolute().parent.resolve()))

    environment = Environment(
        loader=PackageLoader(__package__, "."), trim_blocks=True, keep_trailing_newline=True
    )
    environment.globals.update(
        wrapped=partial(textwrap.wrap, width=108, break_long_words=False, break_on_hyphens=False),
        relative=relative,
        written=preprocessing.written,
        quoted=quoted,
        knobs=knobs.KNOBS,
    )
    return environment.get_template("search.yaml.j2").render(schema=SCHEMA_FILE, **facts)


def _aspect(data: Path) -> float | None:
    found = []
    for photo in filter(is_photo, sources_in(data)[0][:_PHOTOS_SAMPLED]):
        with suppress(ValueError, OSError):
            found.append(decode(photo.read_bytes(), at_least=64)[1])
    return graphs.photo_aspect(found) if found else None
