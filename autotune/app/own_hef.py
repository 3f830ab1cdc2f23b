"""Measuring and scoring a HEF that no study made."""

import shutil
import statistics
import threading
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from autotune.builder.compilers.registry import COMPILERS
from autotune.builder.config.flags import Flags
from autotune.builder.config.loader import override
from autotune.builder.config.schema import Device
from autotune.builder.scoring.stage import measure_with_labels
from autotune.builder.spec import KeptFile
from autotune.data.collection import collect
from autotune.data.dataset import Dataset
from autotune.errors import AutotuneError
from autotune.files import file_hash, scratch_folder_here
from autotune.findings import Finding, Notify
from autotune.hailo.device.faults import NAME_THE_DEVICE
from autotune.hailo.device.hef import Hef, read_hef
from autotune.hailo.device.meter import BatchSpeed, Meter, Reading, can_run, connect, link_finding
from autotune.hailo.device.remote_hef import RemoteHef, find_python
from autotune.output.text import wording
from autotune.output.text.details import link_bound_lines
from autotune.output.text.speed import CLEARLY_MORE, by_batch_line
from autotune.runtime.inputs import BILINEAR, InputSpec
from autotune.runtime.tasks.base import Layout, TaskSpec
from autotune.runtime.tasks.detection import NMS_OUTPUT, Detection
from autotune.search.results.goal import RUNS
from autotune.search.study.spec import StudySpec
from autotune.values import ARCHS

Row = dict[str, Any]


def _meter_for(path: Path, hef: Hef, flags: Flags) -> Meter:
    device = override(Device(), "device", flags)
    if not device.host:
        raise AutotuneError(NAME_THE_DEVICE)
    meter = connect(device, None, hef.compiler_version, threading.Event())
    if hef.arch in ARCHS and not can_run(meter.arch, hef.arch):
        raise AutotuneError(
            f"{path} is for a {hef.arch}, and {meter.host} has a {meter.arch}. Use another device."
        )
    return meter


def measure_hefs(paths: list[Path], flags: Flags) -> tuple[list[Row], list[str]]:
    """The keys of `measure --json` for each HEF, and the same in words."""
    rows, lines, stop = list[Row](), list[str](), threading.Event()
    for path, hef in [(path, read_hef(path)) for path in paths]:
        meter = _meter_for(path, hef, flags)
        reading = meter.measure(path, stop, runs=RUNS, extras=True)
        by_batch = meter.sweep(partial(Meter.measure, hef=path, stop=stop, runs=1, extras=True))
        fps, latency = statistics.median(reading.fps), reading.extras.get("latency_ms")
        rows.append(
            {"hef": str(path), "fps": fps, "latency_ms": latency, "contexts": hef.contexts}
            | {
                "batch_size": meter.batch_size,
                "by_batch": list(map(asdict, by_batch)),
                "pi5_fps_bound": hef.pi5_fps_bound,
            }
        )
        delay = f", latency {latency:.1f} ms" if latency else ""
        lines += [f"{path}: {fps:.1f} FPS{delay}, measured at batch size {meter.batch_size}."]
        lines += [by_batch_line(by_batch), *_limits(hef, reading, by_batch), ""]
    return rows, [*lines, *(each.message for each in (*meter.findings(), link_finding(meter, stop)))]


def _limits(hef: Hef, reading: Reading, by_batch: list[BatchSpeed]) -> list[str]:
    lines = [f"Warning: {wording.DISTURBANCES[code]}." for code in reading.disturbances]
    if hef.contexts > 1:
        lines.append(
            f"It has {hef.contexts} contexts, so the chip loads its weights again for each batch. A smaller "
            "resolution or 4-bit weights may need fewer."
        )
    lines += link_bound_lines(hef.pi5_fps_bound)
    best = max(by_batch, key=lambda each: each.fps)
    if (gain := best.fps / by_batch[0].fps) > CLEARLY_MORE:
        return [*lines, f"Batch size {best.batch_size} gives {gain:.1f} times the FPS of batch size 1."]
    return [*lines, "A larger batch gains little."]


def score_hef(path: Path, flags: Flags, notify: Notify) -> Row:
    """A detector's mAP on labels. Nothing in a HEF says how to fit photos, so they are letterboxed in RGB."""
    hef = read_hef(path)
    if not (hef.nms and len(hef.inputs) == 1 and hef.inputs[0].shape[2] == 3):
        raise AutotuneError(
            f"{path} is no detector with NMS and one colour input, so its outputs cannot be read without its "
            "model. Score the folder that `autotune export` wrote, or the ONNX file."
        )
    if not flags.val or flags.resolution:
        raise AutotuneError("A HEF needs --val, a data.yaml or a COCO JSON file, and takes no --resolution.")
    meter, [stream] = _meter_for(path, hef, flags), hef.inputs
    taken = InputSpec(
        stream.name, tuple(stream.shape), False, (0,) * 3, (1,) * 3, fit="letterbox", resampling=BILINEAR
    )
    with scratch_folder_here() as files:
        findings = collect(Path(flags.val).expanduser(), [taken], 0, files / "data.zip")
        dataset = Dataset(files / "data.zip")
        if not (dataset.labels and (measure := measure_with_labels(Detection.name, dataset.labels))):
            raise AutotuneError(f"{flags.val} has no boxes as labels. Name a data.yaml or a COCO JSON file.")
        if (count := len(dataset.class_names)) and count != hef.nms["classes"]:
            raise AutotuneError(
                f"{path} has {hef.nms['classes']} classes, and the labels have {count}. A HEF holds no class "
                "names, so give labels with the same classes in the same order."
            )
        how = f"letterboxed, in RGB. Its NMS drops boxes under a score of {hef.nms['score_threshold']:.2g}"
        for finding in (
            *findings,
            Finding("note", f"Scoring {len(dataset.held_out)} photos on the chip, {how}."),
        ):
            notify(finding)
        chip = RemoteHef(meter, find_python(meter, threading.Event()), Path(shutil.copy(path, files)))
        task = Detection(TaskSpec(Layout(NMS_OUTPUT, (NMS_OUTPUT,)), 0, 1))
        frames = ({chip.inputs[0].name: pixels} for [pixels] in dataset.samples(dataset.held_out, [taken]))
        found = (
            task.decode({NMS_OUTPUT: outputs[chip.outputs[0].name]}, taken.size, place)
            for outputs, place in zip(chip.run(frames), dataset.placements(taken), strict=True)
        )
        metrics = measure.metrics(measure.tally(found, (dataset.labels[at] for at in dataset.held_out)))
    return {
        "hef": str(path),
        "resolution": str(taken.size),
        "samples": len(dataset.held_out),
        "accuracy_source": "device",
        "metric": measure.name,
        "metric_value": metrics[measure.name],
        "metrics": metrics,
    }


def with_rival(spec: StudySpec, path: Path, device: Device, inputs: Path) -> StudySpec:
    """Keep the HEF of --against with the study."""
    hef = read_hef(path)
    if not (device.host and COMPILERS[spec.compiler].makes_hef):
        raise AutotuneError("--against compares measured FPS, so it needs the DFC and --device.")
    if hef.arch in ARCHS and not can_run(spec.arch, hef.arch):
        raise AutotuneError(f"--against: {path} is for a {hef.arch}, which a {spec.arch} cannot run.")
    sha256 = file_hash(copy := Path(shutil.copyfile(path, inputs / "against.hef")))
    kept = KeptFile(name=copy.name, sha256=sha256, origin=str(path.absolute()), fingerprint=sha256)
    return spec.model_copy(update={"against": kept})
