"""One call of a `@triton.autotune` kernel that found no winner in the tuner's memory."""

import functools
import math
from collections.abc import Callable
from typing import Any

from triton.runtime.jit import JITFunction

from ...distributed import process_group
from ...patches import Patches
from ...utils.faults import user_code
from ...utils.signals import suppress
from ..context import CompileContext
from ..error_notes import explain
from ..source.constants import KernelConstants
from ..source.offsets import offsets_and_seeds
from ..source.written_arguments import reaches_other_memory, written_by
from ..triton import compile_state, kernel_key
from ..versions import triton_version
from . import communication, conditions, copies, harmless_hooks, plain, results
from .tasks import CompileTasks
from .timer import Bench

Args = tuple[Any, ...]
Meta = dict[str, Any]
_OPTIONS_OF_TRITON_2 = ("num_warps", "num_stages", "num_ctas", "enable_warp_specialization")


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
        self.context, self.tuner, self.bench, self.configs = context, tuner, bench, configs
        self.timed: dict[int, results.Timing] = {}  # By this rank, before it left the timing to every rank.
        self._args, self._meta = args, meta
        self._jit = jit_function_of(tuner)
        self._arguments = self._named(args) | meta
        self._tasks: CompileTasks | None = None
        self._is_queued = False
        self.name: str = self._jit.__name__
        constexprs = [each.name for each in self._jit.params if each.is_constexpr]
        self._constexprs = {name: self._arguments.get(name) for name in constexprs}
        self._constants = KernelConstants(self._jit, self._constexprs)
        key = kernel_key.stable_key(self._jit, self._constants.digest())
        described = list(map(describe_config, configs))
        self.identity = key, tuning_key(tuner, meta), context.settings.quick_tuning, described

    def tuning(self, repeat: int) -> results.Tuning:
        """Only for a plain tuner, as it calls the grid's function."""
        programs = conditions.programs_in(self._meta.get("grid"), self._arguments | self.configs[0].kwargs)
        hooks = self._own_functions()
        reuse_conditions = (
            conditions.of_arguments(self._arguments.values()),
            programs and conditions.size_class(programs),
            conditions.of_environment(),
            hooks and (conditions.of_functions(hooks), process_group.group_size() > 1),
            (self._constexprs, self._constants.digest()),
        )
        sizes = self._arguments.keys() & set(self._jit.arg_names) - offsets_and_seeds(self._jit.src)
        counted = [value for name, value in sorted(self._arguments.items()) if name in sizes or type(value) is not int]
        work = conditions.load_of(counted, programs)
        return results.Tuning(self.name, len(self.configs), self.identity, reuse_conditions, work, repeat)

    @functools.cached_property
    def why_on_every_rank(self) -> str | None:
        """Why one rank cannot time this tuner alone, as far as that is known before it tries."""
        sources, arguments = [function.src for function in self._constants.functions], self._arguments.values()
        if reason := plain.why_not(self.tuner, self.bench, self._jit, self.configs):
            return reason
        if reason := communication.why_needs_peers(self.context.settings, self.name, sources, arguments):
            return reason
        if reaches_other_memory(self._jit, sources, self._large_integers()):
            return "it may write to memory that is not of its arguments"
        with suppress(Exception):  # Stock's timing then meets the error.
            for config in self.configs:
                self._hooks_effect(config)
            return None
        return "one of its hooks fails"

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
        if triton_version() < (3, 7) and self.context.rank == 0:
            self.tasks().build_launcher_beside(self.slowest_first()[-1])

    def can_be_copied(self) -> bool:
        with suppress(copies.CannotCopy):
            copies.check(self._arguments, self._written())
            return True
        return False

    def has_quick_timer(self) -> bool:
        """False if the tuner's own timer must run on every candidate, as when it has options."""
        return self.context.settings.quick_tuning and plain.has_default_timer(self.tuner)

    def tasks(self) -> CompileTasks:
        """The compiles that the candidates need, slowest first. One that this process has loaded needs none."""
        if self._tasks is None:
            may_drop = not self.why_on_every_rank and self.has_quick_timer() and len(self.configs) > 1
            self._tasks = CompileTasks(self.context, self.configs, may_drop=may_drop)
            if not plain.why_launch_is_not_plain(self.tuner, self._jit) and triton_version() >= (3, 0):
                for index in filter(self._needs_no_unknown_hook, self.slowest_first()):
                    # The rank that times this candidate meets the same error, and treats it as Triton does.
                    with suppress(Exception):
                        if found := compile_state.first_compile_of(functools.partial(self._prepare, index)):
                            self._tasks.add(index, *found)
        return self._tasks

    def queue(self) -> None:
        if not self._is_queued:
            self._is_queued = True
            self.tasks().queue(self.tasks().keys, with_peers=True)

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
        """A candidate's kernel."""
        with user_code(), explain.collecting():
            if kernel := self._prepare(index):
                kernel._init_handles()
            return kernel

    def timer_on_copies(self) -> Callable[[int, Bench | None], Any]:
        """Triton's own measurement of a candidate, hooks and all, given its index and a timer to replace the tuner's.

        What the candidates and their hooks write goes to copies. Raises `CannotCopy`.
        """
        args, meta = self._split(copies.make(self._arguments, self._written()))

        def time(index: int, timer: Bench | None) -> Any:
            with Patches() as patches, user_code():
                patches.set(self.tuner, "nargs", self._named(args))
                if timer:
                    patches.set(self.tuner, "do_bench", plain.in_place_of(self.tuner.do_bench, timer))
                return self.bench(self.tuner, *args, config=self.configs[index], **meta)

        return time

    def _named(self, args: Args) -> dict[str, Any]:
        return dict(zip(self.tuner.arg_names, args, strict=False))

    def _split(self, arguments: dict[str, Any]) -> tuple[Args, Meta]:
        """Other arguments, passed as this call's were."""
        return tuple(arguments[name] for name in self._named(self._args)), {key: arguments[key] for key in self._meta}

    def _written(self) -> set[str]:
        """The arguments that the kernel or a hook may write to."""
        pointers = {name for name, value in self._arguments.items() if copies.is_pointer(value)}
        zeroed = [name for config in self.configs for name in self._hooks_effect(config).zeroed]
        return pointers & {*written_by(self._jit, pointers), *plain.reset_arguments(self.tuner), *zeroed}

    def _large_integers(self) -> list[str]:
        """Such an argument is no offset within another. It may be an address, or the distance between two tensors."""
        limit = max(copies.largest_bytes(self._arguments), 1 << 20)
        return [name for name, value in self._arguments.items() if type(value) is int and abs(value) > limit]

    def _own_functions(self) -> list[Any]:
        """The hooks and the timer, where they are not Triton's."""
        own = [vars(self.tuner).get(name) for name in ("pre_hook", "post_hook", "_do_bench", "do_bench")]
        functions = filter(None, [*own, *(config.pre_hook for config in self.configs)])
        return [function for function in functions if not plain.is_from_triton(function)]

    def _needs_no_unknown_hook(self, index: int) -> bool:
        """A hook changes what is compiled only through a descriptor, whose block shape is in the signature."""
        hooks = [self.configs[index].pre_hook, plain.tuner_hooks(self.tuner).get("pre_hook")]
        has_descriptor = any(hasattr(value, "block_shape") for value in self._arguments.values())
        return not has_descriptor or all(map(harmless_hooks.is_harmless, filter(None, hooks)))

    def _hooks_effect(self, config: Any) -> harmless_hooks.Effect:
        hooks = plain.tuner_hooks(self.tuner)
        calls = [(config.pre_hook, {}), (hooks.get("pre_hook"), {}), (hooks.get("post_hook"), {"exception": None})]
        return harmless_hooks.effect_of(calls, self._arguments, _keywords_of(config))

    def _prepare(self, index: int) -> Any:
        config = self.configs[index]
        args, meta = self._split(self._hooks_effect(config).arguments)
        return self.tuner.fn.run(*args, **meta | _keywords_of(config) | {"warmup": True})


def _keywords_of(config: Any) -> dict[str, Any]:
    if hasattr(config, "all_kwargs"):
        return dict(config.all_kwargs())
    return dict(config.kwargs) | {name: getattr(config, name) for name in _OPTIONS_OF_TRITON_2}
