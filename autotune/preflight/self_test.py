"""Builds of a tiny model through every DFC call that autotune makes, and a report to attach to a bug."""

import platform
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from autotune.builder.builder import Builder
from autotune.builder.chip.check import check_build
from autotune.builder.compilers.dfc import installation
from autotune.builder.compilers.registry import DFC
from autotune.builder.config.loader import Origin
from autotune.builder.config.schema import Limits, SearchFile
from autotune.builder.context import Installation
from autotune.builder.recipe import knobs
from autotune.builder.recipe.recipe import Recipe
from autotune.builder.result import BuildResult
from autotune.builder.stages.stage import EnvironmentFault, StageProgress
from autotune.errors import AutotuneError
from autotune.files import write_text
from autotune.findings import Finding, Severity
from autotune.hailo.device.faults import DeviceError
from autotune.hailo.device.meter import Meter
from autotune.hailo.sandbox.beside.warden import CONSOLE_LOG
from autotune.hailo.sandbox.site import borrowing
from autotune.model.heads import Branch, Head
from autotune.preflight.resolve import resolve
from autotune.search.study.recipes import recipe_for
from autotune.search.study.spec import StudySpec

_QUESTION_SECONDS = 120  # no further question is started after this
_LIMITS = {"parse": "5m", "optimize": "10m", "compile": "2m"}
_LOG_LINES = 60
_LINE = "line"  # in a change, a line to add to the script
SIDE = 128
_WIDTH = 16
YOLOV8 = Head("yolov8", 2, [Branch(stride, {"reg_layer": "", "cls_layer": ""}) for stride in (8, 16, 32)], 16)


def _built(result: BuildResult) -> str:
    if result.failure is None:
        return "it builds"
    said = result.failure.lines[-1] if result.failure.lines else result.failure.summary
    return f"it fails ({said.strip()})"


# What is asked, the change from the plain build, and how the answer is read.
_QUESTIONS: tuple[tuple[str, dict[str, str], Callable[[BuildResult], str]], ...] = (
    (
        "Compression 2 on a small model",
        {knobs.COMPRESSION_LEVEL: "2"},
        lambda r: f"{_built(r)}, with a 4-bit share of {r.share_4bit and round(r.share_4bit, 2)}",
    ),
    (
        "Compiler level 2 with max_utilization",
        {
            knobs.COMPILER_EFFORT: "2",
            _LINE: "performance_param(compiler_optimization_level=2)",
            knobs.MAX_UTILIZATION: "0.9",
        },
        _built,
    ),
    ("max with an FPS target", {knobs.COMPILER_EFFORT: "max", knobs.FPS_TARGET: "100"}, _built),
    ("An unreachable FPS target", {knobs.FPS_TARGET: "10000000"}, _built),
    (
        "Forced contexts",
        {_LINE: "context_switch_param(mode=enabled)"},
        lambda r: f"{_built(r)}, in {r.contexts} contexts, at an estimated {r.estimated_fps} FPS",
    ),
    ("An unknown keyword", {_LINE: "allocator_param(no_such_keyword=1)"}, _built),
)


def self_test(
    dfc: Installation,
    arch: str,
    earlier: list[Finding],
    report: Path,
    *,
    isolate: bool,
    meter: Meter | None = None,
) -> Iterator[Finding]:
    lines = [
        f"autotune {version('hailo-autotune')}, Python {platform.python_version()}, {platform.platform()}",
        "",
    ]
    lines += [f"{finding.severity}: {finding.message}" for finding in earlier]
    with tempfile.TemporaryDirectory(prefix="autotune-") as scratch, borrowing(dfc.site):
        root = Path(scratch)
        try:
            limits = Limits.model_validate({**_LIMITS, "isolate": isolate})
            for finding in _builds(_tiny_plan(root, arch, dfc, YOLOV8), root, dfc, limits, meter):
                lines.append(f"{finding.severity}: {finding.message}")
                yield finding
        except (AutotuneError, RuntimeError) as error:
            lines.append(f"error: {error}")
            yield Finding("error", f"Test build: {error}")
        for log in sorted(root.glob(f"stages/*/{CONSOLE_LOG}"), key=lambda log: log.stat().st_mtime):
            if said := log.read_text(errors="replace").splitlines()[-_LOG_LINES:]:
                lines += ["", f"--- {log.parent.name}", *said]
    report.absolute().parent.mkdir(parents=True, exist_ok=True)
    write_text(report, "\n".join(lines) + "\n")
    yield Finding("note", f"The report is in {report}. Attach it to any bug report.")


def head_findings(dfc: Installation, arch: str, head: Head, *, isolate: bool) -> Iterator[Finding]:
    """Build a tiny model with this kind of head and NMS, which a search would reach only after a compile."""
    limits = Limits.model_validate({**_LIMITS, "isolate": isolate})
    with tempfile.TemporaryDirectory(prefix="autotune-") as scratch, borrowing(dfc.site):
        spec = _tiny_plan(Path(scratch), arch, dfc, head)
        spec = spec.model_copy(update={"heads": {spec.base_graph[1]: tiny_head(head)}})
        result = _build(Path(scratch), dfc, limits, spec, {})
    title = f"Test build with this model's kind of head and NMS ({head.meta_arch})"
    if result.status == "ok":
        yield Finding("ok", f"{title}: it builds.")
    else:
        fix = "Run `autotune check` without a file to test the compiler, or write `nms: off`."
        yield Finding("error", f"{title}: {_built(result)}. {fix}")


def _build(
    root: Path, dfc: Installation, limits: Limits, spec: StudySpec, change: dict[str, str]
) -> BuildResult:
    recipe = recipe_for(spec, {**spec.baseline, knobs.OPTIMIZATION_LEVEL: "0", **change})
    recipe = recipe.model_copy(update={"script": recipe.script + change.get(_LINE, "")})
    return Builder(spec, root, limits, dfc=dfc.site).build(recipe, StageProgress())


def _builds(
    spec: StudySpec, root: Path, dfc: Installation, limits: Limits, meter: Meter | None
) -> Iterator[Finding]:
    build = partial(_build, root, dfc, limits)

    def builds() -> bool:
        shutil.rmtree(root / "stages", ignore_errors=True)  # which may hold the failure
        with suppress(EnvironmentFault):
            return build(spec, {}).status == "ok"
        return False

    started = time.monotonic()
    if not builds() and dfc.site:
        installation.works_without_private_environment(dfc.site, builds)
    if dfc.site and not installation.has_private_environment(dfc.site):
        yield Finding("note", "This DFC needs its own VIRTUAL_ENV, so its stages share that one.")
    plain = build(spec, {})
    if plain.failure:
        yield Finding(
            "error",
            f"Test build: failed at {plain.failure.stage} ({plain.failure.kind}). {plain.failure.summary}",
        )
        return
    yield Finding(
        "ok",
        f"Test build: parsed, optimized, emulated and compiled in {time.monotonic() - started:.0f} s. "
        f"SNR {plain.score.snr_db} dB, {plain.contexts} context, an estimated {plain.estimated_fps} FPS.",
    )
    yield from (Finding("warning", f"Test build: {note}") for note in plain.notes)
    with_nms = build(spec.model_copy(update={"heads": {spec.base_graph[1]: tiny_head(YOLOV8)}}), {})
    source = with_nms.score.snr_source or "nowhere"
    yield Finding(
        "ok" if with_nms.status == "ok" else "error",
        f"Test build with NMS: {_built(with_nms)}. At level 0, SNR comes from {source}.",
    )
    yield from (
        Finding("warning", f"Test build with NMS: {note}")
        for note in with_nms.notes
        if note not in plain.notes
    )
    if meter:
        recipe = recipe_for(spec, spec.baseline)
        yield from _on_chip("Test build", spec, root, limits, meter, recipe, plain)
        if with_nms.hef:
            yield from _on_chip("Test build with NMS", spec, root, limits, meter, recipe, with_nms)
    for question, change, answer in _QUESTIONS:
        quick = time.monotonic() - started < _QUESTION_SECONDS
        yield Finding(
            "note", f"{question}: {answer(build(spec, change)) if quick else 'not tried, to save time'}."
        )


def _on_chip(
    title: str, spec: StudySpec, root: Path, limits: Limits, meter: Meter, recipe: Recipe, result: BuildResult
) -> list[Finding]:
    never = threading.Event()
    try:
        [fps] = meter.measure(root / str(result.hef), never, runs=1, extras=False).fps
    except DeviceError as error:
        return [Finding("warning", f"{title}: {error}")]
    check = check_build(Builder(spec, root, limits), meter, recipe, result, never)
    severity: Severity = "error" if check.mismatches else "ok" if check.frames else "warning"
    return [Finding(severity, f"{title}: {fps:.1f} FPS measured. {check.outcome}")]


def _tiny_plan(root: Path, arch: str, dfc: Installation, like: Head) -> StudySpec:
    """Noise serves as data here, since only the calls are tested and nothing is ranked."""
    onnx.save(tiny_model(like), root / "tiny.onnx")
    np.save(root / "noise.npy", np.random.default_rng(0).integers(0, 256, (80, SIDE, SIDE, 3), np.uint8))
    calibration = {"data": root / "noise.npy", "mean": 0, "std": 255}
    search = SearchFile.model_validate(
        {
            "model": root / "tiny.onnx",
            "arch": arch,
            "calibration": calibration,
            "space": {"resolution": "native"},
        }
    )
    (root / "inputs").mkdir()
    return resolve(search, Origin(), root / "inputs", DFC, lambda: dfc).spec


def tiny_head(like: Head) -> Head:
    """The same head, on the tiny model's nodes. Few classes, since noise fills each with boxes."""
    branches = [
        replace(branch, nodes={key: f"{key}{branch.stride}" for key in branch.nodes})
        for branch in like.branches
    ]
    return replace(like, branches=branches, classes=min(like.classes, 3))


def _channels(head: Head, branch: Branch, key: str) -> int:
    boxes = 4 * (head.regression_length or 1)
    return {
        "reg_layer": boxes,
        "cls_layer": head.classes,
        "objectness_layer": 1,
        "combined_layer": head.classes + boxes,
        "encoded_layer": len(branch.anchors.get("w", ())) * (5 + head.classes),
    }[key]


def tiny_model(like: Head) -> onnx.ModelProto:
    random, head = np.random.default_rng(0), tiny_head(like)
    nodes, weights, outputs = [], [], []

    def conv(name: str, source: str, shape: tuple[int, int, int, int], stride: int) -> str:
        kernel = random.normal(0, (2 / np.prod(shape[1:])) ** 0.5, shape).astype(np.float32)
        weights.append(numpy_helper.from_array(kernel, f"{name}.w"))
        weights.append(numpy_helper.from_array(np.full(shape[0], 0.01, np.float32), f"{name}.b"))
        window: dict[str, Any] = {
            "kernel_shape": shape[2:],
            "strides": [stride] * 2,
            "pads": [shape[2] // 2] * 4,
            "dilations": [1, 1],
            "group": 1,
        }
        sources = [source, f"{name}.w", f"{name}.b"]
        nodes.append(helper.make_node("Conv", sources, [f"{name}_out"], name, **window))
        return f"{name}_out"

    features, depth = "images", 3
    for stride in (2**power for power in range(1, max(each.stride for each in head.branches).bit_length())):
        halved = conv(f"down{stride}", features, (_WIDTH, depth, 3, 3), 2)
        features, depth = f"features{stride}", _WIDTH
        nodes.append(helper.make_node("Relu", [halved], [features], f"relu{stride}"))
        for branch in (each for each in head.branches if each.stride == stride):
            for key, node in branch.nodes.items():
                channels = _channels(head, branch, key)
                result = conv(node, features, (channels, _WIDTH, 1, 1), 1)
                shape = [1, channels, SIDE // stride, SIDE // stride]
                outputs.append(helper.make_tensor_value_info(result, TensorProto.FLOAT, shape))
    images = helper.make_tensor_value_info("images", TensorProto.FLOAT, [1, 3, SIDE, SIDE])
    graph = helper.make_graph(nodes, "tiny", [images], outputs, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 15)], ir_version=8)
