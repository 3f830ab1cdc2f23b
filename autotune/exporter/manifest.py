"""An export's manifest.json: where it came from, what it scored, and how to build and feed it."""

from __future__ import annotations

from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from autotune.alls.settings import outer_size
from autotune.builder.spec import BuildSpec
from autotune.exporter import deployment, runnable
from autotune.exporter.build import Build
from autotune.render import on_chip

NEVER_COMPILED = "This is a preview's export: it was never compiled, and has no HEF."


def describe(
    build: Build, names: list[str], tail_inputs: list[dict[str, Any]], pipeline: list[dict[str, Any]]
) -> dict[str, Any]:
    spec, recipe, row, result = build.spec, build.recipe, build.verdict, build.verdict.result
    streams = {each["tensor"]: each for step in pipeline if step["on"] == "chip" for each in step["outputs"]}
    tail_inputs = [
        taken | {key: streams.get(taken["name"], {}).get(key) for key in ("stream", "axes")}
        for taken in tail_inputs
    ]
    device = (
        row.speed.latest.model_dump(include={"host", "chip", "runtime", "batch_size"}) if row.speed else None
    )
    return {
        **build.manifest,
        "compiled": result.hef is not None,
        "note": on_chip.checked(row) if result.hef else NEVER_COMPILED,
        "goal": build.goal.model_dump(),
        "metrics": [asdict(metric) for metric in result.metrics],
        "class_names": spec.class_names,
        "snr_by_output": result.snr_by_output,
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
        "inputs": deployment.input_formats(build),
        "outputs": deployment.outputs(build),
        "tail_inputs": tail_inputs,
        "host_steps": deployment.host_steps(build, tail_inputs, has_front="front.onnx" in names),
        "pipeline": pipeline,
        **runnable.settings(build),
        "build": {  # what rebuild.py reads
            "arch": recipe.arch,
            "net_name": recipe.net_name,
            "model": spec.model.name,
            "start_nodes": recipe.start_nodes,
            "end_nodes": recipe.end_nodes,
            "calibration": next((name for name in names if name.startswith("calibration")), None),
            "outer_size": outer_size(build.script),
            "lacks_layer_lines": not result.hef
            and bool(recipe.layers_16bit or recipe.layers_4bit or recipe.layers_clipped),
        },
    }


def _sources(spec: BuildSpec, resolution: str) -> dict[str, dict[str, str]]:
    """A file's hash is the original's. A folder of photos has none, so it is that of the study's copy."""
    model, script = spec.exports.get(resolution, spec.model), spec.script_file
    found = {"model": (model, model.fingerprint), "calibration": (spec.data, spec.data.sha256)}
    if script:
        found["script"] = (script, script.fingerprint)
    return {
        role: {"name": Path(source.origin).name, "sha256": sha256} for role, (source, sha256) in found.items()
    }
