"""Small models of transformers and timm, each as a program that gives the loss and gradients of one step."""

import torch

from .graph_programs import device

_TEXT = {"vocab_size": 256, "hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1, "pad_token_id": 0}
_DECODER = _TEXT | {"intermediate_size": 128, "num_key_value_heads": 2, "head_dim": 32, "use_cache": False}
_T5 = {"vocab_size": 256, "d_model": 64, "d_ff": 128, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
_BART = {"vocab_size": 256, "d_model": 64, "encoder_layers": 1, "decoder_layers": 1, "use_cache": False}
TRANSFORMERS = {
    **dict.fromkeys(("llama", "qwen3", "gemma2", "phi", "olmo2", "gpt_neox", "starcoder2"), ("CausalLM", _DECODER)),
    **dict.fromkeys(("gpt2", "bloom", "opt"), ("CausalLM", _TEXT | {"use_cache": False})),
    **dict.fromkeys(("bert", "albert", "deberta-v2"), ("MaskedLM", _TEXT | {"intermediate_size": 128})),
    "t5": ("Seq2SeqLM", _T5 | {"use_cache": False}),
    "bart": ("Seq2SeqLM", _BART),
}
_SWIN = {"img_size": 32, "embed_dim": 16, "depths": (2,), "num_heads": (2,), "window_size": 4}
TIMM = {
    "resnet10t": {},
    "convnext_atto": {"depths": (1, 1, 1, 1), "drop_path_rate": 0.1},
    "test_efficientnet": {},
    "test_nfnet": {},
    "vit_tiny_patch16_224": {"img_size": 32, "depth": 1},
    "swin_tiny_patch4_window7_224": _SWIN,
    "beit_base_patch16_224": {"img_size": 32, "depth": 1, "embed_dim": 48},
}


def program(name):
    def run():
        torch.use_deterministic_algorithms(True, warn_only=True)  # Or an embedding's gradient would vary between runs.
        model, loss_of = _of_timm(name) if name in TIMM else _of_transformers(name)
        (loss := loss_of(torch.compile(model.to(device()).train()))).backward()
        return [loss.detach().cpu(), *(each.grad.cpu() for each in model.parameters() if each.grad is not None)]

    run.__name__ = name
    return run


def _of_transformers(name):
    import transformers

    head, sizes = TRANSFORMERS[name]
    model = getattr(transformers, f"AutoModelFor{head}").from_config(transformers.AutoConfig.for_model(name, **sizes))
    tokens = torch.randint(3, 256, (2, 64)).to(device())
    return model, lambda model: model(input_ids=tokens, labels=tokens).loss


def _of_timm(name):
    import timm

    images = torch.randn(4, 3, 32, 32).to(device())
    return timm.create_model(name, num_classes=10, **TIMM[name]), lambda model: model(images).square().mean()
