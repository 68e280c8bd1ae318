import os
import time

import numpy as np
import psutil
import pytest

import neuropil as nl
from neuropil import layers, losses, optim
from neuropil.backends import limits


def trained(threads, rows):
    net, random = nl.Net(), np.random.default_rng(0)
    x = net.add_input("x", 40, sequence=True)
    hidden = layers.batch_norm(layers.last_step(layers.gru(x, 150)))
    losses.cross_entropy(layers.dense(layers.add(hidden, layers.tanh(hidden)), 300), "label")
    trainer = nl.Trainer(nl.Model(net, threads=threads), optim.Adam(), batch_size=rows)
    for _ in range(3):
        trainer.step((random.normal(size=(rows, 6, 40)), random.integers(300, size=rows)))
    return trainer.model


@pytest.mark.parametrize("rows", [8, 96])
def test_any_count_of_threads_gives_the_same_bits(rows):
    expected = trained(1, rows).state_dict()
    for threads in (2, 8):
        for name, values in trained(threads, rows).state_dict().items():
            assert values.tobytes() == expected[name].tobytes(), name


def test_idle_workers_go_to_sleep():
    trained(3, 96)

    def running():
        others = [t.id for t in psutil.Process().threads() if t.id != os.getpid()]
        return [n for n in others if psutil.Process(n).status() == psutil.STATUS_RUNNING]

    for _ in range(600):
        if not running():
            break
        time.sleep(0.1)
    assert not running()


def test_denormals_are_zero_inside_and_the_callers_mode_is_kept():
    net, tiny = nl.Net(), np.float32(1e-40)
    layers.apply(lambda x: x * 1e30, net.add_input("x", 1))
    assert nl.Model(net).predict(np.full((3, 1), tiny)).max() == 0
    assert tiny * np.float32(0.5) > 0


@pytest.mark.parametrize(
    ("affinity", "quota", "ranks", "expected"),
    [(16, "max 100000", 1, 16), (5, "max 100000", 1, 5), (16, "250000 100000", 1, 3),
     (16, "max 100000", 4, 4), (4, "max 100000", 4, 4), (16, "100000 100000", 4, 1)],
)  # fmt: skip
def test_the_default_count(affinity, quota, ranks, expected, monkeypatch, tmp_path):
    (tmp_path / "cpu.max").write_text(quota)
    monkeypatch.setattr(limits, "_CONTROL_GROUP", tmp_path)
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(affinity)), raising=False)
    monkeypatch.setenv("MPI_LOCALNRANKS", str(ranks))
    assert limits.default_threads() == expected
