import copy
import pickle

import numpy as np
import pytest
import torch
from small_nets import assert_close, assert_same_bits, classifier, labelled

import neuropil as nl
from neuropil import layers, losses, ops, optim


def in_pytorch(model, x):
    w = {name: torch.tensor(a, requires_grad=True) for name, a in model.state_dict().items()}
    w["x"] = torch.tensor(x, dtype=w["hidden.bias"].dtype, requires_grad=True)
    w["hidden"] = w["x"] @ w["hidden.weight"].T + w["hidden.bias"]
    w["hidden"].retain_grad()
    return w, torch.tanh(w["hidden"]) @ w["logits.weight"].T + w["logits.bias"]


@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float64", 1e-9)])
def test_results_agree_with_pytorch(device, dtype, tolerance):
    model, (x, y) = nl.Model(classifier(), dtype=dtype, device=device), labelled(23)
    w, logits = in_pytorch(model, x)
    expected = torch.nn.functional.cross_entropy(logits, torch.tensor(y))
    expected.backward()
    assert model.predict(x).dtype == dtype
    assert_close(model.predict(x), logits.detach(), tolerance)
    accuracy = np.mean(logits.detach().numpy().argmax(axis=1) == y)
    metrics = {"loss": expected.item(), "accuracy": accuracy}
    assert model.test((x, y)) == pytest.approx(metrics, rel=tolerance)
    for wrt, names in ((None, list(model.params)), (["x", "hidden", "logits.bias"],) * 2):
        loss, gradients = model.gradients((x, y), wrt)
        assert loss == pytest.approx(expected.item(), rel=tolerance)
        assert list(gradients) == names
        for name in names:
            assert_close(gradients[name], w[name].grad, tolerance)


def test_the_gradient_of_an_ensemble_needs_no_label():
    model, (x, _) = nl.Model(classifier(), dtype="float64"), labelled(23)
    w, logits = in_pytorch(model, x)
    logits.sum().backward()
    total, gradients = model.gradients(x, "x", of="logits")
    assert total == pytest.approx(logits.sum().item())
    assert_close(gradients["x"], w["x"].grad, 1e-9)


def test_predict_gives_any_ensembles_and_its_arrays_are_the_callers():
    net, (x, _) = classifier(), labelled()
    model = nl.Model(net)
    both = model.predict(x, ["hidden", net.ensembles["squashed"]])
    kept = both["squashed"].copy()
    model.predict(x + 1, ["hidden", "squashed"])
    np.testing.assert_array_equal(both["squashed"], kept)
    assert_close(both["squashed"], np.tanh(both["hidden"]), 1e-6)
    assert model.predict(x[:0]).shape == (0, 3)


def test_a_call_like_the_last_one_is_still_checked():
    net = nl.Net()
    layers.embedding(net.add_input("ids", (), sequence=True, classes=4), 2, name="table")
    model, ids = nl.Model(net), np.array([[0, 1, 2], [3, 2, 1]])
    [table] = model.state_dict().values()
    for given in (ids, ids[::-1], ids[:, :2], ids[:, 1:]):
        np.testing.assert_array_equal(model.predict(given), table[given])
    for bad in (ids[:, 1:] + 2, ids[:, 1:] - 2):
        with pytest.raises(nl.DataError, match="'ids' has the value"):
            model.predict(bad)


@pytest.mark.parametrize("batch_size", [1, 7, 64])
def test_the_batch_size_changes_no_result(batch_size):
    model, data = nl.Model(classifier(dropout=0.5)), labelled()
    assert model.test(data, batch_size=batch_size) == pytest.approx(model.test(data), rel=1e-6)
    drawn = model.predict(data, phase="train", batch_size=batch_size)
    assert_close(drawn, model.predict(data, phase="train"), 1e-5)


def test_a_ratio_is_of_totals_over_all_batches():
    net = nl.Net()
    x, share = net.add_input("x", 1), net.add_input("share", 1)
    net.add_loss(x, weight=2.0, divide_by=share)
    net.add_loss(x, phase="train")
    net.add_metric("mean", x)
    model, values = nl.Model(net), np.arange(5.0)
    assert model.test((values, [0, 0, 1, 0, 3]), batch_size=2) == {"loss": 5.0, "mean": 2.0}
    assert model.test((values * 0, values * 0))["loss"] == 0.0
    batches = [(values[:1], [2]), {"x": values[1:], "share": [0, 0, 0, 2]}]
    assert model.test(iter(batches)) == model.test(batches) == {"loss": 5.0, "mean": 2.0}


def test_looking_changes_nothing():
    model, data = nl.Model(classifier(dropout=0.5, batch_norm=True)), labelled()
    before, first = model.state_dict(), model.gradients(data)
    model.predict(data, phase="train")
    model.test(data)
    assert_same_bits(model.gradients(data)[1], first[1])
    assert_same_bits(model.state_dict(), before)


def test_the_seed_fixes_the_weights_and_the_model_has_its_own_net():
    net = classifier()
    first, again, other = (nl.Model(net, seed=seed) for seed in (3, 3, 4))
    net.output = layers.dense(net.output, 9)
    assert_same_bits(first.state_dict(), again.state_dict())
    assert (first.params["hidden.weight"].value != other.params["hidden.weight"].value).all()
    assert first.predict(labelled()[0]).shape == (50, 3)


def test_a_value_is_a_copy_and_can_be_assigned():
    model = nl.Model(classifier())
    model.params["logits.weight"].value = 0
    model.params["logits.bias"].value = [1, 2, 3]
    model.params["logits.bias"].value += 1
    model.params["logits.bias"].value[0] = 99
    assert model.predict(labelled(1)[0]).tolist() == [[2, 3, 4]]
    with pytest.raises(nl.DataError, match=r"'logits.bias' needs the shape \(3,\)"):
        model.params["logits.bias"].value = [1, 2]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_has_weights_of_its_own(duplicate):
    model, (x, _) = nl.Model(classifier(), seed=2), labelled()
    other, expected = duplicate(model), model.predict(x)
    model.params["logits.bias"].value = 9
    np.testing.assert_array_equal(other.predict(x), expected)


def test_a_state_dict_loads_whole_or_not_at_all():
    model, source = (nl.Model(classifier(batch_norm=True), seed=seed) for seed in (0, 1))
    before, arrays = model.state_dict(), source.state_dict()
    assert arrays.keys() - model.params.keys() == {"norm.running_mean", "norm.running_var"}
    for bad, message in [
        (arrays | {"logits.bias": np.zeros(4)}, "'logits.bias' needs the shape"),
        (arrays | {"extra": np.zeros(4)}, "'extra'"),
        ({"hidden.weight": arrays["hidden.weight"]}, "lacks.*hidden.bias"),
    ]:
        with pytest.raises(nl.DataError, match=message):
            model.load_state_dict(bad)
        assert_same_bits(model.state_dict(), before)
    model.load_state_dict({"logits.bias": arrays["logits.bias"], "extra": 1}, strict=False)
    assert_same_bits(model.state_dict(), before | {"logits.bias": arrays["logits.bias"]})
    tensors = {name: torch.tensor(array) for name, array in arrays.items()}
    model.load_state_dict(tensors | {"norm.num_batches_tracked": torch.tensor(4)})
    assert_same_bits(model.state_dict(), arrays)


@pytest.mark.parametrize("patterns", [["hidden.*", "norm.*"], ["hidden.*", "norm.[wb]*"]])
def test_what_is_frozen_stays_with_its_statistics(patterns):
    model, data = nl.Model(classifier(batch_norm=True)), labelled()
    trainer = nl.Trainer(model, optim.SGD(0.1, l2=0.1))

    def changed_by_a_step():
        before = model.state_dict()
        trainer.step(data)
        return {name for name, now in model.state_dict().items() if (now != before[name]).any()}

    model.freeze(*patterns)
    assert (
        changed_by_a_step() == model.gradients(data)[1].keys() == {"logits.weight", "logits.bias"}
    )
    model.unfreeze("*")
    assert changed_by_a_step() == model.state_dict().keys()


def test_a_computed_index_out_of_range_names_row_and_value():
    class Pick(nl.Neuron):
        table = nl.param(1.0, shape=(4,))

        def forward(self, position):
            return ops.where(position < 50, self.table[position], 0.0)

    net = nl.Net()
    position = net.add_input("position", 1)
    picked = net.add_ensemble("picked", Pick(), 1)
    net.add_connections(position, picked, nl.one_to_one)
    net.add_loss(picked)
    model, positions = nl.Model(net), np.arange(30) % 4
    positions[3], positions[21] = 60, 17
    trainer = nl.Trainer(model, optim.SGD(0.1))
    for call in (lambda data: model.predict(data, batch_size=8), model.test, trainer.fit):
        with pytest.raises(nl.DataError, match=r"'picked' \(.*test_model.py:\d+\).* 17 in row 21"):
            call(positions)
    assert trainer.iteration == 0
    assert (model.params["picked.table"].value == 1).all()


def test_reports():
    model = nl.Model(classifier())
    model.freeze("hidden.bias")
    rows = [line.split() for line in model.summary().splitlines()]
    assert [row[-2:] for row in rows if row[0] == "hidden"] == [["(7,)", "42"]]
    assert model.summary().endswith("66 parameters, 59 trainable")
    planned = model.memory(optimizer=optim.Adam())
    assert (planned["parameters"], planned["optimizer"]) == (66 * 4, 59 * 8)
    assert model.memory()["optimizer"] == 0
    assert 0 < planned["arena"] < model.memory(4096, optimizer=optim.Adam())["arena"]
    assert "logits" in model.explain()
    assert f"arena {planned['arena']:,} bytes" in model.explain(optimizer=optim.Adam())


def test_a_net_too_large_for_memory_is_refused_with_its_size():
    net = nl.Net()
    losses.mse(layers.dense(net.add_input("x", 40_000), 40_000, bias=False), "y")
    for _ in range(2000):
        layers.dense(net.ensembles["x"], 40_000, bias=False)
    with pytest.raises(MemoryError, match=f"{2001 * 40_000**2 * 4:,} bytes"):
        nl.Model(net)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m: m.predict(labelled(), "hiden"), ValueError, "did you mean 'hidden'"),
        (lambda m: m.predict(labelled(), phase="eval"), ValueError, "'train' or 'test'"),
        (lambda m: m.predict(labelled(), batch_size=0), ValueError, "batch_size"),
        (lambda m: m.predict(iter([labelled()])), nl.DataError, "not an iterable of batches"),
        (lambda m: m.gradients(*labelled()), ValueError, r"not ndarray.*as in \(x, y\)"),
        (lambda m: m.gradients(labelled(), "label"), ValueError, "no gradient"),
        (lambda m: m.freeze("hidden"), ValueError, "no parameter matches the pattern 'hidden'"),
        (lambda m: setattr(m.params["hidden.bias"], "lr_scale", -1), ValueError, "lr_scale"),
        (lambda m: nl.Model(classifier(), dtype="int8"), ValueError, "dtype"),
        (lambda m: nl.Model(classifier(), device="tpu"), ValueError, "device"),
        (lambda m: nl.Model(classifier(), threads=0), ValueError, "threads"),
    ],
)
def test_a_bad_argument_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call(nl.Model(classifier()))


def test_a_net_without_a_loss_cannot_be_trained_or_tested():
    net = nl.Net()
    layers.dense(net.add_input("x", 5), 2)
    model = nl.Model(net)
    for call in (model.test, model.gradients, nl.Trainer(model, optim.SGD()).step):
        with pytest.raises(nl.NetError, match="no loss"):
            call(labelled()[0])
