"""The emulator notices what a GPU would let pass."""

import numpy as np
import pytest

from .emulated_kernels import HostKernel

BARRIER = "call void @llvm.nvvm.barrier.cta.sync.aligned.all(i32 0)"
REVERSING = f"""@shared0 = internal addrspace(3) global [8 x i32] undef
define ptx_kernel void @kernel(ptr %out) #0 {{
%thread = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
%tile = addrspacecast ptr addrspace(3) @shared0 to ptr
%own = getelementptr i32, ptr %tile, i32 %thread
store i32 %thread, ptr %own
{BARRIER}
%mirror = sub i32 7, %thread
%other = getelementptr i32, ptr %tile, i32 %mirror
%value = load i32, ptr %other
%at = getelementptr i32, ptr %out, i32 %thread
store i32 %value, ptr %at
ret void
}}"""
ONLY_THE_FIRST = f"""%first = icmp eq i32 %thread, 0
br i1 %first, label %wait, label %on
wait:
{BARRIER}
br label %on
on:"""


def run(text, room=32):
    out = np.zeros(8, np.int32)
    HostKernel(text).run(1, 8, [out.ctypes.data], [room], falling=0)
    return out.tolist()


def test_a_missing_barrier_gives_a_wrong_result():
    assert run(REVERSING) == [7, 6, 5, 4, 3, 2, 1, 0]
    assert run(REVERSING.replace(BARRIER + "\n", "")) == [-1, -1, -1, -1, 3, 2, 1, 0]


def test_a_barrier_that_not_all_reach_is_reported():
    with pytest.raises(AssertionError, match="different barriers"):
        run(REVERSING.replace(BARRIER, ONLY_THE_FIRST))


def test_an_access_outside_an_allocation_is_reported():
    with pytest.raises(AssertionError, match="outside its allocation"):
        run(REVERSING, room=28)
    with pytest.raises(AssertionError, match="outside its allocation"):
        run(REVERSING.replace("sub i32 7", "sub i32 8"))
