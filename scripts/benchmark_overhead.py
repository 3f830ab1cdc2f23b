"""autotune's own time for each trial. Run it from the checkout: python -m scripts.benchmark_overhead

First, choosing and recording a trial in an SQLite study of 10 to 1,000 trials, on the simulated compiler.
Then whole trials through the stand-in DFC, less the time that its own stages take.
"""

import os
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import onnx

import autotune
from autotune.builder.builder import Builder
from autotune.builder.recipe.repairs import WIDE_OUTPUTS
from autotune.builder.stages.stage import STAGE_KINDS, StageProgress
from autotune.search.rules.history import SearchSpace
from autotune.search.study.reader import read_study
from autotune.search.study.recipes import recipe_for
from autotune.search.study.store import create_study, opened
from autotune.search.study.trial import TrialResult
from tests import graphs
from tests.project import Project
from tests.simulation.compiler import KINDS, Model, simulated_study
from tests.simulation.search import Search
from tests.standins.dfc import StandinDfc

SIZES, TIMED = (10, 100, 1000), 8


def planning(folder):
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


def whole_trials(folder):
    onnx.save(graphs.yolov8(), folder / "model.onnx")
    graphs.write_photos(folder / "photos", count=40)
    project = Project(folder, StandinDfc.create(folder / "dfc"))
    space = {"compression_level": [0, 1, 2], "max_utilization": ["default", 0.8, 0.9, 1.0]}
    search = project.write_search(space=space, goal={"min_agreement": "none"})
    records = list(
        read_study(autotune.run(search, study=project.study, dfc_python=project.dfc.python)).trials.values()
    )
    for name, optimizes in (("reuses an optimization", False), ("is optimized and scored", True)):
        own = [
            record.seconds
            - sum(run.seconds for run in record.stages if STAGE_KINDS[run.name].needs_dfc and not run.cached)
            for record in records[1:]
            if record.stage("optimize").cached != optimizes
        ]
        print(f"Building a trial that {name}: {statistics.median(own):.3f} s beyond the compiler's stages")


if __name__ == "__main__":
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
    with tempfile.TemporaryDirectory() as scratch:
        planning(Path(scratch))
        whole_trials(Path(scratch))
