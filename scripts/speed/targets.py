"""Four cases on real models. `yolo val` is timed too, if `yolo` is on PATH."""

import shutil
import signal

from scripts.speed.timing import AUTOTUNE, DATA, bare_loop, now, show, timed
from tests.project import Project, wait_for
from tests.standins.dfc import StandinDfc

MODELS, COCO = DATA / "models", DATA / "coco"


def until_first_compile(folder, *arguments):
    """Also returns the seconds that the stand-in compiler took of that."""
    project, started = Project(folder, StandinDfc.create(folder / "dfc")), now()
    with project.start(*arguments, "--dfc-python", project.dfc.python) as process:
        wait_for(lambda: project.calls("compile") or process.poll() is not None, seconds=3600)
        taken = now() - started
        process.send_signal(signal.SIGINT)
        said = process.communicate()[0]
    assert project.calls("compile"), said
    calls = ("translate", "optimize", "infer")
    starts, ends = (
        sum(c["time"] for name in calls for c in project.calls(name, e)) for e in ("start", "end")
    )
    return taken, ends - starts


def run(folder, options):
    for name in ("yolov8n", "yolox_nano"):
        model, data = MODELS / f"{name}.onnx", COCO / "all.yaml"
        ours = timed(folder, *AUTOTUNE, "eval", model, "--val", data, "--resolution", "native")
        show(f"eval {name}", ours, "the bare loop", bare_loop(model, COCO, 256))
        if name == "yolov8n" and shutil.which("yolo"):
            copy = shutil.copytree(COCO, folder / "coco")  # it writes a cache beside the labels
            peer = timed(copy, "yolo", "val", f"model={model}", "data=all.yaml", "imgsz=320", "plots=False")
            show(f"eval {name}", ours, "yolo val", peer)
    model = MODELS / "yolov5n_fp16.onnx"
    search = ("run", model, "--calib", COCO / "data.yaml", "--arch", "hailo8l")
    bare = bare_loop(model, COCO, 128)
    ours, of_compiler = until_first_compile(folder, *search)
    show("run yolov5n, to the first compile", ours, "a loop on 128", bare)
    print(f"Of that, the stand-in compiler took {of_compiler:.1f} s.")
    ours = timed(folder, *AUTOTUNE, *search, "--preview", "--trials", 1, "--resolution", "native")
    show("run yolov5n, one preview trial", ours, "a loop on 128", bare)
