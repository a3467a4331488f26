"""Two tuned kernels whose winners have large tiles and are slow to compile, so that dropping must spare them."""

import itertools

import torch
import triton
import triton.language as tl

_PRODUCTS = [
    triton.Config({"BM": m, "BN": n, "BK": 64}, num_warps=warps, num_stages=stages)
    for m, n, warps, stages in itertools.product((64, 128, 256), (64, 128, 256), (4, 8), (3, 4))
]
_ATTENTIONS = [
    triton.Config({"BM": m, "BN": n}, num_warps=warps, num_stages=stages)
    for m, n, warps, stages in itertools.product((64, 128, 256), (64, 128), (4, 8), (2, 3))
]


@triton.autotune(_PRODUCTS, key=["size"])
@triton.jit
def _product(a, b, out, size, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    rows = (tl.program_id(0) * BM + tl.arange(0, BM))[:, None]
    columns = (tl.program_id(1) * BN + tl.arange(0, BN))[None, :]
    total = tl.zeros((BM, BN), tl.float32)
    for first in range(0, size, BK):
        inner = first + tl.arange(0, BK)
        total = tl.dot(tl.load(a + rows * size + inner[None, :]), tl.load(b + inner[:, None] * size + columns), total)
    tl.store(out + rows * size + columns, total.to(tl.bfloat16))


@triton.autotune(_ATTENTIONS, key=["length"])
@triton.jit
def _attention(q, k, v, out, length, D: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    head = tl.program_id(1) * length * D + tl.arange(0, D)[None, :]
    own = head + (tl.program_id(0) * BM + tl.arange(0, BM))[:, None] * D
    queries, total = tl.load(q + own), tl.zeros((BM, D), tl.float32)
    highest, weight = tl.full((BM,), -float("inf"), tl.float32), tl.zeros((BM,), tl.float32)
    for first in range(0, length, BN):
        at = head + (first + tl.arange(0, BN))[:, None] * D
        scores = tl.dot(queries, tl.trans(tl.load(k + at))) * D**-0.5
        higher = tl.maximum(highest, tl.max(scores, 1))
        shares, decay = tl.exp(scores - higher[:, None]), tl.exp(highest - higher)
        total = tl.dot(shares.to(tl.bfloat16), tl.load(v + at), total * decay[:, None])
        highest, weight = higher, weight * decay + tl.sum(shares, 1)
    tl.store(out + own, (total / weight[:, None]).to(tl.bfloat16))


def product(matrices: torch.Tensor) -> torch.Tensor:
    """Of two square matrices whose size is a multiple of 256."""
    out, size = torch.empty_like(matrices[0]), matrices.shape[-1]
    _product[lambda meta: (size // meta["BM"], size // meta["BN"])](*matrices, out, size)
    return out


def attention(qkv: torch.Tensor) -> torch.Tensor:
    """The forward pass. Each of the three is heads x length x width, with a length that is a multiple of 256."""
    out, (heads, length, width) = torch.empty_like(qkv[0]), qkv.shape[1:]
    _attention[lambda meta: (length // meta["BM"], heads)](*qkv, out, length, width)
    return out
