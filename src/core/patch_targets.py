"""Finds the attributes that `patch_table.py` names, and warns if the installed version lacks one."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from . import patch_table
from .patch_table import NEWEST_INDUCTOR, PATCHES, Patch, Target
from .utils.log import log

CURE = "Upgrade compile-once, or use a version that its README lists."

_BACKENDS = "triton.backends."
_warned: set[str] = set()
_unnamed: list[str] = []  # The features that a newer torch has lost through missing targets, until the one warning.
_NEWER_TORCH = "a newer torch"


def owner_of(target: Target, module: object) -> Any:
    """The class or module that holds the target. `None` if it, or the target, is missing."""
    *parents, name = target.attributes
    for parent in parents:
        module = getattr(module, parent, None)
    return module if target.is_new or hasattr(module, name) else None


def is_installed(target: Target) -> bool:
    """False for another version of the package, and for a backend that this build of Triton leaves out."""
    return target.applies() and not (target.module.startswith(_BACKENDS) and _backend(target) is None)


def has_module(target: Target) -> bool:
    """Checks without importing the module, which can take seconds."""
    if target.module in sys.modules:
        return True
    paths = (Path(folder, *target.module.split(".")[1:]) for folder in sys.modules[target.package].__path__)
    return any(path.is_dir() or any(path.with_suffix(end).exists() for end in (".py", ".pyc")) for path in paths)


def unlisted_module(target: Target) -> object | None:
    """Triton 3.0 to 3.3 keep their backends out of `sys.modules`, so the module is found through a backend's class."""
    if not target.module.startswith(_BACKENDS):
        return None
    namespace = getattr(_backend(target), target.module.rpartition(".")[2]).__init__.__globals__
    return None if namespace["__name__"] == target.module else Namespace(namespace)


class Namespace:
    """A stand-in for a module that is not in `sys.modules`, made from its globals."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.__dict__ = namespace


def describe_missing(patch: Patch, target: Target) -> str:
    version = getattr(sys.modules.get(target.package), "__version__", "")
    package = f"{target.package} {version}".strip()
    return f"{package} has no {target.path.replace(':', '.')}, so there is no {patch.purpose}"


def warn_of_missing(patch: Patch, target: Target) -> None:
    """Warn once for each feature that is lost."""
    if target.package == "torch" and is_torch_newer() and _NEWER_TORCH not in _warned:
        _unnamed.append(patch.purpose)
    elif patch.purpose not in _warned:
        _warned.add(patch.purpose)
        log.warning("%s. %s", describe_missing(patch, target), CURE)


def tell_of_unknown_versions(on_import: Callable[[str, Any], None], is_shown: Callable[[], bool]) -> None:
    """One line for each optional compiler, if the program imports a version of it that is left as on stock."""

    def check(patch: Patch, target: Target) -> None:
        if not target.applies() and patch.purpose not in _warned and is_shown():
            _warned.add(patch.purpose)
            known = dict.fromkeys(".".join(map(str, version or ())) for version in (target.since, target.until))
            version = getattr(sys.modules[target.package], "__version__", "of no version")
            message = "%s %s is left as it is, so there is no %s. That needs version %s."
            log.warning(message, target.package, version, patch.purpose, " to ".join(known))

    for patch, module in ((patch_table.TILELANG_COMPILE, "tilelang"), (patch_table.CUTE_PASSES, "cutlass.cute")):
        on_import(module, lambda _, patch=patch: check(patch, patch.targets[0]))


def is_torch_newer() -> bool:
    return patch_table.version_of("torch") > NEWEST_INDUCTOR


def lost_on_newer_torch(missing: Iterable[str]) -> list[str]:
    """The features that are off until a version has been checked, and those whose targets are `missing`."""
    capped = [patch.purpose for patch in PATCHES if any(each.until == NEWEST_INDUCTOR for each in patch.targets)]
    parts_of_others = {patch.purpose for patch in PATCHES if patch.only_reads}
    parts_of_others -= {patch.purpose for patch in PATCHES if not patch.only_reads}
    return [purpose for purpose in dict.fromkeys([*capped, *missing]) if purpose not in parts_of_others]


def describe_newer_torch(lost: Iterable[str]) -> str:
    newest = "{}.{}".format(*NEWEST_INDUCTOR)
    version = sys.modules["torch"].__version__
    return f"torch {version} is newer than {newest}, the last that is known, so there is no: {'; '.join(lost)}"


def warn_of_newer_torch(*, is_shown: bool) -> None:
    """Call this once the first step has imported what is patched. It warns once in a process."""
    if _NEWER_TORCH not in _warned and is_torch_newer():
        lost = lost_on_newer_torch(_unnamed)
        _warned.update(lost, [_NEWER_TORCH])
        if is_shown:
            log.warning("%s. %s", describe_newer_torch(lost), CURE)


def all_missing() -> list[tuple[Patch, Target]]:
    """The targets that the installed packages should have, and do not. Imports every patched module."""
    missing = []
    for patch in PATCHES:
        for target in patch.targets:
            if target.package in sys.modules or importlib.util.find_spec(target.package):
                importlib.import_module(target.package)
                if is_installed(target) and not (has_module(target) and owner_of(target, _load(target))):
                    missing.append((patch, target))
    return missing


def _load(target: Target) -> object:
    return unlisted_module(target) or importlib.import_module(target.module)


def _backend(target: Target) -> Any:
    return sys.modules["triton.backends"].backends.get(target.module.split(".")[2])
