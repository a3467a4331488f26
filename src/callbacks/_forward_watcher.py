"""Notices that Hugging Face's `Trainer` has begun to evaluate, which it tells callbacks only after the first step."""

import os
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from accelerate.state import GradientState  # type: ignore[import-untyped]
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle


class ForwardWatcher:
    """Looks at the next forward pass, and if it is the model's, calls `on_forward(has_new_loader)` before it.

    It uses torch's hook for all modules. One on the model itself would be saved and copied with it, and would make
    `torch.jit.script` fail. The hook is removed at that pass, since it slows every module's call.
    """

    def __init__(self, on_forward: Callable[[bool], None]) -> None:
        self._on_forward = weakref.WeakMethod(on_forward)
        self._handle: RemovableHandle | None = None
        # torch warns that such a hook is called for a compiled module's wrapper too, which does no harm here.
        warnings.filterwarnings("ignore", r"Using `torch\.compile\(module\)` when there are global hooks")

    def watch(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)
        self._pid, self._thread = os.getpid(), threading.get_ident()
        self._loaders = running_loaders()
        if self._handle is None:
            self._handle = register_module_forward_pre_hook(self._before_forward)
        else:  # Dynamo guards on a hook's id, and would compile a function again for each new one.
            hooks: Any = self._handle.hooks_dict_ref()
            hooks[self._handle.id] = self._before_forward

    def stop(self) -> None:
        if self._handle:
            self._handle.remove()

    def _before_forward(self, module: nn.Module, _: object) -> None:
        if torch.compiler.is_compiling() or threading.get_ident() != self._thread:
            return
        model, on_forward = self._model(), self._on_forward()
        if model is None or on_forward is None or os.getpid() != self._pid:
            self.stop()
            return
        has_new_loader = running_loaders() > self._loaders
        is_model = module in model.modules() or model in module.modules()
        may_be_transform = has_new_loader and not is_model and next(module.parameters(), None) is None
        if not may_be_transform:
            self.stop()
        if is_model:
            on_forward(has_new_loader)


def running_loaders() -> int:
    """Accelerate lists each prepared loader from the start of its iteration, and for good if that is cut short."""
    return len(GradientState().dataloader_references)
