"""A Triton attention whose backward pass needs more shared memory than the GPU has. All ranks fall back to PyTorch's.

torchrun --standalone --nproc-per-node 2 examples/attention_fallback.py
python examples/attention_fallback.py

Without a GPU the kernels are compiled for sm_90, and checked against that GPU's shared memory.
"""

import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import attention_kernels as kernels
import compile_once
import no_gpu

HEADS, LENGTH, WIDTH = 2, 64, 512
_ROWS = 16


class TritonAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        ctx.save_for_backward(q, k, v)
        (heads, length, width), out = q.shape, torch.empty_like(q)
        kernels.forward[(heads, length // _ROWS)](q, k, v, out, width**-0.5, length, width, _ROWS, num_stages=1)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        q, k, v = ctx.saved_tensors
        (heads, length, width), gradients = q.shape, [torch.empty_like(q) for _ in range(3)]
        kernels.backward[(heads,)](q, k, v, gradient.contiguous(), *gradients, width**-0.5, length, width, num_warps=8)
        return tuple(gradients)


def triton_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return TritonAttention.apply(q, k, v)


def inputs(device: torch.device, width: int = WIDTH) -> list[Tensor]:
    return [torch.randn(HEADS, LENGTH, width, device=device, dtype=torch.bfloat16, requires_grad=True) for _ in "qkv"]


def set_up() -> torch.device:
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    if not torch.cuda.is_available():
        no_gpu.install()
        return torch.device("cpu")
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    return torch.device("cuda")


def main() -> None:
    with compile_once.activate() as job:
        device = set_up()
        attention = job.choose(triton_attention, scaled_dot_product_attention, probe=lambda f: f(*inputs(device)))

        q, k, v = inputs(device)
        attention(q, k, v).float().square().mean().backward()
        print(
            f"rank {os.environ.get('RANK', 0)} trains with {attention.__name__}: |dq| = {q.grad.norm():.2e}\n", end=""
        )
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
