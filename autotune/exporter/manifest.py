"""An export's manifest.json: where it came from, what it scored, and how to build and feed it."""

from __future__ import annotations

from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from autotune.builder.pipeline import preprocessing_of
from autotune.builder.spec import BuildSpec
from autotune.exporter import deployment
from autotune.exporter.build import Build
from autotune.exporter.steps import NEVER_COMPILED, WrittenSteps
from autotune.inference.steps import Entry
from autotune.render import on_chip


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
        "decoding": _decoding(spec, written.pipeline),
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
