"""Hides the user's dispatch modes from work that only one rank does."""

import contextlib
from collections.abc import Iterator

import torch
from torch.utils._python_dispatch import _disable_current_modes


def hiding_dispatch_modes() -> contextlib.AbstractContextManager[object]:
    """Selective checkpointing and FLOP counters would otherwise record operations that the program did not ask for."""
    # Disabling them imports much of torch.fx.
    return _disable_current_modes() if torch._C._len_torch_dispatch_stack() else contextlib.nullcontext()


@contextlib.contextmanager
def hiding_all_modes() -> Iterator[None]:
    """Also hides function modes. Not for the user's code, which may rely on one such as the default device."""
    with hiding_dispatch_modes(), torch._C.DisableTorchFunction():
        yield
