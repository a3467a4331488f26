"""Two ordinary Triton kernels, one of them autotuned. Nothing here knows of compile-once."""

import triton
import triton.language as tl

TILES = [(32, 32, 2), (64, 32, 4), (64, 64, 4), (128, 64, 4)]


@triton.autotune(
    [triton.Config({"ROWS": rows, "COLUMNS": columns}, num_warps=warps) for rows, columns, warps in TILES],
    key=["n", "k"],
)
@triton.jit
def matmul(a, b, out, m, n, k, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, k, 32):
        inner = start + tl.arange(0, 32)
        left = tl.load(a + rows * k + inner[None, :], (rows < m) & (inner[None, :] < k), 0.0)
        right = tl.load(b + inner[:, None] * n + columns, (inner[:, None] < k) & (columns < n), 0.0)
        total += tl.dot(left, right)
    tl.store(out + rows * n + columns, total, (rows < m) & (columns < n))


@triton.jit
def relu(x, out, passed, n, TRAINING: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + at, at < n)
    tl.store(out + at, tl.maximum(value, 0.0), at < n)
    if TRAINING:
        tl.store(passed + at, (value > 0).to(tl.float32), at < n)
