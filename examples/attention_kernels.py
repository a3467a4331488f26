"""Attention in Triton, for short sequences. The backward pass holds a whole head at once, so wide heads do not fit."""

# Triton reads a kernel's annotations as part of its signature.
# ruff: noqa: ANN001, ANN201

import triton
import triton.language as tl


@triton.jit
def forward(q, k, v, out, scale, LENGTH: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr):
    head = tl.program_id(0) * LENGTH * WIDTH
    columns = tl.arange(0, WIDTH)[None, :]
    mine = head + (tl.program_id(1) * ROWS + tl.arange(0, ROWS))[:, None] * WIDTH + columns
    query = tl.load(q + mine)
    highest = tl.full((ROWS,), float("-inf"), tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    result = tl.zeros((ROWS, WIDTH), tl.float32)
    for start in range(0, LENGTH, ROWS):
        theirs = head + (start + tl.arange(0, ROWS))[:, None] * WIDTH + columns
        scores = tl.dot(query, tl.trans(tl.load(k + theirs))) * scale
        higher = tl.maximum(highest, tl.max(scores, 1))
        weights, fading = tl.exp(scores - higher[:, None]), tl.exp(highest - higher)
        total = total * fading + tl.sum(weights, 1)
        result = result * fading[:, None] + tl.dot(weights.to(query.dtype), tl.load(v + theirs))
        highest = higher
    tl.store(out + mine, (result / total[:, None]).to(query.dtype))


@triton.jit
def backward(q, k, v, d_out, d_q, d_k, d_v, scale, LENGTH: tl.constexpr, WIDTH: tl.constexpr):
    at = tl.program_id(0) * LENGTH * WIDTH + tl.arange(0, LENGTH)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    query, key, value, d_result = tl.load(q + at), tl.load(k + at), tl.load(v + at), tl.load(d_out + at)
    scores = tl.dot(query, tl.trans(key)) * scale
    weights = tl.exp(scores - tl.max(scores, 1)[:, None])
    weights = weights / tl.sum(weights, 1)[:, None]
    d_weights = tl.dot(d_result, tl.trans(value))
    d_scores = (weights * (d_weights - tl.sum(weights * d_weights, 1)[:, None]) * scale).to(query.dtype)
    tl.store(d_v + at, tl.dot(tl.trans(weights.to(query.dtype)), d_result).to(query.dtype))
    tl.store(d_q + at, tl.dot(d_scores, key).to(query.dtype))
    tl.store(d_k + at, tl.dot(tl.trans(d_scores), query).to(query.dtype))
