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


@triton.jit
def noise(x, lengths, first, seed, BLOCK: tl.constexpr):
    at = first + tl.arange(0, BLOCK)
    tl.store(x + at, tl.rand(seed + 1, at) * tl.load(lengths))


@triton.jit
def waiting(x, n, TAG: tl.constexpr, BLOCK: tl.constexpr):
    seen = tl.load(x, volatile=True)
    while seen < TAG:
        seen = fetch(x, 0)
    tl.store(x + tl.arange(0, BLOCK), 0.0)


@triton.jit
def persistent(x, n, TAG: tl.constexpr, BLOCK: tl.constexpr):
    first = tl.program_id(0) * BLOCK
    while first < n:
        at = x + first + tl.arange(0, BLOCK)
        tl.store(at, tl.load(at) + TAG)
        first += tl.num_programs(0) * BLOCK


@triton.jit
def displaced(x, distance, BLOCK: tl.constexpr):
    tl.store(x + distance + tl.arange(0, BLOCK), 1.0)


@triton.jit
def scattered(x, distances, BLOCK: tl.constexpr):
    tl.store(x + tl.load(distances) + tl.arange(0, BLOCK), 1.0)


@triton.jit
def through_descriptor(x, BLOCK: tl.constexpr):
    x.store([0, 0], tl.full((BLOCK, BLOCK), 1.0, tl.float32))


@triton.jit
def add_or_copy(source, target, n, step, ADDS: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(source + at, at < n)
    if ADDS:
        value += tl.load(target + at * step, at < n)
    tl.store(target + at * step, value, at < n)
