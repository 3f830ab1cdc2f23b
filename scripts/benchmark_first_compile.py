"""The time from `autotune run` to its first compile, with eight resolutions against one.

The compiler is the stand-in, whose optimization is quicker than a real one. Run it from the checkout:
python -m scripts.benchmark_first_compile MODEL.onnx DATA
"""

import argparse
import signal
import statistics
import tempfile
import time
from pathlib import Path

from tests.project import Project, wait_for
from tests.standins.dfc import StandinDfc

EIGHT = "640x640,480x640,512x512,384x512,416x416,320x416,320x320,256x320"


def seconds_to_first_compile(model, data, resolutions):
    with tempfile.TemporaryDirectory() as scratch:
        project = Project(Path(scratch), StandinDfc.create(Path(scratch) / "dfc"))
        flags = ["--arch", "hailo8l", "--resolution", resolutions, "--dfc-python", project.dfc.python]
        started = time.perf_counter()
        with project.start("run", model, "--calib", data, *flags) as process:
            try:
                wait_for(lambda: project.calls("compile") or process.poll() is not None, seconds=3600)
                seconds = time.perf_counter() - started
            finally:
                process.send_signal(signal.SIGINT)
                said = process.communicate()[0]
        if not project.calls("compile"):
            raise SystemExit(said)
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--resolution", default=EIGHT, help="The native one comes first.")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    arms = (options.resolution.split(",")[0], options.resolution)
    runs = [
        [seconds_to_first_compile(options.model.absolute(), options.data.absolute(), arm) for arm in arms]
        for _ in range(options.repeats)
    ]
    one, many = map(statistics.median, zip(*runs, strict=True))
    print(f"One resolution: {one:.1f} s. All: {many:.1f} s, which is {many / one:.2f} times as long.")


if __name__ == "__main__":
    main()
