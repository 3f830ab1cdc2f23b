import pytest

from autotune.hailo.alls import nms
from autotune.hailo.alls.layer_names import ParsedLayer, bare, with_own_heads
from autotune.hailo.alls.syntax import parse
from autotune.model.heads import Branch, Head
from autotune.preflight.problem.own_script import OwnScript, fit_to_head
from tests.shared import DATA, needs_data

NMS = 'nms_postprocess("nms.json", meta_arch=yolov8, engine=cpu)'


def parsed(size, *channels):
    """Heads of these channel counts at the strides 8, 16 and 32, numbered from conv11."""
    shapes = [[size[0] // stride, size[1] // stride, count] for stride in (8, 16, 32) for count in channels]
    layers = {"input_layer1": ParsedLayer("input_layer", shape=[*size, 3]), "conv1": ParsedLayer("conv")}
    for number, shape in enumerate(shapes, 1):
        layers[f"conv{10 + number}"] = ParsedLayer("conv")
        layers[f"output_layer{number}"] = ParsedLayer(
            "output_layer", inputs=[f"conv{10 + number}"], shape=shape
        )
    return layers


def config_from(first, classes=3):
    decoders = [
        {"stride": 8 << at, "reg_layer": f"conv{first + 2 * at}", "cls_layer": f"conv{first + 2 * at + 1}"}
        for at in range(3)
    ]
    return {"classes": classes, "regression_length": 16, "bbox_decoders": decoders}


def sigmoids(*numbers):
    return "".join(f"change_output_activation(net/conv{number}, sigmoid)\n" for number in numbers) + NMS


@pytest.mark.parametrize(
    ("first", "activated"),
    [(41, (42, 44, 46)), (10, (11, 13, 15)), (12, (13, 15, 17)), (13, (14, 16, 18)), (13, (12, 14, 16))],
)
def test_the_script_and_the_file_get_the_models_heads(first, activated):
    script, config, [note] = with_own_heads(
        parse(sigmoids(*activated)), config_from(first), parsed((64, 96), 64, 3)
    )
    assert (script.text, config) == (sigmoids(12, 14, 16), config_from(11))
    assert f"conv{first} is conv11" in note


@pytest.mark.parametrize(
    ("config", "channels"),
    [
        (config_from(11), (64, 3)),  # already right
        (config_from(41, classes=64), (64, 64)),  # boxes and scores look alike
        (config_from(41), (68, 3)),
        (config_from(41) | {"regression_length": "16"}, (64, 3)),
    ],
)
def test_names_stay_unless_the_heads_are_certain(config, channels):
    script = parse(sigmoids(42))
    assert with_own_heads(script, config, parsed((64, 64), *channels)) == (script, config, [])


def test_the_scripts_other_layers_get_a_note():
    script = parse(f"quantization_param([conv1, output_layer1], precision_mode=a8_w4)\n{NMS}")
    assert "such as conv1, are used" in with_own_heads(script, config_from(41), parsed((64, 64), 64, 3))[2][1]


@needs_data
@pytest.mark.parametrize(
    ("name", "channels"),
    [("yolov5m_6.1", [255]), ("yolox_tiny", [4, 1, 80]), ("yolov8n", [64, 80])],
)
def test_a_stock_script_fits_a_model_with_other_numbers(name, channels):
    file, layers = DATA / "alls" / "generic" / f"{name}.alls", parsed((320, 416), *channels)
    script = parse(file.read_text())
    _, config, _ = with_own_heads(script, nms.read_config(nms.config_path(script, file.parent)), layers)
    assert sorted(map(bare, nms.layer_names(config))) == [f"conv{11 + at}" for at in range(3 * len(channels))]


@needs_data
def test_a_stock_yolox_script_gets_the_sigmoids_that_the_end_nodes_leave_out():
    file, head = (
        DATA / "alls" / "generic" / "yolox_tiny.alls",
        Head("yolox", 80, [Branch(stride, {}) for stride in (8, 16, 32)]),
    )
    script = parse(file.read_text())
    own = fit_to_head(OwnScript(script, nms.read_config(nms.config_path(script, file.parent)), []), head)
    script, _, _ = with_own_heads(fit_to_head(own, head).script, own.nms_config, parsed((64, 64), 4, 1, 80))
    assert [line.feature for line in script.find("change_output_activation")] == [
        f"conv{number}" for number in (12, 13, 15, 16, 18, 19)
    ]
