"""Needs Triton 3.4."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def at_most_256(x, BLOCK: gl.constexpr):
    gl.static_assert(BLOCK <= 256, "BLOCK is too large")
    at = gl.arange(0, BLOCK, layout=gl.BlockedLayout([1], [32], [4], [0]))
    gl.store(x + at, gl.load(x + at) + 1)
