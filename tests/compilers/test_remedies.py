"""Remedies and the analysis of layers, through the stand-in DFC."""

import json
import subprocess
from types import SimpleNamespace

import onnx
import pytest
import yaml

from autotune.builder.builder import Builder
from autotune.builder.compilers.dfc.compiler import suspects
from autotune.builder.compilers.registry import DFC
from autotune.builder.config.loader import load_search
from autotune.builder.recipe import repairs
from autotune.builder.stages.stage import StageProgress
from autotune.hailo.alls.layer_names import ParsedLayer
from autotune.hailo.alls.syntax import parse
from autotune.hailo.sandbox.site import Site
from autotune.preflight.resolve import resolve
from autotune.search.study.recipes import recipe_for
from tests import graphs
from tests.runs.support import small_project


def project_of(folder, model):
    project = small_project(folder)
    onnx.save(model, folder / "model.onnx")
    return project


def opened(folder, model):
    project, files = project_of(folder, model), folder / "files"
    search, origin = load_search(folder / "search.yaml")
    installation = DFC.find(search.arch, Site(str(project.dfc.python)))
    (files / "inputs").mkdir(parents=True)
    spec = resolve(search, origin, files / "inputs", DFC, lambda: installation).spec
    builder = Builder(spec, files, search.limits, dfc=installation.site)

    def recipe(**changes):
        return recipe_for(spec, spec.baseline).model_copy(update=changes)

    return SimpleNamespace(
        project=project,
        build=lambda **changes: builder.build(recipe(**changes), StageProgress()),
        ask=lambda **changes: builder.ask_compiler(recipe(**changes), StageProgress()),
    )


@pytest.fixture(scope="module")
def fragile(tmp_path_factory):
    return opened(tmp_path_factory.mktemp("fragile"), graphs.fragile_classifier())


def test_16_bits_cure_only_the_layer_that_the_dfc_suspects(fragile):
    found = fragile.ask()

    assert list(found) == ["fragile"]
    assert fragile.project.calls("analyze_noise")[0]["analyze_mode"] == "advanced"
    assert fragile.build(layers_16bit=["relu1"], layers_clipped=["fragile"]).score.snr_db < 10
    assert fragile.build(layers_16bit=list(found)).score.snr_db > 25


@pytest.mark.parametrize(("kind", "node"), [("segfault", "conv1"), ("gpu_out_of_memory", "conv2")])
def test_a_failed_analysis_is_tried_once_and_harms_no_build(fragile, kind, node):
    fragile.project.dfc.configure(faults=[{"stage": "analyze_noise", "kind": kind}])
    before = len(fragile.project.calls("analyze_noise"))

    found = [fragile.ask(layers_4bit=[node]) for _ in range(2)]
    fragile.project.dfc.configure()
    result = fragile.build(layers_4bit=[node])

    assert found == [{}, {}]
    assert len(fragile.project.calls("analyze_noise")) == before + 1
    assert (result.status, result.stage("optimize").cached, result.share_4bit > 0) == ("ok", True, True)


def test_suspects_are_weak_or_outliers_and_belong_to_the_parse():
    snr = {f"conv{n}": value for n, value in enumerate([25, 40, 41, 42, 43, 44, 45, 46, 9])}
    layers = {name: ParsedLayer("conv", [f"/{name}", "/relu"]) for name in snr}
    layers["output_layer1"] = ParsedLayer("output_layer", ["/out"])

    found = suspects(snr | {"output_layer1": 1, "precision_change1": 2}, layers)

    assert list(found.items()) == [("/conv8", 9), ("/conv0", 25)]
    assert list(suspects({"conv0": 10, "conv1": 8}, layers)) == ["/conv1", "/conv0"]


def test_a_detector_with_nms_builds_with_one_head_named(tmp_path):
    detector = opened(tmp_path, graphs.yolov8())

    result = detector.build(
        layers_16bit=["/model.22/cv2.0/cv2.0.2/Conv"], repairs=[repairs.TRANSFORMER_LINES]
    )

    assert (result.status, "nms_postprocess" in result.script) == ("ok", True)
    raised = [line.positional[0] for line in parse(result.script).find("quantization_param")]
    heads = {each[key] for each in result.nms_config["bbox_decoders"] for key in ("reg_layer", "cls_layer")}
    assert {leaf.text for names in raised for leaf in names.leaves()} == heads


def test_a_transformer_builds_with_every_remedy(tmp_path):
    transformer = opened(tmp_path, graphs.transformer())

    result = transformer.build(repairs=list(repairs.REMEDIES), layers_16bit=["softmax", "residual"])

    [optimized] = transformer.project.calls("optimize")
    assert result.status == "ok"
    assert all(part in optimized["script"] for part in ("zp_comp_block", "[ew_add1]", "[output_layer1]"))
    assert f"dataset_size={optimized['calibration_shape'][0]})" in optimized["script"]


def test_a_one_to_one_head_builds_with_its_default_16_bit_outputs(tmp_path):
    result = opened(tmp_path, graphs.one_to_one()).build()

    assert (result.status, result.score.snr_db > 35) == ("ok", True)
    assert "quantization_param({output_layer*}, precision_mode=a16_w16)" in result.script


def test_build_resolves_the_nodes_that_a_preview_left_as_comments(tmp_path):
    model, odd = graphs.fragile_classifier(), ' it\'s "odd",\n# né: [x] '
    next(node for node in model.graph.node if node.name == "fragile").name = odd
    project, lists = project_of(tmp_path, model), {"layers_16bit": [odd], "layers_4bit": ["conv2"]}
    assert (project.run("--preview").code, project.cli("export", project.study).code) == (0, 0)
    exported = (tmp_path / "winner" / "recipe.yaml").read_text()

    def build(source, output, *flags, **changes):
        if changes:
            (tmp_path / source).write_text(exported + yaml.safe_dump(changes))
        return project.cli("build", source, "model.onnx", "--calib", "photos", "-o", output, *flags)

    lost = build("lost.yaml", "never", "--preview", layers_clipped=["conv7"])
    twice = build("twice.yaml", "never", "--preview", layers_16bit=["conv2"], layers_4bit=["conv2"])
    assert (lost.code, twice.code) == (2, 2)
    assert "conv7" in lost.err and "layers_16bit" in twice.err

    assert (
        build("edited.yaml", "preview", "--preview", "--with-data", layers_clipped=["conv1"], **lists).code
        == 0
    )
    refused = subprocess.run([project.dfc.python, tmp_path / "preview" / "rebuild.py"], capture_output=True)
    assert (refused.returncode, b"autotune build" in refused.stderr) == (1, True)
    assert (
        "only comments"
        in project.cli("check", "search.yaml", "--preview", "--script", "preview/model.alls").out
    )
    assert "Name the recipe first" in build("model.onnx", "never").err
    real = build("preview", "real", "--with-data", "--dfc-python", project.dfc.python)
    assert (real.code, "Stage: compile" in real.out) == (0, True)
    subprocess.run([project.dfc.python, tmp_path / "real" / "rebuild.py"], check=True, cwd=tmp_path)

    manifest = json.loads((tmp_path / "real" / "manifest.json").read_text())
    assert {key: manifest[key] for key in lists} == lists
    assert "\nquantization_param" not in (tmp_path / "preview" / "model.alls").read_text()
    built, rebuilt = (call["script"] for call in project.calls("optimize"))
    assert all(part in built for part in ("[conv3], precision_mode=a16", "[conv2], precision_mode=a8_w4"))
    assert "activation_clipping, layers=[conv1]" in built
    assert rebuilt.endswith(built)
