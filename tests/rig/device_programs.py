"""Programs that put the device index into Inductor's code in different ways. Each gives its results, on the CPU."""

import uuid
from pathlib import Path
from unittest import mock

import torch
import triton
import triton.language as tl
from torch import nn

from . import inductor
from .graph_programs import Block, batch, device, train, train_in_buckets
from .ranks import wait_until


@triton.jit
def add_one(x, size, BLOCK: tl.constexpr):
    """It has words that the code around it must not have: cuda:1, stream1."""
    stream1 = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + stream1, tl.load(x + stream1, stream1 < size) + 1, stream1 < size)


def dropout():
    return train(nn.Sequential(Block(21.0), nn.LayerNorm(12), nn.Dropout(0.5)).to(device()))


def dynamic_shapes():
    torch._dynamo.mark_dynamic(x := batch(5), 0)
    return train(Block(23.0), x)


def constants():
    """One is made on the GPU, and one is copied there. `randperm` takes the device as an argument."""

    def function(x):
        on_gpu, copied = torch.tensor(values, device=x.device), torch.tensor(values[::-1]).to(x.device)
        return x * on_gpu + copied + torch.randperm(12, device=x.device)

    values = [float(number) for number in range(12)]
    return [torch.compile(function, mode=mode)(batch()).cpu() for mode in ("default", "reduce-overhead")]


def no_inputs():
    return [torch.compile(lambda: torch.arange(40, device="cuda") * 2)().cpu()]


def users_kernel():
    def function(x):
        tuned[lambda meta: (triton.cdiv(48, meta["BLOCK"]),)](y := x * 2, 48)
        add_one[(1,)](y, 48, BLOCK=64)
        return y

    tuned = triton.autotune([triton.Config({"BLOCK": size}) for size in (16, 32)], [], restore_value=["x"])(add_one)
    return [torch.compile(function)(batch()).cpu()]


def cooperative_reduction():
    """Its semaphores are named after the device."""
    compiled = torch.compile(lambda x: x.sin().sum(), options={"triton.cooperative_reductions": True})
    return [compiled(torch.ones(1 << 20, device=device())).cpu()]


def flex_attention():
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    heads = [torch.randn(1, 2, 128, 16).to(device()).requires_grad_() for _ in range(3)]
    mask = create_block_mask(lambda batch, head, row, column: row >= column, None, None, 128, 128, device=device())
    torch.compile(flex_attention)(*heads, block_mask=mask).sum().backward()
    return [each.grad.cpu() for each in heads]


def checkpointed_dropout():
    from torch.utils.checkpoint import checkpoint

    class Checkpointed(Block):
        def forward(self, x):
            return self.down(checkpoint(lambda x: nn.functional.dropout(self.up(x)).sin(), x, use_reentrant=False))

    return train(Checkpointed(22.0))


def two_gpus():
    return [torch.compile(lambda x: x.sin().to("cuda:5").cos())(batch()).cpu()]


def text_that_names_a_gpu():
    """The text is rank 0's device on every rank."""

    @torch.library.custom_op("tests::labelled", mutates_args=())
    def labelled(x: torch.Tensor, device: str) -> torch.Tensor:
        return x.new_tensor([ord(letter) for letter in device], device="cpu").to(x.device)

    labelled.register_fake(lambda x, device: x.new_empty(len(device)))
    return [torch.compile(lambda x: labelled(x.sin(), "device(type='cuda', index=1)"))(batch()).cpu()]


def unknown_place():
    """As a later torch might write it."""
    from torch._inductor.codegen.cuda.device_op_overrides import CUDADeviceOpOverrides

    with mock.patch.object(CUDADeviceOpOverrides, "set_device", lambda _, index: f"torch._C._cuda_setDevice({index})"):
        return train(Block(24.0))


def index_in_a_backward():
    """AOTAutograd traces the operator's Python, and its key has only the operator's name."""

    @torch.library.custom_op("tests::doubled", mutates_args=())
    def doubled(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    doubled.register_fake(torch.empty_like)
    doubled.register_autograd(lambda _, gradient: gradient * (gradient.device.index + 2))
    torch.compile(lambda x: doubled(x).sin())(x := batch().requires_grad_()).sum().backward()
    return [x.grad.cpu()]


def _let_each_forward_wait_for_its_backward():
    """A forward is lowered only once another rank has begun the backward."""

    def before(direction):
        Path(f"{direction}-{uuid.uuid4()}").touch()
        wait_until(lambda: len(list(Path().glob("backward-*"))) >= len(list(Path().glob("forward-*"))))

    inductor.watch_lowerings(before)


def buckets_that_save_their_results():
    """DDP's compiler passes one bucket's fake results to the next, and they then require a gradient."""
    _let_each_forward_wait_for_its_backward()
    return train_in_buckets(nn.Sequential(Block(2.0), nn.Tanh()), nn.Sequential(Block(3.0), nn.Tanh()))


def convolutions():
    """Inductor lays what it saves out with the channels last. A weight of 1x1 has both layouts at once."""
    _let_each_forward_wait_for_its_backward()
    layers = nn.Conv2d(3, 72, 3), nn.ReLU(), nn.Conv2d(72, 80, 1), nn.ReLU()
    return train(nn.Sequential(*layers).to(device()), torch.randn(2, 3, 9, 9).to(device()))


def tiled_kernel():
    """Gives the number of tasks that this rank has put on the job's queue."""
    from compile_once.core.compilers.inductor import compile_tasks

    x = torch.randn(128, 128).to(device())
    with mock.patch.object(compile_tasks, "post", wraps=compile_tasks.post) as post:
        torch.compile(lambda x, y: x + y.T)(x, x.clone())
    return [torch.tensor(sum(len(call.args[1]) for call in post.call_args_list))]


def small_and_hopeless_tiles(backends="ATEN,TRITON"):
    """A product without tensor cores. Its tiles need less than a thread's registers, about twice, and far more."""
    from torch._inductor.select_algorithm import TritonTemplate

    def three_tiles(template, choices, **config):
        tile = dict(zip(("BLOCK_M", "BLOCK_N", "BLOCK_K", "num_warps"), next(tiles, ()), strict=False))
        return append(template, choices, **config | tile | {"num_stages": 1}) if tile else NotImplementedError()

    append, tiles = TritonTemplate.maybe_append_choice, iter([(16, 32, 16, 2), (128, 128, 64, 8), (64, 128, 64, 2)])
    x = torch.randn(128, 128).to(device())
    options = {"max_autotune_gemm": True, "max_autotune_gemm_backends": backends, "benchmark_epilogue_fusion": False}
    with mock.patch.object(TritonTemplate, "maybe_append_choice", three_tiles):
        return [torch.compile(lambda x: x @ x, options=options)(x).cpu()]


def tiles_without_torchs_operator():
    return small_and_hopeless_tiles("TRITON")


def template():
    """It has one choice, and no timed fusion. Otherwise stock would time again, and choose by noise."""
    from torch._inductor.select_algorithm import TritonTemplate

    def only_first(template, choices, **config):
        return NotImplementedError() if config["num_stages"] > 1 else append(template, choices, **config)

    append = TritonTemplate.maybe_append_choice
    x = torch.randn(16, 16).half().to(device())
    options = {"max_autotune_gemm": True, "max_autotune_gemm_backends": "TRITON", "benchmark_epilogue_fusion": False}
    with mock.patch.object(TritonTemplate, "maybe_append_choice", only_first):
        return [torch.compile(lambda x: (x @ x).relu(), options=options)(x).cpu()]
