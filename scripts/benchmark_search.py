"""A simulation: the compiler time needed to come within 5% of the best FPS that meets the goal.

The real search runs against the plain loop that a user would write: Optuna's default TPE, a full build
for each trial, and one timeout. Run it from the checkout: python -m scripts.benchmark_search
"""

import argparse
import statistics

import optuna

from autotune.recipe.knobs import COMPILER_EFFORT, FPS_TARGET, MAX_UTILIZATION, OPTIMIZATION_LEVEL
from tests.simulation.compiler import HOUR, KINDS, ON_GPU, PARSE, SPACE, Model, simulated_study
from tests.simulation.search import Search

MIN_AGREEMENT, CLOSE = 0.95, 0.95
MOST_HOURS = 100  # a run that gets no closer counts as this
PLAIN_TIMEOUT = 2 * HOUR


ARMS = {
    "autotune": lambda seed: {},
    "no watchdog": lambda seed: {"watchdog": False},
    "--sampler tpe": lambda seed: {"sampler": optuna.samplers.TPESampler(seed=seed)},
    "--sampler random": lambda seed: {"sampler": optuna.samplers.RandomSampler(seed=seed)},
}


def autotune_hours(model, target, switches):
    def is_close(result):
        return result.status == "ok" and result.agreement >= MIN_AGREEMENT and result.estimated_fps >= target

    baseline = {
        OPTIMIZATION_LEVEL: "2" if model.kind.optimize_seconds is ON_GPU else "0"
    }  # what the DFC would choose
    search = Search(model, simulated_study(baseline=baseline, seed=model.seed), **switches(model.seed))
    search.run(MOST_HOURS, until=is_close)
    return min(search.executor.now / HOUR, MOST_HOURS) if any(map(is_close, search.trials)) else MOST_HOURS


def plain_hours(model, target):
    study, now = (
        optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=model.seed)),
        0,
    )
    while now < MOST_HOURS * HOUR:
        trial = study.ask()
        params = {knob: trial.suggest_categorical(knob, labels) for knob, labels in SPACE.items()}
        if params[COMPILER_EFFORT] == "max":  # this user knows that max takes no max_utilization
            params |= {MAX_UTILIZATION: "default", FPS_TARGET: "none"}
        seconds, failure = model.compile(params) if model.parses(params) else (0, "parse")
        now += PARSE + (failure != "parse") * model.optimize_seconds(params) + min(seconds, PLAIN_TIMEOUT)
        if failure or seconds > PLAIN_TIMEOUT:
            study.tell(trial, state=optuna.trial.TrialState.FAIL)
            continue
        fps = model.fps(params) if model.agreement(params) >= MIN_AGREEMENT else 0
        if fps >= target:
            return min(now / HOUR, MOST_HOURS)
        study.tell(trial, fps)
    return MOST_HOURS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    options = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    print("Simulation. Median compiler hours, and in brackets how many times less than the plain loop.")
    print("|", " | ".join(["kind of model", "plain loop", *options.arms]), "|")
    ratios = {arm: [] for arm in options.arms}
    for name, kind in KINDS.items():
        models = [Model(kind, options.first_seed + seed) for seed in range(options.seeds)]
        targets = {model: CLOSE * best for model in models if (best := model.best_fps(MIN_AGREEMENT))}
        plain = statistics.median(plain_hours(model, target) for model, target in targets.items())
        cells = []
        for arm in options.arms:
            hours = statistics.median(
                autotune_hours(model, target, ARMS[arm]) for model, target in targets.items()
            )
            ratios[arm].append(plain / hours)
            cells.append(f"{hours:.1f} ({plain / hours:.1f}x)")
        print("|", " | ".join([name, f"{plain:.1f}", *cells]), "|", flush=True)
    print(
        "| geometric mean | |",
        " | ".join(f"{statistics.geometric_mean(r):.1f}x" for r in ratios.values()),
        "|",
    )


if __name__ == "__main__":
    main()
