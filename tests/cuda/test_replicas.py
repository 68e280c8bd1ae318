import os

import pytest
from compiler import test_exchange
from small_nets import assert_close, classifier, labelled

import neuropil as nl
from neuropil import optim, parallel
from neuropil.backends import open_device

pytestmark = pytest.mark.usefixtures("gpu")

# A real machine may have only one GPU.
DEVICES = ["cuda:0", "cuda:0" if os.environ.get("NEUROPIL_TEST_GPU") else "cuda:1"]


def weights_after_fit(device, **options):
    model = nl.Model(classifier(dropout=0.2, batch_norm=True), device=device, dtype="float64")
    trainer = nl.Trainer(model, optim.SGD(0.1, momentum=0.9), batch_size=10, **options)
    trainer.fit(labelled(21), epochs=2, progress=False)  # the last batch leaves a replica no rows
    return model.state_dict()


@pytest.mark.parametrize(
    "strategy", [parallel.AllReduce(), parallel.Averaging(every=2)], ids=lambda s: type(s).__name__
)
def test_a_replica_on_each_device(strategy):
    ours = weights_after_fit("cuda", cluster=parallel.Threads(2, DEVICES), strategy=strategy)
    expected = weights_after_fit("reference", cluster=parallel.Threads(2), strategy=strategy)
    for name, value in expected.items():
        assert_close(ours[name], value, 1e-9)


def test_subgroups_send_and_receive(monkeypatch):
    monkeypatch.setattr(test_exchange, "open_device", lambda _, *rest: open_device("cuda", *rest))
    test_exchange.test_replicas_and_subgroups_give_the_gradients_of_one(seed=2)
