from dataclasses import replace

import pytest

from autotune.builder.recipe import repairs
from autotune.builder.recipe.knobs import (
    COMPRESSION_LEVEL,
    END_NODES,
    MAX_UTILIZATION,
    OPTIMIZATION_LEVEL,
    RESOLUTION,
)
from autotune.builder.recipe.layer_names import in_layers
from autotune.builder.recipe.script import write_script
from autotune.errors import AutotuneError
from autotune.hailo.alls.checks import check_script
from autotune.hailo.alls.layer_names import ParsedLayer
from autotune.hailo.alls.syntax import parse
from autotune.model.heads import Branch, Head
from autotune.search.study.recipes import recipe_for
from tests.simulation.compiler import simulated_study

OWN = """\
# Our recipe
norm = normalization([0, 0, 0], [255, 255, 255])  # raw pixels
quantization_param(conv2, precision_mode=a16_w16)
post_quantization_optimization(finetune, policy=enabled, epochs=8)
allocator_param(width_splitter_defuse=disabled)
context_0 = context([conv1, conv2])
"""


def layers(*convs):
    """A parse whose convs come from these ONNX nodes, and all feed outputs."""
    found = {}
    for number, node in enumerate(convs, 1):
        found[f"conv{number}"] = ParsedLayer("conv", [node])
        found[f"output_layer{number}"] = ParsedLayer("output_layer", [], [f"conv{number}"])
    return found


HOME = layers("boxes", "scores")


def recipe(script=OWN, *, role="search", parsed=HOME, spec=None, **changes):
    base = simulated_study(script=script).spec.model_copy(update=spec or {})
    params = base.baseline | changes
    chosen = recipe_for(base, base.with_own_tuning(params) if role == "baseline" else params)
    chosen, dropped = in_layers(chosen, parsed, HOME)
    written = write_script(chosen, base.calibration_count, base.head_at(chosen.end_nodes), parsed)
    return replace(written, notes=chosen.notes + dropped + written.notes)


def test_the_baseline_is_the_users_script_with_its_levels_written_out():
    written = recipe(role="baseline")

    assert written.script.text == OWN + (
        "model_optimization_config(checker_cfg, policy=disabled)\n"
        "model_optimization_flavor(optimization_level=0, compression_level=0)\n"
        "model_optimization_config(compression_params, auto_4bit_weights_ratio=0)\n"
        "model_optimization_config(calibration, calibset_size=256)\n"
    )
    assert written.notes == []


def test_a_variant_drops_a_line_that_would_override_its_level_and_says_so():
    overridden, at_home = recipe(**{OPTIMIZATION_LEVEL: "1"}), recipe(**{OPTIMIZATION_LEVEL: "2"})

    assert "finetune" not in overridden.script.text
    assert any("would override optimization_level 1" in note for note in overridden.notes)
    assert "finetune, policy=enabled, epochs=8" in at_home.script.text
    assert overridden.script.text.startswith(
        "# Our recipe\nnorm = normalization([0, 0, 0], [255, 255, 255])  # raw"
    )


@pytest.mark.parametrize(
    ("change", "kept"),
    [
        ({MAX_UTILIZATION: "0.9"}, True),
        ({COMPRESSION_LEVEL: "1"}, False),
        ({RESOLUTION: "320x320"}, False),
        ({END_NODES: "activated"}, False),
    ],
)
def test_placements_go_when_the_graph_or_quantization_changes(change, kept):
    written = recipe(OWN.replace("post_quantization", "# post_quantization"), **change)

    assert ("context_0" in written.script.text) == kept
    assert any("placement" in note for note in written.notes) != kept


def test_placements_go_with_the_tuning_that_they_were_made_under():
    assert "context_0" not in recipe(**{MAX_UTILIZATION: "0.9"}).script.text


def test_layer_names_follow_their_onnx_nodes():
    assert "quantization_param(conv3," in recipe(parsed=layers("stem", "boxes", "scores")).script.text
    assert "quantization_param" not in recipe(parsed=layers("boxes")).script.text


def test_a_users_nms_file_follows_the_size_and_the_layers():
    script = 'nms_postprocess("../cfg/my nms.json", meta_arch=yolov8, engine=cpu)\n'
    config = {"image_dims": [640, 640], "bbox_decoders": [{"reg_layer": "conv1", "cls_layer": "net/conv2"}]}

    written = recipe(
        script, parsed=layers("scores", "boxes"), spec={"nms_config": config}, **{RESOLUTION: "384x512"}
    )

    assert 'nms_postprocess("nms_config.json", meta_arch=yolov8' in written.script.text
    assert written.nms_config == {
        "image_dims": [384, 512],
        "bbox_decoders": [{"reg_layer": "conv2", "cls_layer": "net/conv1"}],
    }
    assert config["image_dims"] == [640, 640]


def test_nms_is_generated_with_this_parses_layers_and_asks_for_snr_at_level_0():
    head = Head("yolov8", 1, [Branch(8, {"reg_layer": "boxes", "cls_layer": "scores"})], 16)

    written = recipe("", parsed=layers("scores", "boxes"), spec={"heads": {"heads": head}})

    [decoder] = written.nms_config["bbox_decoders"]
    assert (decoder["reg_layer"], decoder["cls_layer"], written.nms_config["classes"]) == (
        "conv2",
        "conv1",
        1,
    )
    assert "change_output_activation(conv1, sigmoid)" in written.script.text
    assert "checker_cfg, policy=enabled" in written.script.text


def test_compile_lines_never_reach_the_optimizer():
    text = recipe(role="baseline", **{MAX_UTILIZATION: "0.9"}).for_optimizing().text

    assert "normalization" in text
    assert not any(command in text for command in ("resources_param", "allocator_param", "context("))


@pytest.mark.parametrize(
    ("repair", "wanted"),
    [
        (repairs.FORCED_CONTEXTS, "context_switch_param(mode=enabled)"),
        (repairs.SMALL_BATCH, "epochs=8, batch_size=2"),
        (f"{repairs.SIXTEEN_BITS}:conv1", "quantization_param(conv1, precision_mode=a16_w16)"),
        (f"{repairs.POOL_REDUCTION}:avgpool1", "global_avgpool_reduction, layers=avgpool1"),
    ],
)
def test_repairs_write_real_commands(repair, wanted):
    text = recipe(repair=repair, **{OPTIMIZATION_LEVEL: "2"}).script.text

    assert wanted in text
    assert check_script(text, "repaired", None) == []


def test_output_activations_stay_only_on_layers_that_are_still_outputs():
    script = (
        "change_output_activation(sigmoid)\nchange_output_activation(conv1, "
        "sigmoid)\nchange_output_activation(conv2, sigmoid)\n"
    )
    parsed = layers("boxes", "scores", "decoded")
    del parsed["output_layer2"]

    written = recipe(script, parsed=parsed)

    assert [line.feature for line in written.script.find("change_output_activation")] == ["conv1"]


def pinned():
    spec = simulated_study(script=OWN).spec
    return in_layers(recipe_for(spec, spec.baseline | {"repair": "16_bits:conv1"}), HOME, None)[0]


def test_a_recipe_with_its_layers_follows_another_numbering():
    moved, notes = in_layers(pinned(), layers("stem", "scores", "boxes"), None)

    assert "quantization_param(conv2," in moved.script
    assert (moved.repairs, moved.layers["conv3"].nodes) == (["16_bits:conv3"], ["boxes"])
    assert "conv1 is now conv3" in notes[0]


def test_a_recipe_with_its_layers_names_the_node_that_is_gone():
    with pytest.raises(AutotuneError, match=r"lacks: scores \(conv2\)"):
        in_layers(pinned(), layers("boxes"), None)


def test_level_1_calibrates_on_64_images():
    assert "calibset_size=64)" in recipe("", **{OPTIMIZATION_LEVEL: "1"}).script.text


@pytest.mark.parametrize("level", ["0", "1", "2"])
def test_the_noise_analysis_is_off_where_the_emulator_gives_the_snr(level):
    assert "checker_cfg, policy=disabled" in recipe("", **{OPTIMIZATION_LEVEL: level}).script.text


def test_a_generated_utilization_of_1_holds_memory_lower():
    script = recipe("", **{MAX_UTILIZATION: "1.0"}).script
    assert float(script.setting("resources_param", "max_memory_utilization")) == 0.9


def test_the_users_own_utilization_of_1_is_kept():
    own = "resources_param(max_utilization=1.0)\n"
    assert "max_memory_utilization" not in recipe(own, **{MAX_UTILIZATION: "1.0"}).script.text


@pytest.mark.parametrize(
    ("own", "named"), [("nms_postprocess(meta_arch=yolov8)", "[conv1, conv2]"), ("", "conv2")]
)
def test_behind_nms_all_heads_get_16_bits_or_none(own, named):
    repaired = repairs.apply_repair(parse(own), "16_bits:conv2", HOME)
    assert f"quantization_param({named}, precision_mode=a16_w16)" in repaired.text


@pytest.mark.parametrize(("sides", "factors"), [([80, 80], [4, 4]), ([30, 7], [5, 7]), ([1, 18], [1, 3])])
def test_the_factors_of_a_pool_tile_it(sides, factors):
    pool = {"avgpool1": ParsedLayer("avgpool", shape=[*sides, 16])}
    repaired = repairs.apply_repair(parse(""), "pool_reduction:avgpool1", pool)
    assert f"division_factors={factors}" in repaired.text
