"""Kernels whose candidates differ in what they need of the GPU."""

import torch
import triton
import triton.language as tl


@triton.jit
def centre(x, BLOCK: tl.constexpr):
    """Holds a whole block in registers: BLOCK / 32 in each thread of a single warp."""
    at = tl.arange(0, BLOCK)
    value = tl.load(x + at)
    tl.store(x + at, value - tl.sum(value, 0))


@triton.jit
def count_threads(x):
    tl.store(x, tl.extra.cuda.num_threads())


@triton.jit
def matmul(a, b, c, depth, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, PRECISION: tl.constexpr = "tf32"):
    rows, columns, inner = tl.arange(0, M)[:, None], tl.arange(0, N)[None, :], tl.arange(0, K)
    total = tl.zeros((M, N), tl.float32)
    for first in range(0, depth, K):
        left = tl.load(a + rows * depth + first + inner[None, :])
        total = tl.dot(left, tl.load(b + (first + inner[:, None]) * N + columns), total, input_precision=PRECISION)
    tl.store(c + rows * N + columns, total.to(c.dtype.element_ty))


@triton.jit
def attention(q, k, v, length, M: tl.constexpr, N: tl.constexpr, D: tl.constexpr = 128):
    """The forward pass of flash attention, for one block of queries. The result replaces them."""
    width = tl.arange(0, D)
    queries_at = q + tl.arange(0, M)[:, None] * D + width[None, :]
    queries, total = tl.load(queries_at), tl.zeros((M, D), tl.float32)
    highest, weight = tl.full((M,), -float("inf"), tl.float32), tl.zeros((M,), tl.float32)
    for first in range(0, length, N):
        at = (first + tl.arange(0, N))[:, None] * D + width[None, :]
        scores = tl.dot(queries, tl.trans(tl.load(k + at)))
        higher = tl.maximum(highest, tl.max(scores, 1))
        shares, decay = tl.exp(scores - higher[:, None]), tl.exp(highest - higher)
        total = tl.dot(shares.to(tl.float16), tl.load(v + at), total * decay[:, None])
        highest, weight = higher, weight * decay + tl.sum(shares, 1)
    tl.store(queries_at, (total / weight[:, None]).to(tl.float16))


def tune(kernel, configs, *arguments, **keywords):
    """Gives the index of the winner."""
    tuner = triton.autotune(configs, [])(kernel)
    tuner[(1,)](*arguments, **keywords)
    return next(index for index, config in enumerate(configs) if config is tuner.best_config)


def halves(count):
    return [torch.ones(256, 256, dtype=torch.float16) for _ in range(count)]
