"""Time and peak memory of the log reader on 10 MB and 100 MB logs. Linear time gives a ratio near 10.

Usage: python scripts/benchmark_log_reader.py
"""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from autotune.hailo.diagnosis.explanation import explain
from autotune.hailo.diagnosis.reader import read_log

STAMP = "[2025-01-01 10:00:00.000] [default] [info] "
SHAPES = {
    "core log": "".join(
        f"{STAMP}{message}\n"
        for message in (
            "Iteration failed on: Automri finished with too many resources on context_1",
            "Context:0/4 Iteration 4: Trying parallel mapping...",
            *["| cluster_0 | 100%                | 53.1%               | 41.4%              |"] * 8,
        )
    ),
    "progress bars": "\x1b[32mCalibration:  42%|####      | 27/64 [00:12<00:15,  2.4entries/s]\x1b[0m\r",
    "errors only": "[error] Agent infeasible, " + "Memory Units " * 20 + "\n",
    "one line": "conv1, ",
}


def read_in_this_process(path):
    started = time.process_time()
    explain(read_log(path))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(time.process_time() - started, peak / (1e6 if sys.platform == "darwin" else 1e3))


def measure(path, piece, megabytes):
    """CPU seconds and peak megabytes, in a fresh process."""
    with path.open("wb") as file:
        for _ in range(megabytes):
            file.write(piece.encode() * (1_000_000 // len(piece)))
    return map(float, subprocess.check_output([sys.executable, __file__, path]).split())


def main():
    print(f"{'log':<14}{'10 MB':>9}{'100 MB':>9}{'ratio':>7}{'peak':>8}")
    with tempfile.TemporaryDirectory() as folder:
        for name, piece in SHAPES.items():
            (small, _), (large, peak) = (measure(Path(folder, "a.log"), piece, size) for size in (10, 100))
            print(f"{name:<14}{small:>7.2f} s{large:>7.2f} s{large / small:>7.1f}{peak:>5.0f} MB")


if __name__ == "__main__":
    read_in_this_process(Path(sys.argv[1])) if sys.argv[1:] else main()
