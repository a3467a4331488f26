"""One call of a `@triton.autotune` kernel that found no winner in the tuner's memory."""

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

from triton.runtime.jit import JITFunction

from .. import tensors
from ..faults import users_code
from ..patches import Patches
from ..supply import Item
from . import device, explain, manager, winners
from .pool import Task
from .timer import Bench
from .workshop import Workshop

_capturing = threading.RLock()


class _Captured(BaseException):
    """Leaves a launch at the point where it would compile."""

    def __init__(self, compile_it: Callable[[], object]) -> None:
        self.compile_it = compile_it


def jit_function_of(tuner: Any) -> Any:
    """`None` under Triton's interpreter."""
    function = tuner.fn
    while function is not None and not isinstance(function, JITFunction):
        function = getattr(function, "fn", None)
    return function


def describe(config: Any) -> str:
    return winners.stable(vars(config))


def tuning_key(tuner: Any, meta: dict[str, Any]) -> dict[str, str]:
    """The tuner's own key, with the name of each part."""
    arguments = {name: value for name, value in (tuner.nargs | meta).items() if name in tuner.arg_names}
    names = tuner.keys if hasattr(tuner, "keys") else [tuner.arg_names[index] for index in tuner.key_idx]
    key = {f"the dtype of {name}": str(value.dtype) for name, value in arguments.items() if hasattr(value, "dtype")}
    return {name: winners.stable(arguments[name]) for name in names if name in arguments} | key


class Candidates:
    def __init__(
        self, shop: Workshop, tuner: Any, bench: Bench, args: tuple[Any, ...], meta: dict[str, Any], configs: list[Any]
    ) -> None:
        self.shop = shop
        self.tuner = tuner
        self.configs = configs
        self.items: dict[int, Item] = {}
        self._bench, self._args, self._meta = bench, args, meta
        self._jit = jit_function_of(tuner)
        self._is_queued = False
        self.name: str = self._jit.__name__
        identity = (self._jit.cache_key, tuning_key(tuner, meta), shop.settings.quick_tuning)
        self.verdict_item = winners.item_for(self.name, *identity, [describe(config) for config in configs])

    def slowest_first(self) -> list[int]:
        """Compile time grows with the elements that a thread handles. Starting with the longest shortens the tail."""

        def effort(index: int) -> tuple[float, int]:
            config = self.configs[index]
            sizes = [value for value in config.kwargs.values() if type(value) is int and value >= 16]
            return math.prod(sizes) / (config.num_warps or 4), config.num_stages or 0

        return sorted(range(len(self.configs)), key=effort, reverse=True)

    def queue(self) -> None:
        """Hand the candidates to the pool. Each rank's pool takes those that no other has claimed."""
        # Triton 2.3 has no point at which a launch can be stopped short of compiling.
        if self._is_queued or not hasattr(self._jit, "device_caches"):
            return
        self._is_queued = True
        self._jit.device_caches[device.driver().get_current_device()]  # Sets the `compile` that we intercept.
        tasks = []
        with self._undoing_hooks():
            for index in self.slowest_first():
                # The rank that times this candidate meets the same error, and treats it as Triton does.
                with contextlib.suppress(Exception):
                    if (compile_it := self._capture(index)) and (item := manager.name_of(compile_it)):
                        self.items[index] = item
                        tasks.append(Task(item.name, functools.partial(_compile, self.shop, item, compile_it)))
        self.shop.pool.submit(tasks)

    def withdraw(self) -> None:
        self.shop.pool.withdraw({item.name for item in self.items.values()})

    def fits(self, index: int) -> bool:
        """Whether a candidate compiles and loads on this GPU, found without launching it."""
        if not hasattr(self.configs[index], "all_kwargs"):
            return True
        try:
            with self._undoing_hooks(), users_code(), explain.collecting():
                if kernel := self._prepare(index):
                    kernel._init_handles()
        except Exception as error:
            with explain.collecting():
                if explain.is_droppable(error):
                    return False
            raise
        return True

    def time(self, index: int, timer: Bench | None = None) -> Any:
        """Triton's own measurement of one candidate, hooks and all, with `timer` in place of its timer."""
        with Patches() as patches, users_code():
            if timer:
                patches.set(self.tuner, "do_bench", timer)
            return self._bench(self.tuner, *self._args, config=self.configs[index], **self._meta)

    @contextlib.contextmanager
    def undoing_writes(self) -> Iterator[None]:
        """Only one rank launches candidates, so what they write would make its replica differ from the others."""
        arguments = self.tuner.nargs | self._meta
        with tensors.restoring(arguments) as unsaved:
            declared = (*getattr(self.tuner, "restore_value", ()), *getattr(self.tuner, "reset_to_zero", ()))
            for name in set(unsaved).difference(declared):
                self._warn(name, "there is no room to copy", f"add restore_value=[{name!r}]")
            # A hook of the user's own is how such memory is put back.
            if not getattr(self.tuner, "user_defined_post_hook", False):
                follows_addresses = "pointer_type" in self._jit.src
                for name, value in arguments.items():
                    if tensors.is_foreign(value) or (follows_addresses and tensors.may_hold_addresses(value)):
                        cure = "give the kernel one config, or a pre_hook and a post_hook that put it back"
                        self._warn(name, "there is no way to copy the memory behind", cure)
            yield

    def _warn(self, argument: str, obstacle: str, cure: str) -> None:
        self.shop.faults.warn_once(
            (self.name, argument),
            f"{obstacle} argument {argument} of {self.name} while it is tuned. If the kernel updates it in place, "
            f"this rank's values will be wrong: {cure}.",
        )

    def _undoing_hooks(self) -> contextlib.AbstractContextManager[None]:
        return self.undoing_writes() if any(config.pre_hook for config in self.configs) else contextlib.nullcontext()

    def _prepare(self, index: int) -> Any:
        config = self.configs[index]
        keywords = self._meta | config.all_kwargs()
        if config.pre_hook:  # It may set a descriptor's block shape, which is part of the kernel's signature.
            config.pre_hook(self.tuner.nargs | keywords)
        return self.tuner.fn.run(*self._args, **keywords | {"warmup": True})

    def _capture(self, index: int) -> Callable[[], object] | None:
        """The compile that a candidate needs, with device and target resolved here: a pool thread's device is 0."""
        with _capturing, Patches() as patches:
            stock, this_thread = self._jit.compile, threading.get_ident()

            def intercept(*args: Any, **kwargs: Any) -> Any:
                if threading.get_ident() != this_thread:
                    return stock(*args, **kwargs)
                raise _Captured(functools.partial(stock, *args, **kwargs))

            patches.set(self._jit, "compile", intercept)
            try:
                self._prepare(index)
            except _Captured as captured:
                return captured.compile_it
        return None


def _compile(shop: Workshop, item: Item, compile_it: Callable[[], object]) -> None:
    if build := shop.supply.try_build(item):
        with explain.collecting():
            manager.compile_granted(build, compile_it)
