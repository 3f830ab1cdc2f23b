"""Disturb whole searches at seeded random instants, and check that they end like undisturbed ones.

    python -m scripts.soak [--injections 1000] [--seed 0] [--place local|ssh|docker]
    python -m scripts.soak --kills 200

--injections hits searches (also remedies, splits and the check on the chip), `build` and `export` with
signals, a full disk and damaged files: see tests/runs/injection.py.

--kills sends only SIGKILL to `run` and `resume`, also between stages, and checks that no work is done twice.
Half of the kills come after a random delay. The others wait for a write to the database or to the stage
cache, since those last milliseconds and a delay would rarely meet them.
"""

import argparse
import contextlib
import os
import random
import shutil
import sqlite3
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import optuna
import psutil

from autotune.builder.stages.cache import StageCache
from autotune.files import file_hash
from autotune.search.study.reader import read_study
from tests.project import wait_for
from tests.runs import injection
from tests.runs.support import processes_in, small_project
from tests.standins.places import PLACES

SPACE = {"max_utilization": ["default", 0.8], "compiler_effort": [0, 1]}
FAILING_VARIANT = {"stage": "compile", "kind": "no_valid_partition", "script_has": "0.8"}
LONGEST_DELAY = 0.25  # of an unbroken study
MOST_WRITES_SKIPPED = 5


def start(project, jobs):
    arguments = ["resume", project.study] if project.study.exists() else project.run_arguments()
    return injection.start(project, *arguments, "--jobs", jobs)


def new_project(folder, space):
    project = small_project(folder, **space)
    project.dfc.configure(faults=[FAILING_VARIANT])
    return project


def wait_for_writes(project, process, count):
    """Return in the middle of the count-th commit, or storing of a stage."""
    journal, work = Path(f"{project.study}-journal"), project.study.with_suffix(".files") / "work"
    was_writing = True
    while count and process.is_alive():
        writing = journal.exists()
        with contextlib.suppress(OSError):
            writing = writing or any((folder / "outcome.json").exists() for folder in work.iterdir())
        count -= writing and not was_writing
        was_writing = writing
        time.sleep(0.002)


def finished_work(project):
    """A stage that runs twice gets another duration, so its outcome differs."""
    if not project.study.exists():
        return {}
    study = read_study(project.study)
    stages = {path.parent.name: path.read_bytes() for path in study.files.glob("stages/*/outcome.json")}
    ended = (result for result in study.trials.values() if result.status not in ("waiting", "running"))
    return stages | {f"trial {result.trial}": result for result in ended}


def check_whole(project):
    """Returns what the study found, in a form that does not depend on how often it was killed."""
    with contextlib.closing(sqlite3.connect(project.study)) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    study = read_study(project.study)
    assert study.stop_reason.code == "space", study.stop_reason
    trials = optuna.load_study(study_name="autotune", storage=f"sqlite:///{project.study}").trials
    # A kill while Optuna proposes leaves a trial that never started, and so has no result.
    unstarted = [trial for trial in trials if trial.number not in study.trials]
    assert all(trial.state == optuna.trial.TrialState.FAIL for trial in unstarted), "a result is lost"
    assert len(trials) - len(unstarted) == len(study.trials)
    assert all(trial.state.is_finished() for trial in trials), "a trial is still open"
    cache, keys = StageCache(study.files), os.listdir(study.files / "stages")
    for outcome in map(cache.find, keys):
        for file in map(outcome.file, outcome.files):
            if file.path.startswith("stages/emulate-") and not (study.files / file.path).exists():
                continue  # deleted once it was scored
            assert file_hash(study.files / file.path) == file.sha256, f"{file.path} is damaged"
    assert not (study.files / "work").exists()
    counted = (result for result in study.trials.values() if result.counted)
    results = Counter((tuple(sorted(result.params.items())), result.status) for result in counted)
    return results, Counter(key.partition("-")[0] for key in keys)


def soak_study(project, generator, kills, longest_delay):
    """Kill up to `kills` times, then let the study end. Returns how many kills landed."""
    landed, finished = 0, {}
    while True:
        process = start(project, jobs=generator.choice([1, 2]))
        if landed == kills:
            process.join()
        elif generator.random() < 0.5:
            process.join(generator.uniform(0, longest_delay))
        else:
            wait_for_writes(project, process, generator.randint(1, MOST_WRITES_SKIPPED))
        process.kill()
        process.join()
        wait_for(lambda: not processes_in(project.folder))
        now = finished_work(project)
        changed = [name for name in finished if now.get(name) != finished[name]]
        assert not changed, f"lost or done twice: {changed}"
        finished = now
        if process.exitcode >= 0:
            assert process.exitcode == 0, (project.folder / "output.log").read_text()
            return landed
        landed += 1


def soak(folder, kills, seed):
    generator, unbroken = random.Random(seed), new_project(folder / "unbroken", SPACE)
    soak_study(unbroken, generator, 0, 0)
    expected, seconds = check_whole(unbroken), read_study(unbroken.study).settings.spent
    done = studies = 0
    while done < kills:
        studies += 1
        project = new_project(folder / f"study-{studies}", SPACE)
        done += soak_study(project, generator, kills - done, LONGEST_DELAY * seconds)
        assert check_whole(project) == expected, "the study differs from an unbroken one"
        print(f"study {studies} is whole; {done} of {kills} kills", flush=True)
    print(f"{done} kills over {studies} studies: nothing lost, no stage run twice, no process left")


def cpu_seconds():
    """Of this process and all that it started, except stages whose autotune was killed."""
    return sum(sum(each.cpu_times()[:4]) for each in (psutil.Process(), *psutil.Process().children()))


def inject(folder, count, seed, place):
    campaign = injection.Campaign(folder, seed, place)
    if not campaign.can_fill_disk:
        print("The full disk is left out: mounting a tmpfs is not allowed here.")
    while (done := campaign.hits.total()) < count:
        campaign.next_run(count - done)
        print(
            f"\n{campaign.table()}\n{campaign.hits.total()} of {count} injections, {cpu_seconds():.0f} CPU "
            f"seconds. All {campaign.runs} runs ended as they must.",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--injections", type=int, default=1000)
    mode.add_argument("--kills", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--place", choices=PLACES, default="local", help="where the compiler is")
    options = parser.parse_args()
    os.environ.update(CUDA_VISIBLE_DEVICES="-1", OPENBLAS_NUM_THREADS="1")
    scratch = Path(tempfile.mkdtemp(prefix="autotune-soak-")).resolve()
    os.environ["XDG_STATE_HOME"] = str(scratch / "state")
    print(f"The studies are in {scratch}, and stay there if a check fails.", flush=True)
    if options.kills:
        soak(scratch, options.kills, options.seed)
    else:
        inject(scratch, options.injections, options.seed, options.place)
    shutil.rmtree(scratch)
