"""Time the same trials on one Dask worker and on eight, with a stand-in compiler that sleeps.

Each figure is a whole `autotune run`, from its start-up to its report, on a fresh cluster.
"""

import time

from tests.runs.support import Cluster, running, small_project

SPACE = {"max_utilization": ["default", 0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 1.0], "compiler_effort": [0, 1]}
WORKERS, SECONDS = 8, 60  # a real compile takes 180 or more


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


def run(folder, options):
    many, built_by_many = timed_search(folder / "many", WORKERS, SECONDS)
    one, built_by_one = timed_search(folder / "one", 1, SECONDS)
    assert built_by_many == built_by_one, "the two searches built different trials"
    print(f"{one / many:.1f} times faster")
