"""Replay CandidateSampler, random search and Optuna's default TPE on measured tuning tables.

A table is a CSV file with `p_*` parameters, a `status` of `ok` or `failed`, and positive `min_*` objectives.
With one objective, a run scores the table's best value over the best that it found. With two, it scores its
share of the true front's hypervolume, after each objective is logged and scaled to the rows that build.
Failed and repeated evaluations count against the budget.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import optuna
import pandas as pd
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.trial import TrialState, create_trial

from autotune.samplers.candidate import CandidateSampler
from autotune.samplers.gaussian_process import Floats

BUDGETS = (10, 20, 40)
TPE_STARTUP_TRIALS = 10


class Table:
    def __init__(self, name: str, frame: pd.DataFrame, objectives: int) -> None:
        self.name = name
        self.params = frame.filter(regex="^p_")
        self.ranks = self.params.rank(method="dense").to_numpy(int) - 1
        self.builds = (frame["status"] == "ok").to_numpy()
        self.values = frame.filter(regex="^min_").to_numpy(float)[:, :objectives]
        self.directions = ["minimize"] * objectives
        self.row_of = {
            params: row for row, params in enumerate(self.params.itertuples(index=False, name=None))
        }
        logs = np.log(self.values)
        self._scaled = (logs - logs[self.builds].min(axis=0)) / np.ptp(logs[self.builds], axis=0)
        self._optimum = self._quality(np.flatnonzero(self.builds).tolist())

    def share_of_optimum(self, rows: list[int]) -> float:
        built = [row for row in rows if self.builds[row]]
        return self._quality(built) / self._optimum if built else 0.0

    def _quality(self, rows: list[int]) -> float:
        if len(self.directions) == 1:
            return float(1 / self.values[rows].min())
        volume, ceiling = 0.0, 1.0
        for first, second in sorted(self._scaled[rows].tolist()):
            if second < ceiling:
                volume += (1 - first) * (ceiling - second)
                ceiling = second
        return volume


def categoricals(params: pd.DataFrame) -> dict[str, BaseDistribution]:
    return {name: CategoricalDistribution(params[name].unique().tolist()) for name in params.columns}


def random_search(table: Table, seed: int) -> list[int]:
    return [int(row) for row in np.random.default_rng(seed).permutation(len(table.params))[: max(BUDGETS)]]


def default_tpe(table: Table, seed: int) -> list[int]:
    """TPE over each parameter's rank. A proposal that is no row moves to the nearest one, at no cost."""
    tops = table.ranks.max(axis=0)
    positions = np.ascontiguousarray((table.ranks / np.maximum(tops, 1)).T)
    names = list(table.params.columns)
    space: dict[str, BaseDistribution] = {
        n: IntDistribution(0, int(t)) for n, t in zip(names, tops, strict=True)
    }
    study = optuna.create_study(directions=table.directions, sampler=optuna.samplers.TPESampler(seed=seed))
    rng = np.random.default_rng(seed)
    rows: list[int] = []
    for row in random_search(table, seed):
        # Until then TPE draws at random, and snapping would favour the rows beside gaps in the table.
        if table.builds[rows].sum() >= TPE_STARTUP_TRIALS:
            trial = study.ask(space)
            study.tell(trial, state=TrialState.FAIL)
            wanted = np.array([trial.params[name] for name in names]) / np.maximum(tops, 1)
            distance = np.abs(positions - wanted[:, None]).sum(axis=0)
            row = int(rng.choice(np.flatnonzero(distance == distance.min())))
        rows.append(row)
        if table.builds[row]:  # A failure would be told as FAIL, which TPE ignores.
            params = dict(zip(names, table.ranks[row].tolist(), strict=True))
            study.add_trial(
                create_trial(params=params, distributions=space, values=table.values[row].tolist())
            )
    return rows


def candidate_sampler(table: Table, seed: int) -> list[int]:
    study = optuna.create_study(directions=table.directions, sampler=CandidateSampler(table.params, seed))
    space = categoricals(table.params)
    rows = []
    for _ in range(min(max(BUDGETS), len(table.row_of))):
        trial = study.ask(space)
        row = table.row_of[tuple(trial.params[name] for name in space)]
        rows.append(row)
        if table.builds[row]:
            study.tell(trial, table.values[row].tolist())
        else:
            study.tell(trial, state=TrialState.PRUNED)
    return rows


STRATEGIES: dict[str, Callable[[Table, int], list[int]]] = {
    "random": random_search,
    "default TPE": default_tpe,
    "CandidateSampler": candidate_sampler,
}


def print_line(label: str, cells: list[str]) -> None:
    print(f"{label:<26}" + "".join(f"{cell:>24}" for cell in cells), flush=True)


def print_shares(label: str, by_strategy: Floats) -> None:
    print_line(label, [" / ".join(f"{share:.3f}" for share in shares) for shares in by_strategy])


def compare(tables: list[Table], seeds: range) -> None:
    print_line("table", list(STRATEGIES))
    medians, unlucky, repeats = [], [], []
    for table in tables:
        runs = [[search(table, seed) for seed in seeds] for search in STRATEGIES.values()]
        shares = [
            [[table.share_of_optimum(rows[:n]) for n in BUDGETS] for rows in by_seed] for by_seed in runs
        ]
        medians.append(np.median(shares, axis=1))
        unlucky.append(np.quantile(shares, 0.1, axis=1))
        repeats.append([np.mean([len(rows) - len(set(rows)) for rows in by_seed]) for by_seed in runs])
        print_shares(table.name, medians[-1])
    print_shares("mean of the medians", np.mean(medians, axis=0))
    print_shares("mean of 10th percentiles", np.mean(unlucky, axis=0))
    print_line(f"repeats in {max(BUDGETS)}", [f"{count:.1f}" for count in np.mean(repeats, axis=0)])


def proposal_seconds(columns: int, trials: int, *, demanding: bool) -> float:
    """Time proposals on a grid of ten values a column. A demanding study needs five models instead of two."""
    names = [f"knob{index}" for index in range(columns)]
    grid = pd.MultiIndex.from_product([range(1, 11)] * columns, names=names).to_frame(index=False)
    space = categoricals(grid)
    study = optuna.create_study(directions=["minimize"] * (1 + demanding), sampler=CandidateSampler(grid))
    for knobs in grid.sample(trials, random_state=0).to_numpy():
        builds = knobs[0] * knobs[1] < 60
        values = [float(np.square(knobs - centre).sum() + 1) for centre in (7, 3)][: 1 + demanding]
        trial = create_trial(
            state=TrialState.COMPLETE if builds else TrialState.PRUNED,
            params=dict(zip(names, knobs.tolist(), strict=True)),
            distributions=space,
            values=values if builds else None,
            constraints={"floor": 2.5 - float(knobs[2])} if demanding else None,
            user_attrs={"seconds": float(knobs.sum())} if demanding else None,
        )
        study.add_trial(trial)
    timings = []
    for _ in range(15):
        start = time.process_time()
        proposal = study.ask(space)
        timings.append(time.process_time() - start)
        study.tell(proposal, state=TrialState.FAIL)
    return float(np.median(timings))


def time_proposals() -> None:
    print_line("candidates, trials", ["one objective", "two, a floor and costs"])
    for columns, trials in [(4, 10), (4, 100), (4, 1000), (6, 100), (6, 1000)]:
        seconds = [proposal_seconds(columns, trials, demanding=demanding) for demanding in (False, True)]
        print_line(f"{10**columns:,}, {trials:,}", [f"{1000 * each:.0f} ms" for each in seconds])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="holds the tables")
    parser.add_argument(
        "--seeds", type=int, default=40, help="runs of each strategy on each table (default 40)"
    )
    arguments = parser.parse_args()
    frames = {path.stem: pd.read_csv(path) for path in sorted(arguments.folder.glob("*.csv"))}
    if not frames:
        parser.error(f"{arguments.folder} holds no CSV file")
    if arguments.seeds < 1:
        parser.error("--seeds must be at least 1")
    optuna.logging.set_verbosity(optuna.logging.ERROR)

    budgets = " / ".join(map(str, BUDGETS))
    for objectives, title in [
        (1, "One objective: share of the optimum"),
        (2, "Two: share of the hypervolume"),
    ]:
        tables = [
            Table(name, frame, objectives)
            for name, frame in frames.items()
            if frame.filter(regex="^min_").shape[1] >= objectives
        ]
        if tables:
            print(f"{title} at {budgets} evaluations, median of {arguments.seeds} seeds")
            compare(tables, range(arguments.seeds))
            print()
    print("Median CPU time of a proposal")
    time_proposals()


if __name__ == "__main__":
    main()
