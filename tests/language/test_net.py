"""What a net tells about itself, and the values that its parameters start with."""

import numpy as np
import pytest
from oracle import Formula, wired

import neuropil as nl
from neuropil import init, layers, ops
from neuropil.language.initial_values import initial_values
from neuropil.language.tracing import trace_net


class Summing(nl.Neuron):
    def __init__(self, start, **options):
        self.weight = nl.param(start, per="x", **options)

    def forward(self, x):
        return ops.sum(self.weight * x)


def first_weights(start, source=300, sink=200, mapping=nl.all_to_all, share=(), **options):
    net = nl.Net()
    wired(net.add_input("x", source), Summing(start, **options), sink, mapping, share=share)
    return dict(initial_values(net, 0, "float32"))["cell.weight"]


def test_an_ensemble_describes_itself():
    net = nl.Net()
    ids = net.add_input("ids", 3, classes=7)
    with net.subgroup(1):
        cell = layers.batch_norm(ids, name="cell", params="tied")
    after = layers.relu(cell, name="after")
    assert dict(net.ensembles) == {"ids": ids, "cell": cell, "after": after}
    assert (ids.shape, ids.classes, ids.params, ids.connections) == ((3,), 7, [], [])
    assert (cell.net, cell.params) == (net, ["tied.weight", "tied.bias"])
    assert [connection.source for connection in cell.connections] == [ids]
    assert [ensemble.subgroup for ensemble in net.ensembles.values()] == [0, 1, 0]
    assert net.output is after
    net.output = "cell"
    assert net.output is cell


def test_a_later_connection_makes_all_readers_sequences_except_by_all_steps():
    net = nl.Net()
    cell = wired(net.add_input("x", 2), lambda a, b: a + b, 2, nl.one_to_one)
    reader = layers.relu(cell)
    total = wired(reader, ops.sum, 2, nl.one_to_one, name="total", all_steps=True)
    assert not cell.sequence
    net.add_connections(net.add_input("later", 2, sequence=True), cell, nl.one_to_one)
    assert (cell.sequence, reader.sequence, total.sequence) == (True, True, False)
    assert trace_net(net).ensembles["relu1"].sequence


def test_later_changes_to_the_net_or_to_arrays_do_not_reach_it():
    sources, labels, start = np.array([0, 1], np.int32), np.array([1, 0]), np.array([2.0, 3.0])
    net = nl.Net()
    edges = nl.Edges(sources, [0, 0])
    cell = wired(net.add_input("x", 2), Summing(start), 1, edges, share={"weight": labels})
    sources[:], labels[:], start[:] = 0, 0, 0
    model = nl.Model(net, device="reference")
    net.output = layers.apply(lambda x: -x, cell)
    assert model.predict(np.array([[1, 10]])) == 23


def test_a_subclass_overrides_and_removes_fields():
    class Base(nl.Neuron):
        gain, offset = nl.param(1.0), nl.param(5.0)

        def forward(self):
            return self.gain + self.offset

    class Derived(Base):
        gain, offset = nl.param(2.0), 0.5

    net = nl.Net()
    assert net.add_ensemble("cell", Derived(), 1).params == ["cell.gain"]
    assert dict(initial_values(net, 0, "float32")) == {"cell.gain": 2}


@pytest.mark.parametrize(
    ("start", "mean", "std", "is_uniform"),
    [
        (init.he_normal, 0, (2 / 300) ** 0.5, False),
        (init.he_uniform, 0, (2 / 300) ** 0.5, True),
        (init.xavier_normal, 0, (2 / 500) ** 0.5, False),
        (init.xavier_uniform, 0, (2 / 500) ** 0.5, True),
        (init.normal(3, 2), 3, 2, False),
        (init.uniform(1, 4), 2.5, 3 / 12**0.5, True),
    ],
)
def test_initializers(start, mean, std, is_uniform):
    weights = first_weights(start)
    assert (weights.shape, weights.dtype) == ((200, 300), np.float32)
    assert weights.mean() == pytest.approx(mean, abs=0.02 * std)
    assert weights.std() == pytest.approx(std, rel=0.02)
    assert (np.abs(weights - mean).max() < 1.74 * std) == is_uniform


def test_the_fans_of_a_convolution_are_torchs():
    window = lambda f, i: np.s_[:, 2 * i : 2 * i + 5]  # noqa: E731
    weights = first_weights(init.xavier_normal, (40, 21), (90, 9), window, share=(1,))
    assert weights.std() == pytest.approx((2 / (40 * 5 + 90 * 5)) ** 0.5, rel=0.02)


def test_each_edge_is_scaled_by_its_own_neurons_fan_in():
    sinks = np.random.default_rng(0).permutation(np.repeat([0, 2], [5000, 45000]))
    edges = nl.Edges(np.zeros_like(sinks), sinks)
    weights = first_weights(init.he_normal, 1, 3, edges)
    labelled = first_weights(init.he_normal, 1, 3, edges, share={"weight": np.arange(50000)})
    assert weights[sinks == 0].std() == pytest.approx((2 / 5000) ** 0.5, rel=0.04)
    assert weights[sinks == 2].std() == pytest.approx((2 / 45000) ** 0.5, rel=0.04)
    np.testing.assert_allclose(labelled, weights, rtol=1e-5)


@pytest.mark.parametrize(("source", "sink"), [(9, 4), (4, 9), ((2, 3), 6)])
def test_orthogonal(source, sink):
    matrix = first_weights(init.orthogonal, source, sink).reshape(sink, -1)
    np.testing.assert_allclose(np.linalg.svd(matrix, compute_uv=False), 1, rtol=1e-5)


def test_first_values_lie_within_the_bounds():
    weights = first_weights(init.normal(), bounds=(-0.5, 1))
    assert (weights.min(), weights.max()) == (-0.5, 1)


def test_first_values_depend_on_the_seed_and_the_name_alone():
    def weights(names, seed=0, dtype="float32"):
        net = nl.Net()
        x = net.add_input("x", 5)
        for name in names:
            layers.dense(x, 5, name=name)
        return dict(initial_values(net, seed, dtype))

    both, alone = weights("ab"), weights("b", dtype="float64")
    assert np.array_equal(both["b.weight"], alone["b.weight"])
    assert not np.array_equal(both["b.weight"], both["a.weight"])
    assert not np.array_equal(both["b.weight"], weights("b", seed=1)["b.weight"])


def test_a_net_is_traced_without_touching_each_neuron():
    net = nl.Net()
    net.add_ensemble("many", Formula(lambda: ops.index(0)), (2**15, 2**16 - 1))
    assert len(trace_net(net).ensembles["many"].function.nodes) == 1
