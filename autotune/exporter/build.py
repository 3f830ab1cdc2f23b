"""A finished build, as an export sees it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from autotune.alls.syntax import Script, parse
from autotune.builder.spec import BuildSpec
from autotune.compilers.dfc.stages import Parsed
from autotune.config.schema import Goal
from autotune.model.split import end_nodes_of
from autotune.recipe.layer_names import in_layers
from autotune.recipe.recipe import Recipe
from autotune.stages.cache import StageCache
from autotune.study.goal import Verdict


@dataclass(frozen=True)
class Build:
    title: str  # where it comes from
    spec: BuildSpec
    files: Path  # holds its inputs and stages
    recipe: Recipe
    goal: Goal
    verdict: Verdict
    manifest: dict[str, Any]  # its results, as the manifest's first keys

    @cached_property
    def script(self) -> Script:
        return parse(self.verdict.result.script)

    def portable_recipe(self) -> Recipe:
        """The recipe with the ONNX nodes of its layers, if a parse has told them."""
        if parts := self.verdict.result.parts:
            split = {"parts": parts, "on_host": [], "start_nodes": [], "end_nodes": end_nodes_of(parts)}
            return self.recipe.model_copy(update={**split, "add_nms": False, "script_end_nodes": None})
        # The build's own parse comes last, after that of the graph which its script was written for.
        runs = (run for run in self.verdict.result.stages if run.name == "parse")
        outcomes = (StageCache(self.files).record(Path(run.folder).name) for run in runs)
        layers = (each and not each.failure and Parsed.model_validate(each.reply).layers for each in outcomes)
        *_, base, own = [None, None, *(each or None for each in layers)]
        return self.recipe if own is None else in_layers(self.recipe, own, base)[0]
