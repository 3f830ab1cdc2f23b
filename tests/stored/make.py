"""Writes the stored studies of one format. Usage: python -m tests.stored.make FOLDER FORMAT [NAME...]

Run it in a checkout of the release that writes that format. Beside each study go its search file, its
`rank --json`, and the manifest and recipe of its export.
"""

import inspect
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import onnx
import typer

import autotune
from autotune.app.cli.main import app
from autotune.builder.config.schema import keys_of
from tests import graphs, labelled
from tests.graphs import batch_in_the_middle
from tests.project import Project, wait_for
from tests.standins.device import StandinDevice
from tests.standins.dfc import StandinDfc

SCRIPT = """\
scale = normalization([0, 0, 0], [255, 255, 255])
quantization_param(conv2, precision_mode=a16_w16)
post_quantization_optimization(bias_correction, policy=enabled)
"""
PHOTOS = {"data": "photos", "mean": [0, 0, 0], "std": [255, 255, 255], "fit": "stretch"}
SECTIONS = ("calibration", "space", "goal", "budget", "limits", "device", "outputs")


def on_device(project, **settings):
    device = StandinDevice.create(project.folder / "device", arch="hailo8l", **settings)
    os.environ["PATH"] = f"{device.bin}:{os.environ['PATH']}"
    return ["--device", "local", "--device-python", device.install_python("PIL", "cv2")]


def killed(project):
    """It is killed in its third compile, so that resuming it has finished stages to reuse."""
    onnx.save(graphs.classifier(), project.folder / "model.onnx")
    (project.folder / "base.alls").write_text(SCRIPT)
    project.dfc.configure(faults=[{"stage": "compile", "kind": "hang", "script_has": "utilization=0.9"}])
    space = {"optimization_level": [0, 2], "max_utilization": ["default", 0.9], "end_nodes": None}
    project.write_search(script="base.alls", space=space, goal={"min_agreement": 0.5}, budget={"trials": 5})
    with project.start(*project.run_arguments()) as search:
        wait_for(lambda: any("utilization=0.9" in call["script"] for call in project.calls("compile")))
        search.kill()


def chip(project):
    """A labelled detector with NMS. Its faster HEF is wrong on the chip."""
    onnx.save(graphs.yolov8(), project.folder / "model.onnx")
    labelled.write_set(project.folder / "set", 4, 8, size=(32, 32))
    project.write_search(calibration="set/data.yaml", space={"max_utilization": ["default", 0.85]})
    project.run(*on_device(project, miscompile=[{"script_has": "max_utilization=0.85"}]))


def split(project):
    onnx.save(batch_in_the_middle(), project.folder / "model.onnx")
    project.write_search(calibration=PHOTOS, space={"end_nodes": None}, goal={"min_agreement": 0})
    project.run(*on_device(project))


def preview(project):
    """It needs remedies."""
    onnx.save(graphs.fragile_classifier(), project.folder / "model.onnx")
    project.write_search(calibration=PHOTOS, space={"end_nodes": None}, goal={"min_agreement": 0.99})
    project.run("--preview", "--trials", 3)


def command(project):
    onnx.save(graphs.classifier(), project.folder / "model.onnx")
    goal = {"score_command": "sh -c 'touch ran; echo 1'"}
    space = {"end_nodes": None, "compression_level": [0, 1]}
    project.write_search(calibration=PHOTOS, space=space, goal=goal)
    project.run("--trials", 1)


def batch(project):
    for name, classes in (("a", 10), ("b", 4)):
        onnx.save(graphs.classifier(classes=classes), project.folder / f"{name}.onnx")
        project.write_search(
            f"{name}.yaml", model=f"{name}.onnx", calibration=PHOTOS, space={"end_nodes": None}
        )
    project.cli("run", "a.yaml", "b.yaml", "--study", "out", "--dfc-python", project.dfc.python)


def store(project, target):
    out = project.study.parent
    ranked = project.cli("rank", out, "--json").out
    left_out = shutil.ignore_patterns("work", "*.log", "lock", "progress.json", "*.html")
    shutil.copytree(out, target, ignore=left_out)
    for search in project.folder.glob("*.yaml"):
        shutil.copy(search, target)
    (target / "rank.json").write_text(ranked.replace(f"{out}/", ""))
    if project.cli("export", out).code == 0:
        (target / "export").mkdir()
        for name in ("manifest.json", "recipe.yaml"):
            shutil.copy(project.folder / "winner" / name, target / "export")


def surface(project):
    """What the release offers: flags, Python names, JSON keys, exported files and the search file's keys."""
    winner = project.folder / "winner"
    manifest = json.loads((winner / "manifest.json").read_text())
    (project.folder / "compile.log").write_text("hello\n")

    def keys(*arguments):
        printed = json.loads(project.cli(*arguments, "--json").out)
        return list(printed[0] if isinstance(printed, list) else printed)

    def parameters(name):
        try:
            found = inspect.signature(getattr(autotune, name)).parameters.values()
        except (TypeError, ValueError):
            return []
        return [str(each.replace(annotation=each.empty)) for each in found]

    return {
        "commands": {
            name: sorted(
                flag for each in own.params for flag in (*each.opts, *each.secondary_opts) if flag[0] == "-"
            )
            for name, own in typer.main.get_command(app).commands.items()
        },
        "python": {name: parameters(name) for name in autotune.__all__ if name != "__version__"},
        "json": {
            "rank": keys("rank", project.study),
            "explain": keys("explain", "compile.log"),
            "inspect model": keys("inspect", winner / "model.onnx"),
            "inspect hef": keys("inspect", winner / "model.hef"),
            "manifest": list(manifest),
            "manifest build": list(manifest["build"]),
            "manifest goal": list(manifest["goal"]),
        },
        "columns": list(autotune.results(project.study).columns),
        "export": sorted(os.listdir(winner)),
        "search file": {"top": list(keys_of(None)), **{name: list(keys_of(name)) for name in SECTIONS}},
    }


def main(stored, number, *only):
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
    folder = Path(tempfile.gettempdir(), "stored-study")
    for make in (killed, chip, split, preview, command, batch):
        target = Path(stored, f"format-{number}" if make is killed else f"format-{number}-{make.__name__}")
        if target.exists() or (
            only and make.__name__ not in only
        ):  # a released format's files are never made again
            continue
        shutil.rmtree(folder, ignore_errors=True)
        graphs.write_photos(folder / "photos", count=10, size=(32, 32))
        project = Project(folder, StandinDfc.create(folder / "dfc"))
        make(project)
        store(project, target)
        if make is chip:
            Path(stored, f"surface-{number}.json").write_text(json.dumps(surface(project), indent=1) + "\n")
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
