"""How a model is quantized, and which of its layers that hurts."""

from dataclasses import dataclass, field

PERCENTILES = (0.01, 99.99)


@dataclass(frozen=True)
class Precision:
    """A layer is named by one of its ONNX nodes. A glob such as `{conv*}` names every layer of a type."""

    layers_16bit: tuple[str, ...] = ()
    layers_4bit: tuple[str, ...] = ()
    share_4bit: float = 0  # the largest layers fill what the named ones leave of it
    layers_clipped: tuple[str, ...] = ()
    outputs_16bit: tuple[str, ...] = ()  # end nodes
    equalize: bool = False
    correct_bias: bool = False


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
