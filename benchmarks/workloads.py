"""The models that are benchmarked. Each is a module whose forward pass takes its batch and gives a loss."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn


class WithLoss(nn.Module):
    def __init__(self, model: nn.Module, loss: Callable[[nn.Module, Tensor], Tensor]) -> None:
        super().__init__()
        self.model, self.loss = model, loss

    def forward(self, batch: Tensor) -> Tensor:
        return self.loss(self.model, batch)


def _fla_layer(name: str, heads: int = 4) -> tuple[nn.Module, Tensor]:
    import fla.layers

    layer = getattr(fla.layers, name)(mode="chunk", hidden_size=1024, num_heads=heads).cuda().bfloat16()
    batch = torch.randn(4, 2048, 1024, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    return WithLoss(layer, lambda model, x: model(x)[0].float().square().mean()), batch


def _large_tiles(name: str, *shape: int) -> tuple[nn.Module, Tensor]:
    import large_tiles

    def loss(model: nn.Module, x: Tensor) -> Tensor:
        """Of a few elements, so that the step's time is the kernel's."""
        return model(getattr(large_tiles, name)(x).view(-1, 128)[:128].float()).square().mean()

    return WithLoss(nn.Linear(128, 1).cuda(), loss), torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def _liger_llama() -> tuple[nn.Module, Tensor]:
    from liger_kernel.transformers import apply_liger_kernel_to_llama
    from transformers import LlamaConfig, LlamaForCausalLM

    apply_liger_kernel_to_llama()
    config = LlamaConfig(hidden_size=1024, intermediate_size=2816, num_hidden_layers=4, num_attention_heads=8)
    with torch.device("cuda"):
        llama, tokens = LlamaForCausalLM(config).bfloat16(), torch.randint(config.vocab_size, (4, 1024))
    return WithLoss(llama, lambda model, x: model(input_ids=x, labels=x, use_cache=False).loss), tokens


def _compiled_gpt2() -> tuple[nn.Module, Tensor]:
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_layer=6, use_cache=False)
    with torch.device("cuda"):
        gpt2, tokens = GPT2LMHeadModel(config).bfloat16(), torch.randint(config.vocab_size, (2, 512))

    def next_token_loss(model: nn.Module, x: Tensor) -> Tensor:
        return nn.functional.cross_entropy(model(input_ids=x).logits[:, :-1].flatten(0, 1).float(), x[:, 1:].flatten())

    return WithLoss(torch.compile(gpt2), next_token_loss), tokens


def _compiled_llama(layers: int, mode: str = "default", in_buckets: bool = False) -> tuple[nn.Module, Tensor]:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(hidden_size=1024, intermediate_size=2816, num_hidden_layers=layers, num_attention_heads=8)
    with torch.device("cuda"):
        llama, tokens = LlamaForCausalLM(config).bfloat16(), torch.randint(config.vocab_size, (2, 1024))
    if in_buckets:
        llama = nn.parallel.DistributedDataParallel(llama, init_sync=False)
        llama.require_backward_grad_sync = False  # As under `no_sync()`.
    compiled = torch.compile(llama, mode=mode)
    return WithLoss(compiled, lambda model, x: model(input_ids=x, labels=x, use_cache=False).loss), tokens


def _tuned_resnet(dtype: torch.dtype) -> tuple[nn.Module, Tensor]:
    """In float32 many choices spill. A convolution's then takes about nine times as long to compile as in bfloat16."""
    import timm

    compiled = torch.compile(timm.create_model("resnet18").to("cuda", dtype), mode="max-autotune")
    images = torch.randn(32, 3, 224, 224).to("cuda", dtype)
    return WithLoss(compiled, lambda model, x: model(x).float().square().mean()), images


def _toy() -> tuple[nn.Module, Tensor]:
    import toy_model

    device = "cuda" if toy_model.ON_GPU else "cpu"
    model, batch = toy_model.ToyModel().to(device), torch.randn(32, toy_model.WIDTH, device=device)
    return WithLoss(model, lambda model, x: model(x).square().mean()), batch


@dataclass(frozen=True)
class Workload:
    title: str
    build: Callable[[], tuple[nn.Module, Tensor]]
    under_lightning: bool  # With DDP. The larger models run with no gradient sync, which on gloo would take seconds.


WORKLOADS = {
    "gla": Workload("Gated linear attention", lambda: _fla_layer("GatedLinearAttention"), True),
    "retention": Workload("Multi-scale retention", lambda: _fla_layer("MultiScaleRetention"), True),
    "deltanet": Workload("DeltaNet", lambda: _fla_layer("DeltaNet", heads=8), True),
    "matmul": Workload("Large matrix product", lambda: _large_tiles("product", 2, 8192, 8192), False),
    "attention": Workload("Flash attention", lambda: _large_tiles("attention", 3, 64, 4096, 128), False),
    "liger": Workload("Liger Llama", _liger_llama, False),
    "gpt2": Workload("torch.compile GPT-2", _compiled_gpt2, False),
    "llama": Workload("torch.compile Llama", lambda: _compiled_llama(16), False),
    "llama-ddp": Workload("The same in DDP's buckets", lambda: _compiled_llama(16, in_buckets=True), False),
    "llama-tuned": Workload("max-autotune Llama", lambda: _compiled_llama(2, "max-autotune-no-cudagraphs"), False),
    "resnet": Workload("max-autotune ResNet-18", lambda: _tuned_resnet(torch.bfloat16), False),
    "resnet-fp32": Workload("The same in float32", lambda: _tuned_resnet(torch.float32), False),
    "toy": Workload("Toy model", _toy, True),
    "toy-raw": Workload("Toy model in a raw loop", _toy, False),
}
