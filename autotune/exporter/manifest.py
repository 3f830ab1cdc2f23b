"""An export's manifest.json: where it came from, what it scored, and how to build and feed it."""

from __future__ import annotations

from importlib.metadata import version
from pathlib import Path
from typing import Any

from autotune.alls.syntax import parse
from autotune.compilers.dfc.hef_check import outer_size
from autotune.exporter import deployment
from autotune.files import file_hash
from autotune.render.table import json_row
from autotune.study.ranking import RankedTrial, Ranking
from autotune.study.reader import Study
from autotune.study.spec import StudySpec

FILE_NAME = "manifest.json"
NEVER_COMPILED = "This is a preview's export: it was never compiled, and has no HEF."
_EMULATED = "Accuracy was emulated, not checked on the chip."


def describe(
    study: Study, ranking: Ranking, row: RankedTrial, files: list[Path], tail_inputs: list[dict[str, Any]]
) -> dict[str, Any]:
    spec, record, names = study.spec, row.result, [file.name for file in files]
    device = (
        row.speed.latest.model_dump(include={"host", "chip", "runtime", "batch_size"}) if row.speed else None
    )
    return {
        **{key: value for key, value in json_row(study, row).items() if key != "hef"},
        "winner": row is ranking.winner,
        "provisional": bool(ranking.unmeasured_rivals),
        "compiled": record.hef is not None,
        "note": _EMULATED if record.hef else NEVER_COMPILED,
        "goal": ranking.goal.model_dump(),
        "snr_by_output": record.snr_by_output,
        "applied_level": record.applied_level,
        "share_4bit": record.share_4bit,
        "device": device,
        "versions": {"autotune": version("hailo-autotune"), "compiler": spec.compiler_version},
        "sources": _sources(spec, record.graph[0]),
        "inputs": deployment.input_formats(study, record),
        "outputs": deployment.outputs(study, record),
        "tail_inputs": tail_inputs,
        "host_steps": deployment.host_steps(study, record, tail_inputs, has_front="front.onnx" in names),
        "build": {  # what rebuild.py reads
            "arch": spec.arch,
            "net_name": spec.net_name,
            "model": spec.model.name,
            "start_nodes": spec.start_nodes,
            "end_nodes": spec.cuts[record.graph[1]],
            "calibration": next(name for name in names if name.startswith("calibration")),
            "outer_size": outer_size(parse(record.script)),
        },
        "files": {file.name: file_hash(file) for file in files},
    }


def _sources(spec: StudySpec, resolution: str) -> dict[str, dict[str, str]]:
    """A file's hash is the original's. A folder of photos has none, so it is that of the study's copy."""
    model, script = spec.exports.get(resolution, spec.model), spec.script_file
    hashes = {"model": (model, model.fingerprint), "calibration": (spec.data, spec.data.sha256)}
    if script:
        hashes["script"] = (script, script.fingerprint)
    return {
        role: {"name": Path(source.origin).name, "sha256": sha256}
        for role, (source, sha256) in hashes.items()
    }
