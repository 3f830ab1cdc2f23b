"""Scoring predictions for a search that maximizes: expected improvement, and the chance of success."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtr, ndtri

from autotune.samplers.gaussian_process import Floats, Indices, Mask, fitted_posterior

_SMALLEST_STD = 1e-12

# Beyond this many standard deviations a Gaussian tail soon underflows, and hopeless points would all tie.
# A power law takes over there, which keeps their order and leaves room to multiply several such figures.
_TAIL = 8.0

_OPENING_TRIALS = 4
_DOUBTFUL_CHANCE = 0.4
# How far below the worst result the hypervolume starts, in standard deviations of the results.
_REFERENCE_MARGIN = 0.5
# A model fitted around one peak is too sure that there is no other, so each result that brings no progress
# widens its uncertainty.
_WIDENING_PER_RESULT = 0.4
_MOST_WIDENING = 3.5
# A gain below this share of the gap from the median result to the best is not progress.
_LEAST_PROGRESS = 0.03

# These bound the time that a proposal takes, however long the study.
_MOST_FINISHED = 72
_MOST_LEADING = 32
_MOST_RUNNING = 24
_MOST_BOXES = 128


def expected_improvement(mean: Floats, std: Floats, best: float | Floats) -> Floats:
    """Return the expected excess over `best`. It stays positive and ordered however far below the mean is."""
    std = np.maximum(std, _SMALLEST_STD)
    lead = (mean - best) / std
    near = np.maximum(lead, -_TAIL)
    density = np.exp(-0.5 * np.square(np.minimum(near, _TAIL))) / np.sqrt(2 * np.pi)
    improvement: Floats = std * (near * ndtr(near) + density) * _tail_decay(lead)
    return improvement


def chance_above(mean: Floats, std: Floats, floor: float | Floats) -> Floats:
    """Return the probability of exceeding `floor`. It too stays positive and ordered."""
    lead = (mean - floor) / np.maximum(std, _SMALLEST_STD)
    chance: Floats = ndtr(np.maximum(lead, -_TAIL)) * _tail_decay(lead)
    return chance


def marked_down(chance: Floats) -> Floats:
    """Return a chance of building, lowered steeply where it is small.

    The objective's trend often points deep into the failures, and promises enough to outweigh a small chance.
    """
    return np.asarray(chance * np.minimum(chance / _DOUBTFUL_CHANCE, 1) ** 4)


def expected_hypervolume_gain(means: Floats, stds: Floats, results: Floats, reference: Floats) -> Floats:
    """Return the volume above `reference` that each prediction should add to what `results` dominate.

    Each column is an independent objective. With one, this is the expected improvement.
    """
    lower, upper = _undominated_boxes(results, reference)
    volumes = np.ones((len(lower), len(means)))
    for mean, std, low, high in zip(means.T, stds.T, lower.T, upper.T, strict=True):
        edges, positions = np.unique(np.append(low, high), return_inverse=True)
        excess = expected_improvement(mean, std, edges[:, None])
        volumes *= np.maximum(excess[positions[: len(low)]] - excess[positions[len(low) :]], 0)
    gain: Floats = volumes.sum(axis=0)
    return gain


@dataclass(frozen=True)
class Observations:
    """What the trials so far have shown: one row each, oldest first, with NaN for what is unknown."""

    features: Floats
    ordered: Mask
    """The features that are positions, not labels."""
    hints: Mask
    """The features that may bear on a result, but not on whether it builds."""
    finished: Mask
    gains: Floats
    """One column for each objective, larger being better. A finished trial that has none did not build."""
    violations: Floats
    """One column for each constraint, which is met at zero or less."""
    seconds: Floats

    @property
    def built(self) -> Mask:
        return ~np.isnan(self.gains[:, 0])

    def ranking(self, rng: np.random.Generator) -> Indices:
        """Return the trials that built: those that miss the fewest constraints, then the least dominated."""
        built = rng.permutation(np.flatnonzero(self.built))
        no_worse = np.ones((len(built), len(built)), dtype=bool)
        for gain in self.gains[built].T:
            no_worse &= gain >= gain[:, None]
        return built[np.lexsort([no_worse.sum(axis=1), (self.violations[built] > 0).sum(axis=1)])]

    def abridged(self, ranking: Indices) -> "Observations":
        """Keep only the best and the latest trials of a long study."""
        priority = np.arange(len(self.finished))
        priority[ranking[:_MOST_LEADING]] += len(priority)
        by_priority = np.argsort(priority)
        finished = self.finished[by_priority]
        kept = np.append(by_priority[finished][-_MOST_FINISHED:], by_priority[~finished][-_MOST_RUNNING:])
        per_trial = ("features", "finished", "gains", "violations", "seconds")
        return replace(self, **{name: getattr(self, name)[np.sort(kept)] for name in per_trial})

    def acquisition_score(self, pool: Floats, rng: np.random.Generator) -> Floats:
        """Return how much each row of `pool` is worth trying next. Only the order has a meaning."""
        if len(self.features) < _OPENING_TRIALS or self.built.sum() < 2:
            return self._opening_score(pool, rng)
        with_running = np.vstack([pool, self.features[~self.finished]])
        building = self._chance_of(self.built, self.finished, with_running, rng)
        chance = marked_down(building)
        for violation in self.violations.T:
            chance *= self._chance_of_meeting(violation, with_running, rng)
        promising = len(pool) + np.flatnonzero(chance[len(pool) :] > 0.5)
        score = chance * self._improvement(with_running, promising, rng)
        per_second: Floats = score[: len(pool)] / self._expected_seconds(pool, rng)
        return per_second

    def _opening_score(self, pool: Floats, rng: np.random.Generator) -> Floats:
        """Spread out, while there is too little to model."""
        if len(self.features) == 0:
            return np.ones(len(pool))
        gaps = np.minimum(np.abs(pool[:, None, ~self.hints] - self.features[:, ~self.hints]), 1)
        distance: Floats = np.sqrt(np.square(gaps).sum(axis=2).min(axis=1))
        if not self.built.any():
            return distance
        # The farthest rows are all corners, which are seldom typical of the space.
        distance = np.minimum(distance, np.median(distance))
        return distance * np.square(self._chance_of(self.built, self.finished, pool, rng))

    def _improvement(self, pool: Floats, promising: Indices, rng: np.random.Generator) -> Floats:
        """Return the expected gain if the `promising` rows, now running, turn out as predicted."""
        built = self.built
        gains = np.column_stack([evened(gain) for gain in self.gains[built].T])
        predictions = [self._predict(built, gain, pool, rng, explored=~built) for gain in gains.T]
        means, stds = np.transpose(predictions, (1, 2, 0))
        feasible = ~(self.violations[built] > 0).any(axis=1)
        if not feasible.any():
            # Meeting the constraints comes first; the uncertainty keeps parallel trials apart.
            return np.asarray(stds.mean(axis=1))
        results = np.vstack([gains[feasible], means[promising]])
        stds = stds * widening(self.gains[built][feasible])
        return expected_hypervolume_gain(means, stds, results, gains.min(axis=0) - _REFERENCE_MARGIN)

    def _chance_of(self, happened: Mask, known: Mask, pool: Floats, rng: np.random.Generator) -> Floats:
        if happened[known].all():
            return np.ones(len(pool))
        used = ~self.hints
        x, signs = self.features[known][:, used], np.where(happened[known], 1.0, -1.0)
        mean, std = fitted_posterior(
            x, signs, pool[:, used], ordered=self.ordered[used], explored=x[:0], rng=rng
        )
        return chance_above(mean, std, 0.0)

    def _chance_of_meeting(self, violation: Floats, pool: Floats, rng: np.random.Generator) -> Floats:
        known = ~np.isnan(violation)
        if not (violation < 0).any() and ((violation == 0).any() or not known.any()):
            # A constraint that reads zero whenever it is met says nothing of the margin.
            return self._chance_of(violation == 0, known, pool, rng)
        return chance_above(*self._predict(known, -_tamed(violation[known]), pool, rng), 0.0)

    def _expected_seconds(self, pool: Floats, rng: np.random.Generator) -> Floats:
        known = ~np.isnan(self.seconds)
        if len(np.unique(self.seconds[known])) < 2:
            return np.ones(len(pool))
        # The floor keeps a cached trial, which cost nothing, from making its neighbours look free.
        seconds = np.maximum(self.seconds[known], 0.01 * np.median(self.seconds[self.seconds > 0]))
        return np.exp(self._predict(known, np.log(seconds), pool, rng)[0])

    def _predict(
        self, known: Mask, y: Floats, pool: Floats, rng: np.random.Generator, *, explored: Mask | None = None
    ) -> tuple[Floats, Floats]:
        seen = self.features[:0] if explored is None else self.features[explored]
        return fitted_posterior(self.features[known], y, pool, ordered=self.ordered, explored=seen, rng=rng)


def widening(gains: Floats) -> float:
    """Return the factor on a fitted model's uncertainty, given the results so far, oldest first."""
    return min(1 + _WIDENING_PER_RESULT * _stalled(gains), _MOST_WIDENING)


def _stalled(gains: Floats) -> int:
    """Return how many results have followed the last one that no earlier result nearly dominates."""
    sizes = np.column_stack([_tamed(gain) for gain in gains.T])
    margin = _LEAST_PROGRESS * (sizes.max(axis=0) - np.median(sizes, axis=0))
    matched = np.tril((sizes + margin >= sizes[:, None]).all(axis=2), k=-1).any(axis=1)
    return int(matched[::-1].argmin())


def evened(gains: Floats) -> Floats:
    """Blend ratios with ranks, so that a few terrible results do not hide the differences among good ones."""
    finite = gains[np.isfinite(gains)]
    if len(finite) and ((finite > 0).all() or (finite < 0).all()):
        sizes = np.sign(finite[0]) * np.log(np.abs(np.clip(gains, finite.min(), finite.max())))
    else:
        sizes = _tamed(gains)
    in_order = np.sort(gains)
    ranks = np.searchsorted(in_order, gains, "left") + np.searchsorted(in_order, gains, "right")
    return _standardized(_standardized(sizes) + _standardized(ndtri(ranks / (2 * len(gains)))))


def _tamed(values: Floats) -> Floats:
    """Shrink outliers and infinities, keeping signs and order."""
    sizes = np.abs(values[np.isfinite(values) & (values != 0)])
    typical = np.quantile(sizes, 0.5, method="lower") if len(sizes) else 1.0
    with np.errstate(over="ignore"):
        return np.asarray(np.arcsinh(np.clip(values / typical, -100, 100)))


def _standardized(values: Floats) -> Floats:
    if np.ptp(values) == 0:
        return np.zeros(len(values))
    return np.asarray((values - values.mean()) / values.std())


def _undominated_boxes(results: Floats, reference: Floats) -> tuple[Floats, Floats]:
    """Return the lower and upper corners of disjoint boxes that fill the space which no result dominates."""
    lower, upper = reference[None], np.full((1, len(reference)), np.inf)
    for result in results[np.argsort(-results.sum(axis=1))]:
        cut = (lower < result).all(axis=1)
        if not cut.any():
            continue
        lowers, uppers = [lower[~cut]], [upper[~cut]]
        low, high = lower[cut], upper[cut]
        for objective, level in enumerate(result):
            beyond = high[:, objective] > level
            lowers.append(low[beyond])
            uppers.append(high[beyond])
            lowers[-1][:, objective] = level
            high[:, objective] = np.minimum(high[:, objective], level)
        lower, upper = np.vstack(lowers), np.vstack(uppers)
        if len(lower) > _MOST_BOXES:  # Their number grows steeply with the number of objectives.
            largest = np.argsort((np.minimum(upper, lower + 1) - lower).prod(axis=1))[-_MOST_BOXES:]
            lower, upper = lower[largest], upper[largest]
    return lower, upper


def _tail_decay(lead: Floats) -> Floats:
    return np.square(_TAIL / np.clip(-lead, _TAIL, 1e30))
