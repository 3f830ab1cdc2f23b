"""The compiler's own record of how it placed an export on the chip, and what that record holds for."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autotune.builder.recipe.recipe import Recipe
from autotune.builder.spec import BuildSpec
from autotune.errors import AutotuneError
from autotune.hailo.alls.commands import essence
from autotune.hailo.alls.syntax import Script, parse, read_script_text
from autotune.model import onnx_file
from autotune.model.graph import Graph, fold
from autotune.runtime.model import MANIFEST

ALLOCATION = "model.auto.alls"


@dataclass(frozen=True)
class Allocation:
    script: Script
    written: Script  # that it was made from
    manifest: dict[str, Any]
    folder: Path

    def why_unfit(
        self, spec: BuildSpec, recipe: Recipe, script: Script, graph_at: Callable[[str], Graph | None]
    ) -> str | None:
        built, version = self.manifest["build"], self.manifest["versions"]["compiler"]
        if (version, built["arch"]) != (spec.compiler_version, recipe.arch):
            return f"that is for DFC {version} and {built['arch']}"
        ours, theirs = (essence(each, "compile", "placement") for each in (script, self.written))
        if ours != theirs or _precisions(script) != _precisions(self.written):
            return "the recipe's settings have changed"
        with suppress(AutotuneError):
            graph, earlier = (
                graph_at(recipe.resolution),
                fold(onnx_file.read_onnx(self.folder / "model.onnx")),
            )
            if graph and _form(graph) == _form(earlier) and built["end_nodes"] == recipe.end_nodes:
                return None
        return "this model's graph is not known to be the same"


def _precisions(script: Script) -> list[str]:
    """Of the lines that quantize, only these change what must be placed."""
    words = ("precision_mode", "bit_weights", "nms_postprocess", "resize", "conversion")
    lines = ("".join(script.source(statement).split()) for statement in script.statements)
    return [line for line in lines if any(word in line for word in words)]


def _form(graph: Graph) -> list[object]:
    """All but the weights' values."""
    return [
        (node.op_type, list(node.attribute), [graph.shapes.get(name) for name in (*node.input, *node.output)])
        for node in graph.nodes
    ]


def read_manifest(folder: Path) -> dict[str, Any]:
    """Empty for a recipe that was taken out of its export."""
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((folder / MANIFEST).read_bytes()))
    return {}


def read_allocation(folder: Path) -> Allocation | None:
    with suppress(AutotuneError):
        script, written = (parse(read_script_text(folder / name)) for name in (ALLOCATION, "model.alls"))
        if {"build", "versions"} <= (manifest := read_manifest(folder)).keys():
            return Allocation(script, written, manifest, folder)
    return None
