"""Small nets that once gave a wrong result or an internal error."""

import numpy as np
import pytest

import neuropil as nl
from neuropil import layers, ops, optim

pytestmark = pytest.mark.parametrize("device", ["reference", "cpu"])


def neuron(forward, **fields):
    return type("Cell", (nl.Neuron,), {"forward": forward, **fields})()


@pytest.mark.parametrize(
    "masked",
    [lambda t: ops.where(ops.isnan(t), 0, t), lambda t: ops.where(t > 0, t, 0)],
    ids=["isnan", "comparison"],
)
def test_a_sum_that_chooses_its_own_branch_adds_no_nan_where_it_is_not_taken(masked, device):
    net = nl.Net()
    cell = neuron(lambda self, x: masked(ops.sum(self.weight * x)), weight=nl.param(1.0, per="x"))
    cells = net.add_ensemble("cells", cell, 1)
    net.add_connections(net.add_input("x", 2), cells, nl.all_to_all)
    net.add_loss(cells)

    loss, gradients = nl.Model(net, device=device).gradients(np.array([[5, np.nan], [1, 2]]))
    assert loss == 1.5
    assert gradients["cells.weight"].tolist() == [[0.5, 1]]


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x, spare: ops.max(self.weight * ops.sum(self.weight / x)),
        lambda self, x, spare: ops.sum(ops.where(x == 0, self.weight * spare, self.weight * x)),
    ],
    ids=["maximum", "where"],
)
def test_the_steps_after_a_sequences_end_add_no_nan(forward, device):
    net = nl.Net()
    cell = neuron(forward, weight=nl.param(np.array([[1.0, 2.0]]), per="x"))
    cells = net.add_ensemble("cells", cell, 1)
    net.add_connections(net.add_input("x", 2, sequence=True), cells, nl.all_to_all)
    net.add_connections(net.add_input("spare", 2), cells, nl.all_to_all)
    net.add_loss(cells)
    model, spare = nl.Model(net, device=device), np.full((2, 2), np.nan)

    _, even = model.gradients(([np.ones((3, 2)), np.ones((3, 2))], spare))
    _, ragged = model.gradients(([np.ones((3, 2)), np.ones((1, 2))], spare))
    assert ragged["cells.weight"] == pytest.approx(even["cells.weight"])


def test_a_delayed_constant_gets_its_gradient_from_more_steps_than_rows(device):
    net = nl.Net()
    cells = net.add_ensemble("cells", neuron(lambda self, x, before: x * before), 2)
    net.add_connections(net.add_input("x", 2, sequence=True), cells, nl.one_to_one)
    net.add_connections(net.add_input("constant", 2), cells, nl.one_to_one, delay=1)
    net.add_loss(cells)

    model, data = nl.Model(net, device=device), (np.ones((1, 4, 2)), np.ones((1, 2)))
    assert model.gradients(data, ["constant"])[1]["constant"].tolist() == [[0.75, 0.75]]


def test_argmax_over_steps_and_edges_counts_the_neurons_own_edges(device):
    net = nl.Net()
    x = net.add_input("x", 3, sequence=True)
    cells = net.add_ensemble("cells", neuron(lambda self, x: ops.argmax(x)), 3)
    net.add_connections(x, cells, nl.Edges([0, 0, 1, 2], [0, 1, 1, 1]), all_steps=True)

    rising = np.arange(9.0).reshape(1, 3, 3)
    assert nl.Model(net, device=device).predict(rising).tolist() == [[2, 8, 0]]


@pytest.mark.parametrize("is_sequence", [False, True])
def test_an_index_is_checked_where_any_of_all_steps_uses_it(is_sequence, device):
    def forward(self, history, index):
        return ops.sum(ops.where(history > 0, history * self.table[index], 0))

    net = nl.Net()
    x, index = net.add_input("x", 2, sequence=True), net.add_input("i", 2, sequence=is_sequence)
    cells = net.add_ensemble("cells", neuron(forward, table=nl.param(1.0, shape=(4,))), 2)
    net.add_connections(x, cells, nl.one_to_one, all_steps=True)
    net.add_connections(index, cells, nl.one_to_one)
    model = nl.Model(net, device=device)
    data = {"x": -np.ones((3, 5, 2)), "i": np.zeros((3, 5, 2) if is_sequence else (3, 2))}

    data["i"][1, 0] = 7
    assert not model.predict(data).any()
    data["x"][1, 3] = 1
    with pytest.raises(nl.DataError, match="the index 7 in row 1"):
        model.predict(data)


def test_a_tied_statistic_is_the_mean_of_all_that_the_loss_assigns(device):
    net = nl.Net()
    left, right, unused = (
        layers.batch_norm(net.add_input(name, 1), momentum=1.0, params="norm") for name in "abc"
    )
    net.add_loss(layers.add(left, right))
    net.add_loss(unused, phase="test")
    model = nl.Model(net, device=device)

    nl.Trainer(model, optim.SGD()).step({"a": np.array([[1], [3]]), "b": np.array([[10], [30]])})
    assert model.state_dict()["norm.running_mean"].tolist() == [11]
    assert model.state_dict()["norm.running_var"].tolist() == [101]


def test_a_statistic_keeps_the_labels_that_no_neuron_has(device):
    def forward(self, x):
        self.level = 2 * self.level
        return self.gain * x

    net = nl.Net()
    cell = neuron(forward, level=nl.statistic(np.array([1.0, 5.0])), gain=nl.param(1.0))
    cells = net.add_ensemble("cells", cell, 1, share={"level": np.array([1])})
    net.add_connections(net.add_input("x", 1), cells, nl.one_to_one)
    net.add_loss(cells)
    model = nl.Model(net, device=device)

    nl.Trainer(model, optim.SGD()).step(np.ones((2, 1)))
    assert model.state_dict()["cells.level"].tolist() == [1, 10]


def test_a_sum_whose_terms_all_fold_to_one_number(device):
    def forward(self, x):
        return x + ops.sum(ops.where(self.table == 1, 0, ops.maximum(0, 0)))

    net = nl.Net()
    cell = net.add_ensemble("cell", neuron(forward, table=nl.param(1.0, shape=(3,))), ())
    net.add_connections(net.add_input("x", ()), cell, nl.all_to_all)

    assert nl.Model(net, device=device).predict(np.array([1.0, 2.0])).tolist() == [1, 2]
