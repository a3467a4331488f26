"""One call of a `@triton.autotune` kernel that found no winner in the tuner's memory."""

import contextlib
import functools
import inspect
import math
import threading
from collections.abc import Iterator
from typing import Any

import triton
from triton.runtime.autotuner import Heuristics
from triton.runtime.jit import JITFunction

from ... import patch_table
from ...distributed import process_group
from ...patch_targets import warn_of_missing
from ...patches import Patches
from ...utils import tensors
from ...utils.faults import user_code
from ...utils.signals import suppress
from .. import device
from ..context import CompileContext
from ..error_notes import explain
from ..source.constants import KernelConstants
from ..source.written_arguments import written_by
from ..triton import kernel_key
from ..versions import triton_version
from . import communication, conditions, results, snapshot
from .tasks import CompileTasks
from .timer import Bench

Args = tuple[Any, ...]
Meta = dict[str, Any]
_OPTIONS_OF_TRITON_2 = ("num_warps", "num_stages", "num_ctas", "enable_warp_specialization")
_RESET_LISTS = ("reset_to_zero", "restore_value", "reset_idx", "restore_idx")  # `*_idx` before Triton 3.2.

_capture_lock = threading.RLock()


class _Captured(BaseException):
    """Raised to leave a launch at the point where it would compile."""

    def __init__(self, compile_it: functools.partial[object]) -> None:
        self.compile_it = compile_it


def jit_function_of(tuner: Any) -> Any:
    """The `JITFunction` inside a tuner's wrappers. `None` under Triton's interpreter."""
    function = tuner.fn
    while function is not None and not isinstance(function, JITFunction):
        function = getattr(function, "fn", None)
    return function


def describe_config(config: Any) -> str:
    return results.stable_repr(vars(config))


def tuning_key(tuner: Any, meta: dict[str, Any]) -> dict[str, str]:
    """The tuner's own key, with the name of each part."""
    arguments = {name: value for name, value in (tuner.nargs | meta).items() if name in tuner.arg_names}
    names = tuner.keys if hasattr(tuner, "keys") else [tuner.arg_names[index] for index in tuner.key_idx]
    key = {f"the dtype of {name}": str(value.dtype) for name, value in arguments.items() if hasattr(value, "dtype")}
    return {name: results.stable_repr(arguments[name]) for name in names if name in arguments} | key


class Candidates:
    """The configs of one tuning, with the means to compile and time each."""

    def __init__(
        self, context: CompileContext, tuner: Any, bench: Bench, args: Args, meta: Meta, configs: list[Any]
    ) -> None:
        self.context, self.tuner, self.configs = context, tuner, configs
        self.bench, self._args, self._meta = bench, args, meta
        self._jit = jit_function_of(tuner)
        self._arguments = tuner.nargs | meta
        self._tasks: CompileTasks | None = None
        self._is_queued = self._has_communicated = False
        self.name: str = self._jit.__name__
        constexprs = {each.name: self._arguments.get(each.name) for each in self._jit.params if each.is_constexpr}
        self._constants = KernelConstants(self._jit, constexprs)
        extra, hooks = self._constants.digest(), self._user_hooks()
        key = kernel_key.stable_key(self._jit, extra)
        self.tuning = results.Tuning(
            self.name,
            len(configs),
            identity=(key, tuning_key(tuner, meta), context.settings.quick_tuning, list(map(describe_config, configs))),
            conditions=(
                conditions.of_arguments(self._arguments.values()),
                conditions.of_grid(meta.get("grid"), self._arguments | configs[0].kwargs),
                conditions.of_environment(),
                # A hook may communicate only in a job of several ranks.
                hooks and (conditions.of_functions(hooks), process_group.group_size() > 1),
                (constexprs, extra),
            ),
        )

    def why_on_every_rank(self) -> str | None:
        sources = (function.src for function in self._constants.functions)
        return communication.why_needs_peers(self.context.settings, self.name, sources, self._arguments.values())

    def slowest_first(self) -> list[int]:
        """Compile time grows with the elements that a thread handles. Starting with the longest shortens the tail."""

        def effort(index: int) -> tuple[float, int]:
            config = self.configs[index]
            sizes = [value for value in config.kwargs.values() if type(value) is int and value >= 16]
            return math.prod(sizes) / (config.num_warps or 4), config.num_stages or 0

        return sorted(range(len(self.configs)), key=effort, reverse=True)

    def quickest(self) -> int | None:
        """The candidate that is quickest to compile, of those that work. It is the same on every rank."""
        self.build_launcher()
        return next(filter(self.fits, reversed(self.slowest_first())), None)

    def build_launcher(self) -> None:
        """Before Triton 3.7 a kernel's first load runs the C compiler. Do that while the quickest one compiles."""
        if triton_version() < (3, 7) and self.context.membership.rank == 0:
            self.tasks().build_launcher_beside(self.slowest_first()[-1])

    def may_communicate(self) -> bool:
        """Whether timing might turn out to need the other ranks. The configs' hooks are tried, to find out."""
        if process_group.group_size() == 1:
            return False
        self.tasks()
        return self._has_communicated or any(hook not in self._config_hooks() for hook in self._user_hooks())

    def has_quick_timer(self) -> bool:
        """False if the tuner's own timer must run on every candidate, as when the user gave it a `do_bench`."""
        own = getattr(self.tuner, "do_bench", None)
        return bool(own and self.context.settings.quick_tuning and own == device.driver().get_benchmarker())

    def tasks(self) -> CompileTasks:
        """The compiles that the candidates need, slowest first. One that this process has loaded needs none."""
        if self._tasks is None:
            may_drop = self.has_quick_timer() and len(self.configs) > 1 and not self.why_on_every_rank()
            self._tasks = CompileTasks(self.context, self.configs, may_drop=may_drop)
            if self._can_capture():
                with self._undoing_hooks():
                    for index in self.slowest_first():
                        # The rank that times this candidate meets the same error, and treats it as Triton does.
                        with suppress(Exception), self._noting_collectives():
                            if compile_it := self._capture(index):
                                self._tasks.add(index, compile_it)
        return self._tasks

    def queue(self) -> None:
        if not self._is_queued:
            self._is_queued = True
            self.tasks().queue(self.tasks().keys)

    def cancel(self) -> None:
        if self._tasks:
            self._tasks.cancel()

    def fits(self, index: int) -> bool:
        """Whether a candidate compiles and loads on this GPU, found without launching it."""
        try:
            self.load(index)
        except Exception as error:
            if explain.is_droppable(error):
                return False
            raise
        return True

    def load(self, index: int) -> Any:
        """A candidate's kernel. `None` if its hook communicates."""
        with self._noting_collectives(), self._undoing_hooks(), user_code(), explain.collecting():
            if kernel := self._prepare(index):
                kernel._init_handles()
            return kernel
        return None

    def time(self, index: int, timer: Bench | None = None) -> Any:
        """Triton's own measurement of one candidate, hooks and all, with `timer` in place of its timer."""
        with Patches() as patches, user_code():
            if timer:
                patches.set(self.tuner, "do_bench", timer)
            return self.bench(self.tuner, *self._args, config=self.configs[index], **self._meta)

    @contextlib.contextmanager
    def without_side_effects(self) -> Iterator[None]:
        """Undo what the candidates write, and refuse collectives, because only one rank launches them."""
        arguments = self._arguments
        casts_to_pointers = any("pointer_type" in function.src for function in self._constants.functions)
        pointers = [name for name, value in arguments.items() if _is_pointer(value)]
        written = pointers if casts_to_pointers or not self._passes_arguments_on() else written_by(self._jit, pointers)
        has_hooks = bool(self._user_hooks()) or any(map(vars(self.tuner).get, _RESET_LISTS))
        with communication.forbidden(), snapshot.restoring(arguments, written, has_hooks=has_hooks) as unsaved:
            declared = (*getattr(self.tuner, "restore_value", ()), *getattr(self.tuner, "reset_to_zero", ()))
            for name in set(unsaved).difference(declared):
                self._warn(name, "there is no room to copy", f"add restore_value=[{name!r}]")
            # A user who has written a post_hook restores such memory there.
            if not getattr(self.tuner, "user_defined_post_hook", False):
                for name, value in arguments.items():
                    is_foreign = name in written and tensors.is_foreign(value)
                    if is_foreign or (casts_to_pointers and tensors.may_hold_addresses(value)):
                        cure = "give the kernel one config, or a pre_hook and a post_hook that put it back"
                        self._warn(name, "there is no way to copy the memory behind", cure)
            yield

    def _warn(self, argument: str, problem: str, cure: str) -> None:
        self.context.faults.warn_once(
            (self.name, argument),
            f"{problem} argument {argument} of {self.name} while it is tuned. If the kernel updates it in place, "
            f"this rank's values will be wrong: {cure}.",
        )

    def _passes_arguments_on(self) -> bool:
        """False if a wrapper or heuristic may hand the kernel a tensor under another name."""
        constexprs = {each.name for each in self._jit.params if each.is_constexpr}
        wrapper = self.tuner.fn
        while isinstance(wrapper, Heuristics) and constexprs.issuperset(wrapper.values):
            wrapper = wrapper.fn
        return wrapper is self._jit

    def _user_hooks(self) -> list[Any]:
        """The user's functions that run in a timing."""
        own = [vars(self.tuner).get(name) for name in ("pre_hook", "post_hook", "_do_bench", "do_bench")]
        hooks = [*own, *self._config_hooks(), *getattr(self._jit, "pre_run_hooks", ())]
        hooks.append(inspect.unwrap(type(self.tuner)._bench))
        return [hook for hook in hooks if hook and not _is_from_triton(hook)]

    def _config_hooks(self) -> list[Any]:
        return [config.pre_hook for config in self.configs if config.pre_hook]

    @contextlib.contextmanager
    def _noting_collectives(self) -> Iterator[None]:
        try:
            yield
        except communication.CollectiveAttempted:
            self._has_communicated = True

    @contextlib.contextmanager
    def _undoing_hooks(self) -> Iterator[None]:
        """Undo what the configs' hooks write, and refuse collectives: `_prepare` runs them on some ranks only."""
        has_hooks = bool(self._config_hooks())
        with communication.forbidden(), snapshot.restoring(self._arguments, (), has_hooks=has_hooks):
            yield

    def _can_capture(self) -> bool:
        """Make Triton set the kernel's `compile` attribute, which `_capture` replaces. Triton 2.3 has none."""
        (target,) = patch_table.CANDIDATE_COMPILE.targets
        if not target.applies():
            return False
        if hasattr(self._jit, "device_caches"):
            self._jit.device_caches[device.driver().get_current_device()]
        elif getattr(self._jit, "binder", True) is None:
            backend = triton.compiler.make_backend(device.driver().get_current_target())
            self._jit.create_binder(*[backend] * (triton_version() >= (3, 2)))
        if not (can_capture := "compile" in vars(self._jit)):
            warn_of_missing(patch_table.CANDIDATE_COMPILE, target)
        return can_capture

    def _prepare(self, index: int) -> Any:
        config = self.configs[index]
        keywords = self._meta | _keywords_of(config)
        if config.pre_hook:  # It may set a descriptor's block shape, which is part of the kernel's signature.
            config.pre_hook(self.tuner.nargs | keywords)
        return self.tuner.fn.run(*self._args, **keywords | {"warmup": True})

    def _capture(self, index: int) -> functools.partial[object] | None:
        """The compile that a candidate needs, with device and target resolved here, on the rank's own thread."""
        with _capture_lock, Patches() as patches:
            original, this_thread = self._jit.compile, threading.get_ident()

            def intercept(*args: Any, **kwargs: Any) -> Any:
                if threading.get_ident() != this_thread:
                    return original(*args, **kwargs)
                raise _Captured(functools.partial(original, *args, **kwargs))

            patches.set(self._jit, "compile", intercept)
            try:
                self._prepare(index)
            except _Captured as captured:
                return captured.compile_it
        return None


def _keywords_of(config: Any) -> dict[str, Any]:
    if hasattr(config, "all_kwargs"):
        return dict(config.all_kwargs())
    return dict(config.kwargs) | {name: getattr(config, name) for name in _OPTIONS_OF_TRITON_2}


def _is_pointer(value: Any) -> bool:
    return tensors.is_foreign(value) or next(tensors.tensors_in(value), None) is not None


def _is_from_triton(hook: Any) -> bool:
    timer = getattr(device.driver(), "get_benchmarker", lambda: None)()
    return str(getattr(hook, "__module__", "")).startswith("triton.") or bool(hook == timer)
