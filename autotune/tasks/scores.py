"""Activations, and telling from an output's values whether it has had one."""

from __future__ import annotations

import numpy as np

from autotune.tasks.base import Array

_LEAST_CHANCE = 1e-6


def sigmoid(values: Array) -> Array:
    return np.asarray(0.5 + 0.5 * np.tanh(values / 2))


def softmax(values: Array) -> Array:
    weights = np.exp(values - values.max(axis=-1, keepdims=True))
    return np.asarray(weights / weights.sum(axis=-1, keepdims=True))


def logits_of(values: Array, activation: str) -> Array:
    """Undo a sigmoid, or a softmax up to a constant."""
    chances = values.clip(_LEAST_CHANCE, 1 - _LEAST_CHANCE)
    return np.asarray(np.log(chances / (1 - chances) if activation == "sigmoid" else chances))


def are_chances(values: Array) -> bool:
    return bool(values.size and values.min() >= -1e-4 and values.max() <= 1 + 1e-4)


def are_whole(values: Array) -> bool:
    return bool((values == values.round()).all())


def sums_to_one(values: Array, axis: int) -> bool:
    return (
        values.shape[axis] > 1 and are_chances(values) and bool(np.allclose(values.sum(axis), 1, atol=1e-3))
    )


def are_rare(scores: Array) -> bool:
    """Whether each column is low in most rows, as a detector's scores are, with or without a sigmoid."""
    if not scores.size:
        return False
    typical = np.median(scores[:: 1 + len(scores) // 2000], axis=0).max()
    return bool(typical < (0.2 if are_chances(scores) else -1.4))


def activated(values: Array, activation: str, axis: int = -1) -> Array:
    if activation == "softmax":
        weights = np.exp(values - values.max(axis, keepdims=True))
        return np.asarray(weights / weights.sum(axis, keepdims=True))
    return sigmoid(values) if activation == "sigmoid" else values
