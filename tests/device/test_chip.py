"""chip.py on the stand-in binding, in a Python that has nothing of autotune."""

import json
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

from autotune.model.cuts import propose_cuts
from autotune.model.graph import fold
from autotune.runtime import chip
from tests import graphs
from tests.standins.dfc import StandinDfc

_BUILD = """
import json, os, sys, numpy as np
os.environ["USER"] = "tester"
from hailo_sdk_client import ClientRunner, InferenceContext
frames = np.load("frames.npy").astype(np.float32)
for name, nms in (("raw", ""), ("nms", "nms_postprocess(meta_arch=yolov8, classes=3, nms_scores_th=0.6)")):
    runner = ClientRunner(hw_arch="hailo8")
    runner.translate_onnx_model("model.onnx", "net", end_node_names=json.loads(sys.argv[1]))
    runner.load_model_script("n = normalization([0, 0, 0], [255, 255, 255])\\n" + nms)
    runner.optimize(frames)
    with runner.infer_context(InferenceContext.SDK_QUANTIZED) as context:
        outputs = runner.infer(context, frames)
    np.savez(name, *([outputs] if nms else outputs))
    open(name + ".hef", "wb").write(runner.compile())
"""
_RUN = """
with Chip() as chip:
    networks = {name: chip.load(name + ".hef", pixels=name == "nms") for name in ("raw", "nms")}
    frames = [{"net/input_layer1": frame} for frame in np.load("frames.npy", mmap_mode="r")]
    results = list(zip(*(network.run(frames) for network in networks.values())))
    for (name, network), outputs in zip(networks.items(), zip(*results)):
        np.savez("chip_" + name, *([each[stream.name] for each in outputs] for stream in network.outputs))
    next(networks["raw"].run(frames))  # leaves frames in flight
"""


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder, model, random = tmp_path_factory.mktemp("hefs"), graphs.yolov8(), np.random.default_rng(0)
    onnx.save(model, folder / "model.onnx")
    np.save(folder / "frames.npy", [graphs.scene((64, 64), random)[0] for _ in range(12)])
    heads = json.dumps(propose_cuts(fold(model))["heads"])
    subprocess.run([StandinDfc.create(folder / "dfc").python, "-c", _BUILD, heads], cwd=folder, check=True)
    return folder


def run(device, folder, program=_RUN):
    command = [device.install_python(), "-c", Path(chip.__file__).read_text() + program]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize("version", ["4.20.0", "5.2.0"])
def test_two_hefs_on_one_device_give_the_emulators_outputs(built, device, version):
    ended = run(device.configure(version=version, exact=True), built)
    assert ended.returncode == 0, ended.stderr
    for name in ("raw", "nms"):
        emulated, on_chip = (np.load(built / f"{prefix}{name}.npz") for prefix in ("", "chip_"))
        for key in emulated:
            assert emulated[key].any()
            np.testing.assert_allclose(on_chip[key], emulated[key], atol=1e-6)
    assert device.calls()[0].in_flight > 1


def test_a_failed_transfer_is_an_error(built, device):
    assert "ChipError: Encountered error" in run(device.configure(fault="inference_failed"), built).stderr


def test_channels_first_is_refused(built, device):
    program = "with Chip() as c: list(c.load('raw.hef').run([{'net/input_layer1': np.zeros((3, 64, 64))}]))"
    assert "takes the shape (64, 64, 3)" in run(device, built, program).stderr


def test_a_binding_before_4_18_is_named(built, device):
    assert "older than 4.18" in run(device.configure(version="4.17.0"), built).stderr
