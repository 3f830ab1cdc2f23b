"""Measure the peak memory of autotune's processes while they score a dense output.

    python -m scripts.benchmark_memory

Each row is a pair of real one-trial searches, with the stand-in DFC and with the preview. Each process
reports the kernel's own record of its peak resident memory, so no short peak is missed.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import onnx

from autotune.builder.compilers.dfc.installation import WORKER
from tests import graphs
from tests.project import Project
from tests.runs.support import PLAIN_PHOTOS
from tests.standins.dfc import StandinDfc

CASES = {(19, 512, 1024): (10, 20), (4, 64, 64): (128, 1280)}  # an output's shape, and held-out counts
PROCESSES = ("autotune", "prepare", "data", "ranges", "preview", "emulate", "score")
CALIBRATION = 8

# Of plain photos, a study with min_agreement holds out at most 128, so every process gets another rule.
SPLIT = f"""
from autotune.data import dataset
dataset.MOST_HELD_OUT, dataset.held_out_count = 1 << 20, lambda total: total - {CALIBRATION}
"""
RECORD = """
import json, os, re
def record(name=None):
    name = name or json.load(open("request.json"))["stage"]
    with open(os.environ["PEAKS"], "a") as file:
        print(name, re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1], file=file)
"""
HOST_WORKER = f"{RECORD}{SPLIT}from autotune.builder.executors.host_worker import main; main(); record()"
DFC_WORKER = f"""{RECORD}
import runpy, hailo_sdk_client
emulator = hailo_sdk_client.ClientRunner.infer
def infer(*arguments, **options):
    record()
    outputs = emulator(*arguments, **options)
    with open("/proc/self/clear_refs", "w") as file:  # forget the peak inside the stand-in
        file.write("5")
    return outputs
hailo_sdk_client.ClientRunner.infer = infer
code = runpy.run_path({str(WORKER)!r})["main"]()
record()
raise SystemExit(code)
"""
COMMAND_LINE = f"""{RECORD}{SPLIT}
import atexit
from autotune.cli.main import main
from autotune.executors import process
process._HOST_WORKER, process.installation.WORKER = {HOST_WORKER!r}, os.path.abspath("worker.py")
atexit.register(record, "autotune")
main()
"""


def new_project(folder, shape, count, command):
    channels, *size = shape
    graphs.write_photos(folder / "photos", count + CALIBRATION, size=(48, 64))
    net = graphs.Net()
    model = net.model({"maps": net.conv(net.input("input", [1, 3, *size]), 3, channels, 1, name="head")})
    onnx.save(graphs._declared(model, [1, *shape]), folder / "model.onnx")
    (folder / "worker.py").write_text(DFC_WORKER)
    (folder / "score.sh").write_text('test -s "$1" && echo 1\n')
    project = Project(folder, StandinDfc.create(folder / "dfc"))
    goal = {"min_agreement": 0} | ({"score_command": "sh score.sh"} if command else {})
    project.write_search(space={"end_nodes": None}, calibration=PLAIN_PHOTOS, goal=goal)
    return project


def peaks(shape, count, command):
    """The highest peak of each kind of process, in MB."""
    with tempfile.TemporaryDirectory(prefix="autotune-memory-") as scratch:
        project = new_project(Path(scratch), shape, count, command)
        records = project.folder / "peaks.txt"
        env = os.environ | {"PEAKS": str(records), "CUDA_VISIBLE_DEVICES": "-1", "OPENBLAS_NUM_THREADS": "1"}
        preview = ["run", "search.yaml", "--preview", "--study", "preview/study.db", "--reuse", project.study]
        for arguments in (project.run_arguments(), preview):
            line = [sys.executable, "-c", COMMAND_LINE, *arguments]
            ran = subprocess.run(line, cwd=scratch, env=env, capture_output=True, text=True)
            assert ran.returncode == 0, ran.stdout + ran.stderr
        assert project.results()[0].agreement is not None
        for pattern in ("float.*.npy", "quantized.*.npy", "*.scratch", "outputs.npz"):
            assert not list(project.folder.glob(f"*/study.files/**/{pattern}")), f"{pattern} is left"
        found = [line.split() for line in records.read_text().splitlines()]
    return [max(int(kb) for name, kb in found if name == each) * 1024 / 1e6 for each in PROCESSES]


def main():
    def row(*cells):
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)

    row("output", "score_command", "samples", *PROCESSES)
    row(*["---"] * (3 + len(PROCESSES)))
    for shape, counts in CASES.items():
        for command in (False, True):
            case, measured = ("x".join(map(str, shape)), "yes" if command else "no"), []
            for count in counts:
                measured.append(peaks(shape, count, command))
                row(*case, count, *(f"{peak:.0f}" for peak in measured[-1]))
            row(*case, "ratio", *(f"{many / few:.2f}" for few, many in zip(*measured, strict=True)))
    print("Peaks are in MB. No emulator output was left on the disk.")


if __name__ == "__main__":
    main()
