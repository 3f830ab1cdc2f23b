"""Handing over one trial: its script, HEF and model, and all that repeats or deploys it."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from autotune.alls import nms
from autotune.alls.syntax import parse
from autotune.errors import AutotuneError, NoWinner
from autotune.executors.local import LocalExecutor
from autotune.exporter import manifest
from autotune.model import onnx_file
from autotune.model.cuts import cut_at
from autotune.model.graph import fold
from autotune.render import advice, summary, wording
from autotune.stages.cache import StageCache
from autotune.stages.chain import Chain, StageFailed
from autotune.stages.runner import StageRunner
from autotune.stages.stage import StageProgress
from autotune.study.ranking import RankedTrial, Ranking
from autotune.study.reader import Study
from autotune.study.trial import TrialResult

_FILES = (
    "model.alls",
    "model.hef",
    "model.auto.alls",
    "model.onnx",
    "model.tflite",
    "front.onnx",
    "tail.onnx",
    nms.FILE_NAME,
    "calibration.npy",
    "calibration.npz",
    "rebuild.py",
    manifest.FILE_NAME,
)
_REBUILT = "model.rebuilt.hef"


def export_trial(
    study: Study, ranking: Ranking, folder: Path, *, trial: int | None, force: bool
) -> list[str]:
    """Returns what the user should know. A failure leaves the folder as it was."""
    row = _chosen(study, ranking, trial)
    _require_room(folder, force=force)
    home = folder if folder.is_dir() else folder.absolute().parent
    home.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=home, prefix=".export-") as scratch:
        staging = Path(scratch)
        _write_recipe(study, row.result, staging)
        _copy_hef(study, row.result, staging)
        _copy_model_and_data(study, row.result, staging)
        tail_inputs = [] if study.spec.is_tflite else _write_host_parts(study, row.result, staging)
        files = [staging / name for name in _FILES if (staging / name).exists()]
        facts = manifest.describe(study, ranking, row, files, tail_inputs)
        files.append(staging / manifest.FILE_NAME)
        files[-1].write_text(json.dumps(facts, indent=2) + "\n")
        folder.mkdir(exist_ok=True)
        _remove_earlier_export(folder)
        for file in files:
            file.replace(folder / file.name)
    if row is ranking.winner:
        heading = summary.winner_lines(study, ranking, row)[0]
    else:
        heading = f"Trial {row.result.trial} is not the winner: {wording.result(row).rstrip('.')}."
    written = f"Wrote to {folder}: {', '.join(file.name for file in files)}."
    caveats = summary.caveats(study, ranking) if facts["compiled"] else []
    return [heading, written, "", *facts["host_steps"], "", facts["note"], *caveats]


def _chosen(study: Study, ranking: Ranking, trial: int | None) -> RankedTrial:
    if trial is None:
        if ranking.winner:
            return ranking.winner
        lines = advice.no_winner_lines(study, ranking) + summary.caveats(study, ranking)
        if ranking.built:
            lines.append("To export a trial that built although it misses the goal, name it with --trial.")
        raise NoWinner("\n".join(lines))
    record, row = study.record(trial), ranking.row(trial)
    if row is None or record.status != "ok":
        raise AutotuneError(
            f"Trial {trial} did not build ({record.status}), so there is nothing to export. `autotune "
            "rank` lists those that did."
        )
    return row


def _require_room(folder: Path, *, force: bool) -> None:
    if os.path.lexists(folder) and not folder.is_dir():
        raise AutotuneError(f"{folder} is a file. Name a folder with -o.")
    present = [name for name in _FILES if os.path.lexists(folder / name)]
    if present and not force:
        raise AutotuneError(
            f"{folder} already holds {present[0]}, and is left as it is. Choose another folder, or pass "
            "--force to overwrite."
        )


def _remove_earlier_export(folder: Path) -> None:
    """Its HEF or tail must not pass for this trial's. Any other file is the user's own, and stays."""
    written: set[str] = set()
    with suppress(OSError, ValueError, KeyError, TypeError):
        earlier = json.loads((folder / manifest.FILE_NAME).read_bytes())
        if "autotune" in earlier["versions"]:
            written = {*earlier["files"], "model.hef", _REBUILT}
    for name in written.intersection([*_FILES, _REBUILT]):
        (folder / name).unlink(missing_ok=True)


def _write_recipe(study: Study, record: TrialResult, folder: Path) -> None:
    spec, (resolution, cut_name) = study.spec, record.graph
    header = [
        f"Trial {record.trial} of {spec.name}, by autotune. These settings cannot be written in a script:",
        f"arch: {spec.arch}",
        f"resolution: {resolution} (height x width)",
        f"end nodes: {', '.join(spec.cuts[cut_name]) or 'the outputs'}",
    ]
    if spec.start_nodes:
        header.append(f"start nodes: {', '.join(spec.start_nodes)}")
    if spec.compiler == "preview":
        header.append(manifest.NEVER_COMPILED)
    newline = "\r\n" if "\r\n" in record.script else "\n"
    comments = "".join(f"# {' '.join(line.split())}{newline}" for line in header)
    (folder / "model.alls").write_bytes((comments + record.script).encode(errors="replace"))
    shutil.copyfile(Path(__file__).with_name("rebuild.py.txt"), folder / "rebuild.py")
    if record.nms_config:
        (folder / nms.FILE_NAME).write_text(json.dumps(record.nms_config, indent=2) + "\n")


def _copy_hef(study: Study, record: TrialResult, folder: Path) -> None:
    if record.hef:
        hef = study.files / record.hef
        if not hef.is_file():
            raise _missing(study, hef)
        for built in filter(Path.exists, (hef, hef.with_name("model.auto.alls"))):
            shutil.copyfile(built, folder / built.name)


def _missing(study: Study, file: Path) -> AutotuneError:
    return AutotuneError(f"{file} is missing. Copy {study.files.name} along with {study.path.name}.")


def _write_host_parts(study: Study, record: TrialResult, folder: Path) -> list[dict[str, Any]]:
    """Write what runs before and after the chip, and return the tail's inputs."""
    spec = study.spec
    graph = fold(onnx_file.read_onnx(folder / "model.onnx"))
    end_nodes = spec.cuts[record.graph[1]]
    cut = cut_at(graph, end_nodes, spec.start_nodes)
    if spec.has_front and (front := cut.front()):
        onnx.save(front, folder / "front.onnx")
    if not cut.tail_nodes or parse(record.script).find("nms_postprocess"):
        return []
    tail = cut.tail([end for end, added in record.activations.items() if added == "sigmoid"])
    onnx.save(tail, folder / "tail.onnx")
    node_of = {tensor: node for node in end_nodes for tensor in graph.node(node).output}
    return [
        {
            "name": taken.name,
            "shape": [side.dim_value for side in taken.type.tensor_type.shape.dim],
            "end_node": node_of.get(taken.name) or node_of.get(taken.name.removesuffix(".sigmoid")),
        }
        for taken in tail.graph.input
    ]


def _copy_model_and_data(study: Study, record: TrialResult, folder: Path) -> None:
    """What has been evicted is made again outside the study, which a search may be writing to."""
    spec, resolution = study.spec, record.graph[0]
    if not (study.files / "inputs").is_dir():
        raise _missing(study, study.files / "inputs")
    spare = folder / "stages-again"
    spare.mkdir()
    (spare / "inputs").symlink_to(study.files.absolute() / "inputs")
    runner = StageRunner(
        StageCache(spare.absolute()), LocalExecutor(1, study.settings.limits, None), disk_limit=1 << 60
    )
    unscored = spec.model_copy(update={"goal": spec.goal.model_copy(update={"score_command": None})})
    chain = Chain(unscored, runner, StageProgress())

    def product(stage: str, name: str) -> Path:
        run = record.stage(stage)
        if run and (study.files / run.folder / name).is_file():
            return study.files / run.folder / name
        try:
            return spare / (chain.prepare if stage == "prepare" else chain.data)(resolution).file(name).path
        except StageFailed as failed:
            raise AutotuneError(f"{name} could not be made again: {failed.failure.summary}") from None

    model = study.files / "inputs" / spec.model.name if spec.is_tflite else product("prepare", "model.onnx")
    shutil.copyfile(model, folder / model.name)
    arrays = {
        tensor: product("data", f"calibration.{index}.npy") for index, tensor in enumerate(spec.chip_inputs)
    }
    if len(arrays) == 1:
        shutil.copyfile(arrays[spec.chip_inputs[0]], folder / "calibration.npy")
    else:
        np.savez(
            folder / "calibration.npz",
            **{tensor: np.load(path, mmap_mode="r") for tensor, path in arrays.items()},
        )
