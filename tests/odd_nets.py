"""Seeded random nets made of corner cases: tiny sizes, ties, and neurons of random expressions.

Half of them compute only with halves and quarters, so that ties are common and nothing rounds.
"""

from math import prod

import numpy as np
from random_nets import BINARY, UNARY, pick, random_span

import neuropil as nl
from neuropil import ops

CLASSES = 3
EXACT_UNARY = [
    abs, ops.sign, ops.stop_gradient, lambda x: -x, lambda x: x**2, lambda x: x / 2,
    lambda x: ops.maximum(0, x), lambda x: ops.minimum(x, 0.5), lambda x: ops.clip(x, -1, 1),
    lambda x: ops.surrogate(x > 0, x * x), lambda x: x * (x > 0),
]  # fmt: skip
EXACT_BINARY = [
    lambda a, b: a * b, lambda a, b: a * b, lambda a, b: a + b, lambda a, b: a - b,
    ops.maximum, ops.minimum, ops.surrogate, lambda a, b: ops.where(a > b, a, 0),
]  # fmt: skip
ROUNDING_BINARY = [
    *BINARY, lambda a, b: (1.5 + ops.tanh(a)) ** ops.sin(b),
    lambda a, b: ops.where(a > 0.01, ops.sqrt(a) * b, b),
]  # fmt: skip
COMPARISONS = [lambda a, b: a < b, lambda a, b: a >= b, lambda a, b: a == b, lambda a, b: a != b]
EXACT_REDUCTIONS = [ops.sum, ops.sum, ops.sum, ops.max, ops.max, ops.min]


class Odd(nl.Neuron):
    def __init__(self, random, shape, is_exact, weighted, states, is_sequence, looks_across):
        self.seed, self.shape, self.is_exact = int(random.integers(1 << 30)), shape, is_exact
        self.states, self.is_sequence, self.looks_across = states, is_sequence, looks_across
        self.bias, self.table = nl.param(0.0, bounds=(-3, None)), nl.param(0.0, shape=(3, 2))
        for number in weighted:
            setattr(self, f"weight{number}", nl.param(0.0, per=f"xs[{number}]"))
        for number in range(states):
            setattr(self, f"state{number}", nl.state(0.5 * number))
        if looks_across:
            self.running = nl.statistic(0.5)

    def forward(self, *xs):
        writer = Writer(self, xs)
        terms = [writer.reduced(family, 2) for family in writer.families[: len(xs) or 1]]
        value = terms[0]
        for term in terms[1:]:
            value = pick(writer.random, EXACT_BINARY[:6])(value, term)
        for number in range(self.states):
            mixed = pick(writer.random, [value, writer.scalar(2), value + writer.scalar(1)])
            old = getattr(self, f"state{number}")
            setattr(self, f"state{number}", ops.clip(0.5 * old + mixed, -4, 4))
            new = getattr(self, f"state{number}")
            value = pick(writer.random, [new, value + new, value - old])
        if self.looks_across:
            self.running = 0.5 * self.running + pick(writer.random, [value, ops.batch_mean(value)])
        if writer.random.random() < 0.5:
            value = pick(writer.random, writer.binary)(value, writer.scalar(2))
        return pick(writer.random, [value, ops.clip(value, -4, 4), ops.maximum(0, value)])


class Writer:
    """Makes up one neuron's expressions. A family is a list of windows that combine."""

    def __init__(self, neuron, xs):
        self.random, self.neuron = np.random.default_rng(neuron.seed), neuron
        self.unary = EXACT_UNARY + ([] if neuron.is_exact else UNARY)
        self.binary = EXACT_BINARY + ([] if neuron.is_exact else ROUNDING_BINARY)
        self.reductions = EXACT_REDUCTIONS + ([] if neuron.is_exact else [ops.mean, ops.logsumexp])
        windows = [*xs, neuron.table]
        self.families = [
            [x, getattr(neuron, f"weight{number}", x), *[y for y in windows if y.shape == x.shape]]
            for number, x in enumerate(windows)
        ]
        self.counts = [ops.index(axis) for axis in range(len(neuron.shape))]
        self.counts += [ops.step()] if neuron.is_sequence else []
        self.leaves = [neuron.bias, neuron.bias, *self.counts, *[x for x in xs if not x.shape]]
        self.leaves += [getattr(neuron, f"state{number}") for number in range(neuron.states)] * 2
        self.leaves += [neuron.running] if neuron.looks_across else []

    def condition(self, value):
        compare = pick(self.random, COMPARISONS)
        first = compare(value, pick(self.random, [0, 1, 0.5, self.scalar(0)]))
        other = self.scalar(0) > pick(self.random, [0, 1])
        return pick(self.random, [first, first, first & other, first | ~other, ops.training()])

    def mixed(self, make, depth):
        kind = self.random.random()
        if kind < 0.3:
            return pick(self.random, self.unary)(make(depth - 1))
        operands = [make(depth - 1), pick(self.random, [make, make, self.scalar])(depth - 1)]
        operands = operands[:: pick(self.random, [1, -1])]
        if kind < 0.8:
            return pick(self.random, self.binary)(*operands)
        return ops.where(self.condition(pick(self.random, [make, self.scalar])(0)), *operands)

    def scalar(self, depth):
        kind = self.random.random()
        if depth <= 0 or kind < 0.2:
            return pick(self.random, self.leaves)
        if kind < 0.6:
            return self.reduced(pick(self.random, self.families), depth)
        if kind < 0.75 and self.neuron.looks_across:
            count = ops.batch_count()
            mean = ops.batch_mean(self.scalar(depth - 1))
            return 0.125 * count + mean
        return self.mixed(self.scalar, depth)

    def window(self, family, depth):
        if depth <= 0 or self.random.random() < 0.25:
            return pick(self.random, family)
        return self.mixed(lambda depth: self.window(family, depth), depth)

    def reduced(self, family, depth):
        window = self.window(family, depth)
        if self.random.random() < 0.4:
            window = family[0] * pick(self.random, [family[1], window])
        return self.reduce(window, depth)

    def reduce(self, window, depth):
        """Cuts or indexes some of the window's axes first."""
        axes = [n for n, extent in enumerate(window.shape) if not str(extent).startswith("edges")]
        kind = self.random.random()
        if not axes or kind < 0.6:
            return pick(self.random, self.reductions)(window)
        axis = pick(self.random, axes)
        extent, before = window.shape[axis], (slice(None),) * axis
        if kind < 0.75:
            cuts = [slice(None, None, -1), slice(None, None, 2), slice(-2, None)]
            part = pick(self.random, [0, -1, *(cuts if isinstance(extent, int) else [])])
            return self.reduce(window[(*before, part)], depth)
        if not isinstance(extent, int):
            per_step = ops.size(window[0])
            extent = ops.where(per_step > 0, ops.size(window) / per_step, 1)
        index = self.whole_number(depth)
        if kind < 0.88:
            return self.reduce(window[(*before, ops.minimum(index, extent - 1))], depth)
        return ops.where(index < extent, self.reduce(window[(*before, index)], depth), 0.25)

    def whole_number(self, depth):
        position = ops.argmax(self.window(pick(self.random, self.families), depth - 1))
        bit = self.scalar(0) > 0
        count = pick(self.random, self.counts or [position])
        return pick(self.random, [position, position, bit, bit + count, count, 2 * count + 1])


def odd_shape(random):
    rank = pick(random, [0, 1, 1, 1, 2, 2, 3])
    sizes = [[], [1, 2, 3, 4, 5, 9], [1, 2, 3, 5], [1, 2, 3]][rank]
    return tuple(pick(random, sizes) for _ in range(rank))


def odd_wiring(random, source, sink):
    kind = random.random()
    if source == sink and kind < 0.4:
        return nl.one_to_one, {}
    if kind < 0.15 or not source:
        return nl.all_to_all, {}
    if kind > 0.8:
        fan_in = pick(random, [1, 2])
        sinks = np.repeat(np.arange(prod(sink)), fan_in)
        if kind > 0.85:
            sinks = random.integers(prod(sink), size=pick(random, [0, 1, 2, len(sinks) + 1]))
        return nl.Edges(random.integers(prod(source), size=len(sinks)), sinks), {}
    spans = [random_span(random, extent, sink or (1,)) for extent in source]
    for axis, (extent, own) in enumerate(zip(source, sink, strict=False)):
        if own <= extent and random.random() < 0.3:
            spans[axis] = lambda at, axis=axis: at[axis]
    fill = pick(random, [0.0, 0.0, 0.5, -1.0])
    return lambda *at: tuple(span(at or (0,)) for span in spans), {"fill": fill}


def add_odd_ensemble(random, net, name, is_exact, has_time, feeds_back):
    """`feeds_back` is an ensemble whose last argument is not yet fed, or the wish to be one."""
    earlier = list(net.ensembles.values())
    sources = [earlier[-1], pick(random, earlier), pick(random, earlier)]
    sources = sources[: pick(random, [0, 1, 1, 1, 1, 2, 2, 2, 2, 3])]
    shape = earlier[-1].shape if random.random() < 0.3 else odd_shape(random)
    states = has_time * pick(random, [0, 0, 0, 1, 2])
    options = [{} for _ in sources]
    for source, chosen in zip(sources, options, strict=True):
        kind = random.random()
        if has_time and kind < 0.15:
            chosen["delay"] = pick(random, [1, 2, 5])
        elif source.sequence and kind < 0.45 and not feeds_back:
            chosen["all_steps"] = True
    loops = has_time and random.random() < 0.25
    if loops:
        sources, options = [*sources, None], [*options, {"delay": pick(random, [1, 1, 2])}]
    wirings = [odd_wiring(random, s.shape if s else shape, shape) for s in sources]
    weighted = [n for n, o in enumerate(options) if "all_steps" not in o and random.random() < 0.7]
    is_sequence = bool(states or feeds_back is True) or any(
        "delay" in o or (s.sequence and not o) for s, o in zip(sources, options, strict=True)
    )
    looks_across = not (is_exact or states or loops or feeds_back) and random.random() < 0.3
    share = {}
    for field in ["bias", "table", *["running"] * looks_across, *weighted]:
        mapping = None if isinstance(field, str) else wirings[field][0]
        edges, kind = isinstance(mapping, nl.Edges), random.random()
        field = field if mapping is None else f"weight{field}"
        if kind < 0.2 and (len(mapping.sinks) if edges else shape):
            share[field] = random.integers(3, size=len(mapping.sinks) if edges else shape)
        elif not edges:
            share[field] = tuple(axis for axis in range(len(shape)) if random.random() < 0.5)
    neuron = Odd(random, shape, is_exact, weighted, states, is_sequence, looks_across)
    cells = net.add_ensemble(name, neuron, shape, share=share)
    twins = [cells]
    if sources and not feeds_back and not looks_across and random.random() < 0.15:
        twins.append(net.add_ensemble(f"{name}_twin", neuron, shape, share=share, params=name))
    for source, (mapping, fill), chosen in zip(sources, wirings, options, strict=True):
        for twin in twins:
            is_stacked = twin is not cells and source and source.shape == shape and not chosen
            is_stacked = is_stacked and source.sequence == is_sequence
            read = cells if is_stacked else source or twin
            net.add_connections(read, twin, mapping, **fill, **chosen)
    if isinstance(feeds_back, nl.Ensemble):
        mapping, fill = odd_wiring(random, shape, feeds_back.shape)
        net.add_connections(cells, feeds_back, mapping, delay=pick(random, [1, 2]), **fill)
    return twins[-1]


def odd_net(seed):
    """A net with a loss, a batch for it, and values for its parameters."""
    random, net = np.random.default_rng(seed), nl.Net()
    is_exact, has_time = (bool(draw) for draw in random.random(2) < 0.5)
    if random.random() < 0.3:
        sequence = has_time and bool(random.random() < 0.5)
        net.add_input("label", odd_shape(random)[:1], sequence=sequence, classes=CLASSES)
    if random.random() < 0.3:
        net.add_input("constant", odd_shape(random))
    net.add_input("x", odd_shape(random), sequence=has_time)
    count = int(random.integers(1, 4))
    cycle = int(random.integers(count - 1)) if has_time and count > 1 else None
    cycle, last = cycle if random.random() < 0.3 else None, None
    for number in range(count):
        feeds_back = number == cycle or (last if number - 1 == cycle else False)
        last = add_odd_ensemble(random, net, f"cells{number}", is_exact, has_time, feeds_back)
    net.add_loss(last)
    made = [ensemble for ensemble in net.ensembles.values() if ensemble.params]
    if random.random() < 0.4:
        net.add_loss(pick(random, made), weight=-0.5)

    def draw(*shape):
        values = random.standard_normal(shape)
        return np.round(2 * values) / 2 if is_exact else values

    rows = pick(random, [1, 2, 4, 9, 17, 37])
    lengths = random.integers(1, pick(random, [2, 5, 5, 7]), size=rows)
    if rows <= 4:  # more steps than rows, to show a loop that takes one count for the other
        lengths[0] += rows
    batch = {}
    for name, source in net.ensembles.items():
        if source not in made:
            make = (lambda *shape: random.integers(CLASSES, size=shape)) if source.classes else draw
            is_sequence, shape = source.sequence, source.shape
            batch[name] = [make(n, *shape) for n in lengths] if is_sequence else make(rows, *shape)
    shapes = nl.Model(net, device="reference").state_dict()
    return net, batch, {name: draw(*values.shape) for name, values in shapes.items()}
