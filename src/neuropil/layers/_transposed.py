"""Transposed convolution, as one ordinary convolution for each remainder of the stride.

Along an axis, tap `u` carries input `i` to position `i * stride + u * dilation`. So positions with
the same remainder by the stride, a phase, all use the same evenly spaced taps, and no product with
an inserted zero is computed.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import gcd, prod

from neuropil.language import Ensemble, Neuron, Value, init, ops, param
from neuropil.language.checks import Shape, fault
from neuropil.layers._building import Function, checked_bias, layer_name
from neuropil.layers._sliding import check_image, for_each_axis, group_sizes


class Kernel(Neuron):
    """Makes the weights an ensemble, so that a mapping can choose among them."""

    def __init__(self, bound: float) -> None:
        self.weight = param(init.uniform(-bound, bound))

    def forward(self) -> Value:
        return self.weight


class Biased(Neuron):
    def __init__(self, bound: float, bias: bool) -> None:
        self.bias = param(init.uniform(-bound, bound)) if bias else None

    def forward(self, x: Value) -> Value:
        return x if self.bias is None else x + self.bias


@dataclass(frozen=True)
class _Axis:
    inputs: int
    kernel: int
    stride: int
    padding: int
    dilation: int
    output_padding: int

    @property
    def outputs(self) -> int:
        reached = (self.inputs - 1) * self.stride + (self.kernel - 1) * self.dilation + 1
        return reached - 2 * self.padding + self.output_padding

    @property
    def spacing(self) -> int:
        """Only positions that are a multiple of this are reached at all."""
        return gcd(self.stride, self.dilation)

    @property
    def phases(self) -> int:
        return self.stride // self.spacing

    @property
    def places(self) -> int:
        """The positions of one phase, leaving out those that padding cuts from all phases."""
        return (self.outputs - 1 + self.padding) // self.stride - self.padding // self.stride + 1

    @property
    def taps(self) -> int:
        return -(-self.kernel // self.phases)

    def _last_tap(self, phase: int) -> int:
        inverse = pow(self.dilation // self.spacing, -1, self.phases)
        return phase * inverse % self.phases + (self.taps - 1) * self.phases

    def kernel_window(self, phase: int) -> slice:
        last = self._last_tap(phase)
        return slice(last, last - self.taps * self.phases, -self.phases)

    def input_window(self, phase: int, place: int) -> slice:
        gap = self.dilation // self.spacing
        shift = (phase - self._last_tap(phase) * gap) // self.phases
        first = place + self.padding // self.stride + shift
        return slice(first, first + self.taps * gap, gap)

    def phase_of(self, position: int) -> int:
        """A position that no tap reaches gets a phase that does not exist, and reads the fill."""
        remainder = (position + self.padding) % self.stride
        return remainder // self.spacing + remainder % self.spacing * self.phases

    def place_of(self, position: int) -> int:
        return (position + self.padding) // self.stride - self.padding // self.stride


def conv_transpose2d(
    x: Ensemble,
    filters: int,
    kernel: Shape,
    stride: Shape = 1,
    padding: Shape = 0,
    dilation: Shape = 1,
    groups: int = 1,
    bias: bool = True,
    *,
    output_padding: Shape = 0,
    name: str | None = None,
    params: str | None = None,
) -> Ensemble:
    """The transpose of `conv2d`. `weight` is `(channels, filters / groups, *kernel)`."""
    name = layer_name("conv_transpose2d", name, x)
    check_image(name, x)
    bias = checked_bias(name, bias)
    channels, group_filters = group_sizes(name, x.shape[0], filters, groups)
    kernels = for_each_axis(kernel, 2, f"the window size of {name!r}")
    rows, columns = map(
        _Axis,
        x.shape[1:],
        kernels,
        for_each_axis(stride, 2, f"stride of {name!r}"),
        for_each_axis(padding, 2, f"padding of {name!r}", least=0),
        for_each_axis(dilation, 2, f"dilation of {name!r}"),
        for_each_axis(output_padding, 2, f"output_padding of {name!r}", least=0),
    )
    if any(axis.output_padding >= max(axis.stride, axis.dilation) for axis in (rows, columns)):
        raise fault(f"output_padding of {name!r} must be less than its stride or its dilation")
    if min(rows.outputs, columns.outputs) < 1:
        raise fault(f"padding={padding} of {name!r} cuts away the whole result")

    def group(f: int) -> slice:
        first = f // group_filters * channels
        return slice(first, first + channels)

    def inputs(f: int, p: int, q: int, i: int, j: int) -> object:
        return group(f), rows.input_window(p, i), columns.input_window(q, j)

    def taps(f: int, p: int, q: int, i: int, j: int) -> object:
        return group(f), f % group_filters, rows.kernel_window(p), columns.kernel_window(q)

    def interleaved(f: int, i: int, j: int) -> object:
        return f, rows.phase_of(i), columns.phase_of(j), rows.place_of(i), columns.place_of(j)

    net, params = x.net, name if params is None else params
    bound = (group_filters * prod(kernels)) ** -0.5
    shape = (x.shape[0], group_filters, *kernels)
    weights = net.add_ensemble(f"{name}.kernel", Kernel(bound), shape, params=params)
    shape = (filters, rows.phases, columns.phases, rows.places, columns.places)
    phases = net.add_ensemble(f"{name}.phases", Function(lambda w, x: ops.sum(w * x)), shape)
    net.add_connections(weights, phases, taps, fill=0.0)
    net.add_connections(x, phases, inputs, fill=0.0)
    shape = (filters, rows.outputs, columns.outputs)
    result = net.add_ensemble(name, Biased(bound, bias), shape, share=(1, 2), params=params)
    net.add_connections(phases, result, interleaved, fill=0.0)
    return result
