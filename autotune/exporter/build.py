"""A finished build, as an export sees it."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from autotune.alls.retarget import Layers
from autotune.alls.syntax import Script, parse
from autotune.builder.spec import BuildSpec
from autotune.compilers.dfc.stages import Parsed
from autotune.config.schema import Goal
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
        parses = [self._layers(run.folder) for run in self.verdict.result.stages if run.name == "parse"]
        if not parses or parses[-1] is None:
            return self.recipe
        return in_layers(self.recipe, parses[-1], parses[-2] if len(parses) > 1 else None)[0]

    def _layers(self, folder: str) -> Layers | None:
        outcome = StageCache(self.files).find(Path(folder).name)
        with suppress(ValueError):
            return Parsed.model_validate(outcome.reply).layers if outcome else None
        return None
