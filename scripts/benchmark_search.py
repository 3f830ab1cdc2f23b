"""A simulation: the compiler time needed to come within 5% of the best FPS that meets the goal.

The real search runs against the loops that a user could write with Optuna. The arm `gp` needs torch.
Run it from the checkout: python -m scripts.benchmark_search
"""

import argparse
import math
import random
import statistics
import warnings
from functools import partial
from unittest import mock

import joblib
import numpy as np
import optuna
from optuna.samplers import GPSampler, TPESampler

from autotune.builder.recipe import knobs
from autotune.builder.recipe.knobs import (
    COMPILER_EFFORT,
    COMPRESSION_LEVEL,
    FPS_TARGET,
    MAX_UTILIZATION,
    OPTIMIZATION_LEVEL,
    RESOLUTION,
)
from autotune.search.rules.contexts import ContextForecast
from tests.simulation.compiler import (
    CONTRARY_KINDS,
    HOUR,
    KINDS,
    NO_STEP_KINDS,
    ON_GPU,
    PARSE,
    SPACE,
    STEP_KINDS,
    Model,
    simulated_study,
)
from tests.simulation.search import Search

MIN_AGREEMENT, CLOSE = 0.95, 0.95
MOST_HOURS = 100  # a run that gets no closer counts as this
TIMEOUT = 2 * HOUR
ORDERED = (OPTIMIZATION_LEVEL, COMPRESSION_LEVEL, MAX_UTILIZATION, RESOLUTION)
QUANTIZATION = (*knobs.GRAPH, OPTIMIZATION_LEVEL, COMPRESSION_LEVEL)
STARTUP_TRIALS, FREE_REPEATS = 5, 3
GROUPS = {"usual": KINDS, "step": STEP_KINDS, "no-step": NO_STEP_KINDS, "contrary": CONTRARY_KINDS}


def autotune_hours(model, target):
    def is_close(result):
        return (
            result.status == "ok"
            and result.score.agreement >= MIN_AGREEMENT
            and result.estimated_fps >= target
        )

    level = "2" if model.kind.optimize_seconds is ON_GPU else "0"  # what the DFC would choose
    search = Search(
        model,
        simulated_study(
            baseline={OPTIMIZATION_LEVEL: level}, seed=model.seed, batch_size=model.kind.batch_size
        ),
    )
    search.run(MOST_HOURS, until=is_close)
    return min(search.executor.now / HOUR, MOST_HOURS) if any(map(is_close, search.trials)) else MOST_HOURS


def hours_without_forecast(model, target):
    """The same search, which expects no knob to help or harm until a trial shows it."""
    with mock.patch(
        "autotune.search.rules.surrogate._Model.expected", lambda own, points: np.full(len(points), own.usual)
    ):
        return autotune_hours(model, target)


def hours_without_contexts(model, target):
    """The same search, which takes no variant to be nearer to one context than another."""
    with mock.patch.object(ContextForecast, "chance", lambda own, pool, remedies=None: np.zeros(len(pool))):
        return autotune_hours(model, target)


def legal(params):
    """This user knows that max takes no max_utilization and no FPS target."""
    return params | (
        {MAX_UTILIZATION: "default", FPS_TARGET: "none"} if params[COMPILER_EFFORT] == "max" else {}
    )


def plain_hours(model, target):
    """Optuna's default TPE, with a full build for each trial."""
    study, now = optuna.create_study(direction="maximize", sampler=TPESampler(seed=model.seed)), 0
    while now < MOST_HOURS * HOUR:
        trial = study.ask()
        params = legal({knob: trial.suggest_categorical(knob, labels) for knob, labels in SPACE.items()})
        seconds, failure = model.compile(params) if model.parses(params) else (0, "parse")
        now += PARSE + (failure != "parse") * model.optimize_seconds(params) + min(seconds, TIMEOUT)
        if failure or seconds > TIMEOUT:
            study.tell(trial, state=optuna.trial.TrialState.FAIL)
            continue
        fps = model.fps(params) if model.agreement(params) >= MIN_AGREEMENT else 0
        if fps >= target:
            return min(now / HOUR, MOST_HOURS)
        study.tell(trial, fps)
    return MOST_HOURS


def suggested(trial):
    """The knobs that have an order are given as whole numbers, so that the sampler can use it."""
    return {
        knob: labels[trial.suggest_int(knob, 0, len(labels) - 1)]
        if knob in ORDERED
        else trial.suggest_categorical(knob, labels)
        for knob, labels in SPACE.items()
    }


def cached_hours(sampler, model, target):
    """A sampler that pays for each stage once, and is told of failures and misses as constraints."""
    sampler = sampler(seed=model.seed, n_startup_trials=STARTUP_TRIALS)
    study, draw = optuna.create_study(direction="maximize", sampler=sampler), random.Random(model.seed)
    paid, repeats = {}, 0
    slowest = math.log(min(model.kind.by_cap.values()) / 2)
    while sum(paid.values()) < MOST_HOURS * HOUR:
        if repeats >= FREE_REPEATS:  # or else it could repeat itself for ever
            study.enqueue_trial(
                {
                    knob: draw.randrange(len(labels)) if knob in ORDERED else draw.choice(labels)
                    for knob, labels in SPACE.items()
                }
            )
        trial = study.ask()
        params = legal(suggested(trial))
        repeats = repeats + 1 if tuple(params.values()) in paid else 0
        parses = model.parses(params)
        seconds, failure = model.compile(params) if parses else (0, "parse")
        paid[tuple(params[knob] for knob in knobs.GRAPH)] = PARSE
        paid[tuple(params[knob] for knob in QUANTIZATION)] = parses * model.optimize_seconds(params)
        paid[tuple(params.values())] = min(seconds, TIMEOUT)
        built, miss = not failure and seconds <= TIMEOUT, MIN_AGREEMENT - model.agreement(params) * parses
        if built and miss <= 0 and model.fps(params) >= target:
            return min(sum(paid.values()) / HOUR, MOST_HOURS)
        trial.set_constraint("agreement", min(miss, 0.1))
        trial.set_constraint("builds", -1 if built else 1)
        study.tell(trial, math.log(model.fps(params)) if built else slowest)
    return MOST_HOURS


ARMS = {
    "plain": plain_hours,
    "tpe": partial(cached_hours, TPESampler),
    "gp": partial(cached_hours, GPSampler),
    "no-forecast": hours_without_forecast,
    "no-contexts": hours_without_contexts,
    "autotune": autotune_hours,
}


def hours_of(arms, kind, seed):
    """By arm. It is None for a model that has no variant that meets the goal."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
    best = (model := Model(kind, seed)).best_fps(MIN_AGREEMENT)
    return [ARMS[arm](model, CLOSE * best) for arm in arms] if best else None


def print_row(name, hours):
    print("|", " | ".join([name, *(f"{each:.2f}" for each in hours)]), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    parser.add_argument("--kinds", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    print("Simulation. Median compiler hours.")
    print("|", " | ".join(["kind of model", *options.arms]), "|")
    for kinds in map(GROUPS.get, options.kinds):
        rows = []
        for name, kind in kinds.items():
            runs = joblib.Parallel(options.jobs)(
                joblib.delayed(hours_of)(options.arms, kind, s) for s in seeds
            )
            rows.append([statistics.median(of_arm) for of_arm in zip(*filter(None, runs), strict=True)])
            print_row(name, rows[-1])
        print_row("geometric mean", map(statistics.geometric_mean, zip(*rows, strict=True)))


if __name__ == "__main__":
    main()
