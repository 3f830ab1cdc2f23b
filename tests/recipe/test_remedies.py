"""The lines of each remedy, and what they leave alone."""

import pytest

from autotune.builder.recipe import remedies, repairs
from autotune.builder.recipe.recipe import Recipe
from autotune.builder.recipe.repairs import LONGER_TUNING, MORE_CALIBRATION, TRANSFORMER_LINES, WIDE_OUTPUTS
from autotune.builder.recipe.script import write_script
from autotune.hailo.alls import settings
from autotune.hailo.alls.checks import check_script
from autotune.hailo.alls.commands import essence
from autotune.hailo.alls.layer_names import ParsedLayer
from autotune.hailo.alls.syntax import parse
from autotune.model.graph import fold
from autotune.model.quantization.layers import ALL_THAT_CAN_BE_RAISED
from tests import graphs

ODD = 'a "b"\nquantization_param(conv1, precision_mode=a8_w4)\r\u2028'
LAYERS = {
    "input_layer1": ParsedLayer("input_layer", ["images"]),
    "conv1": ParsedLayer("conv", ["stem", "stem/relu", ODD], ["input_layer1"]),
    "dw1": ParsedLayer("dw", ["depthwise"], ["conv1"]),
    "softmax1": ParsedLayer("softmax", ["softmax"], ["dw1"]),
    "ew_add1": ParsedLayer("ew_add", ["add"], ["dw1", "softmax1"]),
    "conv2": ParsedLayer("conv", ["boxes"], ["ew_add1"]),
    "conv3": ParsedLayer("conv", ["scores"], ["ew_add1"]),
    "output_layer1": ParsedLayer("output_layer", ["boxes"], ["conv2"]),
    "output_layer2": ParsedLayer("output_layer", ["scores"], ["conv3"]),
}
NMS = "nms_postprocess(meta_arch=yolov8, engine=cpu)\n"
CLIP = "pre_quantization_optimization(activation_clipping, layers={}, mode=percentile, clipping_values={})"


def written(script="", *, layers=LAYERS, images=600, **fields):
    recipe = Recipe(
        arch="hailo8",
        net_name="net",
        resolution="64x64",
        start_nodes=[],
        end_nodes=["boxes", "scores"],
        settings={"optimization_level": "2", "compression_level": "2"},
        script=script,
        **fields,
    )
    result = write_script(recipe, images, None, layers)
    assert check_script(result.script.text, "written", None) == []
    return result


def added(script="", **fields):
    """The statements that the remedies add or change, and the notes."""
    plain = written(script, **{key: fields[key] for key in ("layers", "images") if key in fields})
    result = written(script, **fields)
    before, after = (essence(each.script, "optimize").splitlines() for each in (plain, result))
    return [line for line in after if line not in before], " ".join(result.notes)


def wide(names):
    return f"quantization_param({names}, precision_mode=a16_w16)"


def test_nodes_become_their_layers_under_a_comment_that_names_them():
    text = written(layers_16bit=["add", "stem/relu", "depthwise"]).script.text

    comment, line = text.splitlines()[-2:]
    assert line == wide("[conv1, dw1, ew_add1]")
    assert comment.startswith("# 16 bits") and comment.endswith('"stem/relu", "depthwise", "add"')


def test_the_spelling_and_order_of_nodes_change_no_stage():
    one, other = (written(layers_16bit=nodes).script for nodes in (["stem", "add"], ["add", "stem/relu"]))

    assert one.text != other.text
    assert essence(one, "optimize", "compile") == essence(other, "optimize", "compile")


@pytest.mark.parametrize("layers", [LAYERS, None])
def test_a_node_name_never_becomes_a_statement(layers):
    assert added(layers_16bit=[ODD], layers=layers)[0] == [wide("[conv1]")] * bool(layers)


@pytest.mark.parametrize(
    ("fields", "why"),
    [
        ({"layers_16bit": ["softmax"]}, "layer types"),
        ({"layers_16bit": ["tail"]}, "no layer on the chip"),
        ({"layers_clipped": ["images"]}, "no layer on the chip"),
    ],
)
def test_a_node_that_cannot_have_the_remedy_gives_a_note(fields, why):
    lines, notes = added(**fields)

    assert lines == []
    assert why in notes and f'"{next(iter(fields.values()))[0]}"' in notes


def test_4_bits_go_to_convs_in_place_of_the_ratio_and_give_way_to_16():
    result = written(layers_4bit=["stem", "depthwise", "boxes"], repairs=[WIDE_OUTPUTS])

    assert result.script.text.endswith("quantization_param([conv1], precision_mode=a8_w4)\n")
    assert (settings.compression_in(result.script), len(result.notes)) == ("0", 2)
    assert "compression_level=0" in result.script.text


@pytest.mark.parametrize("selector", ["conv1", "net/conv1", "[conv2, conv1]", "{conv*}", "{net/conv[0-1]}"])
def test_a_layer_that_the_script_sets_is_left_alone(selector):
    own = f"quantization_param({selector}, precision_mode=a8_w8)\n{CLIP.format(selector, '[0, 99]')}\n"

    lines, notes = added(own, layers_16bit=["stem", "add"], layers_clipped=["stem", "add"])

    assert lines == [wide("[ew_add1]"), CLIP.format("[ew_add1]", "[0.01, 99.99]")]
    assert notes.count('"stem"') == 2
    assert "a8_w4" not in written(own, layers_4bit=["stem"]).script.text


@pytest.mark.parametrize(
    ("script", "fields", "lines"),
    [
        ("", {"repairs": [WIDE_OUTPUTS]}, ["[output_layer1, output_layer2]"]),
        ("", {"repairs": [WIDE_OUTPUTS], "layers": None}, ["[output_layer1, output_layer2]"]),
        ("quantization_param(conv2, precision_mode=a8_w4)", {"repairs": [WIDE_OUTPUTS]}, ["[output_layer2]"]),
        ("", {"layers_16bit": ["boxes"]}, ["[conv2]"]),
        (NMS, {"repairs": [WIDE_OUTPUTS]}, ["[conv2, conv3]"]),
        (NMS, {"repairs": [WIDE_OUTPUTS], "layers": None}, []),
        (NMS, {"layers_16bit": ["stem"]}, ["[conv1]"]),
        (NMS, {"layers_16bit": ["boxes"]}, ["[conv2]", "[conv3]"]),
        (NMS, {"layers_16bit": ["add"]}, ["[ew_add1]", "[conv2, conv3]"]),
        (NMS + "quantization_param(conv3, precision_mode=a8_w8)", {"repairs": [WIDE_OUTPUTS]}, []),
        (NMS + "quantization_param(conv3, precision_mode=a8_w8)", {"layers_16bit": ["boxes"]}, []),
    ],
)
def test_with_nms_all_heads_get_16_bits_or_none(script, fields, lines):
    assert added(script, **fields)[0] == list(map(wide, lines))


def test_without_a_parse_the_lines_are_comments():
    fields = {"layers_16bit": ["stem"], "layers_clipped": ["add"], "repairs": [TRANSFORMER_LINES]}

    text = written(layers=None, **fields).script.text

    assert added(layers=None, **fields) == ([], "")
    assert all(part in text for part in ('"stem"', f"# {wide('LAYERS')}", "activation_clipping", "matmul"))


@pytest.mark.parametrize(("images", "calibset"), [(600, 600), (5000, 1024)])
def test_more_data_is_asked_for_only_as_far_as_it_exists(images, calibset):
    own = "model_optimization_config(calibration, batch_size=4)\n"

    script = written(own, images=images, repairs=[MORE_CALIBRATION, LONGER_TUNING]).script

    assert f"\n{own[:-2]}, calibset_size={calibset})" in script.text
    assert f"epochs=8, dataset_size={min(images, 4000)})" in script.text
    assert settings.images_used(script) >= min(images, 4000)
    assert script.text.count("# ") == 2


@pytest.mark.parametrize("other", [repairs.SMALL_BATCH, repairs.NO_TUNING])
def test_longer_tuning_goes_with_other_repairs(other):
    [line] = written(repairs=[LONGER_TUNING, other]).script.find(settings.TUNING)

    assert (line.word("epochs"), line.word("batch_size")) == ("8", "2" if other == "small_batch" else None)


@pytest.mark.parametrize(
    ("repair", "script", "images"),
    [
        (MORE_CALIBRATION, "", 256),
        (MORE_CALIBRATION, "model_optimization_config(calibration, calibset_size=64)", 600),
        (LONGER_TUNING, "", 4),
        (LONGER_TUNING, "post_quantization_optimization(finetune, policy=disabled)", 600),
        (WIDE_OUTPUTS, remedies.DEFAULT_WIDE_OUTPUTS, 600),
        (WIDE_OUTPUTS, "model_optimization_config(compression_params, auto_16bit_weights_ratio=1)", 600),
    ],
)
def test_a_remedy_that_is_settled_or_lacks_data_changes_nothing(repair, script, images):
    assert remedies.can_apply(parse(""), repairs.parse_repair(repair), 600)
    assert not remedies.can_apply(parse(script), repair, images)
    assert added(script, images=images, repairs=[repair])[0] == []


def test_a_transformer_gets_only_the_lines_for_its_layers_that_the_script_leaves_open():
    def features(script, *more):
        layers = LAYERS | {name: ParsedLayer(name[:-1]) for name in more}
        lines = added(script, layers=layers, repairs=[TRANSFORMER_LINES])[0]
        return [parse(line).statements[0].feature for line in lines]

    assert features("") == ["ew_add_fusing"]
    assert features(
        "pre_quantization_optimization(ew_add_fusing, policy=enabled)", "matmul1", "layer_normalization1"
    ) == ["matmul_correction", "negative_exponent", "layer_norm_decomposition"]


def test_attention_is_told_from_a_detectors_softmax():
    assert remedies.has_attention(fold(graphs.transformer()))
    assert not remedies.has_attention(fold(graphs.yolov8()))


def test_clipping_for_all_layers_is_one_line_unless_the_script_clips_some():
    own = CLIP.format("[conv1]", [1, 99]) + "\n"

    assert CLIP.format("{*}", [0.01, 99.99]) in written(layers_clipped=["{*}"]).script.text
    assert "layers=[dw1, softmax1, ew_add1, conv2, conv3]" in written(own, layers_clipped=["{*}"]).script.text


def test_16_bits_for_all_layers_names_the_types_that_can_have_them():
    script = written(layers_16bit=ALL_THAT_CAN_BE_RAISED).script.text

    assert "quantization_param([conv1, dw1, ew_add1, conv2, conv3], precision_mode=a16_w16)" in script
