"""Torch's dispatch modes: hiding the user's from work that only one rank does, and a base for our own."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes


def hiding_dispatch_modes() -> contextlib.AbstractContextManager[object]:
    """Selective checkpointing and FLOP counters would otherwise record operations that the program did not ask for."""
    # Disabling them imports much of torch.fx.
    return _disable_current_modes() if torch._C._len_torch_dispatch_stack() else contextlib.nullcontext()


@contextlib.contextmanager
def hiding_all_modes() -> Iterator[None]:
    """Also hides function modes. Not for the user's hooks, which may rely on one such as the default device."""
    with hiding_dispatch_modes(), torch._C.DisableTorchFunction():
        yield


class BeforeEachOperation(TorchDispatchMode):
    """A dispatch mode that calls `callback(operator, args, kwargs)` before each operation on plain tensors."""

    supports_higher_order_operators = True

    def __init__(self, callback: Callable[[Any, Sequence[Any], dict[str, Any]], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._callback = callback

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise torch imports Dynamo, which takes seconds.

    def __torch_dispatch__(
        self, operator: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented  # A subclass such as DTensor goes first, and its own operations come back here.
        self._callback(operator, args, kwargs or {})
        return operator(*args, **kwargs or {})
