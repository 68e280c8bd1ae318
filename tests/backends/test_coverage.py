"""The code of the native back ends covers the table in `ir/ops.py`, and nothing else."""

import numpy as np
import pytest

import neuropil as nl
from neuropil import layers, losses
from neuropil.backends.cpu.device import CpuDevice
from neuropil.backends.llvm.operations import BOUND_BY_EMITTER, INSTRUCTIONS, operate
from neuropil.backends.llvm.values import Builder, Value
from neuropil.compiler.loops.functions import Functions
from neuropil.compiler.loops.kernel import kernels_of
from neuropil.compiler.loops.lower import lower
from neuropil.compiler.loops.schedule import schedule
from neuropil.compiler.thresholds import THRESHOLDS
from neuropil.errors import CompilerError
from neuropil.ir.arithmetic import apply
from neuropil.ir.expression import load, walk
from neuropil.ir.loops import END_TASK, FIRST_TASK, verify_loops
from neuropil.ir.ops import OPS, Form, ops_in
from neuropil.ir.request import Request
from neuropil.ir.tensor import Tensor
from neuropil.language.tracing import trace_net

X = load(Tensor("x", ()))
EXPANSIONS = Functions(4).expansions.keys()
LOWERED = {"load", "sum", "max", "argmax", "transform"}
"""These become reads, loops and unrolled sums."""


def test_the_instructions_are_for_exactly_the_operations_of_loops():
    assert INSTRUCTIONS.keys() == ops_in(Form.LOOPS) - BOUND_BY_EMITTER
    assert ops_in(Form.LOOPS) >= BOUND_BY_EMITTER


def test_the_expansions_are_for_exactly_the_other_operations_of_plans():
    assert ops_in(Form.PLAN) - ops_in(Form.LOOPS) - LOWERED == EXPANSIONS


@pytest.mark.parametrize("float_bytes", [4, 8])
@pytest.mark.parametrize("op", EXPANSIONS)
def test_an_expansion_leaves_only_instructions(op, float_bytes):
    arguments = [X, apply("negate", X)][: OPS[op].arity]
    expanded = Functions(float_bytes).expand(apply(op, *arguments))
    assert {node.op for node in walk([expanded]) if node is not X} <= INSTRUCTIONS.keys()


def test_lowering_removes_the_operations_that_have_no_code(monkeypatch):
    monkeypatch.setattr(THRESHOLDS, "winograd_element_cost", 0)
    net = nl.Net()
    image = layers.conv2d(net.add_input("x", (13, 8, 8)), 19, 3, padding=1)
    losses.mse(layers.max_pool2d(image, 2), "target")
    traced = trace_net(net)
    cpu = CpuDevice(traced, np.dtype("float32"), 1)
    plan = cpu.plan(Request("train", gradients=tuple(traced.parameters)), cpu.row_class(64))
    assert {node.op for equation in plan.program.equations for node in equation.nodes} >= LOWERED
    for kernel in kernels_of(plan, cpu.machine):
        verify_loops(lower(kernel, schedule(kernel)), [FIRST_TASK, END_TASK])


def test_an_operation_without_code_is_an_error():
    with pytest.raises(CompilerError, match="no instruction for 'exp'"):
        operate(Builder(4), apply("exp", X), [Value("%x", "float")])
    with pytest.raises(CompilerError, match="no expansion of 'stop_gradient'"):
        Functions(4).expand(apply("stop_gradient", X))
