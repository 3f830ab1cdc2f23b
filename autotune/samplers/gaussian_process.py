"""Gaussian-process regression with a Matern-5/2 kernel."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]
_Floats = NDArray[np.floating[Any]]

# The least variance of a prediction, relative to the prior's.
_JITTER = 1e-8

# Medians of the hyperparameters' log-normal priors. Variances are relative to the joint Matern term's.
_LENGTH_SCALE = 0.55
_MAIN_EFFECT_VARIANCE = 0.2
_SLOPE_VARIANCE = 8.0
_NOISE_VARIANCE = 0.02
# Added to the squared gap between unequal values: neighbouring settings of a compiler can differ abruptly.
_ROUGHNESS = 0.03
# The fitted kernels are computed in single precision, for speed.
_LEAST_NOISE_VARIANCE = 1e-3

_PRIOR_DRAWS = 48
_CHAINS = 4
_STEPS = 4
_MOVES_PER_STEP = 4
_SHARE_REDRAWN = 0.3
_MOST_POINTS_FITTED = 48


class Term(NamedTuple):
    """One input of a regression with given scales. Its values span 0 to 1, or are whole-number labels."""

    values: Floats
    distance: float = 0  # between its ends, or any two labels, in the part that the terms share
    main_effect: float = 0  # the standard deviation of what it does alone
    slope: float = 0  # and that of a straight line through 0.5


def posterior(
    terms: Sequence[Term], y: Floats, *, level: float, amplitude: float, noise: float, explored: int = 0
) -> tuple[Floats, Floats]:
    """Return the mean and standard deviation at the later points, given the values `y` at the first ones.

    The prior has mean zero. `level` is the standard deviation of a constant, and `amplitude` that of the
    part that the terms share. `y` may be empty. The `explored` points after its own have no value, and get
    no prediction, but lower the uncertainty around them.
    """
    x, seen, pool = np.split(np.column_stack([term.values for term in terms]), [len(y), len(y) + explored])
    scales = [(term.distance, term.main_effect / amplitude, term.slope / amplitude) for term in terms]
    distances, main_effects, slopes = np.square(scales, dtype=np.float32).T[:, None]
    least = np.array([[max((noise / amplitude) ** 2, _LEAST_NOISE_VARIANCE)]])
    kernels = _Kernels(distances, main_effects, slopes, least, (level / amplitude) ** 2)
    if len(y) + explored == 0:
        return np.zeros(len(pool)), amplitude * np.sqrt(kernels.variances(pool)[0])
    return _predict(kernels, np.array([amplitude**2]), x, y, pool, seen)


def fitted_posterior(
    x: Floats, y: Floats, pool: Floats, *, ordered: Mask, explored: Floats, rng: np.random.Generator
) -> tuple[Floats, Floats]:
    """Like `posterior`, but averaged over hyperparameters that suit the data, which needs at least one row.

    Columns marked `ordered` span 0 to 1; the others hold whole-number labels. The rows of `explored` have no
    value, but count as seen: they lower the uncertainty around them and leave the mean as it is.
    """
    centre, spread = y.mean(), y.std() or 1.0
    y = (y - centre) / spread
    fitted = rng.permutation(len(x))[:_MOST_POINTS_FITTED]
    draws, variances = _likely_draws(x[fitted], y[fitted], ordered, rng)
    mean, std = _predict(_Kernels.from_draws(draws, ordered), variances, x, y, pool, explored)
    return centre + spread * mean, spread * std


def _predict(
    kernels: "_Kernels", variances: Floats, x: Floats, y: Floats, pool: Floats, explored: Floats
) -> tuple[Floats, Floats]:
    """Return the mean and standard deviation, averaged over the kernels. Each has its overall variance."""
    seen = np.vstack([x, explored])
    factors = np.linalg.cholesky(kernels.of_observations(_Pairs(seen, seen)))
    whiteners = np.linalg.inv(factors)
    cross = whiteners.astype(np.float32) @ kernels.between(_Pairs(seen, pool))
    # The factors are triangular, so their leading blocks are those of `x` alone.
    weights = (whiteners[:, : len(x), : len(x)] @ y).astype(np.float32)
    means = np.einsum("kn,knm->km", weights, cross[:, : len(x)]).astype(float)
    unexplained = np.maximum(kernels.variances(pool) - np.einsum("knm,knm->km", cross, cross), _JITTER)
    variance = (variances[:, None] * unexplained).mean(axis=0) + means.var(axis=0)
    return means.mean(axis=0), np.sqrt(variance)


class _Pairs:
    """What every kernel needs to know of each pair of a row of `a` and a row of `b`, one column at a time."""

    def __init__(self, a: Floats, b: Floats) -> None:
        self.a, self.b = (np.ascontiguousarray(rows.T, dtype=np.float32) - 0.5 for rows in (a, b))
        squared = np.square(self.a[:, :, None] - self.b[:, None, :]).reshape(len(self.a), -1)
        # The cap puts all unequal labels at the same distance.
        self.squared_gaps = np.minimum(squared, 1) + np.float32(_ROUGHNESS) * (squared > 0)

    @cached_property
    def correlations(self) -> _Floats:
        return _matern(self.squared_gaps)


@dataclass(frozen=True)
class _Kernels:
    """A batch of kernels, each a constant, a slope and a main effect for every column, and a joint term.

    The slopes and main effects carry what a few trials say about one knob to the far side of the space.
    """

    inverse_squared_scales: _Floats
    main_effects: _Floats
    slopes: _Floats
    noise: _Floats
    constant: float = 1

    SHARED_PARAMETERS = 4

    @classmethod
    def from_draws(cls, draws: Floats, ordered: Mask) -> "_Kernels":
        """Map standard normal draws, one for each column and then the shared ones, to hyperparameters."""
        columns = len(ordered)
        single = draws.astype(np.float32)
        scale, main_effect, slope, noise = single[:, columns:].T[:, :, None]
        relevance = np.exp(-single[:, :columns] - 0.4 * scale)
        shares = relevance / relevance.sum(axis=1, keepdims=True)
        return cls(
            inverse_squared_scales=np.square(relevance / _LENGTH_SCALE) / columns,
            main_effects=_MAIN_EFFECT_VARIANCE * np.exp(main_effect) * shares,
            slopes=_SLOPE_VARIANCE * np.exp(slope) * shares * ordered,
            noise=_NOISE_VARIANCE * np.exp(1.5 * noise) + _LEAST_NOISE_VARIANCE,
        )

    def between(self, pairs: _Pairs) -> _Floats:
        trends = (pairs.a.T * self.slopes[:, None, :]) @ pairs.b
        joint = _matern(self.inverse_squared_scales @ pairs.squared_gaps)
        curves = joint + self.main_effects @ pairs.correlations if self.main_effects.any() else joint
        covariances: _Floats = self.constant + trends + curves.reshape(trends.shape)
        return covariances

    def of_observations(self, pairs: _Pairs) -> Floats:
        covariances = self.between(pairs).astype(float)
        diagonal = np.arange(covariances.shape[1])
        covariances[:, diagonal, diagonal] += self.noise
        return covariances

    def variances(self, x: Floats) -> Floats:
        variances: Floats = (
            1
            + self.constant
            + self.main_effects.sum(axis=1, keepdims=True)
            + self.slopes @ np.square(x - 0.5).T
        )
        return variances


def _likely_draws(x: Floats, y: Floats, ordered: Mask, rng: np.random.Generator) -> tuple[Floats, Floats]:
    """Return a few hyperparameter draws from about their posterior, and the overall variance under each.

    With so few points, an average over likely draws is safer than the single likeliest one.
    """
    pairs = _Pairs(x, x)
    width = len(ordered) + _Kernels.SHARED_PARAMETERS

    def assess(draws: Floats) -> tuple[Floats, Floats]:
        return _log_likelihoods(_Kernels.from_draws(draws, ordered).of_observations(pairs), y)

    # Taking the largest after adding Gumbel noise picks in proportion to the likelihood.
    draws = rng.normal(size=(_PRIOR_DRAWS, width))
    draws = draws[np.argsort(assess(draws)[0] + rng.gumbel(size=_PRIOR_DRAWS))[-_CHAINS:]]
    shape = (_CHAINS, 1 + _MOVES_PER_STEP, width)
    for _ in range(_STEPS):
        redrawn = rng.random(shape) < _SHARE_REDRAWN
        redrawn[:, 0] = False
        moves = np.where(redrawn, rng.normal(size=shape), draws[:, None])
        likelihoods = assess(moves.reshape(-1, width))[0].reshape(shape[:2])
        draws = moves[np.arange(_CHAINS), (likelihoods + rng.gumbel(size=shape[:2])).argmax(axis=1)]
    return draws, assess(draws)[1]


def _log_likelihoods(covariances: Floats, y: Floats) -> tuple[Floats, Floats]:
    """Return each covariance's log likelihood with its overall variance integrated out, and that variance."""
    count = len(y)
    # Bordering with `y` makes one batched factorization do the triangular solves too, in its last row.
    bordered = np.full((len(covariances), count + 1, count + 1), 1e12)
    bordered[:, :count, :count] = covariances
    bordered[:, count, :count] = bordered[:, :count, count] = y
    factors = np.linalg.cholesky(bordered)
    # Two imaginary points of unit variance keep equal values from implying certainty.
    variances = (np.square(factors[:, count, :count]).sum(axis=1) + 2) / (count + 2)
    half_log_determinants = np.log(np.diagonal(factors, axis1=1, axis2=2)[:, :count]).sum(axis=1)
    return -half_log_determinants - (count + 2) / 2 * np.log(variances), variances


def _matern(squared_distance: _Floats) -> _Floats:
    reach = np.sqrt(5 * squared_distance)
    correlation: _Floats = (1 + reach + reach * reach / 3) * np.exp(-reach)
    return correlation
