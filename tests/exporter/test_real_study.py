"""One search with the stand-in DFC and a device behind a real sshd, and all that is done with it later."""

import json
import os
import re
import shutil
import subprocess
import zlib

import numpy as np
import onnx
import onnxruntime
import pytest

from autotune.data.dataset import Dataset
from autotune.files import file_hash
from autotune.hailo.device.hef import read_hef
from autotune.model.cuts import cut_at, propose_cuts
from autotune.model.graph import fold
from autotune.search.study.reader import read_study
from tests import graphs
from tests.project import Project
from tests.standins.device import StandinDevice, sshd

WITH_NMS, WITH_TAIL = 0, 1  # trials
ALWAYS = {
    "model.alls",
    "model.hef",
    "model.auto.alls",
    "model.onnx",
    "manifest.json",
    "rebuild.py",
    "recipe.yaml",
    "infer.py",
    "labels.txt",
    "samples.npz",
}


@pytest.fixture(scope="module")
def searched(new_project):
    project = new_project()
    cuts = propose_cuts(fold(graphs.yolov8()))
    space = {"end_nodes": {name: cuts[name] for name in ("heads", "activated")}}
    project.write_search(space=space, goal={"min_agreement": 0.5})
    device = StandinDevice.create(project.folder / "device", arch="hailo8l", speed=0.5)
    with pytest.MonkeyPatch.context() as patch, sshd(device, project.folder / "ssh") as server:
        patch.setenv("PATH", f"{server.bin}:{os.environ['PATH']}")
        project.result = project.run("--device", server.host)
        project.left_on_device = [path for path in server.tmp.iterdir() if path.suffix != ".lock"]
    assert project.result.code == 0, project.result
    project.device_calls = device.calls()
    return project


@pytest.fixture
def copy(searched, tmp_path):
    """The study in another folder, where there is no DFC."""
    shutil.copytree(searched.study.parent, tmp_path / "out")
    return Project(tmp_path, None)


def export(project, folder, *flags):
    result = project.cli("export", project.study, "-o", folder, "--with-data", *flags)
    assert result.code == 0, result
    return json.loads((folder / "manifest.json").read_text())


def contents(folder):
    return {file.name: file_hash(file) for file in folder.iterdir() if file.is_file()}


def rebuild(project, folder, elsewhere):
    subprocess.run(
        [project.dfc.python, folder / "rebuild.py"], cwd=elsewhere, check=True, capture_output=True
    )
    return read_hef(folder / "model.rebuilt.hef")


def infer(model, feeds):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)


def test_every_hef_is_measured_over_ssh_and_nothing_is_left_there(searched):
    rows = json.loads(searched.cli("rank", searched.study, "--json").out)
    assert [row["fps_source"] for row in rows] == ["device", "device"]
    for result in searched.results():
        row = next(row for row in rows if row["trial"] == result.trial)
        assert row["fps"] == pytest.approx(result.estimated_fps / 2, rel=0.01)
        with open(row["hef"], "rb") as hef:
            assert zlib.crc32(hef.read()) in {call.crc for call in searched.device_calls}
    assert searched.left_on_device == []


def test_in_a_pipe_progress_is_plain_and_the_search_ends_with_the_answer(searched):
    progress, _, closing = searched.result.out.partition("\n\n")
    assert all(re.match(r"\d\d:\d\d:\d\d ", line) for line in progress.splitlines())
    assert "\x1b" not in searched.result.out
    assert max(len(line[9:]) for line in progress.splitlines() if line[9:].startswith("Trial")) <= 91
    labels = [line.split()[0] for line in closing.splitlines() if line[0] != " " and line[:4] != "Note"]
    assert labels == ["Winner:", "Speed", "Accuracy", "Changes", "Next", "Report"]


def test_the_report_shows_photos_with_both_sets_of_boxes(searched):
    page = (searched.study.parent / "report.html").read_text()
    assert page.count('src="data:image/jpeg') == 8
    assert page.index('id="verdict"') < page.index('id="photos"') < page.index("<table")
    assert len(page) < 2e6


def test_a_copied_study_is_measured_elsewhere_without_a_compiler(copy, monkeypatch):
    device = StandinDevice.create(copy.folder / "pi", arch="hailo8l", speed=0.25)
    monkeypatch.setenv("PATH", f"{device.bin}:{os.defpath}")
    result = copy.cli("measure", copy.study, "--device", "local", "--batch-size", "1")
    assert result.code == 0, result
    assert "Measured on local" in copy.in_full()
    assert "kept apart" in copy.in_full()
    winner = json.loads(copy.cli("rank", copy.study, "--json").out)[0]
    assert winner["fps"] == pytest.approx(copy.results()[winner["trial"]].estimated_fps / 4, rel=0.01)
    assert winner["hef"].startswith(str(copy.folder))


def test_an_export_with_nms_holds_all_that_rebuilds_it(searched, tmp_path):
    folder = tmp_path / "my winner"
    manifest = export(searched, folder, "--trial", WITH_NMS)
    written = contents(folder)
    assert set(written) == {*ALWAYS, "calibration.npy", "nms_config.json"}
    written |= {str(file.relative_to(folder)): file_hash(file) for file in folder.rglob("infer_lib/**/*.py")}
    assert manifest["files"] == {name: digest for name, digest in written.items() if name != "manifest.json"}
    assert manifest["sources"]["model"]["sha256"] == file_hash(searched.folder / "model.onnx")
    assert (manifest["fps_source"], manifest["versions"]["compiler"]) == ("device", "3.33.1")
    assert (
        manifest["inputs"][0].items() >= {"shape": [64, 64, 3], "channels": "rgb", "range": "0-255"}.items()
    )
    header = (folder / "model.alls").read_text()
    assert all(
        part in header for part in ("# autotune: arch: hailo8l", "64x64", *manifest["build"]["end_nodes"])
    )
    assert rebuild(searched, folder, tmp_path) == read_hef(folder / "model.hef")
    assert contents(folder)["model.hef"] == written["model.hef"]


def test_the_tail_turns_the_chip_s_outputs_into_the_model_s(searched, tmp_path):
    manifest = export(searched, tmp_path, "--trial", WITH_TAIL)
    assert set(contents(tmp_path)) == {*ALWAYS, "calibration.npy", "tail.onnx"}
    model, ends = onnx.load(tmp_path / "model.onnx"), manifest["build"]["end_nodes"]
    image = {"images": np.load(tmp_path / "calibration.npy")[:1].transpose(0, 3, 1, 2) / np.float32(255)}
    from_chip = dict(zip(ends, infer(cut_at(fold(model), ends).body(), image), strict=True))
    feeds = {taken["name"]: from_chip[taken["end_node"]] for taken in manifest["tail_inputs"]}
    from_tail = infer(onnx.load(tmp_path / "tail.onnx"), feeds)
    np.testing.assert_allclose(from_tail[0], infer(model, image)[0], atol=1e-4)


def test_an_export_after_clean_is_the_same(copy):
    before = export(copy, copy.folder / "before")
    assert copy.cli("clean", copy.study).code == 0
    assert not list(copy.study.parent.rglob("calibration.0.npy"))
    assert export(copy, copy.folder / "after")["files"] == before["files"]


def test_by_default_no_file_holds_a_photo(searched, tmp_path):
    assert searched.cli("export", searched.study, "-o", tmp_path, "--trial", WITH_NMS).code == 0
    spec = read_study(searched.study).spec
    dataset = Dataset(searched.study.with_suffix(".files") / spec.data.input.path)
    photos = {sample.tobytes() for [sample] in dataset.samples(range(len(dataset.names)), spec.inputs)}
    assert [file.name for file in tmp_path.glob("*.np[yz]")] == ["self_test.npz"]
    assert photos.isdisjoint(array.tobytes() for array in np.load(tmp_path / "self_test.npz").values())
    assert not (tmp_path / "rebuild.py").exists()


def test_the_users_files_are_named_and_never_replaced(searched, tmp_path):
    for name in ("model.onnx", "labels.txt", "manifest.json"):
        (tmp_path / name).write_text("{}")
    before = contents(tmp_path)
    refusal = searched.cli("export", searched.study, "-o", tmp_path, "--force")
    assert (refusal.code, contents(tmp_path)) == (2, before)
    assert all(name in refusal.err for name in before)


def test_a_damaged_allocation_script_is_named(copy):
    for file in copy.study.parent.glob("*.files/stages/*/model.auto.alls"):
        file.write_text("")
    assert "Warning: model.auto.alls is left out" in copy.cli("export", copy.study).out


def test_force_removes_only_an_earlier_export(searched, tmp_path):
    (tmp_path / "model.tflite").write_text("mine")
    export(searched, tmp_path, "--trial", WITH_TAIL, "--force")
    assert searched.cli("export", searched.study, "-o", tmp_path).code == 2
    export(searched, tmp_path, "--trial", WITH_NMS, "--force")
    assert set(contents(tmp_path)) == {*ALWAYS, "calibration.npy", "nms_config.json", "model.tflite"}


def test_a_trial_that_misses_the_goal_is_exported_only_by_name(searched, tmp_path):
    refusal = searched.cli("export", searched.study, "-o", tmp_path / "a", "--min-fps", "1e9")
    assert (refusal.code, "--trial" in refusal.err, contents(tmp_path)) == (1, True, {})
    manifest = export(searched, tmp_path / "a", "--min-fps", "1e9", "--trial", 0)
    assert (manifest["winner"], manifest["meets_goal"]) == (False, False)


def test_a_study_without_its_files_ranks_and_reports_but_says_what_an_export_lacks(copy):
    shutil.rmtree(copy.study.with_suffix(".files"))
    assert [copy.cli(name, copy.study).code for name in ("rank", "report", "status")] == [0, 0, 0]
    refusal = copy.cli("export", copy.study)
    assert (refusal.code, "Copy study.files" in refusal.err) == (2, True)
    assert [path.name for path in copy.folder.iterdir()] == ["out"]


def test_a_model_with_two_inputs_rebuilds(new_project, tmp_path):
    project, random = new_project(graphs.two_inputs()), np.random.default_rng(0)
    shapes = {"image": (20, 32, 32, 3), "depth": (20, 32, 32, 1)}
    np.savez(
        project.folder / "data.npz",
        **{name: random.random(shape, np.float32) for name, shape in shapes.items()},
    )
    project.write_search(calibration="data.npz", space={"end_nodes": "auto"}, goal={"min_agreement": "none"})
    assert project.run("--trials", 1).code == 0
    manifest = export(project, tmp_path / "winner")
    assert [taken["name"] for taken in manifest["inputs"]] == ["image", "depth"]
    assert manifest["provisional"]
    assert rebuild(project, tmp_path / "winner", tmp_path) == read_hef(tmp_path / "winner" / "model.hef")
