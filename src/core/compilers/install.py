"""Places the compilers' caches and installs every hook into them, as far as their versions allow."""

import dataclasses
import functools
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

from ..cache import entry as entry_format
from ..cache.placement import Placement, local_folder, network_type
from ..cache.run_dirs import LockedDir, create_run_dir, lock_numbered_dir
from ..patches import Patches
from ..settings import Settings
from ..utils.faults import Faults
from ..utils.log import log
from ..utils.signals import suppress
from ..utils.text import plural
from ..worker_env import VARIABLE, WorkerEnv
from . import children, kernels, tilelang, versions
from .inductor import async_compile
from .locations import INDUCTOR, TRITON, CompilerCache, archives_of, triton_cache_dir
from .versions import CACHE_VARIABLE, INDUCTOR_VARIABLE

_UNSHARED = "kernels are not shared, and each rank has a cache folder of its own"


class CompilerHooks:
    """Installs the hooks. If Triton is unknown, caches are still placed, and `worker_env` stays `None`."""

    def __init__(self, settings: Settings, patches: Patches, faults: Faults) -> None:
        self.worker_env: WorkerEnv | None = None
        self.run_dir: LockedDir | None = None
        self.stock_dir: Path | None = None  # Where stock Triton's cache is, if the job does not read it.
        self.placements: dict[str, Placement] = {}
        self._settings, self._patches, self._faults = settings, patches, faults
        self._variables: dict[str, tuple[str, str | None]] = {}

    def install(self, share_of_cpus: Callable[[], int]) -> None:
        inductor_dir = self._place(INDUCTOR)
        # Set even if the folder stays: torch 2.7 cannot name it for a user who has no passwd entry.
        if str(inductor_dir) != os.environ.get(INDUCTOR_VARIABLE):
            self._set_variable(self._patches, INDUCTOR_VARIABLE, str(inductor_dir))
            async_compile.forget_cache_folder()
            self._patches.on_undo(async_compile.forget_cache_folder)
        reason = versions.why_unsupported() if versions.triton_installed() else None
        stock_dir, triton_dir = triton_cache_dir(), self._place(TRITON)
        self.stock_dir = None if stock_dir == self.read_only_folder(TRITON.name) else stock_dir
        if reason:
            log.warning("%s, so %s", reason, _UNSHARED)
        else:
            self._patches.on_undo((hooks := Patches()).undo)
            with self._faults.guard("hooking into Triton", _UNSHARED):
                self._share_kernels(hooks, share_of_cpus, stock_dir)
                return
            hooks.undo()
            self.worker_env = None
        rank_dir = lock_numbered_dir(triton_dir)
        self._patches.on_undo(rank_dir.close)
        self._set_variable(self._patches, CACHE_VARIABLE, str(rank_dir.path))

    def _share_kernels(self, patches: Patches, share_of_cpus: Callable[[], int], stock_dir: Path) -> None:
        run_dir = self.run_dir = self._create_run_dir()
        root = run_dir.path.parent.parent
        patches.on_undo(run_dir.remove)
        kernels.remove_entries_of_deleted_folders(root)
        children.install(patches)
        self._set_stock_folder(patches, run_dir.path, root)
        if has_triton := versions.triton_installed():
            self._variables |= async_compile.WorkerPools(patches, self._faults, share_of_cpus).variables
        settings = dataclasses.asdict(self._settings)
        archives = archives_of(self._settings, self.placements[TRITON.name], self.placements[INDUCTOR.name])
        read_only = str(self.read_only_folder(TRITON.name) or "")
        since = time.time()
        places = (root.name, str(root), str(run_dir.path))
        self.worker_env = WorkerEnv(settings, *places, since, self._variables, archives, read_only, str(stock_dir))
        patches.variable(VARIABLE, str(self.worker_env))
        tilelang.place_on_import(patches, self._settings, self._faults)
        if has_triton:
            self._share_tuning_and_graphs(patches)

    def _share_tuning_and_graphs(self, patches: Patches) -> None:
        from .autotune import hooks as autotune_hooks
        from .inductor import autotune as inductor_autotune
        from .inductor import (
            bundles,
            compile_tasks,
            coordinate_descent,
            final_kernels,
            fusion,
            pad_mm,
            select_algorithm,
        )
        from .inductor.graphs import hooks as graph_hooks
        from .triton import hooks as triton_hooks

        _warn_of_earlier_kernels(triton_hooks.compiled_so_far)
        bundles.install(patches)
        inductor_autotune.install(patches)
        for hooks in (pad_mm, select_algorithm, fusion, coordinate_descent, compile_tasks, final_kernels, graph_hooks):
            hooks.install(patches)
        autotune_hooks.install(patches, in_background=self._settings.background_tuning)

    def _set_stock_folder(self, patches: Patches, run_dir: Path, root: Path) -> None:
        """Choose where Triton's own manager writes, as in a child without our hooks. It must not be among our entries.

        The variable is set even if the folder stays, or Inductor would set it, and a later activation would follow.
        """
        found = self.placements[TRITON.name]
        if self._settings.verify:  # A rank must run the binaries that it built.
            folder = run_dir / "own"
        elif found.reason or self._settings.cache_dir:
            folder = root / ".stock"
            with suppress(OSError):  # Our own entries have a spare folder, so sharing goes on.
                folder.mkdir(exist_ok=True)
        else:
            folder = found.wanted
        self._set_variable(patches, CACHE_VARIABLE, str(folder))
        knobs = sys.modules.get("triton.knobs")
        overrides = vars(knobs.cache) if knobs else {}
        if "dir" in overrides:  # It would win over the variable.
            chosen = overrides.pop("dir")
            patches.on_undo(lambda: overrides.setdefault("dir", chosen))

    def read_only_folder(self, compiler: str) -> Path | None:
        return self.placements[compiler].read_only if compiler in self.placements else None

    def _create_run_dir(self) -> LockedDir:
        """A disk that is nearly full, or near its inode quota, can pass the probe and then fail here."""
        found, stack = self.placements["Triton"], Path(f"v{entry_format.FORMAT}", versions.stack_id())
        try:
            return create_run_dir(found.folder / stack)
        except OSError as error:
            other, reason = local_folder("triton", avoid=found.folder), f"cannot be written ({error.strerror})"
            log.warning("Triton's cache folder %s %s, so %s is used", found.wanted, reason, other)
            self.placements["Triton"] = Placement(other, found.wanted, reason, unusable=True)
            return create_run_dir(other / stack)

    def _place(self, cache: CompilerCache) -> Path:
        found = self.placements[cache.name] = cache.place(self._settings)
        chosen, wanted = self._settings.cache_dir, found.wanted
        if found.is_copy:
            with suppress(OSError):  # The lock keeps other jobs from removing the copy.
                self._patches.on_undo(LockedDir(found.folder, shared=True).close)
        if found.unusable:
            held = "kernels" if cache is TRITON else "graphs"
            still = f"; the {held} that it holds are still read" * bool(found.read_only)
            log.warning(
                "%s's cache folder %s %s, so %s is used%s", cache.name, wanted, found.reason, found.folder, still
            )
        elif chosen and (network := network_type(wanted)):
            self._faults.warn_once(
                "cache_dir",
                f"cache_dir={chosen!r} is on a network file system ({network}). It is used as you asked, "
                "but nodes that share a live cache can fail with ESTALE: prefer a local disk.",
            )
        return found.folder

    def _set_variable(self, patches: Patches, variable: str, value: str) -> None:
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
