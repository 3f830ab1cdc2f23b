"""The share of the optimum that a whole search finds in a measured tuning table, given as `extra` knobs.

The tables are those of benchmark_sampler.py. The baseline is a random row. A combination that the table
lacks counts as a failed compile. Run it from the checkout: python -m scripts.benchmark_tables TABLE.csv...
"""

import argparse
import statistics
from pathlib import Path

import optuna
import pandas as pd

from tests.simulation.table import TableModel, table_search

BUDGETS = (10, 20)


def shares_of_optimum(table, seed):
    params, built = table.filter(regex="^p_"), table[table["status"] == "ok"]
    times = built.filter(regex="^min_").iloc[:, 0]
    rows = built[params.columns].itertuples(index=False, name=None)
    speeds = dict(zip(rows, 100 * times.min() / times, strict=True))
    model = TableModel(list(params.columns), speeds, tuple(params.sample(random_state=seed).iloc[0]))
    choices = [sorted(params[column].unique()) for column in params.columns]
    search = table_search(model, choices, seed=seed, trials=max(BUDGETS))
    search.run(hours=1000)
    return [max(each.estimated_fps or 0 for each in search.trials[:budget]) / 100 for budget in BUDGETS]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", type=Path)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    print("| table |", " | ".join(f"median at {budget} trials" for budget in BUDGETS), "| mean at the end |")
    for path in options.tables:
        table, seeds = pd.read_csv(path), range(options.first_seed, options.first_seed + options.seeds)
        by_budget = list(zip(*(shares_of_optimum(table, seed) for seed in seeds), strict=True))
        figures = [*map(statistics.median, by_budget), statistics.fmean(by_budget[-1])]
        print("|", " | ".join([path.stem, *(f"{each:.3f}" for each in figures)]), "|", flush=True)


if __name__ == "__main__":
    main()
