"""Time the same trials on one Dask worker and on eight, with a stand-in compiler that sleeps.

    python scripts/benchmark_cluster.py [--seconds 60]

Each figure is a whole `autotune run`, from its start-up to its report, on a fresh cluster.
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.runs.support import Cluster, running, small_project

SPACE = {"max_utilization": ["default", 0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 1.0], "compiler_effort": [0, 1]}
WORKERS, LEAST_SPEEDUP = 8, 6


def timed_search(folder, workers, seconds):
    project = small_project(folder / "project", **SPACE)
    project.dfc.configure(seconds={"compile": seconds})
    with Cluster(folder / "cluster") as cluster:
        for number in range(workers):
            cluster.add_worker(f"worker-{number}")
        cluster.wait_for_workers(workers)
        started = time.monotonic()
        with running(project, *project.run_arguments("--scheduler", cluster.address)) as search:
            output, _ = search.communicate()
        elapsed = time.monotonic() - started
    assert search.returncode == 0, output
    built = sorted(sorted(result.params.items()) for result in project.results() if result.status == "ok")
    print(f"{workers} worker(s): {len(built)} trials in {elapsed:.0f} s", flush=True)
    return elapsed, built


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "--seconds", type=float, default=60, help="of one compile; real ones take 180 or more"
    )
    seconds = parser.parse_args().seconds
    os.environ.update(CUDA_VISIBLE_DEVICES="-1", OPENBLAS_NUM_THREADS="1")
    with tempfile.TemporaryDirectory(prefix="autotune-benchmark-") as scratch:
        many, built_by_many = timed_search(Path(scratch, "many"), WORKERS, seconds)
        one, built_by_one = timed_search(Path(scratch, "one"), 1, seconds)
    assert built_by_many == built_by_one, "the two searches built different trials"
    print(f"{one / many:.1f} times faster")
    return 0 if one / many >= LEAST_SPEEDUP else 1


if __name__ == "__main__":
    sys.exit(main())
