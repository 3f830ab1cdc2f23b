"""What a ranking of the layers holds."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Suspect:
    node: str
    group: list[str]  # all nodes that must change with it, and itself
    error: float  # its share of the error of the task's answers
    cost: float  # the compute that its group adds in 16 bits, as a share of the whole model's
    weights: int


@dataclass(frozen=True)
class Sensitivity:
    layers: list[Suspect] = field(default_factory=list)
    error_left: list[float] = field(
        default_factory=list
    )  # the share that remains with the first 1, 2, ... groups in 16 bits
    total_weights: int = 0

    def least_sensitive(self, share: float) -> list[str]:
        """List the first layers of a ranking for 4 bits that hold this share of all weights."""
        chosen, missing = [], share * self.total_weights
        for layer in self.layers:
            if missing > 0:
                chosen.append(layer.node)
                missing -= layer.weights
        return chosen
