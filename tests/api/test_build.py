"""`autotune build`: an exported recipe on a retrained model."""

import json
import shutil

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import autotune
from autotune.app import single_build
from autotune.hailo.device.hef import read_hef
from autotune.output.export.target import hashes_in
from tests import graphs

OWN = """\
scale = normalization([0, 0, 0], [255, 255, 255])  # raw pixels: 0-255
quantization_param(conv3, precision_mode=a16_w16)
nms_postprocess("my nms.json", meta_arch=yolov8, engine=cpu)
"""


def retrained(model):
    random = np.random.default_rng(1)
    for tensor in model.graph.initializer:
        if len(tensor.dims) == 4 and "dfl" not in tensor.name:
            weights = numpy_helper.to_array(tensor)
            noise = random.normal(1, 1e-5, weights.shape).astype(weights.dtype)
            tensor.CopyFrom(numpy_helper.from_array(weights * noise, tensor.name))
    return model


def renumbered(model):
    """An identity convolution comes first, so every other one gets the next number."""
    identity = numpy_helper.from_array(np.eye(3, dtype=np.float32).reshape(3, 3, 1, 1), "identity")
    source = model.graph.input[0].name
    for node in model.graph.node:
        node.input[:] = ["copied" if name == source else name for name in node.input]
    model.graph.initializer.append(identity)
    model.graph.node.insert(
        0, onnx.helper.make_node("Conv", [source, "identity"], ["copied"], "stem", kernel_shape=[1, 1])
    )
    return model


def exported(project, **search):
    space = {"max_utilization": 0.9, "resolution": "96x96"}
    project.write_search(space=space, goal={"min_agreement": 0.3}, **search)
    assert (project.run().code, project.cli("export", project.study).code) == (0, 0)
    return project.folder / "winner"


@pytest.fixture(scope="module")
def plain(new_project):
    return exported(new_project())


@pytest.fixture(scope="module")
def with_script(new_project):
    project = new_project()
    decoders = [
        {"name": f"decoder{n}", "stride": stride, "reg_layer": f"conv{n}", "cls_layer": f"conv{n + 1}"}
        for stride, n in ((8, 3), (16, 7), (32, 11))
    ]
    nms = {"classes": 3, "image_dims": [64, 64], "regression_length": 16, "bbox_decoders": decoders}
    thresholds = {"nms_scores_th": 0.2, "nms_iou_th": 0.7, "max_proposals_per_class": 100}
    (project.folder / "my nms.json").write_text(json.dumps(nms | thresholds))
    (project.folder / "base.alls").write_text(OWN)
    return exported(project, script="base.alls")


def build(project, export, model, *more, edit=("", "")):
    """With the recipe alone, as it would lie in a repository."""
    (project.folder / "recipe.yaml").write_text((export / "recipe.yaml").read_text().replace(*edit))
    onnx.save(model, project.folder / "new.onnx")
    compiler = [] if "--preview" in more else ["--dfc-python", project.dfc.python]
    return project.cli(
        "build", "recipe.yaml", "new.onnx", "--calib", "photos", "-o", "next", *compiler, *more
    )


def lines(folder):
    return [line for line in (folder / "model.alls").read_text().splitlines() if not line.startswith("#")]


def read(folder, name):
    return json.loads((folder / name).read_text())


@pytest.mark.parametrize("export", ["plain", "with_script"])
def test_a_retrained_model_gets_the_same_script_in_one_optimization_and_one_compile(project, request, export):
    winner, built = request.getfixturevalue(export), project.folder / "next"

    result = build(project, winner, retrained(graphs.yolov8()))

    assert result.code == 0, result.out + result.err
    assert [len(project.calls(name)) for name in ("translate", "optimize", "compile")] == [1, 1, 1]
    assert (lines(built), read(built, "nms_config.json")) == (lines(winner), read(winner, "nms_config.json"))
    assert {file.name for file in built.iterdir()} == {file.name for file in winner.iterdir()}
    assert set(read(winner, "manifest.json")) <= set(read(built, "manifest.json"))
    assert read(built, "manifest.json")["meets_goal"] is True
    assert list(project.folder.glob(".build-*")) == []


@pytest.mark.parametrize("export", ["plain", "with_script"])
def test_it_follows_a_new_class_count_and_renumbered_layers(project, request, export):
    result = build(project, request.getfixturevalue(export), renumbered(graphs.yolov8(classes=2)))

    assert result.code == 0, result.out + result.err
    config = read(project.folder / "next", "nms_config.json")
    assert (config["classes"], config["bbox_decoders"][0]["reg_layer"]) == (2, "conv4")
    assert ("quantization_param(conv4, precision_mode=a16_w16)" in lines(project.folder / "next")) == (
        export == "with_script"
    )


@pytest.mark.slow
def test_the_new_exports_recipe_can_be_built_again(project, with_script):
    build(project, with_script, renumbered(graphs.yolov8()))
    second = shutil.move(project.folder / "next", project.folder / "second")

    assert build(project, second, graphs.yolov8()).code == 0
    assert lines(project.folder / "next") == lines(with_script)


def test_a_node_that_the_model_lacks_is_named_before_any_work(project, plain):
    model = graphs.yolov8()
    [node] = [node for node in model.graph.node if node.name == "/model.22/cv3.1/cv3.1.2/Conv"]
    node.name = "another"

    result = build(project, plain, model)

    assert (result.code, "/model.22/cv3.1/cv3.1.2/Conv" in result.err, project.dfc.calls()) == (2, True, [])


@pytest.mark.parametrize(
    ("goal", "miss"), [("min_fps: 1000000", "is under 1e+06"), ("max_latency_ms: 99", "latency is unknown")]
)
def test_a_miss_exits_with_1_and_still_writes_the_export(project, plain, goal, miss):
    result = build(project, plain, graphs.yolov8(), edit=("min_agreement: 0.3", goal))

    assert (result.code, miss in " ".join(result.err.split())) == (1, True)
    assert read(project.folder / "next", "manifest.json")["meets_goal"] is False


def test_a_failed_build_keeps_its_log_and_the_earlier_export(project, plain):
    shutil.copytree(plain, project.folder / "next")
    project.dfc.configure(faults=[{"stage": "compile", "kind": "no_valid_partition"}])

    result = build(project, plain, graphs.yolov8(), "--force")

    assert (result.code, "no_valid_partition" in result.err) == (1, True)
    assert hashes_in(project.folder / "next") == hashes_in(plain)
    assert (
        "valid partition" in (project.folder / "next.rejected" / "failed-build" / "console.log").read_text()
    )


def test_a_compiled_hef_outlives_a_build_that_is_stopped(project, plain, monkeypatch):
    def stop(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(single_build, "write_export", stop)

    assert build(project, plain, graphs.yolov8()).code == 130
    assert read_hef(project.folder / "next.unchecked.hef").arch == "hailo8l"


def test_a_received_recipes_command_runs_only_with_trust(project, plain):
    edit = ("  maximize: fps", "  maximize: fps\n  score_command: sh -c 'touch ran; echo 1'")

    refused = build(project, plain, graphs.yolov8(), "--preview", edit=edit)
    assert (refused.code, "touch ran" in refused.err, (project.folder / "ran").exists()) == (2, True, False)

    assert build(project, plain, graphs.yolov8(), "--preview", "--trust", edit=edit).code == 0
    assert (project.folder / "ran").exists()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (("max_utilization: 0.9", "max_utilisation: 0.9"), "Did you mean 'max_utilization'"),
        (("compiler_effort: 1", "compiler_effort: max"), "needs max_utilization default"),
        (
            ("optimization_level: 0", "optimization_level: 4"),
            "settings.optimization_level: Optimization level 4 needs",
        ),
        (("resolution: 96x96", "resolution: 97x97"), "resolution: 97x97"),
        (("recipe_format: 1", "recipe_format: 9"), "newer autotune"),
        (("recipe_format: 1", ""), "is not a recipe"),
        (("= normalization(", "= normalisation("), "Did you mean 'normalization'"),
    ],
)
def test_a_mistake_in_the_recipe_is_named(project, plain, edit, message):
    result = build(project, plain, graphs.yolov8(), edit=edit)

    assert (result.code, "recipe.yaml" in result.err) == (2, True)
    assert message in result.err


def test_python_builds_a_preview_and_raises_on_a_miss(project, plain):
    model, options = project.folder / "model.onnx", {"calib": project.folder / "photos", "preview": True}

    folder = autotune.build(plain, model, project.folder / "next", **options)
    (folder / "recipe.yaml").write_text(
        (folder / "recipe.yaml").read_text().replace("maximize: fps", "min_snr_db: 99")
    )

    assert read(folder, "manifest.json")["fps_source"] == "preview"
    assert not (folder / "model.hef").exists()
    with pytest.raises(autotune.NoWinner, match="SNR"):
        autotune.build(folder, model, project.folder / "third", **options)
