"""Fitting a script's `global_avgpool_reduction` lines to another resolution."""

from __future__ import annotations

import math

from autotune.alls import editing
from autotune.alls.retarget import Layers
from autotune.alls.syntax import parse
from autotune.recipe.recipe import Recipe


def with_fitting_factors(recipe: Recipe, layers: Layers) -> tuple[Recipe, list[str]]:
    """Lower each division factor until it divides its pool's input, and return notes on the changes."""
    script, edits, notes = parse(recipe.script), [], []
    for line in script.find("pre_quantization_optimization", "global_avgpool_reduction"):
        named, factors = line.get("layers"), line.get("division_factors")
        names = [leaf.text.rpartition("/")[2] for leaf in named.leaves()] if named else []
        shapes = [shape for name in names if name in layers and (shape := layers[name].shape)]
        if not factors or not shapes:
            continue
        for factor, sides in zip(factors.items, zip(*shapes, strict=False), strict=False):
            common, asked = math.gcd(*sides), int(factor.text[:9]) if factor.text.isdigit() else 0
            if asked and common % asked:
                fitting = max(each for each in range(1, min(asked, common) + 1) if common % each == 0)
                edits.append((factor.start, factor.end, str(fitting)))
                notes.append(f"At this resolution, {names[0]} is divided by {fitting} and not by {asked}.")
    return recipe.model_copy(update={"script": editing.apply(script, edits).text}), notes
