"""`--reuse` on a retrained model: the earlier winner comes first, and the earlier results steer."""

from dataclasses import replace

import onnx
import pytest

from autotune.builder.recipe.knobs import COMPRESSION_LEVEL, MAX_UTILIZATION, RESOLUTION
from autotune.preflight.earlier_search import Reused, seeded
from autotune.search.results.ranking import rank
from autotune.search.study.recipes import recipe_for
from autotune.search.study.trial import LAYERS_16BIT, remedy_for, with_remedies, with_repairs
from tests import graphs
from tests.search.test_rules import EASY, search_of
from tests.simulation.compiler import SPACE

CONTRARY = replace(EASY, by_cap={"default": 170, "0.8": 205, "0.9": 120, "1.0": 100}, float_loss=0)


@pytest.fixture
def inputs(tmp_path):
    onnx.save(graphs.classifier(), tmp_path / "source")
    return tmp_path


def seed(search, reused, inputs):
    search.study.spec, findings = seeded(search.study.spec, reused, inputs)
    return " ".join(finding.message for finding in findings)


def test_the_earlier_winner_comes_first_and_what_was_slow_is_avoided(inputs):
    varying = {MAX_UTILIZATION: SPACE[MAX_UTILIZATION], RESOLUTION: SPACE[RESOLUTION]}
    earlier, later, unseeded = (search_of(CONTRARY, varying=varying, trials=trials) for trials in (12, 6, 6))
    earlier.run(hours=100)

    said = seed(later, Reused([earlier.study]), inputs)
    later.run(hours=100)
    unseeded.run(hours=100)

    def slow(search):
        return sum(each.params[MAX_UTILIZATION] in ("0.9", "1.0") for each in search.trials)

    assert (later.trials[0].role, later.trials[0].params) == (
        "reused",
        rank(earlier.study).winner.result.params,
    )
    assert slow(later) == 0 < slow(unseeded)
    assert len(rank(later.study).rows) == 6
    assert "12 earlier trials" in said


def test_another_chip_gives_its_winner_and_none_of_its_values(inputs):
    earlier, later = (search_of(varying={RESOLUTION: SPACE[RESOLUTION][:2]}) for _ in range(2))
    earlier.run()
    earlier.study.spec = earlier.study.spec.model_copy(update={"arch": "hailo8"})

    seed(later, Reused([earlier.study]), inputs)

    assert (later.study.spec.earlier_winner[RESOLUTION], later.study.spec.earlier_trials) == ("480x640", [])


def test_another_network_steers_nothing(inputs, tmp_path):
    earlier, later = (search_of(varying={RESOLUTION: SPACE[RESOLUTION][:2]}) for _ in range(2))
    earlier.run()
    earlier.study.path = tmp_path / "other.db"
    (earlier.study.files / "inputs").mkdir(parents=True)
    onnx.save(graphs.yolov8(), earlier.study.files / "inputs" / "source")

    assert "No earlier study is of this network" in seed(later, Reused([earlier.study]), inputs)
    assert later.study.spec.earlier_winner is None


def test_a_recipe_gives_back_its_choices_as_far_as_the_search_and_the_model_have_them(inputs):
    extra = {"extra.seed": ["", "allocator_param(seed=1)", "allocator_param(seed=12)"]}
    search = search_of(varying=SPACE | extra)
    spec = search.study.spec = search.study.spec.model_copy(
        update={"remedies": [LAYERS_16BIT], "script_rules": 2}
    )
    node = graphs.classifier().graph.node[0].name
    chosen = {MAX_UTILIZATION: "1.0", COMPRESSION_LEVEL: "2", "extra.seed": "allocator_param(seed=12)"}
    params = with_remedies(
        spec.baseline | chosen | {RESOLUTION: "416x416"}, [remedy_for(LAYERS_16BIT, [node])]
    )
    recipe = recipe_for(spec, params)

    seed(search, Reused(recipe=recipe), inputs)
    assert search.study.spec.earlier_winner == params

    changed = recipe.model_copy(update={"resolution": "420x420", "layers_16bit": ["gone"]})
    said = seed(search, Reused(recipe=changed), inputs)
    assert search.study.spec.earlier_winner == with_remedies(params, [])
    assert "resolution, so it gets 416x416" in said
    assert "lacks them: layers_16bit" in said


def test_of_two_widths_of_one_network_the_same_width_steers(inputs, tmp_path):
    wide = graphs.classifier()
    next(each for each in wide.graph.initializer if len(each.dims) > 1).dims[0] *= 2
    earlier = [search_of(varying={RESOLUTION: SPACE[RESOLUTION][:count]}) for count in (3, 2)]
    for number, (search, model) in enumerate(zip(earlier, [wide, graphs.classifier()], strict=True)):
        search.run()
        search.study.path = tmp_path / f"{number}.db"
        (search.study.files / "inputs").mkdir(parents=True)
        onnx.save(model, search.study.files / "inputs" / "source")
    later = search_of(varying={RESOLUTION: SPACE[RESOLUTION]})

    assert "2 earlier trials" in seed(later, Reused([each.study for each in earlier]), inputs)


def test_a_recipe_loses_its_repairs_of_numbered_layers_and_gains_the_lines_that_are_fixed(inputs):
    recipe = recipe_for(search_of().study.spec, search_of().study.spec.baseline)
    recipe = recipe.model_copy(update={"repairs": ["16_bits:conv99", "forced_contexts"]})
    search = search_of(varying=SPACE | {"extra.seed": ["allocator_param(seed=1)"]})
    spec = search.study.spec
    search.study.spec = spec.model_copy(
        update={"baseline": spec.baseline | {"extra.seed": "allocator_param(seed=1)"}}
    )

    assert "16_bits:conv99" in seed(search, Reused(recipe=recipe), inputs)
    assert search.study.spec.earlier_winner == with_repairs(search.study.spec.baseline, ["forced_contexts"])
