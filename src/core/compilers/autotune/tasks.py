"""The compiles of one tuning's candidates, as tasks for the queue. They hold none of the kernel's arguments."""

import contextlib
import functools
from collections.abc import Iterable
from typing import Any

from ...entries import EntryKey
from ...utils.files import digest_of
from ...utils.log import printable
from ...utils.signals import suppress
from .. import device
from ..context import CompileContext
from ..error_notes import explain
from ..pool.queue import Batch, Priority
from ..triton import compile_state, kernel_key
from ..triton.candidate_stages import CandidateCompile
from .drops import Drop, Drops, Reason


class CompileTasks:
    """Made on the rank's own thread, where device and target are resolved. Candidates are known by their index."""

    def __init__(self, context: CompileContext, configs: list[Any], *, may_drop: bool) -> None:
        self.keys: dict[int, EntryKey] = {}
        self._context, self._configs = context, configs
        self._calls: dict[int, compile_state.Call] = {}
        self._queued: list[tuple[Batch, list[int]]] = []
        self._front_ends: dict[object, str] = {}
        self._gpu: tuple[int, Any] | None = None
        self.drops = Drops(context, self.keys, device.shared_memory() if may_drop else None)

    def add(self, index: int, key: EntryKey, call: compile_state.Call) -> None:
        """A candidate that is not added is compiled on the caller's thread, when it is timed."""
        if not kernel_key.needs_callers_thread(call.source, self._context.faults):
            self._gpu = self._gpu or (device.driver().get_current_device(), device.driver().get_current_target())
            self.keys[index], self._calls[index] = key, call

    def queue(self, indices: Iterable[int], *, with_peers: bool = False) -> None:
        """With `with_peers`, the ranks that queue the same candidates divide them. Otherwise this one tries each."""
        queue, listed, size = self._context.queue, list(indices), self._context.compile_threads()
        name = digest_of("".join(self.keys[index].name for index in listed).encode())[:32] if with_peers else ""

        def run(number: int) -> None:
            self.compile(listed[number])

        batch = Batch(name, Priority.CANDIDATE, len(listed), run, lambda _: queue.begun(Priority.CANDIDATE) < size)
        self._queued.append((queue.add(batch), listed))

    def is_pending(self, index: int) -> bool:
        queue = self._context.queue
        return any(index in listed and queue.is_pending(batch, listed.index(index)) for batch, listed in self._queued)

    def build_launcher_beside(self, index: int) -> None:
        """A launcher's source depends only on the kernel's signature, unless that has a tensor descriptor."""
        if index in self._calls and "tensordesc" not in str(self._calls[index].source.signature):
            self.queue([index])
            # Triton reads the metadata after the build. A load meets any other error again.
            with suppress(Exception):
                device.driver().launcher_cls(self._calls[index].source, None)

    def cancel(self) -> None:
        self._context.queue.cancel(batch for batch, _ in self._queued)

    def compile(self, index: int, *, is_background: bool = False) -> None:
        """In the background it holds no claim, so that no rank ever waits for a compile of low priority."""
        if not self._enter_device():
            return
        with contextlib.ExitStack() as scope, explain.collecting():
            build = self._context.cache.try_claim(self.keys[index], scope, tell_peers=not is_background)
            if build and not self.drops.find([index]):
                build.config = short_text(self._configs[index])
                should_stop = self.drops.rule_for(index, self._configs[index])
                on_crash = functools.partial(self.drops.record, index, Drop(Reason.CRASHED))
                with CandidateCompile(self._context, should_stop, self._front_ends, on_crash, is_background).applied():
                    compile_state.compile_claimed(build, self._calls[index].repeat)

    def _enter_device(self) -> bool:
        """A kernel may ask the driver for its target, through `tl.target_info`."""
        return bool(self._gpu and device.enter(*self._gpu))


def short_text(config: Any) -> str:
    values = config.kwargs | {"num_warps": config.num_warps, "num_stages": config.num_stages}
    return printable(", ".join(f"{name}={value}" for name, value in values.items()))
