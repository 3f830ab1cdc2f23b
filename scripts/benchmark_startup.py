"""How long `--help` and `rank` on 1,000 trials take, against importing optuna and pandas.

Usage: python scripts/benchmark_startup.py
"""

import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from autotune.search.results.ranking import rank
from autotune.search.study import optuna_trials, store
from tests.studies import SPACE, built, failed, make_study, measured

TRIALS, ROUNDS = 1000, 5
YARDSTICK = "import optuna, pandas"


def write_study(path):
    """A fifth of the trials fail, and half of the rest are measured."""
    dice, trials, readings = random.Random(0), [], []
    for number in range(TRIALS):
        params = {knob: dice.choice(choices) for knob, choices in SPACE.items()}
        if number % 5 == 4:
            trials.append(failed(params=params))
            continue
        fps = dice.uniform(20, 400)
        trials.append(built(fps, dice.uniform(0.8, 1), dice.uniform(10, 40), params=params))
        if number % 2:
            readings.append(measured(number, *(fps * dice.uniform(0.49, 0.51) for _ in range(3))))
    study = make_study(*trials, measurements=readings)
    study.path, rows = path, {row.result.trial: row for row in rank(study).rows}
    with store.replaced(study) as stored:  # asking for each trial would take minutes
        stored.add_trials(
            optuna_trials.frozen(study.spec, each, rows[each.trial]) for each in study.trials.values()
        )


def seconds_for(arguments):
    started = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started


def main():
    # Writing the study commits thousands of times, which is slow on a disk.
    with tempfile.TemporaryDirectory(dir="/dev/shm" if Path("/dev/shm").is_dir() else None) as folder:
        study = Path(folder, "study.db")
        write_study(study)
        cases = {
            YARDSTICK: ["-c", YARDSTICK],
            "autotune --help": ["-m", "autotune", "--help"],
            "autotune rank": ["-m", "autotune", "rank", study],
            "autotune rank --csv": ["-m", "autotune", "rank", study, "--csv"],
        }
        # Interleaved, so that load on the machine falls on all alike.
        rounds = [{name: seconds_for(case) for name, case in cases.items()} for _ in range(ROUNDS)]
    print(f"{'median of ' + str(ROUNDS):<24}{'seconds':>8}{'ratio':>7}")
    for name in cases:
        seconds = statistics.median(times[name] for times in rounds)
        ratio = statistics.median(times[name] / times[YARDSTICK] for times in rounds)
        print(f"{name:<24}{seconds:>8.2f}{ratio:>7.2f}")


if __name__ == "__main__":
    main()
