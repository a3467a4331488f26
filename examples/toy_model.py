"""The small model and data that the examples train.

On a GPU it computes with the kernels of `toy_kernels`. Without one it still compiles them, for sm_90, and computes
with their PyTorch equivalents. Without Triton it is plain PyTorch.
"""

import importlib.util
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

WIDTH = 64
ON_GPU = torch.cuda.is_available()

kernels: Any = None
if importlib.util.find_spec("triton"):
    import no_gpu

    if ON_GPU or no_gpu.TRITON >= (3, 0):
        if not ON_GPU:
            no_gpu.install()
        kernels = importlib.import_module("toy_kernels")

if ON_GPU or not kernels:
    MODE = "computing with Triton kernels on the GPU" if kernels else "no usable Triton: computing with PyTorch"
else:
    MODE = "no GPU: compiling real sm_90 binaries, but computing with their PyTorch equivalents"


def matmul(a: Tensor, b: Tensor) -> Tensor:
    (m, k), n = a.shape, b.shape[1]
    out = a.new_empty(m, n)
    if kernels:
        grid = lambda tile: (-(-m // tile["ROWS"]), -(-n // tile["COLUMNS"]))  # noqa: E731
        kernels.matmul[grid](a.contiguous(), b.contiguous(), out, m, n, k)
    return out if kernels and a.is_cuda else a @ b


def relu(x: Tensor, training: bool) -> tuple[Tensor, Tensor]:
    out, passed = torch.empty_like(x), torch.empty_like(x)
    if kernels:
        kernels.relu[(-(-x.numel() // 256),)](x, out, passed, x.numel(), TRAINING=training, BLOCK=256)
    return (out, passed) if kernels and x.is_cuda else (x.relu(), (x > 0).float())


class LinearRelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, training: bool) -> Tensor:
        out, passed = relu(matmul(x, weight), training)
        ctx.save_for_backward(x, weight, passed)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, passed = ctx.saved_tensors
        gradient = gradient * passed
        return matmul(gradient, weight.t()), matmul(x.t(), gradient), None


class ToyModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(WIDTH, WIDTH) / WIDTH**0.5)
        self.head = nn.Linear(WIDTH, 2)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(LinearRelu.apply(x, self.weight, torch.is_grad_enabled()))


def dataset(size: int = 512, seed: int = 0) -> TensorDataset:
    x = torch.randn(size, WIDTH, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, (x.sum(1) > 0).long())
