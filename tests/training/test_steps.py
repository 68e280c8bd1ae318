"""Single updates."""

import numpy as np
import pytest
import torch
from small_nets import (
    assert_close,
    assert_same_bits,
    classifier,
    labelled,
    recurrent,
    regressor,
    sequences,
)
from torch import nn

import neuropil as nl
from neuropil import layers, losses, ops, optim


@pytest.mark.parametrize(
    ("dtype", "tolerance", "kind", "settings"),
    [("float32", 1e-4, "SGD", {"momentum": 0.9}), ("float64", 1e-9, "Adam", {})],
)
@pytest.mark.parametrize("threads", [1, 3])
def test_ten_steps_of_a_convolutional_net(dtype, tolerance, kind, settings, threads):
    net = nl.Net()
    x = layers.conv2d(net.add_input("image", (2, 9, 7)), 5, 3, padding=1, bias=False, name="0")
    x = layers.max_pool2d(layers.relu(layers.batch_norm(x, name="1")), 2)
    losses.cross_entropy(layers.dense(layers.flatten(x), 3, name="5"), "label")
    model = nl.Model(net, dtype=dtype, threads=threads)
    modules = nn.Conv2d(2, 5, 3, padding=1, bias=False), nn.BatchNorm2d(5), nn.ReLU()
    peer = nn.Sequential(*modules, nn.MaxPool2d(2), nn.Flatten(), nn.Linear(60, 3))
    peer.to(getattr(torch, dtype)).load_state_dict(
        {name: torch.tensor(array) for name, array in model.state_dict().items()}, strict=False
    )
    trainer = nl.Trainer(model, getattr(optim, kind)(0.01, **settings), batch_size=65)
    theirs = getattr(torch.optim, kind)(peer.parameters(), 0.01, **settings)
    rng = np.random.default_rng(0)
    for rows in [65, 7, 1, 65, 7] * 2:
        images, labels = rng.standard_normal((rows, 2, 9, 7), dtype), rng.integers(3, size=rows)
        loss = nn.functional.cross_entropy(peer(torch.tensor(images)), torch.tensor(labels))
        theirs.zero_grad()
        loss.backward()
        theirs.step()
        assert trainer.step((images, labels)) == pytest.approx(loss.item(), rel=tolerance)
    for name, array in model.state_dict().items():
        assert_close(array, peer.state_dict()[name], tolerance)


def test_pieces_carry_the_state_and_not_the_gradient():
    model, (x, y) = nl.Model(recurrent(), dtype="float64"), sequences([8, 2, 5])
    w = {name: torch.tensor(a, requires_grad=True) for name, a in model.state_dict().items()}
    peer, states, errors = torch.optim.SGD(w.values(), 0.1), [torch.tensor(0.5)] * 3, []
    for first in range(0, 8, 3):
        piece = []
        for row in range(3):
            v = states[row].double()
            for step in range(first, min(first + 3, len(x[row]))):
                v = 0.8 * v + w["cell.weight"] @ torch.tensor(x[row][step])
                out = w["out.weight"] @ torch.tanh(v) + w["out.bias"]
                piece.append((out - torch.tensor(y[row][step])) ** 2)
            states[row] = v.detach()
        peer.zero_grad()
        torch.cat(piece).mean().backward()
        peer.step()
        errors += piece
    trainer = nl.Trainer(model, optim.SGD(0.1), time_steps=3)
    assert trainer.step((x, y)) == pytest.approx(torch.cat(errors).mean().item(), rel=1e-9)
    assert trainer.iteration == 3
    for name, weight in w.items():
        assert_close(model.params[name].value, weight.detach(), 1e-9)


def test_gradients_and_apply_make_a_step_with_the_same_dropout():
    stepped, applied = (
        nl.Trainer(nl.Model(classifier(0.5), dtype="float64"), optim.Adam(0.01, clip_norm=0.5))
        for _ in range(2)
    )
    for _ in range(4):
        loss, gradients = applied.model.gradients(labelled(8))
        applied.apply(gradients)
        assert loss == pytest.approx(stepped.step(labelled(8)), rel=1e-9)
    assert applied.iteration == 4
    for name, expected in stepped.model.state_dict().items():
        assert_close(applied.model.params[name].value, expected, 1e-9)


@pytest.mark.parametrize(
    ("gradients", "error", "message"),
    [
        ({"line.bais": [1]}, nl.DataError, "did you mean 'line.bias'"),
        ({"line.bias": [1, 2]}, nl.DataError, "gradient of 'line.bias' needs the shape"),
        ({"line.weight": np.ones((1, 5)), "line.bias": [np.inf]}, nl.DivergenceError, "line.bias"),
        ((0.5, {}), nl.DataError, "needs a dict"),
    ],
)
def test_apply_refuses_what_does_not_fit(gradients, error, message):
    trainer = nl.Trainer(nl.Model(regressor()), optim.SGD(0.1))
    before = trainer.model.state_dict()
    with pytest.raises(error, match=message):
        trainer.apply(gradients)
    assert_same_bits(trainer.model.state_dict(), before)


def test_dropout_draws_anew_for_each_step_and_example():
    trainer = nl.Trainer(nl.Model(classifier(dropout=0.5)), optim.SGD(0.0))
    batch = np.ones((8, 5)), np.zeros(8, int)
    assert len({trainer.step(batch) for _ in range(5)}) == 5
    masks = trainer.model.predict(batch, "dropped", phase="train") == 0
    assert len(np.unique(masks, axis=0)) > 4


def test_a_parameter_that_the_loss_does_not_need_is_not_decayed():
    net = regressor()
    layers.dense(net.ensembles["x"], 2, name="aside")
    model = nl.Model(net)
    before = model.params["aside.weight"].value
    nl.Trainer(model, optim.SGD(0.1, l2=1.0)).step(labelled(8))
    np.testing.assert_array_equal(model.params["aside.weight"].value, before)


def test_with_everything_frozen_a_step_only_reports_the_loss():
    trainer, data = nl.Trainer(nl.Model(regressor()), optim.Adam()), labelled(8)
    trainer.model.freeze("*")
    before = trainer.model.state_dict()
    assert trainer.step(data) == pytest.approx(trainer.test(data)["loss"])
    trainer.apply({"line.bias": [1.0]})
    assert_same_bits(trainer.model.state_dict(), before)


def test_l1l2_loss():
    model = nl.Model(regressor())
    model.load_state_dict({"line.weight": [[1, -2, 0, 0, 2]], "line.bias": [-4]})
    model.params["line.bias"].decay_scale = 0.5
    trainer = nl.Trainer(model, optim.SGD(l1=0.1, l2=optim.schedules.linear(0.2, 0, 10)))
    assert trainer.l1l2_loss("line.weight") == pytest.approx((0.5, 0.9))
    assert trainer.l1l2_loss() == pytest.approx((0.7, 1.7))


def test_history_starts_at_its_initial_values():
    trainer = nl.Trainer(nl.Model(regressor()), optim.Adagrad(initial_accumulator_value=2))
    assert_same_bits(trainer.optimizer_state("line.bias"), {"sum": [2.0]})
    with pytest.raises(KeyError, match=r"did you mean 'line\.bias'"):
        trainer.optimizer_state("line.bais")


def test_an_input_that_is_not_finite_is_named_and_nothing_changes():
    trainer = nl.Trainer(nl.Model(classifier(batch_norm=True)), optim.Adam())
    x, y = labelled(20)
    trainer.step((x, y))
    before = trainer.model.state_dict() | trainer.optimizer_state("logits.bias")
    x[13, 2] = np.nan
    for call in (trainer.step, trainer.fit):
        with pytest.raises(nl.DivergenceError, match="input 'x' has nan in row 13"):
            call((x, y))
    assert_same_bits(trainer.model.state_dict() | trainer.optimizer_state("logits.bias"), before)
    assert np.isfinite(trainer.step(labelled(20)))
    assert trainer.iteration == 2


def test_the_first_ensemble_that_is_not_finite_is_named():
    net = nl.Net()
    filled = layers.apply(lambda x: ops.where(ops.isnan(x), 1.0, x), net.add_input("x", 1))
    losses.mse(layers.dense(layers.apply(ops.log, filled, name="logarithm"), 1, name="line"), "y")
    trainer = nl.Trainer(nl.Model(net), optim.SGD())
    with pytest.raises(nl.DivergenceError, match=r"is 'logarithm' \(.*\), with -inf in row 2"):
        trainer.step(([np.nan, 1, 0], [1, 1, 1]))
    trainer.model.params["line.bias"].value = np.inf
    with pytest.raises(nl.DivergenceError, match=r"is 'line'.*parameter 'line.bias'"):
        trainer.step(([1, 1, 1], [1, 1, 1]))


def test_divergence_in_a_later_piece():
    x, y = sequences([8, 2, 5])
    y[2][4] = np.inf
    trainer = nl.Trainer(nl.Model(recurrent(), dtype="float64"), optim.SGD(0.1), time_steps=3)
    with pytest.raises(nl.DivergenceError, match=r"iteration 1.*input 'y' has inf in row 2"):
        trainer.step((x, y))


def test_a_gradient_that_is_not_finite_leaves_the_weights_finite():
    net = nl.Net()
    line = layers.dense(net.add_input("x", 1), 1, bias=False, name="line")
    losses.mse(layers.apply(ops.sqrt, line), "y")
    model = nl.Model(net)
    before = model.state_dict()
    with pytest.raises(nl.DivergenceError, match=r"gradient of 'line\.weight' is not finite"):
        nl.Trainer(model, optim.Adam()).step(([0.0], [1.0]))
    assert_same_bits(model.state_dict(), before)
