"""The compiles of one tuning's candidates, as tasks for a pool. They hold none of the kernel's arguments."""

import functools
import uuid
from collections.abc import Callable, Iterable
from typing import Any

from ...shared_cache import Build, EntryKey
from ...utils.log import printable
from ...utils.signals import suppress
from .. import device
from ..context import CompileContext
from ..error_notes import explain
from ..pool.threads import Task
from ..triton import compile_state, kernel_key
from ..triton.candidate_stages import CandidateCompile
from .drops import Drop, Drops, Reason


class CompileTasks:
    """Made on the rank's own thread, where device and target are resolved. Candidates are known by their index."""

    def __init__(self, context: CompileContext, configs: list[Any], *, may_drop: bool) -> None:
        self.keys: dict[int, EntryKey] = {}
        self._context, self._configs = context, configs
        self._compiles: dict[int, functools.partial[object]] = {}
        self._front_ends: dict[object, str] = {}
        self._gpu: tuple[int, Any] | None = None
        self.drops = Drops(context, self.keys, device.shared_memory() if may_drop else None)

    def add(self, index: int, compile_it: functools.partial[object]) -> None:
        """A candidate that gets no key here is compiled on the caller's thread, when it is timed."""
        key = compile_state.key_of(compile_it)
        if key and not kernel_key.needs_callers_thread(compile_it.args[0], self._context.faults):
            self._gpu = self._gpu or (device.driver().get_current_device(), device.driver().get_current_target())
            self.keys[index], self._compiles[index] = key, compile_it

    def queue(self, indices: Iterable[int]) -> None:
        """Each rank's pool takes those that no other has claimed."""
        self._context.pool.submit(self._tasks(self._claim_and_compile, indices))

    def build_launcher_beside(self, index: int) -> None:
        """A launcher's source depends only on the kernel's signature, unless that has a tensor descriptor."""
        if index in self._compiles and "tensordesc" not in str((source := self._compiles[index].args[0]).signature):
            self.queue([index])
            # Triton reads the metadata after the build. A load meets any other error again.
            with suppress(Exception), explain.silenced():
                compile_state.abandon_on_error(device.driver().launcher_cls, source, None)

    def cancel(self) -> None:
        self._context.pool.cancel({key.name for key in self.keys.values()})

    def for_background(self) -> dict[str, Task]:
        return self._tasks(self._compile_in_background, self.keys)

    def _tasks(self, run: Callable[[int], None], indices: Iterable[int]) -> dict[str, Task]:
        return {self.keys[index].name: functools.partial(run, index) for index in indices}

    def _claim_and_compile(self, index: int) -> None:
        if self._enter_device() and (build := self._context.cache.try_claim(self.keys[index])):
            self._compile(index, build, is_background=False)

    def _compile_in_background(self, index: int) -> None:
        """It holds no claim, so a rank that needs the kernel now never waits for a compile of low priority."""
        context, key, ours = self._context, self.keys[index], uuid.uuid4().hex
        if context.notes.set_default(f"taken-{key.name}", ours) == ours:
            try:
                if self._enter_device() and (build := context.cache.build_without_claim(key)):
                    self._compile(index, build, is_background=True)
            finally:
                context.notes.set_default(ended_note(key.name), "yes")

    def _enter_device(self) -> bool:
        """A kernel may ask the driver for its target, through `tl.target_info`."""
        return bool(self._gpu and device.enter(*self._gpu))

    def _compile(self, index: int, build: Build, *, is_background: bool) -> None:
        def compile_it() -> None:
            if not self.drops.find([index]):
                should_stop = self.drops.rule_for(index, self._configs[index])
                on_crash = functools.partial(self.drops.record, index, Drop(Reason.CRASHED))
                with CandidateCompile(self._context, self._front_ends, should_stop, on_crash, is_background).applied():
                    self._compiles[index]()

        build.config = short_text(self._configs[index])
        with explain.collecting():
            compile_state.compile_claimed(build, compile_it)


def short_text(config: Any) -> str:
    values = config.kwargs | {"num_warps": config.num_warps, "num_stages": config.num_stages}
    return printable(", ".join(f"{name}={value}" for name, value in values.items()))


def ended_note(kernel: str) -> str:
    """Names the note which says that a kernel's compile in the background has ended, in whatever way."""
    return f"ended-{kernel}"
