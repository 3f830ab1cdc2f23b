import pytest

from autotune.builder.recipe.layer_names import with_fitting_factors
from autotune.builder.recipe.recipe import Recipe
from autotune.hailo.alls.layer_names import ParsedLayer, nearest_layers, unknown_layers
from autotune.hailo.alls.syntax import parse

LAYERS = {
    "input_layer1": ParsedLayer("input_layer"),
    **{f"conv{number}": ParsedLayer("conv", [f"/m.{number}/Conv"]) for number in range(1, 13)},
    "avgpool1": ParsedLayer("avgpool", shape=[96, 20, 8]),
    "output_layer1": ParsedLayer("output_layer", inputs=["conv12"]),
}


def wrong(text, config=None):
    return [each.name for each in unknown_layers(parse(text), config, LAYERS)]


@pytest.mark.parametrize(
    "name",
    ["conv13", "net/conv13", "cnov1", "Conv1", "conv_1", "conv13_s2d", "output_layer2", "head", "/m.2/Conv"],
)
def test_a_name_that_no_step_makes_is_wrong(name):
    assert wrong(f"quantization_param([conv1, {name}], precision_mode=a16_w16)") == [name]


@pytest.mark.parametrize(
    "name", ["net/conv1", "mine", "conv1_s2d", "ew_sub_softmax1", "precision_change3", "concat4", "{conv9*}"]
)
def test_a_name_that_the_script_or_the_dfc_makes_is_accepted(name):
    assert not wrong(f"mine = normalization([0], [1])\nquantization_param({name}, precision_mode=a16_w16)")


def test_only_the_arguments_that_name_layers_are_checked():
    script = """change_output_activation(sigmoid)
        change_output_activation(concat4, sigmoid)
        yuv = input_conversion(input_layer2, yuv_to_rgb)
        post_quantization_optimization(finetune, policy=enabled, loss_layer_names=[conv77], loss_types=[l2])
        nms_postprocess("a.json", yolov8, engine=cpu)
        buffers(conv88, conv89, 2)"""
    config = {"bbox_decoders": [{"name": "decoder1", "reg_layer": "", "cls_layer": "net/conv42"}]}

    assert wrong(script, config) == ["concat4", "input_layer2", "conv77", "net/conv42"]


def test_the_nearest_layers_go_by_kind_and_number_or_by_node():
    assert nearest_layers("net/cnov42", LAYERS) == ["conv12", "conv11", "conv10"]
    assert nearest_layers("/m.2/Conv", LAYERS) == ["conv2"]


def test_division_factors_follow_the_pools_input():
    line = "pre_quantization_optimization(global_avgpool_reduction, layers=avgpool1, division_factors={})"

    recipe, notes = with_fitting_factors(Recipe.model_construct(script=line.format([128, 4])), LAYERS)

    assert (recipe.script, len(notes)) == (line.format([96, 4]), 1)
