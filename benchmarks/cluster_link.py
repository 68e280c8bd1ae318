"""Seconds of training until the Fashion-MNIST job reaches 85%, on MPI ranks and a slow link.

python -m benchmarks.cluster_link [Sharing Averaging AllReduce DistributedDataParallel]

It needs root, `unshare`, `ip` and `tc`: the link is the loopback device of a new network namespace.
Testing, every 25 steps, is not timed.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

from benchmarks import cluster_job as job

KINDS = ("Sharing", "Averaging", "AllReduce", "DistributedDataParallel")
STEPS_BETWEEN_TESTS = 25
LINK = "ip link set lo up && tc qdisc add dev lo root tbf rate 100mbit burst 128kb latency 50ms"
OVER_TCP = {
    "MPIR_CVAR_NOLOCAL": "1",
    "MPIR_CVAR_CH4_NETMOD": "ofi",
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": "lo",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
}


def with_neuropil(kind, train, test, folder):
    """Yields the seconds of each stretch of steps, and the accuracy after it."""
    import neuropil as nl
    from neuropil import parallel

    trainer = job.new_trainer(0, getattr(parallel, kind)(), parallel.MPI())
    trainer.fit(train, max_steps=0)  # compiles

    class Watch(nl.callbacks.Callback):
        def on_step(self, trainer, loss):
            self.end = perf_counter()

    while True:
        watch, start = Watch(), perf_counter()
        trainer.fit(train, epochs=2, max_steps=STEPS_BETWEEN_TESTS, callbacks=[watch])
        yield watch.end - start, trainer.test(test)["accuracy"]


def with_torch(kind, train, test, folder):
    import torch
    from torch import distributed, nn

    rank, size = int(os.environ["PMI_RANK"]), int(os.environ["PMI_SIZE"])
    distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=size)
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(784, job.HIDDEN), nn.ReLU(), nn.Linear(job.HIDDEN, 10))
    spread = nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.Adam(net.parameters(), job.RATE)
    images, labels, test_images, test_labels = map(torch.from_numpy, (*train, *test))
    batches = (rows for _ in range(100) for rows in torch.randperm(len(images)).split(job.BATCH))
    while True:
        start = perf_counter()
        for _ in range(STEPS_BETWEEN_TESTS):
            rows = next(batches).chunk(size)[rank]
            optimizer.zero_grad()
            nn.functional.cross_entropy(spread(images[rows]), labels[rows]).backward()
            optimizer.step()
        seconds = perf_counter() - start
        yield seconds, (net(test_images).argmax(1) == test_labels).float().mean().item()


def run_rank(kind, target, most_steps, folder):
    stretches = with_torch if kind == KINDS[-1] else with_neuropil
    total = steps = 0
    for seconds, accuracy in stretches(kind, job.read("train"), job.read("t10k"), folder):
        total, steps = total + seconds, steps + STEPS_BETWEEN_TESTS
        if accuracy >= target or steps >= most_steps:
            break
    if os.environ["PMI_RANK"] == "0":
        each = 1e3 * total / steps
        print(f"{kind}: {accuracy:.2%} after {total:.2f} s, {steps} steps of {each:.2f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=KINDS)
    parser.add_argument("--target", type=float, default=0.85)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--most-steps", type=int, default=5000)
    parser.add_argument("--rank-in", help="used by the ranks that this starts")
    options = parser.parse_args()
    if unknown := set(options.kinds) - set(KINDS):
        parser.error(f"choose from {KINDS}, not {sorted(unknown)}")
    if options.rank_in:
        return run_rank(options.kinds[0], options.target, options.most_steps, options.rank_in)
    mpiexec = [Path(sys.executable).with_name("mpiexec"), "-hosts", "127.0.0.1", "-n"]
    for kind in options.kinds:
        with TemporaryDirectory() as folder:
            rank = [sys.executable, "-m", __spec__.name, kind, f"--target={options.target}"]
            rank += [f"--most-steps={options.most_steps}", "--rank-in", folder]
            isolated = ["unshare", "--net", "sh", "-c", f'{LINK} && exec "$@"', "sh"]
            command = [*isolated, *mpiexec, str(options.ranks), *rank]
            subprocess.run(command, env=os.environ | OVER_TCP, check=True)


if __name__ == "__main__":
    main()
