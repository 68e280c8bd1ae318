"""Sharing and rounds, on threads."""

import numpy as np
import pytest
from cluster_jobs import (
    COUNT,
    Raises,
    assert_each_example_was_used_once,
    assert_same_weights,
    counter,
    mixed_data,
    mixed_trainer,
)
from small_nets import Recorder, assert_same_bits, classifier, labelled, run_python

import neuropil as nl
from neuropil import optim, parallel

STRATEGIES = [
    parallel.AllReduce(),
    parallel.Sharing(density=0.1),
    parallel.Sharing(1e-3),
    parallel.Averaging(2),
    parallel.Averaging(2, average_optimizer=False, outer_momentum=0.5),
]


def plain(strategy=None, workers=3, optimizer=None):
    cluster = parallel.Threads(workers) if strategy else None
    model, optimizer = nl.Model(classifier()), optimizer or optim.SGD(0.1)
    return nl.Trainer(model, optimizer, batch_size=8, strategy=strategy, cluster=cluster)


@pytest.mark.parametrize("strategy", STRATEGIES, ids=repr)
def test_a_resumed_run_has_the_same_bits(strategy, tmp_path):
    data, path = mixed_data(), tmp_path / "run"
    whole, first = (mixed_trainer(strategy=strategy, cluster=parallel.Threads(3)) for _ in "ab")
    expected = whole.fit(data, epochs=3)
    first.fit(data, epochs=3, max_steps=7)
    first.save(path)
    resumed = nl.Trainer.load(path, cluster=parallel.Threads(3))
    assert repr(resumed.strategy) == repr(strategy)
    assert resumed.fit(data, epochs=2)["loss"] == expected["loss"][1:]
    assert_same_bits(resumed.model.state_dict(), whole.model.state_dict())
    for cluster in (None, parallel.Threads(2)):
        other = nl.Trainer.load(path, cluster=cluster)
        assert np.isfinite(other.fit(data, epochs=2)["loss"]).all()
        assert other.iteration == 15


@pytest.mark.parametrize("strategy", STRATEGIES[1:], ids=repr)
def test_it_learns_and_leaves_frozen_weights_alone(strategy):
    trainer, data = plain(strategy, optimizer=optim.Adam(0.02)), labelled(200)
    trainer.model.freeze("logits.bias")
    before = trainer.model.params["logits.bias"].value
    trainer.fit(data, epochs=8)
    assert trainer.test(data) == pytest.approx(trainer.model.test(data), rel=1e-5)
    assert trainer.test(data)["accuracy"] > 0.8
    np.testing.assert_array_equal(trainer.model.params["logits.bias"].value, before)


def test_a_snapshot_brings_its_strategy_to_a_program_that_names_none(tmp_path):
    plain(parallel.Averaging(7)).save(tmp_path / "run")
    code = """
import neuropil as nl
assert "neuropil.parallel" not in sys.modules
print(nl.Trainer.load(sys.argv[1]).strategy.every, nl.parallel.Threads(2).size)
"""
    assert run_python(code, tmp_path / "run").split() == ["7", "2"]


def test_sharing_sends_what_it_is_told():
    trainer = mixed_trainer(strategy=parallel.Sharing(density=0.1), cluster=parallel.Threads(3))
    trainer.fit(mixed_data(), epochs=4)
    assert 0.05 < trainer.stats.density < 0.2
    assert 0 < trainer.stats.bytes_sent < trainer.stats.dense_bytes / 3


def test_sharing_loses_nothing_even_across_a_change_of_workers(tmp_path):
    trainer = counter(strategy=parallel.Sharing(0.025), cluster=parallel.Threads(3))
    trainer.fit(np.eye(COUNT))
    trainer.save(tmp_path / "run")
    resumed = nl.Trainer.load(tmp_path / "run", cluster=parallel.Threads(2))
    resumed.fit(np.zeros((COUNT, COUNT)), epochs=10)  # no more gradient: the residuals drain
    weights = np.sort(-resumed.model.params["seen.weight"].value.ravel())
    np.testing.assert_allclose(weights, [0.1] * 40 + [1.0], atol=2 * 0.025 + 1e-6)
    assert weights[-1] > 0.9


def test_averaging_each_step_with_plain_sgd_equals_one_process():
    alone, trainer = plain(), plain(parallel.Averaging(every=1))
    expected, history = (each.fit(labelled(), epochs=3) for each in (alone, trainer))
    assert history["loss"] == pytest.approx(expected["loss"], rel=1e-5)
    assert trainer.step(labelled(5)) == pytest.approx(alone.step(labelled(5)), rel=1e-5)
    assert_same_weights(trainer, alone)


def test_outer_momentum_is_nesterovs():
    alone = plain(optimizer=optim.SGD(0.1, 0.5, nesterov=True))
    trainer = plain(parallel.Averaging(every=1, outer_momentum=0.5))
    for each in (alone, trainer):
        each.fit(labelled(), epochs=2)
    assert_same_weights(trainer, alone)


def test_averaging_uses_each_example_once():
    trainer = counter(strategy=parallel.Averaging(1), cluster=parallel.Threads(4))
    trainer.fit(np.eye(COUNT))
    assert_each_example_was_used_once(trainer)


class Logged(parallel.Rounds):
    def __init__(self, every):
        super().__init__(every)
        self.log, self.recorders = [], {}

    def init(self, weights):
        self.log.append(sorted(weights))

    def create(self, trainer, rank):
        trainer.optimizer.lr = 0.1 * rank
        return [self.recorders.setdefault(rank, Recorder())]

    def finalize_round(self, start, results):
        assert_same_bits(results[0][0], start)  # its rate is 0
        self.log.append([examples for _, examples in results])
        return results[1][0]

    def finalize_training(self, weights):
        return {**weights, "logits.bias": np.full(3, 7.0)}


def test_all_hooks_of_a_users_rounds_are_called():
    strategy, recorder = Logged(3), Recorder()
    trainer = plain(strategy, workers=2)
    trainer.fit(labelled(50), callbacks=[recorder])
    assert strategy.log == [sorted(trainer.model.params), [12, 12], [12, 12], [1, 1]]
    assert [len(strategy.recorders[rank].losses) for rank in (0, 1)] == [7, 7]
    assert [event[1] for event in recorder.events] == [3, 3, 3, 6, 6, 6, 7, 7, 7]
    assert trainer.optimizer.lr == 0.1
    np.testing.assert_array_equal(trainer.model.params["logits.bias"].value, 7)


def test_the_default_merge_is_the_mean_that_a_subclass_gets_from_super():
    class Same(parallel.Averaging):
        def finalize_round(self, start, results):
            return super().finalize_round(start, results)

    trainers = [
        plain(kind(3), optimizer=optim.SGD(0.1, 0.9)) for kind in (Same, parallel.Averaging)
    ]
    for trainer in trainers:
        trainer.fit(labelled(), epochs=2)
    assert_same_weights(*trainers)


def test_a_hook_that_returns_no_weights_is_named():
    class Forgetful(parallel.Rounds):
        def finalize_round(self, start, results):
            pass

    with pytest.raises(TypeError, match=r"Forgetful\.finalize_round must return weights"):
        plain(Forgetful(2)).fit(labelled())


def test_a_failed_round_is_trained_again():
    class FailsOnce(parallel.Averaging):
        failed = False

        def create(self, trainer, rank):
            if rank == 2 and not self.failed:
                self.failed = True
                return [Raises(5)]

    whole, trainer = plain(parallel.Averaging(3)), plain(FailsOnce(3))
    with pytest.raises(parallel.WorkerError, match="worker 2 failed with OSError: the disk"):
        trainer.fit(labelled())
    assert trainer.iteration == 3
    assert trainer.fit(labelled()) == whole.fit(labelled())
    assert_same_bits(trainer.model.state_dict(), whole.model.state_dict())


def test_a_worker_can_stop_all_and_checkpoints_follow_rounds(tmp_path):
    class Stop(nl.callbacks.Callback):
        def on_step(self, trainer, loss):
            if trainer.iteration == 4:
                trainer.stop()

    class Stopping(parallel.Averaging):
        def create(self, trainer, rank):
            return [Stop()] * (rank == 1)

    trainer = plain(Stopping(3))
    trainer.fit(labelled(), epochs=5, callbacks=[nl.callbacks.Checkpoint(tmp_path / "run", 4)])
    assert trainer.iteration == nl.Trainer.load(tmp_path / "run").iteration == 6


@pytest.mark.parametrize("strategy", STRATEGIES[1::2], ids=repr)
def test_divergence_keeps_its_kind_and_the_weights(strategy):
    trainer, (x, y) = plain(strategy), labelled(8)
    trainer.step((x, y))
    before = trainer.model.state_dict()
    x[7] = np.inf
    with pytest.raises(nl.DivergenceError, match=r"worker 2 .* row 7"):
        trainer.step((x, y))
    assert_same_bits(trainer.model.state_dict(), before)
    assert trainer.iteration == 1
