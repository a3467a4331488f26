"""Places the compilers' caches and installs every hook into Triton and Inductor, as far as their versions allow."""

import dataclasses
import functools
import os
import time
from collections.abc import Callable
from pathlib import Path

from ..archiving.site import archive_of
from ..cache import entry as entry_format
from ..cache.placement import Place, local_folder, network_type, place
from ..cache.runs import Held, hold_numbered, start_run
from ..faults import Faults
from ..handoff import VARIABLE, Handoff
from ..log import log
from ..patches import Patches
from ..report import plural
from ..settings import Settings
from . import inductor_pool, versions
from .versions import CACHE_VARIABLE, INDUCTOR_VARIABLE, MANAGER_VARIABLE

_UNSHARED = "kernels are not shared, and each rank has a cache folder of its own"


class Compilers:
    """`handoff` stays `None` if Triton is missing or not recognised: caches are placed, but nothing is shared."""

    def __init__(self, settings: Settings, patches: Patches, faults: Faults) -> None:
        self.handoff: Handoff | None = None
        self.places: dict[str, Place] = {}
        self.users_manager: type | None = None
        self._settings, self._patches, self._faults = settings, patches, faults
        self._variables: dict[str, tuple[str, str | None]] = {}

    def install(self, share_of_cpus: Callable[[], int]) -> None:
        inductors = self._place("Inductor", versions.inductors_folder(), private=False)
        # Set even if the folder stays: torch 2.7 cannot name it for a user who has no passwd entry.
        if str(inductors) != os.environ.get(INDUCTOR_VARIABLE):
            self._set(self._patches, INDUCTOR_VARIABLE, str(inductors))
            inductor_pool.forget_cache_folder()
            self._patches.on_undo(inductor_pool.forget_cache_folder)
        if not versions.triton_installed():
            return
        reason = versions.why_unsupported()
        home = self._place("Triton", versions.tritons_folder(), private=True)
        if reason:
            log.warning("%s, so %s", reason, _UNSHARED)
        else:
            self._patches.on_undo((hooks := Patches()).undo)
            with self._faults.shield("hooking into Triton", _UNSHARED):
                self._share_kernels(hooks, share_of_cpus)
                return
            hooks.undo()
            self.handoff = None
        own = hold_numbered(home)
        self._patches.on_undo(own.close)
        self._set(self._patches, CACHE_VARIABLE, str(own.path))

    def _share_kernels(self, patches: Patches, share_of_cpus: Callable[[], int]) -> None:
        from . import inductor_bundles, inductor_padding, inductor_tuning, kernel_hooks, manager, tuning

        _warn_of_earlier_kernels(kernel_hooks.compiled_so_far)
        run = self._start_run()
        root = run.path.parent.parent
        patches.on_undo(run.remove)
        kernel_hooks.install(patches)
        self.users_manager = kernel_hooks.select_manager(patches)
        self._set(patches, CACHE_VARIABLE, str(root))
        self._set(patches, MANAGER_VARIABLE, manager.PATH)
        self._variables |= inductor_pool.WorkerPools(patches, self._faults, share_of_cpus).variables
        settings = dataclasses.asdict(self._settings)
        archive = archive_of(self._settings, self.places.values())
        self.handoff = Handoff(settings, root.name, str(root), str(run.path), time.time(), self._variables, archive)
        patches.variable(VARIABLE, str(self.handoff))
        inductor_bundles.install(patches)
        inductor_tuning.install(patches)
        inductor_padding.install(patches)
        tuning.install(patches)

    def _start_run(self) -> Held:
        """A disk that is nearly full, or near its inode quota, can pass the probe and then fail here."""
        found, stack = self.places["Triton"], Path(f"v{entry_format.FORMAT}", versions.stack_id())
        try:
            return start_run(found.folder / stack)
        except OSError as error:
            other, reason = local_folder("triton", avoid=found.folder), f"cannot be written ({error.strerror})"
            log.warning("Triton's cache folder %s %s, so %s is used", found.wanted, reason, other)
            self.places["Triton"] = Place(other, found.wanted, reason, unusable=True)
            return start_run(other / stack)

    def _place(self, compiler: str, stock: Path, *, private: bool) -> Path:
        chosen = self._settings.cache_dir
        wanted = Path(chosen, compiler.lower()) if chosen else stock
        found = self.places[compiler] = place(wanted, compiler.lower(), private=private, allow_network=bool(chosen))
        if found.unusable:
            log.warning("%s's cache folder %s %s, so %s is used", compiler, wanted, found.reason, found.folder)
        elif chosen and (network := network_type(wanted)):
            self._faults.warn_once(
                "cache_dir",
                f"cache_dir={chosen!r} is on a network file system ({network}). It is used as you asked, "
                "but nodes that share a live cache can fail with ESTALE: prefer a local disk.",
            )
        return found.folder

    def _set(self, patches: Patches, variable: str, value: str) -> None:
        self._variables[variable] = (value, os.environ.get(variable))
        patches.variable(variable, value)


@functools.cache  # Only a process's first activation can tell: later ones would count the kernels of earlier ones.
def _warn_of_earlier_kernels(count: Callable[[], int]) -> None:
    if earlier := count():
        log.warning(
            "%s compiled before activation, on every rank and in Triton's own folder. "
            "Activate, or construct the callback, before the model is built.",
            f"{plural(earlier, 'kernel')} {'was' if earlier == 1 else 'were'}",
        )
