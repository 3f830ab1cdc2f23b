"""Searches whose HEFs run on the stand-in chip."""

import json
import os
import shutil
import sqlite3
import zlib
from contextlib import closing

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from autotune.builder.chip import check
from autotune.search.study.reader import read_study
from autotune.search.study.store import opened
from tests import graphs
from tests.project import Project
from tests.standins.device import StandinDevice, sshd

FASTEST = "max_utilization=0.85"


def rows_of(project):
    return json.loads(project.cli("rank", project.study, "--json").out)


def words(result):
    return " ".join((result.out + result.err).split())


@pytest.fixture(scope="module")
def searched(new_project, tmp_path_factory):
    """A detector with NMS, through a real sshd. Its faster HEF is wrong on the chip."""
    project, folder = new_project(), tmp_path_factory.mktemp("pi")
    device = StandinDevice.create(folder / "device", arch="hailo8l", miscompile=[{"script_has": FASTEST}])
    settings = {"host": "pi", "python": str(device.install_python())}
    project.write_search(space={"max_utilization": ["default", 0.85]}, device=settings)
    with sshd(device, folder / "ssh") as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", f"{server.bin}:{os.defpath}")
        project.ran, project.device = project.run(), device
        project.left_on_device = list(server.tmp.glob("autotune.*"))
    return project


@pytest.fixture
def device(searched):
    """The same chip with a newer HailoRT, so that the answers are checked again, and the FPS is not."""
    return searched.device.configure(version="4.24.0", miscompile=[])


@pytest.fixture
def copy(searched, tmp_path):
    shutil.copytree(searched.study.parent, tmp_path / "copy" / "out")
    return Project(tmp_path / "copy", searched.dfc)


def measure(project, device, **settings):
    python = device.configure(**settings).install_python()
    return project.cli("measure", project.study, "--device", "local", "--device-python", python)


def test_the_next_hef_wins_when_the_fastest_is_wrong(searched):
    assert searched.ran.code == 0, searched.ran
    winner, wrong = rows_of(searched)
    assert (winner["trial"], winner["chip_check"], winner["accuracy_source"]) == (0, "passed", "device")
    assert (wrong["status"], wrong["chip_check"]) == ("failed", "failed")
    assert wrong["failure"]["kind"] == "chip_mismatch"
    slow, fast = searched.results()
    assert fast.estimated_fps > slow.estimated_fps
    assert winner["accuracy_kept"] == pytest.approx(slow.score.accuracy_kept, abs=0.03)
    said = searched.in_full()
    assert "Winner: trial 0. Its answers are right on the chip." in searched.ran.out
    assert (
        "Trial 1 cannot win (chip_mismatch). On pi, the output model/yolov8_nms_postprocess differs" in said
    )
    assert searched.left_on_device == []


def test_show_the_report_and_the_manifest_say_what_was_checked(searched):
    assert "4 frames give what they should" in words(searched.cli("show", searched.study, 0))
    assert "Accuracy comes from the chip for trial 0" in searched.study.with_name("report.html").read_text()
    assert searched.cli("export", searched.study, "-o", "winner", "--force").code == 0
    manifest = json.loads((searched.folder / "winner" / "manifest.json").read_text())
    assert (manifest["chip_check"], manifest["accuracy_source"]) == ("passed", "device")
    assert "On the chip" in manifest["note"]


def test_eval_scores_an_export_on_the_chip(searched, device, local, tmp_path):
    assert searched.cli("export", searched.study, "-o", tmp_path / "export").code == 0
    command = ["eval", tmp_path / "export", "--val", graphs.write_photos(tmp_path / "val", 12), "--json"]
    assert "--device" in searched.cli(*command).err
    python, before = device.install_python(), len(device.calls())
    ended = searched.cli(*command, "--device", "local", "--device-python", python)
    assert ended.code == 0, ended
    [row] = json.loads(ended.out)
    assert (row["resolution"], row["accuracy_source"]) == ("64x64", "device")
    assert row["accuracy_kept"] > 0.9
    assert sum(call.frames or 0 for call in device.calls()[before:]) == 12


def test_if_every_hef_mismatches_they_are_unverified(copy, device, local):
    ended = measure(copy, device, miscompile=[{"kind": "unsteady"}])
    assert ended.code == 1
    assert (
        "the fault may be in the graph, or in autotune's own check. Unverified: trials 0, 1" in copy.in_full()
    )
    assert "changes when the same frame is sent again" in words(ended)
    assert copy.cli("export", copy.study, "-o", "unverified", "--trial", 1).code == 0


def test_a_hef_whose_check_fails_does_not_win_after_a_mismatch(copy, device, local):
    study = read_study(copy.study)
    with opened(study) as store:  # as an earlier try left it
        store.add_chip_check(study.chip_checks[0].model_copy(update={"frames": 0, "obstacle": "it hung"}))
    crc = zlib.crc32((study.files / study.trials[0].hef).read_bytes())
    ended = measure(copy, device, miscompile=[{"script_has": FASTEST}, {"kind": "raises", "crc": crc}])
    assert (ended.code, "Winner" in words(ended)) == (1, False), ended
    assert "Unverified: trials 0, 1" in copy.in_full()
    assert "could not run the HEF" in read_study(copy.study).chip_checks[0].obstacle


def test_a_hef_that_loses_accuracy_on_the_chip_gives_way(copy, device, local):
    ended = measure(copy, device, miscompile=[{"kind": "shifted", "script_has": FASTEST}])
    winner, lossy = rows_of(copy)
    assert (ended.code, winner["trial"], winner["accuracy_source"]) == (0, 0, "device")
    assert (lossy["chip_check"], lossy["accuracy_source"], lossy["meets_goal"]) == ("passed", "device", False)
    assert "Trial 1 misses the goal on the chip" in copy.in_full()
    assert list(local.tmp.glob("autotune.*")) == []


def test_without_the_binding_fps_is_measured_and_the_fix_is_named_once(copy, device, local):
    ended = copy.cli("measure", copy.study, "--device", "local", "--device-python", "none", "--batch-size", 2)
    assert ended.code == 0
    assert words(ended).count("apt install python3-hailort") == 1
    assert rows_of(copy)[0]["batch_size"] == 2


def test_without_the_emulators_outputs_the_chip_is_compared_with_the_float_model(copy, device, local):
    for sample in copy.study.parent.glob("*.files/stages/*/chip_sample.npz"):
        sample.write_bytes(b"")
    device.configure(miscompile=[{"script_has": FASTEST}])
    with closing(sqlite3.connect(copy.study)) as database, database:
        database.execute("DELETE FROM study_user_attributes WHERE key LIKE 'chip_check.%'")

    assert measure(copy, device).code == 0
    first = json.loads(copy.cli("rank", copy.study, "--json").out)[0]
    assert (first["params"]["max_utilization"], first["chip_check"]) == ("default", "passed")


def test_build_does_not_pass_a_hef_whose_check_cannot_run(searched, device, local, tmp_path, monkeypatch):
    monkeypatch.setattr(check, "_PAUSE_SECONDS", 0)
    assert searched.cli("export", searched.study, "-o", tmp_path / "next").code == 0
    before = (tmp_path / "next" / "model.hef").read_bytes()
    python = device.configure(fault="device_busy", fault_argument="hailo_platform").install_python()
    ended = searched.cli(
        *("build", tmp_path / "next", "model.onnx", "--calib", "photos", "-o", tmp_path / "next", "--force"),
        *("--dfc-python", searched.dfc.python, "--device", "local", "--device-python", python),
    )
    device.configure(fault=None)
    assert (ended.code, (tmp_path / "next" / "model.hef").read_bytes()) == (1, before)
    assert sorted(path.name for path in tmp_path.glob("next*")) == ["next", "next.rejected"]
    assert (tmp_path / "next.rejected" / "model.hef").exists()


def test_check_finds_the_binding_and_advises_on_a_slow_link(searched, device, local, tmp_path, monkeypatch):
    monkeypatch.setattr("autotune.hailo.device.meter._DEVICES", str(tmp_path))
    link = tmp_path / json.loads((device.folder / "settings.json").read_text())["id"]
    link.mkdir()
    (link / "current_link_speed").write_text("5.0 GT/s PCIe\n")
    (link / "current_link_width").write_text("1\n")
    ended = searched.cli(
        "check", "--preview", "--device", "local", "--device-python", device.install_python()
    )
    assert ended.code == 0
    assert "warning: PCIe link: 5 GT/s, 1 lane. This can lower the FPS" in ended.out
    assert "has hailo_platform" in ended.out


def test_a_wrong_deconvolution_is_repaired(new_project, device, local):
    model = graphs.segmenter()
    output = model.graph.output[0]
    weights = np.eye(2, dtype=np.float32)[:, :, None, None] * np.float32([[1, 0.9], [0.8, 0.7]])
    model.graph.initializer.append(numpy_helper.from_array(weights, "up"))
    up = onnx.helper.make_node("ConvTranspose", [output.name, "up"], ["larger"], "/up", strides=[2, 2])
    model.graph.node.append(up)
    output.name = "larger"
    for side in output.type.tensor_type.shape.dim[2:]:
        side.dim_value *= 2
    project = new_project(model)
    python = device.configure(miscompile=[{"graph_has": "ConvTranspose"}]).install_python()
    project.write_search(
        space={"end_nodes": None},
        calibration={"data": "photos", "mean": 0, "std": 255},
        goal={"min_accuracy_kept": 0.5},
    )
    ended = project.run("--device", "local", "--device-python", python)
    assert ended.code == 0, ended
    winner, wrong = rows_of(project)
    assert (winner["params"]["repair"], winner["chip_check"]) == ("deconv_as_conv", "passed")
    assert winner["accuracy_source"] == "device"
    assert "deconv1 differs from the emulator's" in wrong["failure"]["summary"]
    assert read_study(project.study).stop_reason.code == "space"


def test_build_fails_if_its_hef_is_wrong_on_the_chip(searched, device, local, tmp_path):
    assert searched.cli("export", searched.study, "-o", tmp_path / "export").code == 0
    python = device.configure(miscompile=[{"kind": "wrong"}]).install_python()
    ended = searched.cli(
        *("build", tmp_path / "export", "model.onnx", "--calib", "photos", "-o", tmp_path / "next"),
        *("--dfc-python", searched.dfc.python, "--device", "local", "--device-python", python),
    )
    manifest = json.loads((tmp_path / "next" / "manifest.json").read_text())
    assert (ended.code, manifest["chip_check"]) == (1, "failed"), ended
    assert "wrong on the chip (chip_mismatch)" in words(ended)
