"""What the preview and the ranking make of a recipe and its script."""

from types import SimpleNamespace

import pytest

from autotune.builder.builder import Builder
from autotune.builder.compilers.registry import PREVIEW
from autotune.builder.config.loader import load_search
from autotune.builder.recipe.recipe import Recipe
from autotune.builder.recipe.repairs import WIDE_OUTPUTS
from autotune.builder.sensitivity import precision_of
from autotune.builder.stages.stage import StageFailed, StageProgress
from autotune.hailo.alls.syntax import parse
from autotune.model.quantization.layers import Precision
from autotune.preflight.resolve import resolve
from autotune.search.study.recipes import recipe_for
from tests.runs.support import small_project

WIDE = "quantization_param({}, precision_mode=a16_w16)\n".format
LEVEL = "model_optimization_flavor(optimization_level={})\n".format
CORRECTION = "post_quantization_optimization(bias_correction, policy={})\n".format
CLIPPING = (
    "pre_quantization_optimization(activation_clipping, layers={}, mode=percentile, clipping_values={})"
).format


def read(script, **fields):
    graph = {"resolution": "8x8", "start_nodes": [], "end_nodes": ["a", "b"]}
    recipe = Recipe(arch="hailo8", net_name="net", settings={}, script=script, **graph, **fields)
    return precision_of(recipe, parse(script))


def precision(**fields):
    return Precision(
        **{"equalize": True} | {k: tuple(v) if isinstance(v, list) else v for k, v in fields.items()}
    )


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (WIDE("[net/output_layer2]"), {"outputs_16bit": ["b"]}),
        (WIDE("{ew_add*}"), {"layers_16bit": ["{ew_add*}"]}),
        (WIDE("{*}"), {"layers_16bit": ["{*}"], "outputs_16bit": ["a", "b"]}),
        (WIDE("{conv*}") + "quantization_param({*}, precision_mode=a8_w8)", {}),
        ("quantization_param({conv*}, precision_mode=a8_w4)", {"layers_4bit": ["{conv*}"]}),
        (CLIPPING("{*}", [0.01, 99.99]), {"layers_clipped": ["{*}"]}),
        ("pre_quantization_optimization(equalization, policy=disabled)", {"equalize": False}),
        (LEVEL(-100), {"equalize": False}),
        (LEVEL(1), {"correct_bias": True}),
        (LEVEL(0) + CORRECTION("enabled"), {"correct_bias": True}),
        (LEVEL(2) + CORRECTION("disabled"), {}),
    ],
)
def test_lines_that_need_no_parse_are_followed(script, expected):
    assert read(script) == (precision(**expected), [])


@pytest.mark.parametrize("script", [WIDE("conv42"), WIDE("{conv42*}"), CLIPPING("[conv42]", [0.01, 99.99])])
def test_a_numbered_layer_gets_a_note(script):
    found, [note] = read(script)
    assert found == precision()
    assert "conv42" in note


def test_the_recipe_names_layers_and_outputs():
    script = "model_optimization_flavor(compression_level=3)"
    assert read(script)[0].share_4bit == 0.6
    named = {"layers_16bit": ["x"], "layers_4bit": ["y"], "layers_clipped": ["z"]}
    expected = precision(**named, outputs_16bit=["a", "b"])
    assert read(script, repairs=[WIDE_OUTPUTS], **named)[0] == expected


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    files = tmp_path_factory.mktemp("files")
    search, origin = load_search(small_project(tmp_path_factory.mktemp("project")).folder / "search.yaml")
    (files / "inputs").mkdir()
    spec = resolve(search, origin, files / "inputs", PREVIEW, lambda: PREVIEW.find(search.arch, None)).spec
    return SimpleNamespace(
        builder=Builder(spec, files, search.limits), recipe=recipe_for(spec, spec.baseline), files=files
    )


def test_ranked_layers_raise_the_snr_and_cost_fps(project):
    script = (
        f"{project.recipe.script}\n{WIDE('output_layer1')}"  # or the output's own rounding hides the rest
    )
    builder, recipe = project.builder, project.recipe.model_copy(update={"script": script})
    ranking = builder.rank_layers(recipe, StageProgress(), "activations")
    nodes = [node for layer in ranking.layers for node in layer.group]
    plain = builder.build(recipe, StageProgress())
    raised = builder.build(recipe.model_copy(update={"layers_16bit": nodes}), StageProgress())

    assert sum(raised.score.snr_by_output.values()) > sum(plain.score.snr_by_output.values())
    assert raised.estimated_fps < plain.estimated_fps
    assert builder.rank_layers(recipe, StageProgress(), "activations") == ranking
    assert len(list(project.files.glob("stages/sensitivity-*"))) == 1


def test_a_ranking_that_cannot_run_fails_as_a_stage(project):
    recipe = project.recipe.model_copy(update={"layers_16bit": ["absent"]})
    with pytest.raises(StageFailed) as failed:
        project.builder.rank_layers(recipe, StageProgress(), "4bit")
    assert "absent" in failed.value.failure.summary
