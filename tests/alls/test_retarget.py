import pytest

from autotune.hailo.alls.layer_names import ParsedLayer, Renaming, retarget, scope_in
from autotune.hailo.alls.syntax import parse


def layer(kind, *nodes, inputs=()):
    return ParsedLayer(type=kind, nodes=list(nodes), inputs=list(inputs))


OLD = {
    "conv1": layer("conv", "/stem"),
    "conv2": layer("conv", "/mask"),
    "conv3": layer("conv", "/head"),
    "matmul1": layer("matmul", "/decode"),
    "output_layer1": layer("output_layer", inputs=["conv2"]),
    "output_layer2": layer("output_layer", inputs=["conv3"]),
}
NEW = {
    "conv1": layer("conv", "/stem"),
    "conv2": layer("conv", "/head"),
    "output_layer1": layer("output_layer", inputs=["conv2"]),
}
RENAME = Renaming(OLD, NEW, "net")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (
            "change_output_activation(conv3, sigmoid)  # why",
            "change_output_activation(conv2, sigmoid)  # why",
        ),
        ("f([conv1, conv2, yolo/conv3], mode=conv3)", "f([conv1, net/conv2], mode=conv3)"),
        ("f(output_layer2)", "f(output_layer1)"),
        ("yolo/n = normalization([0.0], [255])\nf(yolo/n)", "net/n = normalization([0.0], [255])\nf(net/n)"),
        ("f({yolo/conv*}, {*/conv*})", "f({net/conv*}, {*/conv*})"),
        ("f('a/conv3', ['\"', conv2])", "f('a/conv3', ['\"'])"),
        ("f(layers=[conv1, # stem\nconv2])", "f(layers=[conv1] # stem\n)"),
        (
            "f(loss_layer_names=[conv2, conv3], loss_types=[l2, ce], loss_factors=[1, 2])",
            "f(loss_layer_names=[conv2], loss_types=[ce], loss_factors=[2])",
        ),
    ],
)
def test_names_follow_their_onnx_nodes(before, after):
    script, dropped = retarget(parse(before), RENAME)
    assert (script.text, dropped) == (after, [])


@pytest.mark.parametrize("line", ["f(conv2, a=1)", "f(x, layers={matmul*})", "f([output_layer1, matmul1])"])
def test_a_line_whose_layers_are_gone_is_dropped_and_reported(line):
    script, dropped = retarget(parse(f"# mine\n{line}\ng(conv1)\n"), RENAME)
    assert (script.text, dropped) == ("# mine\ng(conv1)\n", [line])


def test_scope():
    assert scope_in(parse('f({yolo/conv*}) g("cfg/a.json")'), ["yolo/conv1"]) == "yolo"
    assert scope_in(parse("a/n = f(b/conv1)"), []) is None
    assert scope_in(parse("f(conv1)"), []) is None
