"""Time proposing cuts and resizing against loading a model in onnxruntime and running it once.

Both timings start from the file, and the resized graph's verifying run is included. Then measure the peak
memory of turning photos, an .npy and an .npz into the compiler's calibration file at 640x640.
"""

import argparse
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image

from autotune.data.collection import collect
from autotune.data.dataset import MOST_HELD_OUT, Dataset, save_samples
from autotune.model.cuts import propose_cuts
from autotune.model.graph import fold
from autotune.model.onnx_file import read_onnx
from autotune.model.resize import at_size
from autotune.runtime.inputs import InputSpec
from autotune.values import Size

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
MODELS = [DATA / "models" / "toy_yolo11n_320x320.onnx", DATA / "graphs" / "yolo11n.onnx"]
SPEC = InputSpec("images", (640, 640, 3), True, (0, 0, 0), (255, 255, 255), fit="letterbox")


def load_and_run(path: Path) -> None:
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    session.run(None, {value.name: np.zeros(value.shape, np.float32) for value in session.get_inputs()})


def report_times(path: Path, repeats: int) -> None:
    height, width = fold(read_onnx(path)).size
    size = Size(height * 3 // 5 // 32 * 32, width)
    jobs: dict[str, Callable[[], object]] = {
        "onnxruntime: load and run once": lambda: load_and_run(path),
        "load and propose cuts": lambda: propose_cuts(fold(read_onnx(path))),
        f"load and resize to {size}": lambda: at_size(fold(read_onnx(path)), size),
    }
    seconds: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(repeats):  # in turns, so that a busy spell slows all of them
        for name, job in jobs.items():
            start = time.perf_counter()
            job()
            seconds[name].append(time.perf_counter() - start)
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    print(f"{path.name}, median of {repeats}")
    for name, median in medians.items():
        print(f"  {name:<32}{median:6.2f} s {median / next(iter(medians.values())):5.1f}x")


def write_source(path: Path, count: int) -> None:
    random = np.random.default_rng(0)
    tiles = (Image.fromarray(random.integers(0, 256, (12, 16, 3), np.uint8)) for _ in range(count))
    if not path.suffix:
        path.mkdir()
        for index, tile in enumerate(tiles):
            tile.resize((1280, 960), Image.Resampling.NEAREST).save(path / f"{index}.jpg")
        return
    plain = path.with_suffix(".npy")
    save_samples(
        ([np.asarray(t.resize((640, 640), Image.Resampling.NEAREST))] for t in tiles), count, [plain]
    )
    if path != plain:
        np.savez(path, images=np.load(plain, mmap_mode="r"))
        plain.unlink()


def peak_bytes(source: Path, samples: int) -> int:
    collect(source, [SPEC], samples, source.with_name("dataset.zip"))
    data = Dataset(source.with_name("dataset.zip"))
    chosen = data.calibration[:samples]
    save_samples(data.samples(chosen, [SPEC]), len(chosen), [source.with_name("calibration.npy")])
    status = Path("/proc/self/status")
    if status.exists():  # on Linux, getrusage carries the parent's peak over
        return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def report_memory(samples: int) -> None:
    print(f"Peak memory for {samples:,} samples at {SPEC.size}")
    for name in ("photos", "pixels.npy", "pixels.npz"):
        fresh_process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with tempfile.TemporaryDirectory() as folder, fresh_process:
            write_source(Path(folder, name), samples + MOST_HELD_OUT)
            peak = fresh_process.submit(peak_bytes, Path(folder, name), samples).result()
        print(f"  from {name:<27}{peak / 1e9:6.2f} GB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=Path, default=MODELS, help="static ONNX exports of a YOLO")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument(
        "--samples", type=int, default=1024, help="needs 4 MB of disk each; 0 skips this part"
    )
    options = parser.parse_args()
    if missing := [path for path in options.models if not path.is_file()]:
        parser.error(f"{missing[0]} does not exist. Name a static ONNX export of a YOLO.")
    for path in options.models:
        report_times(path, options.repeats)
    if options.samples:
        report_memory(options.samples)


if __name__ == "__main__":
    main()
