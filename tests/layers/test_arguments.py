"""Names, first values and refusals."""

import numpy as np
import pytest
from torch import nn

import neuropil as nl
from neuropil import layers

MODULES = [
    (lambda x: layers.dense(x, 300, name="it"), (40,), nn.Linear(40, 300)),
    (lambda x: layers.conv1d(x, 300, 3, name="it"), (4, 9), nn.Conv1d(4, 300, 3)),
    (
        lambda x: layers.conv2d(x, 300, 3, groups=2, name="it"),
        (4, 5, 5),
        nn.Conv2d(4, 300, 3, groups=2),
    ),
    (
        lambda x: layers.conv_transpose2d(x, 300, 3, groups=2, name="it"),
        (4, 5, 5),
        nn.ConvTranspose2d(4, 300, 3, groups=2),
    ),
    (lambda x: layers.embedding(x, 40, name="it"), (), nn.Embedding(50, 40)),
    (lambda x: layers.batch_norm(x, name="it"), (4, 5, 5), nn.BatchNorm2d(4)),
    (lambda x: layers.layer_norm(x, (-2, -1), name="it"), (4, 5, 6), nn.LayerNorm((5, 6))),
    (lambda x: layers.rnn(x, 300, name="it"), (7,), nn.RNNCell(7, 300)),
    (lambda x: layers.lstm(x, 100, name="it"), (7,), nn.LSTMCell(7, 100)),
    (lambda x: layers.gru(x, 100, name="it"), (7,), nn.GRUCell(7, 100)),
]


@pytest.mark.parametrize(("build", "shape", "module"), MODULES)
def test_parameters_have_torchs_names_shapes_and_spread(build, shape, module):
    net = nl.Net()
    build(net.add_input("x", shape, sequence=True, classes=50))
    ours = nl.Model(net, device="reference").state_dict()
    theirs = {f"it.{k}": v.numpy() for k, v in module.state_dict().items() if v.is_floating_point()}
    assert {k: v.shape for k, v in ours.items()} == {k: v.shape for k, v in theirs.items()}
    for name, expected in theirs.items():
        assert np.abs(ours[name]).mean() == pytest.approx(np.abs(expected).mean(), rel=0.25)


def test_default_names_count_each_kind_and_skip_those_taken():
    net = nl.Net()
    x = layers.dense(net.add_input("x", 3), 3, name="dense2")
    layers.dense(layers.relu(layers.dense(x, 3)), 3)
    assert list(net.ensembles) == ["x", "dense2", "dense1", "relu1", "dense3"]


def test_params_renames_the_parameters_of_a_layer_of_several_ensembles():
    net = nl.Net()
    layers.gru(net.add_input("x", 3, sequence=True), 2, name="cell", params="p")
    names = set(nl.Model(net, device="reference").params)
    assert names == {"p.weight_ih", "p.weight_hh", "p.bias_ih", "p.bias_hh"}


def other(x, shape, **options):
    return x.net.add_input("other", shape, **options)


REFUSALS = [
    (lambda x: layers.dense(np.zeros(3), 3), "takes an ensemble, not ndarray"),
    (lambda x: layers.dense(x, 0), "units of 'dense1' must be a whole number"),
    (lambda x: layers.dense(x, 2.5), "units of 'dense1' must be a whole number"),
    (lambda x: layers.dense(other(x, ()), 2), "at least one axis"),
    (lambda x: layers.relu(x, name="x"), "already has an ensemble named 'x'"),
    (lambda x: layers.conv1d(x, 2, 3), r"\(channels, length\), but 'x' has \(4, 5, 5\)"),
    (lambda x: layers.conv2d(x, 2, 6), "does not fit in 'x'"),
    (lambda x: layers.conv2d(x, 2, (1, 2, 3)), "one for each of 2 axes"),
    (lambda x: layers.conv2d(x, 2, 3, stride=0), "stride of 'conv2d1'"),
    (lambda x: layers.conv2d(x, 2, 3, padding=-1), "padding of 'conv2d1'"),
    (lambda x: layers.conv2d(x, 2, 3, 2, "same"), "needs a stride of 1"),
    (lambda x: layers.conv2d(x, 6, 3, groups=3), "must divide both its 4 channels"),
    (lambda x: layers.conv_transpose2d(x, 2, 1, padding=3), "cuts away the whole"),
    (lambda x: layers.conv_transpose2d(x, 2, 3, output_padding=1), "less than its stride"),
    (lambda x: layers.max_pool2d(x, 2, padding=2), "at most half"),
    (lambda x: layers.sparse(x, 3, ([0], [0])), "needs nl.Edges"),
    (lambda x: layers.embedding(x, 3), "classes="),
    (lambda x: layers.softmax(x, 3), "no axis 3"),
    (lambda x: layers.dropout(x, 1.5), "from 0 to 1"),
    (lambda x: layers.apply(x, x), "a function first"),
    (lambda x: layers.apply(max, x, other(x, 5)), "must have one shape"),
    (lambda x: layers.add(), "at least one ensemble"),
    (lambda x: layers.add(x, other(x, 4)), "do not match"),
    (lambda x: layers.add(x, nl.Net().add_input("y", 5)), "different nets"),
    (lambda x: layers.concat(x), "a list of ensembles"),
    (lambda x: layers.concat([x, other(x, (4, 5, 6))]), "only along axis 0"),
    (lambda x: layers.reshape(x, (7, -1)), r"the shape \(7, -1\)"),
    (lambda x: layers.reshape(x, (-1, -1, 100)), "cannot give"),
    (lambda x: layers.batch_norm(x, momentum=2), "momentum"),
    (lambda x: layers.layer_norm(x, (1, -2)), "named twice"),
    (lambda x: layers.random_crop(x, 6), "cannot cut"),
    (lambda x: layers.lstm(x, 3), r"\(features\)"),
    (lambda x: layers.lstm(other(x, (9, 4)), 3), "sequence=True"),
    (lambda x: layers.dense(x, 3, "relu"), "an activation is a layer of its own"),
    (lambda x: x.net.add_input("other", (None, 4)), "leave out the first extent"),
    (lambda x: layers.lif(x, reset_mechanism="none"), "'subtract' or 'zero'"),
    (lambda x: layers.lif(x, beta=1.5), "beta of 'lif1'"),
    (lambda x: layers.izhikevich(x, dt=0), "must be positive"),
    (lambda x: layers.last_step(x), "'x' is not one"),
    (lambda x: layers.repeat(x, 0), "steps of ensemble 'repeat1'"),
    (lambda x: layers.repeat(other(x, 3, sequence=True), 2), "already a sequence"),
]


@pytest.mark.parametrize(("build", "message"), REFUSALS)
def test_a_bad_argument_is_named_with_the_users_line(build, message):
    net = nl.Net()
    with pytest.raises(nl.NetError, match=message) as caught:
        build(net.add_input("x", (4, 5, 5)))
    assert f"{__file__}:{build.__code__.co_firstlineno}" in str(caught.value)
    assert set(net.ensembles) <= {"x", "other"}


def test_a_count_of_channels_in_the_place_of_eps_is_pointed_out():
    with pytest.warns(UserWarning, match="eps=4: batch_norm takes no count") as caught:
        layers.batch_norm(nl.Net().add_input("x", (4, 5, 5)), 4)
    assert caught[0].filename == __file__
