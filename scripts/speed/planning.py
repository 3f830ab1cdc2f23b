"""Choosing and storing a trial in a study of 10 to 1,000 trials, on the simulated compiler, and `rank`."""

import statistics
import sys
import time
from unittest import mock

import numpy as np

from autotune.builder.builder import Builder
from autotune.builder.recipe.repairs import WIDE_OUTPUTS
from autotune.builder.stages.stage import StageProgress
from autotune.search.rules.history import SearchSpace
from autotune.search.study.recipes import recipe_for
from autotune.search.study.store import create_study, opened
from autotune.search.study.trial import TrialResult
from scripts.speed.timing import AUTOTUNE, show, timed
from tests.simulation.compiler import KINDS, Model, simulated_study
from tests.simulation.search import Search

SIZES, TIMED = (10, 100, 1000), 8


def run(folder, options):
    study, seconds = simulated_study(goal={"min_agreement": 0.5}), {}
    study.spec = study.spec.model_copy(update={"remedies": [WIDE_OUTPUTS]})  # as in a real search
    study.path = folder / "simulated.db"
    create_study(study)
    model = Model(KINDS["nano YOLO"], 0)
    points = next(SearchSpace(study.spec).parts([], np.random.default_rng(0), {}))
    fillers = (points.params(row) for row in range(1, len(points)))
    builds, build = [], Builder.build

    def timed_build(*arguments):
        started = time.perf_counter()
        built = build(*arguments)
        builds.append(time.perf_counter() - started)
        return built

    with opened(study) as store:
        search = Search(model, study, store=store)
        for size in SIZES:
            while len(study.trials) < size - TIMED:
                params = next(fillers)
                built = search.builder().build(recipe_for(study.spec, params), StageProgress())
                store.add_finished(TrialResult(**dict(built), params=params, trial=0))
            study.settings.budget = study.settings.budget.model_copy(update={"trials": size})
            ticks = []
            with mock.patch.object(Builder, "build", timed_build):
                search.run(
                    10_000, until=lambda _, ticks=ticks: ticks.append(time.perf_counter() - sum(builds))
                )
            seconds[size] = statistics.median(np.diff(ticks))
            growth = seconds[size] / seconds[SIZES[0]]
            print(f"Planning and storing at {size} trials: {seconds[size]:.3f} s ({growth:.1f}x)")
    imports = timed(folder, sys.executable, "-c", "import optuna, pandas")
    show("rank on 1,000 trials", timed(folder, *AUTOTUNE, "rank", study.path), "importing optuna", imports)
