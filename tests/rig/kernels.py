"""Small kernels. Each value of TAG is a distinct kernel."""

import torch
import triton
import triton.language as tl

BLOCKS = (32, 64, 128, 256, 512, 1024)


@triton.jit
def scale(x, n, TAG: tl.constexpr, BLOCK: tl.constexpr):
    tl.static_assert(TAG >= 0, "TAG must not be negative")
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, tl.load(x + at, at < n) * (TAG + 2), at < n)


@triton.jit
def normalise(x, TAG: tl.constexpr):
    """Its reductions are helper functions, and with several functions MLIR starts a thread pool."""
    at = tl.arange(0, 64)
    value = tl.load(x + at) + TAG
    tl.store(x + at, (value - tl.min(value, 0)) / tl.sum(value, 0))


@triton.jit
def square(x, TAG: tl.constexpr, BLOCK: tl.constexpr):
    """Needs shared memory in proportion to BLOCK."""
    at = tl.arange(0, BLOCK)[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    value = tl.load(x + at)
    tl.store(x + at, tl.dot(value, value) + TAG)


@triton.jit
def indirect(addresses, BLOCK: tl.constexpr):
    at = tl.load(addresses).to(tl.pointer_type(tl.float32)) + tl.arange(0, BLOCK)
    tl.store(at, tl.load(at) + 1)


@triton.jit
def undefined(x):
    tl.store(x, no_such_name)  # noqa: F821


def launch(*tags):
    for tag in tags:
        scale[(1,)](torch.ones(32), 32, TAG=tag, BLOCK=32)


def launch_square(block, grid=(1,)):
    square[grid](torch.ones(block, block), TAG=0, BLOCK=block)


class SquareInBackward(torch.autograd.Function):
    """The identity, with a small kernel in its forward pass and one that needs shared memory in its backward pass."""

    @staticmethod
    def forward(ctx, x, block):
        ctx.block = block
        launch(0)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        launch_square(ctx.block)
        return gradient, None


def configs(blocks=BLOCKS, **options):
    return [triton.Config({"BLOCK": block}, **options) for block in blocks]


def tuned(candidates=None, key=("n",), **options):
    return triton.autotune(candidates or configs(), key=list(key), **options)(scale)


def launch_tuned(tuner, n=32, tag=0, x=None):
    """Gives the BLOCK of the winner."""
    tuner[(1,)](torch.ones(n) if x is None else x, n, TAG=tag)
    return tuner.best_config.kwargs["BLOCK"]
