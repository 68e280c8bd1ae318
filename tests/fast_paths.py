"""Tells which of the compiler's fast paths a call to a model takes, without compiling anything."""

from functools import cached_property, partial
from typing import NamedTuple
from unittest import mock

import pytest

from neuropil.backends.cpu.writing import write_kernel
from neuropil.compiler.loops.kernel import kernels_of
from neuropil.compiler.loops.legs import choose_leg
from neuropil.compiler.loops.names import Names
from neuropil.compiler.loops.reduction import Reduction
from neuropil.compiler.loops.schedule import schedule
from neuropil.compiler.plan.costs import Costs
from neuropil.compiler.thresholds import THRESHOLDS
from neuropil.ir.expression import TRUE, loads_in
from neuropil.ir.ops import OPS
from neuropil.ir.program import Scan
from neuropil.ir.tensor import Size

WINOGRAD_USES = "forward", "for an input's gradient", "for the weights' gradient"
WINOGRAD_FORMS = "window of 3", "window of 4", "window of 5", "padded", "unpadded", "partial tile"
LANE_KINDS = "rows", "channels", "positions", "steps"


class _Stop(Exception):
    """Carries a plan out of the call that was about to compile it."""


class Convolution(NamedTuple):
    """One sum that goes by Winograd's method."""

    use: str
    forms: set[str]


class Planned:
    """The plan that `call` would have `model` compile first. `x` is the call's input."""

    def __init__(self, model, call, x):
        device = model._engine.device
        build = device.plan

        def stop(*arguments):
            raise _Stop(build(*arguments))

        with mock.patch.object(device, "plan", stop), pytest.raises(_Stop) as stopped:
            call()
        (self.plan,) = stopped.value.args
        self.net, self.machine = model._engine.net, device.machine
        self.equations = self.plan.program.equations
        self.kernels = list(kernels_of(self.plan, self.machine))
        self.rows, self.steps = len(x), max(map(len, x)) if isinstance(x, list) else 1

    def takes(self, path):
        return PATHS[path](self)

    @cached_property
    def names(self):
        """Of all that is computed, even if it passes only through registers."""
        return {name for equation in self.equations for name in names_in(equation)}

    @cached_property
    def sums(self):
        """The kernels that are sums, each with its schedule."""
        sums = [kernel for kernel in self.kernels if kernel.is_sum]
        return [(kernel, schedule(kernel)) for kernel in sums]

    @cached_property
    def convolutions(self):
        products = [e for e in self.equations if e.reductions and ":winograd" in names_in(e)[0]]
        return [convolution(self.net, e) for e in products if ":pieces" not in e.reads[0].name]


def names_in(equation):
    return equation.fused or [tensor.name for tensor in equation.writes]


def convolution(net, product):
    """From the product of the two transforms. The weights are its result or an operand."""
    result = product.writes[0]
    if not result.has_rows:
        use, weights = WINOGRAD_USES[2], names_in(product)[0].removeprefix("d(")
    else:
        use = WINOGRAD_USES[names_in(product)[0].startswith("d(")]
        weights = next(tensor.name for tensor in product.reads if not tensor.has_rows)
    layer = net.ensembles[weights.split(".")[0]]
    wiring, forms = layer.connections[0].wiring, set()
    for span, side in zip(wiring[-2:], layer.shape[-2:], strict=True):
        forms.add(f"window of {span.length}")
        if side % (7 - span.length):  # a tile and a window together span seven
            forms.add("partial tile")
    forms.add("padded" if any(span.start.low < 0 for span in wiring) else "unpadded")
    return Convolution(use, forms)


def winograd(use, form, planned):
    return any(each.use == use and form in each.forms for each in planned.convolutions)


def named(ending, planned):
    return any(name.endswith(ending) for name in planned.names)


def lane_kind(equation):
    """Channels are the axes along which a sum's neurons all read the same window."""
    lane = equation.lane
    if lane is None or isinstance(lane.extent, Size):
        return lane and ("rows" if lane.extent is Size.ROWS else "steps")
    windows = [read for read in loads_in(equation.reductions) if read.value.has_rows]
    return "positions" if any(lane in window.axes for window in windows) else "channels"


def lanes_along(kind, planned):
    """In a reduction whose results have rows."""
    reductions = [e for e in planned.equations if e.reductions and e.writes[0].has_rows]
    return any(e.lane in e.axes and lane_kind(e) == kind for e in reductions)


def winograd_along(is_rows, planned):
    """A transform and a product, both of examples."""
    parts = [
        e
        for e in planned.equations
        if e.writes and ":winograd" in names_in(e)[0] and e.writes[0].has_rows and e.lane
        if (e.lane.extent is Size.ROWS) == is_rows
    ]
    return any(e.unrolled for e in parts) and any(e.reductions for e in parts)


def has_fringe(kernel, chosen):
    return any(Reduction(kernel, chosen.levels, Names(kernel.machine.lanes), chosen.tile).uneven)


def fringes(in_chunks, planned):
    return any(bool(c.chunk) == in_chunks and has_fringe(k, c) for k, c in planned.sums)


def triangles(planned):
    return any(equation.needed is not TRUE for equation in planned.equations)


def unaligned_runs(planned):
    """Vectors that start at any element, as those of a window that slides along the lanes do."""
    runs = [run for e in planned.equations for run in Costs(planned.plan, e).choice(e.lane).runs]
    layouts = planned.plan.layouts
    return any(not run.is_aligned and layouts[run.tensor].lane == run.dimension for run in runs)


def panels(planned):
    """The vectors of a matrix lie column by column."""
    return any(
        tensor.has_rows and layout.order[-2:-1] == (layout.lane,) and layout.blocks[0] == 1
        for tensor, layout in planned.plan.layouts.items()
    )


def chunks(planned):
    """More than one. A sum that only waits in scratch memory is one chunk of all its rounds."""

    def is_cut(kernel, chosen):
        outermost = chosen.levels[0]
        covered = chosen.chunk.rounds * outermost.scale
        return chosen.chunk.level > 0 or covered < kernel.typical(outermost.axis)

    return any(chosen.chunk and is_cut(kernel, chosen) for kernel, chosen in planned.sums)


def legs(in_scratch, planned):
    return any(
        choose_leg(kernel, chosen.levels) and bool(chosen.chunk) == in_scratch
        for kernel, chosen in planned.sums
    )


def blocks(planned):
    """A sum's task is several tiles, and yet not all of them."""
    return any(
        chosen.tile[axis] < size < axis.extent
        for _, chosen in planned.sums
        for axis, size in chosen.block.items()
        if isinstance(axis.extent, int)
    )


def tiles_of_two_axes(planned):
    """Besides the rows."""

    def count_axes(kernel, tile):
        fixed = [axis for axis in tile if isinstance(axis.extent, int)]
        return sum(
            tile[a] > (kernel.machine.lanes if a is kernel.equation.lane else 1) for a in fixed
        )

    return any(count_axes(kernel, chosen.tile) >= 2 for kernel, chosen in planned.sums)


def sums_along_the_lanes(planned):
    return any(e.reductions and e.lane in e.reduction_axes for e in planned.equations)


def sibling_sums(planned):
    return any([r.op for r in e.reductions].count("sum") > 1 for e in planned.equations)


def unrolled_windows(planned):
    """Of a maximum. It has loops only if a guard bounds them, or if it is long."""
    return any(
        [reduction.op for reduction in equation.reductions][:1] in (["max"], ["argmax"])
        and not equation.reductions[0].arguments[0].axes
        and all(axis.high < THRESHOLDS.unrolled_rounds for axis in equation.reduction_axes)
        for equation in planned.equations
    )


def transposing_kernels(planned):
    return any(planned.plan.transposed_axes(equation) for equation in planned.equations)


def maxima_first(planned):
    """The floor is applied to a maximum, where the net has only a maximum of floored values."""
    stores = [store for equation in planned.equations for store in equation.stores]
    maxima = {store.tensor for store in stores if store.value.op == "max"}

    def is_maximum(node):
        return node.op == "max" or (node.op == "load" and node.value in maxima)

    return any(
        node.arguments[0].op == "constant" and is_maximum(node.arguments[1])
        for equation in planned.equations
        for node in equation.nodes
        if node.op == "maximum"
    )


def rings(planned):
    return any(layout.ring for layout in planned.plan.layouts.values())


def scatters(planned):
    return any(equation.scatters for equation in planned.equations)


def fused_updates(planned):
    return any(e.reductions and any(t.overwrites for t in e.writes) for e in planned.equations)


def hoisted_functions(planned):
    """Such a tensor is named after its ensemble and its operation, as a reduction's is."""
    operations = {name.partition(":")[2] for name in planned.names}
    return not (operations - {"sum", "max", "argmax"}).isdisjoint(OPS)


def short_vectors(planned):
    return any(kernel.machine.lanes < planned.machine.lanes for kernel in planned.kernels)


def streamed_weights(planned):
    return any(kernel.streamed_weights for kernel in planned.kernels)


def quick_mode(planned):
    texts = (write_kernel(kernel)[0] for kernel in planned.kernels)
    return any(text.count("\n") >= THRESHOLDS.long_text_lines for text in texts)


def shared_scans(planned):
    """For each scan that surely repays threads, the cycles that its kernels take for a step.

    How threads share a scan is chosen only when it runs, and no plan shows it. So the two functions
    below name only the clear cases of that choice.
    """
    sizes = planned.plan.program.sizes_for(planned.rows, planned.steps)
    least = max(THRESHOLDS.shared_run_cycles, 2 * THRESHOLDS.part_cycles)
    for stage in planned.plan.program.stages:
        if isinstance(stage, Scan) and planned.machine.threads > 1:
            cycles = {k: k.cycles(sizes) for k in planned.kernels if k.equation in stage.body}
            if sum(cycles.values()) * planned.steps >= least:
                yield cycles


def row_blocks(planned, scan):
    return -(-planned.rows // next(iter(scan)).scan_rows)


def scans_by_rows(planned):
    """Every thread gets as many blocks of rows as the others."""
    threads = planned.machine.threads
    return any(row_blocks(planned, scan) % threads == 0 for scan in shared_scans(planned))


def scans_by_steps(planned):
    """There is one block of rows, and a kernel of several tasks gains from a second thread."""

    def has_tasks(kernel):
        block = schedule(kernel).block
        return any(isinstance(a.extent, int) and size < a.extent for a, size in block.items())

    return any(
        work / 2 - THRESHOLDS.part_cycles > sum(cycles.values()) / 100 and has_tasks(kernel)
        for cycles in shared_scans(planned)
        if row_blocks(planned, cycles) == 1
        for kernel, work in cycles.items()
    )


PATHS = {
    **{
        f"Winograd {use}, {form}": partial(winograd, use, form)
        for use in WINOGRAD_USES
        for form in WINOGRAD_FORMS
    },
    "Winograd with rows in the lanes": partial(winograd_along, True),
    "Winograd under other lanes": partial(winograd_along, False),
    **{f"lanes along {kind}": partial(lanes_along, kind) for kind in LANE_KINDS},
    "a fringe": partial(fringes, False),
    "a fringe in chunks": partial(fringes, True),
    "phases": partial(named, ":phases"),
    "triangles": triangles,
    "unaligned runs": unaligned_runs,
    "panels": panels,
    "streamed weights": streamed_weights,
    "pieces": partial(named, ":pieces"),
    "chunks": chunks,
    "legs in registers": partial(legs, False),
    "legs in scratch memory": partial(legs, True),
    "blocks": blocks,
    "tiles of two axes": tiles_of_two_axes,
    "repacked operands": partial(named, ":repacked"),
    "sums along the lanes": sums_along_the_lanes,
    "unrolled windows": unrolled_windows,
    "transposing kernels": transposing_kernels,
    "gathered weights": partial(named, ":gathered"),
    "maxima first": maxima_first,
    "rings": rings,
    "fewer kept sequences": partial(named, ":kept"),
    "scatters": scatters,
    "fused updates": fused_updates,
    "hoisted functions": hoisted_functions,
    "scans shared by rows": scans_by_rows,
    "scans shared by steps": scans_by_steps,
    "sibling sums": sibling_sums,
    "short vectors": short_vectors,
    "quick mode": quick_mode,
}
"""For each path, whether a `Planned` takes it."""
