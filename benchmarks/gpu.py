"""Times the main workloads' training steps on a GPU beside PyTorch and JAX, in one table."""

import argparse
import sys
from itertools import cycle

import numpy as np

from benchmarks import measure
from benchmarks.report import table
from benchmarks.workloads import MAIN, MOMENTUM, RATE

COLUMNS = {
    "neuropil": "Neuropil, ms",
    "eager": "PyTorch, ms",
    "graphs": "PyTorch with CUDA graphs, ms",
    "jax": "JAX, ms",
}


def net_for(workload):
    import neuropil as nl
    from benchmarks.with_neuropil import add_layers

    net = nl.Net()
    features = net.add_input("features", workload.shape, sequence=workload.steps > 0)
    nl.losses.cross_entropy(add_layers(features, workload.layers), "label")
    return net


def neuropil_step(workload, device):
    import neuropil as nl
    from benchmarks.with_neuropil import trainer_for

    trainer = trainer_for(nl.Model(net_for(workload), device=device), workload)
    batches = cycle(workload.batches())
    return lambda: trainer.step(next(batches))


def torch_parts(workload, device):
    """A step that gives its loss without waiting for it, and batches on the device."""
    import torch

    from benchmarks import with_torch

    torch.backends.cudnn.benchmark = True
    model = with_torch.build(workload).to(device)
    for part in model.modules():
        if isinstance(part, with_torch.Sparse):
            part.sources = part.sources.to(device)
    if workload.optimizer == "adam":
        capturable = device != "cpu"
        optimizer = torch.optim.Adam(model.parameters(), RATE, fused=True, capturable=capturable)
    else:
        optimizer = torch.optim.SGD(model.parameters(), RATE, MOMENTUM, fused=True)

    def step(features, labels):
        optimizer.zero_grad()
        logits = model(features)
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, -2), labels.flatten())
        loss.backward()
        optimizer.step()
        return loss.detach()

    batches = [with_torch.tensors(batch, workload) for batch in workload.batches()]
    return step, cycle([[tensor.to(device) for tensor in batch] for batch in batches])


def eager_step(workload, device):
    step, batches = torch_parts(workload, device)
    return lambda: step(*next(batches)).item()


def graphs_step(workload, device):
    import torch

    step, batches = torch_parts(workload, device)
    inputs = [tensor.clone() for tensor in next(batches)]
    # The optimizer's state and the libraries' buffers must exist before the capture.
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            step(*inputs)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        loss = step(*inputs)

    def replay(kept=step):  # the graph uses the weights that `step` keeps alive
        for fixed, tensor in zip(inputs, next(batches), strict=True):
            fixed.copy_(tensor)
        graph.replay()
        return loss.item()

    return replay


def jax_step(workload, device):
    import jax

    jax.config.update("jax_platforms", device)  # an error, and not the CPU, if there is no GPU
    from benchmarks import with_jax

    return with_jax.prepare(workload, measure.THREADS)


STEPS = {"neuropil": neuropil_step, "eager": eager_step, "graphs": graphs_step, "jax": jax_step}


def milliseconds(framework, names, seconds, device="cuda"):
    times = {}
    for name in names:
        step = STEPS[framework](MAIN[name], device)
        if not np.isfinite(step()):
            raise ArithmeticError(f"the loss of {name} in {framework} is not finite")
        times[name] = 1e3 * measure.typical_seconds(step, seconds)
        print(f"{framework} {name}: {times[name]:.3f} ms", file=sys.stderr, flush=True)
        del step
    return times


def gpu_name():
    import torch

    return torch.cuda.get_device_name()


def results(times, names):
    rows = []
    for name in names:
        ours, *peers = (times[framework][name] for framework in COLUMNS)
        rows.append([name, ours, *peers, min(peers) / ours])
    return table(["workload", *COLUMNS.values(), "fastest peer / Neuropil"], rows)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MAIN), help=" ".join(MAIN))
    parser.add_argument("--seconds", type=float, default=0.5, help="to measure each step for")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in MAIN]:
        parser.error(f"no such workload: {' '.join(unknown)}")
    # A process for each, since a framework keeps the GPU's memory until it ends.
    times = {
        framework: measure.apart("gpu.milliseconds", framework, options.names, options.seconds)
        for framework in COLUMNS
    }
    print(measure.apart("gpu.gpu_name"), results(times, options.names), sep="\n\n")


if __name__ == "__main__":
    main()
