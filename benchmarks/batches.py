"""Time and planned memory against the batch, for four kinds of net."""

import sys
from dataclasses import dataclass, replace
from functools import cache, partial
from random import Random

from benchmarks import measure
from benchmarks import workloads as w

LARGEST, ANCHOR = 70, 64
PASSES, RUNS = 25, 3
NETS = {
    "dense": w.Workload(ANCHOR, (784,), w.head(512, 512, 10), "adam"),
    "convolutional": w.Workload(ANCHOR, (3, 24, 24), (*w.stage(16), *w.stage(32), w.Dense(10))),
    "recurrent": w.Workload(ANCHOR, (32,), (w.Lstm(64), w.Dense(10)), "adam", steps=30),
    "edges": w.Workload(
        ANCHOR, (2048,), (*w.rectified(*[w.Sparse(2048, 32)] * 2), w.Dense(10)), "adam"
    ),
}
TASKS = {"train": "training", "predict": "prediction"}


@dataclass(frozen=True)
class Curve:
    """Figures by the batch."""

    ms: dict
    megabytes: dict


def line(figures):
    """The straight line through the figures at batch 1 and at batch 64."""
    slope = (figures[ANCHOR] - figures[1]) / (ANCHOR - 1)
    return {rows: figures[1] + slope * (rows - 1) for rows in figures}


def over_line(figures):
    return {rows: figures[rows] / straight for rows, straight in line(figures).items()}


def started(workload, sizes):
    """For each batch, a compiled step and the planned megabytes of its arena."""
    from benchmarks import with_neuropil
    from neuropil.ir.request import Request

    model = with_neuropil.build(workload, measure.THREADS)
    trainer, engine = with_neuropil.trainer_for(model, workload), model._engine
    engine.device.plan = cache(engine.device.plan)  # or each count of bytes would plan anew
    # `model.memory` plans for training whenever a net has a loss.
    prediction = Request("test", values=(engine.net.output,))
    steps, megabytes = {}, {}
    for rows in sizes:
        batch = workload.examples(rows)
        if workload.task == "train":
            steps[rows] = partial(trainer.step, batch)
            arena = model.memory(rows, workload.steps or None, trainer.optimizer)["arena"]
        else:
            steps[rows] = partial(model.predict, batch[0])
            arena = engine.device.arena_bytes(prediction, rows, workload.steps or 1)
        measure.check_finite("neuropil", steps[rows]())
        megabytes[rows] = arena / 1e6
    return steps, megabytes


def timed(state):
    """The least time of each batch. Each pass has its own order, so no drift looks like a cliff."""
    steps, megabytes = state
    times, shuffler = {rows: [] for rows in steps}, Random(0)
    for _ in range(PASSES):
        for rows in shuffler.sample(list(steps), len(steps)):
            steps[rows]()  # the first call at another size sets it up
            times[rows] += [measure.seconds_for(steps[rows]) for _ in range(RUNS)]
    return Curve({rows: 1e3 * min(seconds) for rows, seconds in times.items()}, megabytes)


def batches(options):
    """Time and planned memory at batches 1 to 70, over the straight line from batch 1 to 64."""
    sizes, curves = sorted({*range(1, LARGEST + 1, options.every), ANCHOR}), {}
    with measure.workers(len(TASKS)) as workers:
        for name in options.nets:
            setups = [("batches.started", replace(NETS[name], task=task), sizes) for task in TASKS]
            measure.set_up(dict(zip(workers, setups, strict=True)))
            for task, worker in zip(TASKS.values(), workers, strict=True):
                curve = curves[name, task] = worker.call("batches.timed")
                ratios = " ".join(f"{rows}:{r:.2f}" for rows, r in over_line(curve.ms).items())
                print(f"{name}, {task}: {ratios}", file=sys.stderr, flush=True)
    if options.plot:
        draw(curves, options.plot)
    for (name, task), curve in curves.items():
        for what, unit, figures in ("time", "ms", curve.ms), ("memory", "MB", curve.megabytes):
            yield from ((f"{name}, {task}: {unit} at {n}", figures[n]) for n in (1, ANCHOR))
            ratios = over_line(figures)
            worst = max(ratios, key=ratios.get)
            yield f"{name}, {task}: worst {what} over the line, at {worst}", ratios[worst]


def draw(curves, path):
    from matplotlib.figure import Figure

    from benchmarks.chart import BLUE, RED, save

    names = list(dict.fromkeys(name for name, _ in curves))
    figure = Figure(figsize=(0.6 + 2.1 * len(names), 5), layout="constrained")
    grid = figure.subplots(3, len(names), sharex=True, squeeze=False)
    for name, (*time_axes, memory_axes) in zip(names, grid.T, strict=True):
        time_axes[0].set_title(name, fontsize=10)
        for task, axes, colour in zip(TASKS.values(), time_axes, (BLUE, RED), strict=True):
            curve = curves[name, task]
            sizes = list(curve.ms)
            axes.plot(sizes, list(line(curve.ms).values()), "--", color="grey", linewidth=0.8)
            axes.plot(sizes, list(curve.ms.values()), color=colour)
            memory_axes.plot(sizes, list(curve.megabytes.values()), color=colour)
        memory_axes.set(xlabel="batch", xticks=[1, 32, ANCHOR])
    for axes, label in zip(
        grid[:, 0], ("training, ms", "prediction, ms", "planned MB"), strict=True
    ):
        axes.set_ylabel(label)
    for axes in grid.flat:
        axes.set_ylim(bottom=0)
        axes.locator_params("y", nbins=3)
        axes.spines[["top", "right"]].set_visible(False)
    save(figure, path)
