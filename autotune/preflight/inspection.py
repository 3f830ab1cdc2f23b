"""What a model or HEF holds. The keys are those of `autotune inspect --json`."""

from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

from autotune.builder.config.loader import refuse_other_file
from autotune.errors import AutotuneError
from autotune.files import require_file
from autotune.hailo.device.hef import MAGIC, read_hef
from autotune.model.rewrites.rewriting import rewrite
from autotune.values import Size

_STAND_IN_SIZE = Size(640, 640)


def inspect_file(path: Path, size: Size | None = None) -> dict[str, Any]:
    require_file(path, "file")
    refuse_other_file(path)
    with path.open("rb") as file:
        is_hef = file.read(len(MAGIC)) == MAGIC or path.suffix.lower() == ".hef"
    if not is_hef and path.suffix.lower() != ".tflite":
        return _onnx(path, size)
    if size:
        raise AutotuneError(f"Only an ONNX model can be resized, and {path} is none. Leave --resolution out.")
    return asdict(read_hef(path)) if is_hef else _tflite(path)


def _tflite(path: Path) -> dict[str, Any]:
    from autotune.model.tflite import read_tflite

    model = read_tflite(path)
    inputs = [{"name": name, "shape": list(shape)} for name, shape in model.inputs.items()]
    warning = "A TFLite model is searched with the DFC only, and at its native size."
    return {
        "inputs": inputs,
        "task": "unknown",
        "parameters": None,
        "ops": None,
        "end_nodes": [nodes or model.outputs for nodes in model.cuts.values()],
        "cut_names": list(model.cuts),
        "parts": 1,
        "rewrites": [],
        "warnings": [warning],
    }


def _onnx(path: Path, size: Size | None) -> dict[str, Any]:
    from autotune.model import onnx_file, support
    from autotune.model.cuts import cut_at
    from autotune.model.graph import is_resizable_as_exported
    from autotune.model.resize import stride_of
    from autotune.model.split import describe, propose
    from autotune.preflight.problem.task_detection import task_by_structure
    from autotune.preflight.space.graphs import folded, resized

    (model, was_half), warnings = onnx_file.read_widened(path), []
    if is_resizable_as_exported(model) and not (size or onnx_file.exported_size(model)):
        size = _STAND_IN_SIZE
        warnings.append(
            f"The input's size is dynamic. The figures are for {size}; choose a size with --resolution."
        )
    original, discarded = folded(model, size), list[str]()
    rewritten = rewrite(model, original, was_half=was_half)
    while name := rewritten.first_differing():
        discarded.append(name)
        rewritten = rewrite(model, original, was_half=was_half, discarded=discarded)
    graph = resized(rewritten.graph, size) if size else rewritten.graph
    warnings += rewritten.left_out
    (cuts, splits), (parameters, operations) = propose(graph), graph.cost(graph.nodes)
    warnings += [line for parts in splits.values() for line in describe(graph, parts) if line]
    best = splits.get(first := next(iter(cuts), ""))
    on_chip = graph.nodes if best or not cuts else cut_at(graph, cuts[first]).body_nodes
    return {
        "inputs": [{"name": name, "shape": list(graph.shapes[name])} for name in graph.inputs],
        "outputs": [{"name": name, "shape": list(graph.shapes.get(name, ()))} for name in graph.outputs],
        "size": str(graph.size) if graph.size else None,
        "stride": stride_of(graph),
        "task": task_by_structure(graph),
        "parameters": parameters,
        "ops": operations,
        "operators": dict(Counter(node.op_type for node in graph.nodes).most_common()),
        "end_nodes": list(cuts.values()),
        "cut_names": list(cuts),
        "parts": len(best) if best else min(len(cuts), 1),
        "rewrites": rewritten.names,
        "warnings": [*warnings, *support.node_warnings(graph, on_chip), *support.format_warnings(graph)],
    }
