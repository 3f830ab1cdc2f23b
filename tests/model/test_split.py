import numpy as np
import pytest

from autotune.errors import AutotuneError
from autotune.model.graph import fold
from autotune.model.parts import Part, joined, run_steps, steps_of
from autotune.model.resize import at_size
from autotune.model.runner import Runner
from autotune.model.split import describe, plan_split, propose
from autotune.values import Size
from tests.graphs import Net


def around(middle, channels=8, last=8):
    """Two convolutions with something between them."""
    net = Net()
    first = net.op("Relu", net.conv(net.input("image", [1, 3, 16, 16]), 3, 8, name="first"), name="relu")
    return fold(net.model(net.conv(middle(net, first), channels, last, name="second")))


def rounded(net, x):
    return net.op("Round", x, name="round")


def over_the_batch(net, x):
    return net.op("Transpose", net.op("Concat", x, net.op("Tanh", x), axis=0), perm=[1, 0, 2, 3])


def with_skip(net, x):
    return net.op("Add", net.conv(rounded(net, x), 8, 8), x)


def reshaped_in_slices(net, x):
    x = net.conv(over_the_batch(net, x), 2, 4)
    return net.op("Reshape", x, [8, 16, 8, 8])


def mixed_by_softmax(net, x):
    return net.op("Softmax", net.conv(over_the_batch(net, x), 2, 4), axis=0)


def scaled_by_slice(net, x):
    return net.op("Mul", net.conv(over_the_batch(net, x), 2, 4), net.weights(8, 1, 1, 1))


def masked(net, x):
    return net.op("Where", net.op("Greater", x, 0.5), x, 0.0)


def layout(graph, parts):
    return [step.repeats if step.on_chip else "host" for step in steps_of(graph, parts)]


@pytest.mark.parametrize(
    ("middle", "channels", "expected"),
    [
        (rounded, 8, [1, "host", 1]),
        (masked, 8, [1, "host", 1]),
        (with_skip, 8, [1, "host", 1]),
        (lambda net, x: net.op("Floor", x), 8, [1, "host", 1]),
        (over_the_batch, 2, [1, "host", 8]),
        (reshaped_in_slices, 16, [1, "host", 8]),
        (mixed_by_softmax, 4, [1, "host", 8, "host", 8]),
        (scaled_by_slice, 4, [1, "host", 8, "host", 8]),
    ],
)
def test_the_parts_run_slice_by_slice_equal_the_model(middle, channels, expected):
    graph = around(middle, channels)
    parts = propose(graph)[1]["split"]
    assert layout(graph, parts) == expected

    def chip(step, tensors):
        assert {value.type.tensor_type.shape.dim[0].dim_value for value in step.model().graph.input} == {1}
        return joined(list(map(Runner(step.model()), step.slices(tensors))))

    sample = {"image": np.random.default_rng(0).normal(size=(1, 3, 16, 16)).astype(np.float32)}
    found = dict(sample)
    for step in steps_of(graph, parts):
        found |= chip(step, found) if step.on_chip else step.in_float(found)
    for name, values in Runner(graph.whole())(sample).items():
        np.testing.assert_allclose(found[name], values, atol=1e-4)


def test_a_model_that_one_cut_covers_is_not_split():
    cuts, splits = propose(around(lambda net, x: x))
    assert list(cuts) == ["heads"]
    assert splits == {}


def test_an_upsampling_before_the_host_is_left_to_the_host():
    graph = around(lambda net, x: rounded(net, net.op("Resize", x, "", [1.0, 1.0, 2.0, 2.0])))
    assert plan_split(graph)[0] == Part(["image"], ["relu"])


def test_a_sliver_stays_on_the_host():
    graph = around(rounded, last=512)
    assert layout(graph, plan_split(graph)) == ["host", 1]


def test_a_split_that_leaves_most_work_on_the_host_says_so():
    graph = around(lambda net, x: x)
    assert "will not help" in describe(graph, plan_split(graph, ["second"]))[1]
    assert describe(graph, plan_split(graph, ["first"]))[1] is None


def test_parts_outlive_resizing():
    graph = around(over_the_batch, 2)
    assert layout(at_size(graph, Size(8, 24)), plan_split(graph)) == [1, "host", 8]


def test_parts_that_a_user_got_wrong_are_refused():
    graph = around(mixed_by_softmax, 4)
    first, second, _ = plan_split(graph)
    with pytest.raises(AutotuneError, match="changes the size of the batch"):
        steps_of(graph, [Part(["image"], ["second"])])
    steps = steps_of(graph, [first, Part(second.starts_after, ["second"])])
    tensors = run_steps(steps, {"image": np.ones((1, 3, 16, 16), np.float32)})
    with pytest.raises(AutotuneError, match="mixes the 8 slices"):
        steps[-1].require_separate_slices(tensors)
