import pytest

from autotune.errors import AutotuneError
from autotune.hailo.alls import nms
from autotune.hailo.alls.checks import check_script

MAX_UTILIZATION = "resources_param(max_utilization=0.8) "


@pytest.mark.parametrize(
    ("text", "severity", "message"),
    [
        ("resource_param(max_utilization=0.8)", "error", "Did you mean 'resources_param'?"),
        ("output_format(nhwc)", "error", "Remove the line"),
        ("context_switch_param(max_contexts=1)", "error", "mode=disabled"),
        ("quantization_param(conv1, precision_mode=mixed)", "error", "mix_precision_search"),
        ("model_optimization_config(bias_correction)", "error", "Use post_quantization_optimization("),
        ("model_optimization_config(calibraton)", "error", "Did you mean 'calibration'?"),
        ("pre_quantization_optimization(zzz)", "warning", "not a known feature"),
        ("pre_quantization_optimization(matmul_decomposition)", "warning", "not a known feature"),
        ("a_newer_command(conv1, mode=on)", "warning", "does not know the command"),
        ("logger_param(level=1)", "warning", "does not know the command"),
        ("Quantization_Params(conv1)", "error", "Did you mean 'quantization_param'?"),
        ("finetune(policy=enabled)", "error", "Use post_quantization_optimization(finetune"),
        ("allocator_param(timeot=5h)", "warning", "Did you mean 'timeout'?"),
        ("post_quantization_optimization(finetune)", "error", "policy=enabled"),
        ("normalization([0], [255])", "error", "needs a name on its left"),
        ("n = normalization([0, 0], [255, 0])", "error", "non-zero std"),
        ("n = normalization([123,675], [58.4])", "error", "decimal points"),
        ("resources_param(max_utilization=75%)", "error", "Write 0.75"),
        ("resources_param(max_utilization=80)", "error", "Write e.g. 0.8,"),
        ("resources_param(max_utilization=0,8)", "error", "Decimals need a point"),
        (
            "model_optimization_config(compression_params, auto_4bit_weights_ratio=0,5)",
            "error",
            "need a point",
        ),
        ("performance_param(fps=30, fps=60)", "error", "given twice"),
        ("performance_param(fps=max)", "error", "must be a number"),
        ("performance_param(compiler_optimization_level=MAX)", "error", "Did you mean 'max'?"),
        ("model_optimization_flavor(optimization_level=5)", "error", "cannot be '5'"),
        (MAX_UTILIZATION + "performance_param(optimization_level=max)", "error", "fail in compile()"),
        (MAX_UTILIZATION + "performance_param(compiler_optimization_level=2)", "warning", "probably fail"),
    ],
)
def test_mistakes(text, severity, message):
    [finding] = check_script("# first\n" + text, "my.alls", None)
    assert finding.severity == severity
    assert finding.message.startswith("my.alls:2:") and message in finding.message


@pytest.mark.parametrize(("argument", "findings"), [("newer", 2), ("newer{}", 100)])
def test_warnings_never_hide_an_error(argument, findings):
    lines = [f"compilation_param(conv1, {argument.format(number)}=1)" for number in range(150)]
    found = check_script("\n".join([*lines, "output_format(nhwc)"]), "my.alls", None)
    assert (len(found), found[-1].severity) == (findings, "error")


@pytest.mark.parametrize(
    "argument", ['"é 1/nms.json"', 'config_path="é 1\\nms.json"', "yolov8, '~/é 1/nms.json'"]
)
def test_the_nms_file_is_found(tmp_path, monkeypatch, argument):
    monkeypatch.setenv("HOME", str(tmp_path))
    text = f"nms_postprocess({argument})"
    assert "does not exist" in check_script(text, "s", tmp_path)[0].message
    (tmp_path / "é 1").mkdir()
    (tmp_path / "é 1/nms.json").write_bytes(
        '{\r\n\t"image_dims": [320, 640], "bbox_decoders": []}'.encode("utf-8-sig")
    )
    assert check_script(text, "s", tmp_path) == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"classes": 1, "classes": 2}', "duplicate key 'classes'"),
        ('{\n"nms_iou_th": 0,5}', "nms.json:2:17"),
        ('{"classes": "80"}', "must be a number"),
        ('{"classes": true}', "must be a number"),
        ('{"image_dims": [NaN, 640]}', "must be .height, width."),
        ('{"bbox_decoders": [1]}', "list of objects"),
        ("[]", "one JSON object"),
        pytest.param("[" * 200_000, "nested|Expecting value", id="deep"),
    ],
)
def test_bad_nms_files(tmp_path, text, message):
    (tmp_path / "nms.json").write_text(text)
    with pytest.raises(AutotuneError, match=message):
        nms.read_config(tmp_path / "nms.json")


@pytest.mark.parametrize(
    "text",
    [
        "set_input_mask_to_softmax()",
        "pre_quantization_optimization(dead_layers_removal, policy=disabled)",
        "nms_postprocess(meta_arch=yolov8, engine=cpu, classes=3, nms_scores_th=0.05, nms_iou_th=0.7)",
    ],
)
def test_real_lines_that_the_model_zoo_does_not_use(text):
    assert check_script(text, "my.alls", None) == []


def test_layer_names_skip_those_left_to_the_compiler():
    assert nms.layer_names({"bbox_decoders": [{"reg_layer": "conv1", "cls_layer": ""}]}) == ["conv1"]


@pytest.mark.parametrize(
    ("widths", "warns"),
    [
        ({"net/conv42": "a16_w16"}, True),
        ({"output_layer1": "a16_w16"}, True),
        ({"conv41": "a8_w8_a16"}, True),
        ({"{conv*}": "a16_w16", "conv41": "a8_w8"}, True),
        ({"[conv41, conv42]": "a16_w16"}, False),
        ({"{net/output_layer*}": "a16_w16"}, False),
        ({"conv3": "a16_w16", "conv42": "a8_w4"}, False),
    ],
)
def test_nms_heads_of_mixed_widths(tmp_path, widths, warns):
    (tmp_path / "nms.json").write_text('{"bbox_decoders": [{"reg_layer": "conv41", "cls_layer": "conv42"}]}')
    lines = [f"quantization_param({layers}, precision_mode={mode})" for layers, mode in widths.items()]
    text = "\n".join([*lines, 'nms_postprocess("nms.json", meta_arch=yolov8, engine=cpu)'])
    found = [
        (each.severity, "mixed widths" in each.message) for each in check_script(text, "my.alls", tmp_path)
    ]
    assert found == [("warning", True)] * warns
