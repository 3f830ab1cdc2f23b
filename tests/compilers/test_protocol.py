"""What every compiler must do, through `Builder` and with no study."""

from types import SimpleNamespace

import pytest

from autotune.builder.builder import Builder
from autotune.builder.compilers.registry import COMPILERS
from autotune.builder.config.loader import load_search
from autotune.builder.recipe import knobs
from autotune.builder.recipe.recipe import Recipe
from autotune.builder.stages.stage import StageProgress
from autotune.hailo.device.hef import read_hef
from autotune.hailo.sandbox.site import Site
from autotune.preflight.resolve import resolve
from autotune.runtime.tasks.registry import task_for
from autotune.search.study.recipes import recipe_for
from tests.runs.support import small_project

METRIC_SOURCES = {"dfc": "emulator", "preview": "preview"}


@pytest.fixture(scope="module", params=COMPILERS)
def built(request, tmp_path_factory):
    compiler, files = COMPILERS[request.param], tmp_path_factory.mktemp("files")
    project = small_project(tmp_path_factory.mktemp("project"))
    search, origin = load_search(project.folder / "search.yaml")
    installation = compiler.find(search.arch, Site(str(project.dfc.python)))
    (files / "inputs").mkdir()
    spec = resolve(search, origin, files / "inputs", compiler, lambda: installation).spec

    def build(recipe, progress=None):
        """Builds share nothing but the files."""
        return Builder(spec, files, search.limits, dfc=installation.site).build(
            recipe, progress or StageProgress()
        )

    recipe = recipe_for(spec, spec.baseline)
    return SimpleNamespace(
        compiler=compiler, files=files, spec=spec, recipe=recipe, build=build, result=build(recipe)
    )


def compressed(recipe, level):
    return recipe.model_copy(update={"settings": {**recipe.settings, knobs.COMPRESSION_LEVEL: level}})


def test_a_recipe_builds(built):
    result = built.result

    assert (result.status, result.failure) == ("ok", None)
    assert "normalization" in result.script
    assert result.estimated_fps > 0
    assert result.score.agreement > 0.9
    assert result.score.snr_db > 10


def test_an_equal_recipe_is_served_from_the_cache(built):
    again = built.build(Recipe.model_validate_json(built.recipe.model_dump_json()))

    assert {run.cached for run in built.result.stages} == {False}
    assert {run.cached for run in again.stages} == {True}
    timings = {"seconds", "stages"}
    assert again.model_dump(exclude=timings) == built.result.model_dump(exclude=timings)


def test_another_recipe_shares_only_the_stages_that_it_leaves_alone(built):
    other = built.build(compressed(built.recipe, "5"))

    assert other.stage("prepare").cached
    assert other.share_4bit > built.result.share_4bit
    assert other.score.snr_db < built.result.score.snr_db


def test_metrics_carry_their_source(built):
    score = built.result.score

    assert score.metrics.keys() == task_for(built.spec.task).metrics.keys()
    assert score.source == score.snr_source == METRIC_SOURCES[built.compiler.name]


def test_there_is_a_hef_exactly_when_the_compiler_makes_one(built):
    hef = built.result.hef

    assert (hef is not None) == any(built.files.rglob("*.hef")) == built.compiler.makes_hef
    assert hef is None or read_hef(built.files / hef).is_for(built.recipe.arch)


def test_a_stopped_build_blames_no_recipe(built):
    stopped = built.build(compressed(built.recipe, "3"), StageProgress(should_stop=lambda: True))

    assert (stopped.status, stopped.failure, stopped.hef) == ("interrupted", None, None)
