import json
import shutil
import subprocess
import sys
import zlib

import numpy as np
import onnx
import pytest

from autotune.model.runner import Runner
from autotune.search.study.reader import read_study
from tests.graphs import SLICES, Net, batch_in_the_middle
from tests.runs.support import small_project, write_search
from tests.standins.device import StandinDevice


def project_with(folder, model, **space):
    project = small_project(folder, **space)
    onnx.save(model, folder / "model.onnx")
    return project


@pytest.fixture(scope="module")
def split(tmp_path_factory):
    project = project_with(tmp_path_factory.mktemp("split"), batch_in_the_middle())
    assert project.run().code == 0
    assert project.cli("export", project.study, "-o", "winner", "--with-data").code == 0
    return project


def run_in_float(folder, tensors):
    for step in json.loads((folder / "manifest.json").read_text())["pipeline"]:
        run = Runner(onnx.load(folder / step["onnx"]))
        if step["on"] == "host":
            tensors |= run(tensors)
            continue
        names = [stream["tensor"] for stream in step["inputs"]]
        slices = [run({name: tensors[name][at : at + 1] for name in names}) for at in range(step["repeats"])]
        tensors |= {name: np.concatenate([each[name] for each in slices]) for name in slices[0]}
    return tensors


def test_each_part_is_calibrated_on_all_that_reaches_it(split):
    first, second = split.calls("optimize")[:2]
    frames = first["calibration_shape"][0]
    assert (first["calibration_dtype"], "normalization" in first["script"]) == ("uint8", True)
    assert second["calibration_shape"] == [frames * SLICES, 16, 16, 2]
    assert f"calibset_size={frames * SLICES}" in second["script"]
    assert "normalization" not in second["script"]


def test_the_score_and_the_fps_are_for_the_whole_frame(split):
    [result], [row] = split.results(), json.loads(split.cli("rank", split.study, "--json").out)
    first, second = result.compiled
    assert 0.9 < row["agreement"] < 1
    assert 1 / row["fps"] == pytest.approx(
        1 / first.estimated_fps + SLICES / second.estimated_fps + result.host_seconds
    )
    assert (len(row["hefs"]), row["hefs"][0]) == (2, row["hef"])
    assert json.loads(split.cli("inspect", "model.onnx", "--json").out)["parts"] == 2


def test_the_exported_pipeline_equals_the_model(split):
    sample = {"image": np.random.default_rng(0).random((1, 3, 16, 16), np.float32)}
    found = run_in_float(split.folder / "winner", dict(sample))
    for name, values in Runner(batch_in_the_middle())(sample).items():
        np.testing.assert_allclose(found[name], values, atol=1e-4)


def test_infer_py_runs_both_hefs_as_they_were_scored(split, tmp_path):
    python = StandinDevice.create(tmp_path, arch="hailo8l", exact=True).install_python(
        "PIL", "cv2", "onnxruntime"
    )
    ended = subprocess.run(
        [python, split.folder / "winner" / "infer.py", "--self-test"], cwd=tmp_path, capture_output=True
    )
    assert ended.returncode == 0, ended.stderr
    assert json.loads(ended.stdout)["agreement"] > 0.999


def test_infer_py_runs_a_split_model_on_the_cpu(split):
    manifest = json.loads((split.folder / "winner" / "manifest.json").read_text())
    assert (split.folder / "winner" / manifest["build"]["model"]).is_file()
    photo = next((split.folder / "photos").iterdir())
    ended = subprocess.run(
        [sys.executable, split.folder / "winner" / "infer.py", "--cpu", photo], capture_output=True
    )
    assert (ended.returncode, bool(json.loads(ended.stdout))) == (0, True), ended.stderr


def test_no_other_program_is_offered_several_hefs(split):
    refused = split.cli("export", split.study, "-o", "other", "--for", "frigate")
    assert (refused.code, "one HEF" in refused.err, (split.folder / "other").exists()) == (2, True, False)


def test_the_manifest_names_the_streams_of_each_hef(split):
    pipeline = json.loads((split.folder / "winner" / "manifest.json").read_text())["pipeline"]
    assert [step["on"] for step in pipeline] == ["chip", "host", "chip", "host"]
    for step in pipeline[::2]:
        hef = json.loads(split.cli("inspect", f"winner/{step['hef']}", "--json").out)
        for side in ("inputs", "outputs"):
            shapes = {each["stream"]: [each["shape"][1 + at] for at in each["axes"]] for each in step[side]}
            assert shapes == {stream["name"]: stream["shape"] for stream in hef[side]}


def test_rebuild_compiles_every_part(split):
    subprocess.run([split.dfc.python, "winner/rebuild.py"], cwd=split.folder, check=True, capture_output=True)
    assert len(list(split.folder.glob("winner/model.[12].rebuilt.hef"))) == 2


def test_build_gives_a_named_layer_to_the_part_that_holds_it(split):
    recipe = (split.folder / "winner" / "recipe.yaml").read_text()
    (split.folder / "recipe.yaml").write_text(recipe + "layers_16bit: [last]\n")
    built = split.cli("build", "recipe.yaml", "model.onnx", "--calib", "photos", "-o", "again", "--preview")
    assert built.code == 0, built.err
    scripts = [(split.folder / "again" / f"model.{number}.alls").read_text() for number in (1, 2)]
    assert ["a16_w16" in script for script in scripts] == [False, True]


def test_a_device_measures_each_hef(split, device):
    shutil.copytree(split.study.parent, split.folder / "copy")
    assert split.cli("measure", "copy/study.db", "--device", "local").code == 0
    [row] = json.loads(split.cli("rank", "copy/study.db", "--json").out)
    slowest = min(part.estimated_fps for part in split.results()[0].compiled)
    assert row["fps_source"] == "device"
    assert row["fps"] < slowest
    assert row["fps_note"].startswith("Computed from the measured FPS of each part")
    table, shown = split.cli("rank", "copy").out, " ".join(split.cli("show", "copy", 0).out.split())
    assert ("calc: computed from measured" in table, "meas " in table) == (True, False)
    assert (row["fps_note"] in shown, "Measured FPS" in shown) == (True, False)
    report = (split.folder / "copy" / "report.html").read_text()
    assert (">computed<" in report, ">measured<" in report) == (True, False)


@pytest.mark.parametrize("is_wrong", [False, True])
def test_each_hef_is_compared_on_the_chip(split, device, tmp_path, is_wrong):
    study = shutil.copytree(split.study.parent, tmp_path / "copy")
    crc = zlib.crc32((split.folder / "winner" / "model.2.hef").read_bytes())
    python = device.configure(miscompile=[{"crc": crc}] * is_wrong).install_python()
    ended = split.cli("measure", study, "--device", "local", "--device-python", python)
    [row], said = json.loads(split.cli("rank", study, "--json").out), " ".join(ended.out.split())
    if is_wrong:
        assert (ended.code, row["chip_check"]) == (1, "failed"), ended
        assert "the output model_2/" in said and "model_1/" not in said
        return
    assert (ended.code, row["chip_check"]) == (0, "passed"), ended
    assert split.cli("export", study, "-o", tmp_path / "export").code == 0
    note = json.loads((tmp_path / "export" / "manifest.json").read_text())["note"]
    for text in (split.in_full(study), note, (study / "report.html").read_text()):
        assert "4 frames of each of its 2 HEFs give" in text
    emulated = json.loads(split.cli("rank", split.study, "--json").out)[0]
    assert (emulated["accuracy_source"] != "device", row["accuracy_source"]) == (True, "device")
    assert row["agreement"] == pytest.approx(emulated["agreement"], abs=0.01)


@pytest.mark.parametrize("is_wrong", [False, True])
def test_eval_scores_the_frames_that_pass_both_hefs(split, device, is_wrong):
    crc = zlib.crc32((split.folder / "winner" / "model.2.hef").read_bytes())
    python = device.configure(miscompile=[{"crc": crc}] * is_wrong).install_python()
    on_chip = ["--device", "local", "--device-python", python]
    ended = split.cli("eval", "winner", "--val", "photos", "--json", *on_chip)
    assert ended.code == 0, ended
    [row] = json.loads(ended.out)
    assert (row["accuracy_source"], row["agreement"] > 0.9) == ("device", not is_wrong)


def test_a_lost_second_hef_is_noticed(split):
    [result], files = split.results(), read_study(split.study).files
    hef = files / result.hefs[1]
    hef.rename(hef.with_suffix(".away"))
    is_intact = result.has_intact_hef(files)
    hef.with_suffix(".away").rename(hef)
    assert (is_intact, result.has_intact_hef(files)) == (False, True)


def test_a_batch_at_the_input_is_one_hef_that_repeats(tmp_path):
    net = Net()
    model = net.model(net.conv(net.op("Relu", net.conv(net.input("maps", [SLICES, 2, 8, 6]), 2, 8)), 8, 1))
    project = project_with(tmp_path, model)
    np.save(tmp_path / "maps.npy", np.random.default_rng(0).normal(size=(20 * SLICES, 8, 6, 2)))
    project.write_search(space={"end_nodes": None}, calibration="maps.npy")
    assert project.run("--preview").code == 0
    [result] = project.results()
    assert [part.repeats for part in result.compiled] == [SLICES]
    assert 0.9 < result.score.agreement < 1


def test_a_node_that_only_the_compiler_refuses_is_put_on_the_host(tmp_path):
    net = Net()
    x = net.op("Relu", net.conv(net.input("image", [1, 3, 16, 16]), 3, 8))
    x = net.op("Hardmax", x, axis=1, name="/odd+node")
    project = project_with(tmp_path, net.model(net.conv(x, 8, 4)))
    write_search(project, max_utilization=["default", 0.8])
    assert project.run().code == 0
    failed, *built = project.results()
    assert failed.failure.node == "/odd+node"
    assert [(result.status, len(result.hefs)) for result in built] == [("ok", 2)] * 2
    assert len(project.calls("optimize")) == 2
