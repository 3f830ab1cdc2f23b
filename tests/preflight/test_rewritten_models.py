import json

import numpy as np
import onnx
import pytest
import yaml

from autotune.errors import AutotuneError
from autotune.preflight.inspection import inspect_file
from autotune.values import Size
from tests.graphs import Net
from tests.model.test_rewrites import around, deconv, nan_guard, operators, output, shuffle
from tests.shared import DATA, needs_data

PHOTOS = {"data": "photos", "mean": 0, "std": 255}


@pytest.mark.slow
def test_a_rewritten_model_is_built_exported_and_built_again_with_the_deconvolution_repair(new_project):
    def middle(net, x):
        x = shuffle(2, 1)(net, x)
        return net.op("ConvTranspose", x, net.weights(6, 6, 2, 2), strides=[2, 2], name="up")

    model = around(middle, 6)
    project = new_project(model)
    project.write_search(space={"end_nodes": "heads"}, calibration=PHOTOS)
    winner, again = project.folder / "winner", project.folder / "again"

    ran = project.run()

    assert ran.code == 0, ran.out + ran.err
    assert "channel_shuffles" in (project.study.parent / "report.html").read_text()
    assert json.loads(project.cli("inspect", "model.onnx", "--json").out)["rewrites"] == ["channel_shuffles"]
    assert "channel_shuffles" in project.cli("inspect", "model.onnx").out
    assert project.cli("export", project.study, "-o", winner).code == 0
    assert operators(onnx.load(winner / "model.onnx")) == ["Conv", "Slice", "ConvTranspose", "Conv"]
    recipe = yaml.safe_load((winner / "recipe.yaml").read_text())
    assert recipe["rewrites"] == ["channel_shuffles"]

    (winner / "recipe.yaml").write_text(
        yaml.safe_dump({**recipe, "repairs": ["deconv_as_conv"], "rewrites": []})
    )
    built = project.cli(
        "build", winner, "model.onnx", "--calib", "photos", "-o", again, "--dfc-python", project.dfc.python
    )

    assert built.code == 0, built.out + built.err
    assert "rewrites are: channel_shuffles" in " ".join((built.out + built.err).split())
    repaired = onnx.load(again / "model.onnx")
    assert operators(repaired) == ["Conv", "Slice", "Conv", "DepthToSpace", "Conv"]
    np.testing.assert_allclose(output(repaired), output(model), atol=1e-4)


def test_a_guard_that_acts_on_the_samples_stays(draft):
    net = Net()
    x = net.conv(net.input("x", [1, 3, 8, 8]), 3, 4)
    x = net.op("Softmax", net.conv(nan_guard(net, net.op("Sqrt", x)), 4, 4, name="last"), axis=1)

    spec, findings = draft(model=net.model(x), calibration=json.dumps(PHOTOS))

    assert "nan_guards is left out: it changes the model's outputs" in findings
    assert (spec.rewrites, len(spec.splits["split"])) == ([], 2)


def test_a_deconvolution_gets_a_repair_to_try_and_no_warning(draft):
    spec, findings = draft(model=deconv(), calibration=json.dumps(PHOTOS))

    assert (spec.rewrites, spec.chip_repairs, "wrong on the chip" in findings) == (
        [],
        ["deconv_as_conv"],
        False,
    )


def saved(tmp_path, model):
    onnx.save(model, tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


def strided(size, *, pooled):
    net = Net()
    x = net.input("x", [1, 3, *size])
    for _ in range(4):
        halved = net.op("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2]) if pooled else x
        x = net.conv(halved, 3, 3, stride=1 if pooled else 2)
    return net.model(x)


@pytest.mark.parametrize("size", [(128, 128), ("height", "width")])
def test_a_size_off_the_stride_is_valid_unless_the_heads_lose_cells(tmp_path, size):
    facts = inspect_file(saved(tmp_path, strided(size, pooled=False)), Size(72, 64))

    assert facts["outputs"][0]["shape"] == [1, 3, 5, 4]
    with pytest.raises(AutotuneError, match="Use 64x64 or 80x64"):
        inspect_file(saved(tmp_path, strided(size, pooled=True)), Size(72, 64))


def test_a_dynamic_model_that_fails_at_the_usual_size_asks_for_one(tmp_path):
    net = Net()
    rows = net.op("MaxPool", net.conv(net.input("x", [1, 3, "h", "w"]), 3, 4), kernel_shape=[48, 1])
    path = saved(tmp_path, net.model(net.op("Squeeze", rows, [2])))

    with pytest.raises(AutotuneError, match=r"does not run at 640x640.*--resolution"):
        inspect_file(path)
    assert inspect_file(path, Size(48, 320))["size"] == "48x320"


@needs_data
def test_a_padded_model_is_offered_a_size_that_fits():
    path = DATA / "models" / "tbefn_lowlight.onnx"

    with pytest.raises(AutotuneError, match="Use 100x320"):
        inspect_file(path, Size(96, 320))
