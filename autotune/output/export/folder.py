"""Writing an export: its folder, its recipe, and the manifest that says how to feed it."""

import json
import os
import shutil
from contextlib import suppress
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml
from jinja2 import Environment, PackageLoader

from autotune.builder.builder import Builder
from autotune.builder.config.flags import Options
from autotune.builder.config.recipe_file import RECIPE_FILE, RECIPE_FORMAT
from autotune.builder.config.schema import Limits
from autotune.builder.pipeline import preprocessing_of
from autotune.builder.recipe import knobs
from autotune.builder.spec import BuildSpec
from autotune.builder.stages.cache import StageCache
from autotune.errors import AutotuneError
from autotune.files import scratch_folder
from autotune.output.export import deployment, programs, runnable
from autotune.output.export.deployment import Build
from autotune.output.export.steps import NEVER_COMPILED, WrittenSteps, write_steps
from autotune.output.export.target import beside, hashes_in, record_in, require_room, swap_in, write_record
from autotune.output.text import on_chip
from autotune.runtime.self_test import SAMPLES_FILE
from autotune.runtime.steps import Entry
from autotune.search.results.goal import minimums


def write_export(build: Build, folder: Path, options: Options) -> list[str]:
    """Write the folder, and return what the user should know. A failure leaves the folder as it was."""
    if record_in(folder) or not folder.is_dir():  # otherwise the refusal can name every file in the way
        require_room(folder, [], force=options.force)
    with scratch_folder(beside(folder)) as scratch:
        staging = scratch / "export"
        staging.mkdir()
        written = write_steps(build, _spare_builder(build, scratch), staging, with_data=options.with_data)
        pipeline, warnings = written.pipeline, written.warnings
        write_recipe_file(build, staging / RECIPE_FILE, folder)
        runnable.write(build, staging)
        if options.with_data:
            shutil.copyfile(Path(__file__).with_name("rebuild.py.txt"), staging / "rebuild.py")
            warnings.append(_data_warning(staging))
        program = options.flags.program or (build.verdict.result.hef and build.spec.program)
        usage = programs.write(program, build, pipeline, staging) if program else []
        names = os.listdir(staging)
        facts = describe(build, written)
        write_record(staging, hashes_in(staging), **facts)
        warnings += swap_in(staging, folder, force=options.force)
    main = [*sorted(name for name in names if name.endswith(".hef")), runnable.SCRIPT, RECIPE_FILE]
    return [
        f"Wrote {folder}: {', '.join(main)} and {len(names) + 1 - len(main)} more.",
        *(f"Warning: {warning}" for warning in warnings),
        *(usage or runnable.usage(build, folder)),
    ]


def _data_warning(folder: Path) -> str:
    files = sorted(path.name for pattern in ("calibration*", SAMPLES_FILE) for path in folder.glob(pattern))
    return (
        f"{' and '.join(files)} hold your own photos or samples. Share this folder only as you would those."
    )


def _spare_builder(build: Build, scratch: Path) -> Builder:
    """The model and the data are made again outside the study, which a search may be using."""
    spec, cache, spare = build.spec, StageCache(build.files), scratch / "files"
    for source in (spec.model, spec.data, *spec.exports.values()):
        if not cache.has(source.input):
            raise AutotuneError(
                f"{build.files / source.input.path} is missing or damaged. "
                f"Copy {build.files.name} whole along with the study's .db file."
            )
    spare.mkdir()
    (spare / "inputs").symlink_to(build.files.absolute() / "inputs")
    runs = (run for run in build.verdict.result.stages if run.name in ("prepare", "split"))
    StageCache(spare).adopt(build.files, [Path(run.folder).name for run in runs])
    return Builder(spec, spare, Limits())


def describe(build: Build, written: WrittenSteps) -> dict[str, Any]:
    spec, recipe, row, result = build.spec, build.recipe, build.verdict, build.verdict.result
    has_layers = bool(recipe.layers_16bit or recipe.layers_4bit or recipe.layers_clipped)
    of_hefs = {"parts": written.builds} if result.parts else written.builds[0]
    device = (
        row.speed.latest.model_dump(include={"host", "chip", "runtime", "batch_size"}) if row.speed else None
    )
    return {
        **build.manifest,
        "compiled": result.hef is not None,
        "note": on_chip.checked(row) if result.hef else NEVER_COMPILED,
        "goal": build.goal.model_dump(),
        "metrics": [
            {"name": name, "value": value, "source": row.score.source}
            for name, value in row.score.metrics.items()
        ],
        "class_names": spec.class_names,
        "snr_by_output": result.score.snr_by_output,
        "applied_level": result.applied_level,
        "share_4bit": result.share_4bit,
        "layers_16bit": recipe.layers_16bit,
        "layers_4bit": recipe.layers_4bit,
        "device": device,
        "versions": {
            "autotune": version("hailo-autotune"),
            "compiler": result.compiler_version or spec.compiler_version,
        },
        "sources": _sources(spec, recipe.resolution),
        "inputs": deployment.input_formats(build, written.pipeline),
        "outputs": deployment.outputs(build),
        "tail_inputs": written.tail_inputs,
        "host_steps": deployment.host_steps(build, written.pipeline, written.tail_inputs),
        "pipeline": written.pipeline,
        "preprocessing": preprocessing_of(spec, recipe.resolution, build.script),
        "decoding": _decoding(spec, written.pipeline) | {"head": written.head and asdict(written.head)},
        "build": {  # what rebuild.py reads
            "arch": recipe.arch,
            "model": spec.model.name,
            **of_hefs,
            "lacks_layer_lines": has_layers and not result.hef,
        },
    }


def _decoding(spec: BuildSpec, pipeline: list[Entry]) -> dict[str, Any]:
    """The decoder, as it was scored."""
    if spec.is_tflite:  # its layout is recognized from the chip's outputs
        return asdict(spec.task) | {
            "layout": None,
            "outputs": [port["tensor"] for port in pipeline[0]["outputs"]],
        }
    layout = spec.task.layout
    return asdict(spec.task) | {"outputs": [*layout.outputs, *filter(None, [layout.prototypes])]}


def _sources(spec: BuildSpec, resolution: str) -> dict[str, dict[str, str]]:
    """A file's hash is the original's. A folder of photos has none, so it is that of the study's copy."""
    model, script = spec.exports.get(resolution, spec.model), spec.script_file
    found = {"model": (model, model.fingerprint), "calibration": (spec.data, spec.data.sha256)}
    if script:
        found["script"] = (script, script.fingerprint)
    return {
        role: {"name": Path(source.origin).name, "sha256": sha256} for role, (source, sha256) in found.items()
    }


def write_recipe_file(build: Build, path: Path, final_folder: Path) -> None:
    recipe, settings = build.portable_recipe(), {}
    for name, choice in recipe.settings.items():
        written = knobs.as_written({name: choice})[name]
        with suppress(ValueError):  # a choice that only a script can state is in the script
            settings[name] = (knobs.KNOBS[name].parse(written), written)[1]
    first = next((spec for spec in build.spec.inputs if spec.mean), build.spec.inputs[0])
    environment = Environment(
        loader=PackageLoader(__package__, "."), trim_blocks=True, keep_trailing_newline=True
    )
    text = environment.get_template("recipe.yaml.j2").render(
        format=RECIPE_FORMAT,
        title=" ".join(build.title.split()),
        recipe=recipe,
        native=build.spec.native,
        first=first,
        settings=settings,
        knobs=knobs.KNOBS,
        nms_config=recipe.nms_config and json.dumps(recipe.nms_config, indent=2),
        goal=build.goal,
        has_minimum=bool(minimums(build.goal)),
        outputs=build.spec.outputs,
        program=build.spec.program,
        classes=build.spec.class_names * build.spec.lacks_other_classes,
        score_folder=os.path.relpath(Path(build.spec.score_folder).resolve(), final_folder.resolve()),
        flow=lambda value: yaml.safe_dump([value], default_flow_style=True, width=1e9, allow_unicode=True)[
            1:-2
        ],
        quoted=lambda text: yaml.safe_dump(text, default_style='"', width=1e9, allow_unicode=True).strip(),
        block=_block,
    )
    path.write_bytes(text.encode(errors="replace"))


def _block(text: str) -> str:
    """The text as a YAML block. PyYAML writes one only if no line ends in a space."""
    lines = "".join(f"{line.rstrip()}\n" for line in text.expandtabs(4).splitlines())
    return yaml.safe_dump(lines, default_style="|", allow_unicode=True).removesuffix("...\n").rstrip("\n")
