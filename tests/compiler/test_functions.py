"""The vector functions against NumPy and SciPy in higher precision."""

import numpy as np
import pytest
from scipy import special

import neuropil as nl
from neuropil import layers, ops

EXACT = {
    "exp": np.exp, "log": np.log, "log1p": np.log1p, "sqrt": np.sqrt, "tanh": np.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)), "softplus": lambda x: np.logaddexp(x, 0),
    "erf": lambda x: special.erf(x.astype(float)), "sin": np.sin, "cos": np.cos, "sign": np.sign,
}  # fmt: skip
SPECIAL = [0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan, 88.5, 89.0, -1e4, 1e4, 709.5, 710.0]


def computed(function, dtype, *arrays):
    net = nl.Net()
    layers.apply(function, *[net.add_input(f"x{n}", ()) for n in range(len(arrays))])
    return nl.Model(net, dtype=dtype).predict(arrays)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", EXACT)
def test_a_function_is_within_a_few_units_of_rounding(name, dtype):
    sizes = np.concatenate([np.geomspace(1e-20, 80, 4000), np.linspace(0, 10, 4000)])
    x = np.concatenate([sizes, -sizes, SPECIAL]).astype(dtype)
    with np.errstate(all="ignore"):
        expected = EXACT[name](x.astype(np.longdouble)).astype(dtype)
    limits = np.finfo(dtype)
    floor = limits.eps if name in ("sin", "cos") else 4 * limits.tiny
    ours = computed(getattr(ops, name), dtype, x)
    np.testing.assert_allclose(
        ours, expected, rtol=(32 if name == "erf" else 4) * limits.eps, atol=floor
    )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_powers(dtype):
    grid = np.meshgrid(
        [0, 1, -1, 0.3, -2.5, 7, np.inf, np.nan], [0, 1, -1, 2, 3, -3, 0.5, 2.7, np.nan]
    )
    base, exponent = (part.ravel().astype(dtype) for part in grid)
    with np.errstate(all="ignore"):
        expected = base**exponent
    ours = computed(lambda a, b: a**b, dtype, base, exponent)
    np.testing.assert_allclose(ours, expected, rtol=16 * np.finfo(dtype).eps)
