"""A network gives the same layers and the same rounding, however its activations are spelled."""

import numpy as np
import pytest

from tests import graphs
from tests.quantization.test_layers import Case


def hard_sigmoid(op, x):
    return op("Div", op("Clip", op("Add", x, 3.0), 0.0, 6.0), 6.0)


def tanh_gelu(op, x):
    inner = op("Mul", op("Add", x, op("Mul", op("Pow", x, 3.0), 0.044715)), 0.7978845)
    return op("Mul", op("Mul", x, 0.5), op("Add", op("Tanh", inner), 1.0))


SPELLINGS = {
    "hard-swish": [
        lambda op, x: op("HardSwish", x),
        lambda op, x: op("Mul", x, op("HardSigmoid", x, alpha=1 / 6)),
        lambda op, x: op("Div", op("Mul", x, op("Clip", op("Add", x, 3.0), 0.0, 6.0)), 6.0),
        lambda op, x: op("Mul", hard_sigmoid(op, x), x),
    ],
    "hard-sigmoid": [lambda op, x: op("HardSigmoid", x, alpha=1 / 6), hard_sigmoid],
    "ReLU6": [
        lambda op, x: op("Clip", x, 0.0, 6.0),
        lambda op, x: op("Min", op("Relu", x), 6.0),
        lambda op, x: op("Min", op("Max", x, 0.0), 6.0),
        lambda op, x: op("Sub", op("Relu", x), op("Relu", op("Sub", x, 6.0))),
    ],
    "SiLU": [
        lambda op, x: op("Mul", x, op("Sigmoid", x)),
        lambda op, x: op("Div", x, op("Add", op("Exp", op("Neg", x)), 1.0)),
    ],
    "GELU": [
        lambda op, x: op("Mul", op("Mul", x, op("Add", op("Erf", op("Div", x, 1.4142135)), 1.0)), 0.5),
        tanh_gelu,
    ],
    "Mish": [
        lambda op, x: op("Mul", x, op("Tanh", op("Softplus", x))),
        lambda op, x: op("Mul", x, op("Tanh", op("Log", op("Add", op("Exp", x), 1.0)))),
    ],
}


def network(activation):
    net = graphs.Net()
    image = net.input("image", [1, 3, 8, 8])
    branches = [activation(net.op, net.conv(image, 3, 4, name=name)) for name in ("left", "right")]
    joined = activation(net.op, net.op("Concat", *branches, axis=1))
    return Case(net.model(net.conv(joined, 8, 4, name="last")))


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_gives_the_same_layers_and_errors(name):
    cases = list(map(network, SPELLINGS[name]))
    noises = [(case.noise(), case.noise(layers_16bit=("{conv*}",))) for case in cases]

    for case in cases:
        assert [layer.type for layer in case.network.layers] == [
            "conv",
            "conv",
            "concat",
            "activation",
            "conv",
        ]
        assert len(case.quantizer().bits) == len(cases[0].quantizer().bits)
    np.testing.assert_allclose(noises, [noises[0]] * len(cases), rtol=0.2)
