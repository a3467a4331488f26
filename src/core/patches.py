"""Changes to other packages and to the environment, recorded so that they can be undone."""

import contextlib
import functools
import inspect
import os
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

import wrapt

from . import patch_targets
from .patch_table import Patch, Target

_MISSING = object()
_HOOK = "_compile_once_hook"


class Patches:
    """Changes that are undone together. If another package has since wrapped one, it stays but only passes calls on."""

    def __init__(self, *, quiet: bool = False) -> None:
        """A worker process is `quiet`, and leaves it to its rank to warn of a missing target."""
        self.live = True
        self._quiet = quiet
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> "Patches":
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def apply(self, patch: Patch, hook: Callable[..., Any]) -> None:
        """Route calls of a patch's targets through `hook(original, *args, **kwargs)`, once they are imported."""
        for target in patch.targets:
            change = self._around_every_reference if target.in_place else self.around
            self._with_target(patch, target, functools.partial(change, hook=hook))

    def with_targets(self, patch: Patch, change: Callable[[Any, str], object]) -> None:
        """Call `change(owner, name)` for each target of the installed version, once it is imported."""
        for target in patch.targets:
            self._with_target(patch, target, change)

    def _with_target(self, patch: Patch, target: Target, change: Callable[[Any, str], object]) -> None:
        def on_package(_: ModuleType) -> None:
            if not patch_targets.is_installed(target):
                return
            if unlisted := patch_targets.unlisted_module(target):
                on_module(unlisted)
            if patch_targets.has_module(target):
                self.on_import(target.module, on_module)
            else:
                on_module(None)

        def on_module(module: object) -> None:
            if owner := patch_targets.owner_of(target, module):
                change(owner, target.attributes[-1])
            elif not self._quiet:
                patch_targets.warn_of_missing(patch, target)

        self.on_import(target.package, on_package)

    def set(self, owner: object, name: str, value: object) -> None:
        previous = vars(owner).get(name, _MISSING)
        setattr(owner, name, value)

        def restore() -> None:
            if vars(owner).get(name, _MISSING) is not value:
                return
            if previous is _MISSING:
                delattr(owner, name)
            else:
                setattr(owner, name, previous)

        self.on_undo(restore)

    def around(self, owner: object, name: str, hook: Callable[..., Any]) -> None:
        """Route calls of a module's function or a class's method through `hook(original, *args, **kwargs)`.

        A hook's signature says which calls it understands. Any other call goes straight to the original.
        """
        found = inspect.getattr_static(owner, name)
        binder = type(found) if isinstance(found, staticmethod | classmethod) else None
        original = found.__func__ if binder else found
        if not binder and isinstance(found, wrapt.FunctionWrapper):  # Only through its class does it find `self`.
            original = getattr(owner, name)
        if getattr(original, _HOOK, None) == (self, hook):  # The module imported it from one that we had patched.
            return

        understands = _fits_signature(hook)

        # A class's attributes must not become the function's.
        @functools.wraps(original, updated=() if isinstance(original, type) else functools.WRAPPER_UPDATES)
        def patched(*args: Any, **kwargs: Any) -> Any:
            if self.live and understands(original, *args, **kwargs):
                return hook(original, *args, **kwargs)
            return original(*args, **kwargs)

        setattr(patched, _HOOK, (self, hook))
        self.set(owner, name, binder(patched) if binder else patched)

    def _around_every_reference(self, owner: object, name: str, hook: Callable[..., Any]) -> None:
        """Like `around`, but the function itself changes. So a reference from before the patch reaches the hook too."""
        function = inspect.unwrap(getattr(owner, name), stop=_is_forwarding)
        if _is_forwarding(function):
            return
        if type(function) is not FunctionType or function.__closure__:  # Its code cannot be exchanged for ours.
            self.around(owner, name, hook)
            return
        original = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__)
        original.__kwdefaults__ = function.__kwdefaults__

        def restore() -> None:
            function.__code__, function.__kwdefaults__ = original.__code__, original.__kwdefaults__

        self.on_undo(restore)
        self.set(function, "__wrapped__", original)
        function.__kwdefaults__ = {**(original.__kwdefaults__ or {}), _HOOK: functools.partial(hook, original)}
        function.__code__ = _forward.__code__

    def variable(self, name: str, value: str) -> None:
        previous = os.environ.get(name)
        os.environ[name] = value
        self.on_undo(lambda: restore_variable(name, ours=value, theirs=previous))

    def on_import(self, module: str, hook: Callable[[ModuleType], object]) -> None:
        """Call `hook` as soon as the program has imported `module`, which may be now or never."""
        wrapt.register_post_import_hook(lambda loaded: hook(loaded) if self.live else None, module)

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undo.callback(action)

    def undo(self) -> None:
        """Undo the changes, last first. One that fails does not stop the others."""
        self.live = False
        self._undo.close()


def _forward(*args: Any, _compile_once_hook: Callable[..., Any], **kwargs: Any) -> Any:
    """This code runs with another module's globals, and so gets its hook as a default."""
    return _compile_once_hook(*args, **kwargs)


def _is_forwarding(function: Any) -> bool:
    return getattr(function, "__code__", None) is _forward.__code__


def without_hook(function: Any) -> Any:
    """What `Patches.around` has wrapped. Another package's wrapper may have copied our mark, but not our globals."""
    while type(function) is FunctionType and function.__globals__ is globals():
        function = function.__wrapped__  # type: ignore[attr-defined]
    return function


def _fits_signature(hook: Callable[..., Any]) -> Callable[..., bool]:
    signature = inspect.signature(hook)
    kinds = {parameter.kind for parameter in signature.parameters.values()}
    if kinds >= {inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD}:
        return lambda *args, **kwargs: True

    def fits(*args: Any, **kwargs: Any) -> bool:
        try:
            signature.bind(*args, **kwargs)
        except TypeError:
            return False
        return True

    return fits


def restore_variable(name: str, *, ours: str, theirs: str | None) -> None:
    """Give a variable its earlier value, unless the program has set it since."""
    if os.environ.get(name) != ours:
        return
    if theirs is None:
        del os.environ[name]
    else:
        os.environ[name] = theirs
