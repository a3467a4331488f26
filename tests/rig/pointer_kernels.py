"""Kernels that reach memory in many ways."""

import triton
import triton.language as tl


@triton.jit
def raise_flag(flag):
    tl.atomic_xchg(flag, 1, scope="sys")


@triton.jit
def signalling(x, n, TAG: tl.constexpr, BLOCK: tl.constexpr):
    raise_flag(x.to(tl.pointer_type(tl.int32)))


@triton.jit
def fetch(source, at):
    return tl.load(source + at)


@triton.jit
def shifted(pointer):
    return pointer + 1


@triton.jit
def put(value, target):
    tl.store(target, value)


@triton.jit
def many_ways(read, via_helper, block, plain, returned, in_helper, atomic, late, unknown, APPLY: tl.constexpr):
    total = tl.dot(fetch(via_helper, 0), tl.load(tl.make_block_ptr(block, (4,), (1,), (0,), (4,), (0,))))
    target = plain + tl.load(read).to(tl.int32)
    for _ in range(2):
        tl.store(target, total.to(read.dtype.element_ty))
        target = late
    tl.store(shifted(returned), 0)
    put(total, target=in_helper)
    atomic.atomic_add(1)
    APPLY(unknown)


@triton.jit
def copy_over(source, counter, target, BLOCK: tl.constexpr):
    tl.store(target + tl.arange(0, BLOCK), tl.load(source + tl.arange(0, BLOCK)))
