import pytest

from autotune.hailo.alls.checks import check_script

CLIP = "pre_quantization_optimization(activation_clipping, layers=conv1, mode={}, clipping_values={})"
TUNE = "post_quantization_optimization(finetune, policy=enabled, loss_layer_names=[a, b], loss_factors={})"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a = input_conversion(input_layer1, nv12_to_rgb)", "needs two names"),
        ("a = input_conversion(yuy2_to_rgb)", "needs two names"),
        ("a, b = input_conversion(input_layer1, yuv_to_rgb)", "needs a name"),
        ("a, b = normalization([0], [255], input_layer1)", "needs a name"),
        ("a, b = defuse(conv1, 2)", "needs 3 to 4 names"),
        ("quantization_param(conv1, force_range_in=[0.001, 0.026])", "must hold 0. Write [0, 0.026]"),
        ("quantization_param(conv1, force_range_out=[1, 0])", "from the lower number"),
        ("quantization_param(conv1, force_range_out=1)", "two numbers"),
        (CLIP.format("percentile", "[-3, 3]"), "mode=manual"),
        (TUNE.format("[1]"), "loss_factors has 1"),
        ("a = resize(resize_shapes=[720, 1280, 3])", "two whole numbers"),
    ],
)
def test_values_that_do_not_fit_each_other_are_errors(text, message):
    [finding] = check_script(text, "a", None)
    assert finding.severity == "error" and message in finding.message


@pytest.mark.parametrize(
    "text",
    [
        "a, b = input_conversion(input_layer1, yuy2_to_rgb)",
        "a, b = normalization([0], [255])",
        CLIP.format("manual", "[-3, 3]"),
        TUNE.format("[1, 2]"),
        "context_switch_param(max_compute_16bit_utilization=0.5, max_apu_utilization=0.5)",
    ],
)
def test_values_that_fit_pass(text):
    assert check_script(text, "a", None) == []


def test_a_real_argument_is_not_taken_for_a_typo_of_another():
    [finding] = check_script("post_quantization_optimization(adaround, dataset_size=8)", "a", None)
    assert "Did you mean" not in finding.message
