"""Activates a process that has no call of ours in it, under `COMPILE_ONCE_AUTO` or `compile-once run`.

Importing torch does not make a process a training one: launchers and tools do that too. So until a process makes a
process group, steps an optimizer or reaches a compiler, it only has a wrapper on each of those calls.
"""

import functools
import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from . import patch_table, settings
from .errors import SettingsError
from .patches import Patches
from .utils.log import describe, log
from .utils.signals import raise_if_from_signal

if TYPE_CHECKING:
    from .activation import Activation

_FIRST_WORK = (
    *(patch_table.FIRST_KERNEL, patch_table.KERNEL_COMPILE, patch_table.FRAME_COMPILE, patch_table.LOWERING_SPAN),
    *(patch_table.EXTENSION_BUILD, patch_table.STREAMING_PREFIX, patch_table.TILELANG_COMPILE, patch_table.CUTE_PASSES),
)


class _Triggers:
    """The wrappers. The first call through one removes them all."""

    def __init__(self, *, on_optimizer: bool) -> None:
        from .distributed import launcher

        self.on_optimizer = on_optimizer
        self._began_at = time.monotonic()
        self._once = threading.Lock()
        self._on_work, self._on_group = Patches(quiet=True), Patches(quiet=True)
        # Importing a package can start Triton's driver, in a launcher too.
        for patch in (*_FIRST_WORK, *[patch_table.DRIVER_START] * launcher.is_rank()):
            self._on_work.with_targets(patch, self._wrap)
        self._on_group.apply(patch_table.PROCESS_GROUP, self._after_group)

    def remove(self) -> None:
        self._on_work.undo()
        self._on_group.undo()

    def fire(self, *, is_rank: bool = False) -> None:
        """Never raises a failure of ours, even under `strict`."""
        try:
            if not is_rank and _is_helper():
                self.on_optimizer = False
                self._on_work.undo()
            elif self._once.acquire(blocking=False):
                self.remove()
                if settings.is_auto():
                    _activate(self._began_at)
        except Exception as error:
            raise_if_from_signal(error)
            _warn_of(error)

    def _wrap(self, owner: Any, name: str) -> None:
        def before(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            is_outermost = vars(owner).get(name) is wrapper
            self.fire()
            # The activation may have patched this very function. Another package's wrapper must not run twice.
            is_replaced = is_outermost and vars(owner).get(name) is not wrapper
            return (getattr(owner, name) if is_replaced else original)(*args, **kwargs)

        self._on_work.around(owner, name, before)
        wrapper = vars(owner)[name]

    def _after_group(self, original: Callable[[Any], None], group: Any) -> None:
        original(group)
        if group is not None:
            self.fire(is_rank=True)


_triggers: _Triggers | None = None
_activation: "Activation | None" = None
_is_on = False
_is_taken_over = False


def watch() -> None:
    """Call this once torch has been imported."""
    global _is_on, _triggers
    if _is_on or _is_inductors_worker() or _is_switched_off():
        return
    _is_on = True
    _hook_optimizers()
    if not _is_taken_over:
        _triggers = _Triggers(on_optimizer=True)


def start() -> None:
    """Activate now, and have the ranks that this process starts activate themselves. A bad setting is raised."""
    global _is_on, _is_taken_over
    hand_over()
    if not settings.resolve({}).disable:
        os.environ[settings.AUTO_VARIABLE] = "1"
        _is_on, _is_taken_over = True, False
        _activate(time.monotonic())
        _hook_optimizers()


def hand_over() -> None:
    """The program has a call of its own, and that decides from now on."""
    global _triggers, _activation, _is_taken_over
    triggers, activation, _triggers, _activation, _is_taken_over = _triggers, _activation, None, None, True
    if triggers:
        triggers.remove()
    if activation:
        activation.hand_over()


def resume() -> None:
    """The program has closed its own job. A step of an optimizer alone is no reason to begin another."""
    global _triggers, _is_taken_over
    if _is_on and _is_taken_over:
        _triggers = _Triggers(on_optimizer=False)
    _is_taken_over = False


def _activate(began_at: float) -> None:
    global _activation
    chosen = settings.resolve({})
    if not chosen.disable:
        from .activation import Activation

        if _is_first_on_node():
            settings.warn_of_unknown_variables()
        _activation = Activation(chosen, automatic_since=began_at)


@functools.cache
def _hook_optimizers() -> None:
    """The hook is never removed. That would change the list that torch is walking, and recompile a compiled step."""
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    def after_step(optimizer: object, *_: object) -> None:
        if torch.compiler.is_compiling():
            return
        if _triggers and _triggers.on_optimizer:
            _triggers.on_optimizer = False
            _triggers.fire()
        if _activation:
            _activation.on_optimizer_step(optimizer)

    register_optimizer_step_post_hook(after_step)


def _is_switched_off() -> bool:
    """A bad value is reported later, by a process that trains."""
    try:
        return not settings.is_auto() or settings.resolve({}).disable
    except SettingsError:
        return False


def _is_inductors_worker() -> bool:
    return bool(sys.argv) and os.path.join("torch", "_inductor", "") in sys.argv[0]


def _is_helper() -> bool:
    """Whether this process works for a rank. It becomes one only by making a process group."""
    from torch.utils.data import get_worker_info

    from .exchange.session import SessionInfo
    from .worker_env import WorkerEnv

    if get_worker_info() is not None:
        return True
    parent = WorkerEnv.inherited()
    is_from_multiprocessing = multiprocessing.parent_process() is not None or "--multiprocessing-fork" in sys.orig_argv
    return parent is not None and (is_from_multiprocessing or SessionInfo.of_parent(parent) is not None)


def _is_first_on_node() -> bool:
    from .distributed import launcher, process_group

    return launcher.is_first_on_node(process_group.own_rank())


def _warn_of(error: Exception) -> None:
    """The ranks of a node have the same settings, so one speaks for all."""
    if not isinstance(error, SettingsError):
        log.warning("activating failed (%s), so this process runs without compile-once", describe(error))
        log.debug("the traceback of that failure", exc_info=error)
    elif _is_first_on_node():
        log.warning("%s This job runs without compile-once.", error)
