"""Finds the constants and helper functions that affect a kernel's binary, but that Triton leaves out of its key.

Triton's key has the kernel's source, its helpers' in most cases, the text of its `constexpr` arguments, and since 3.5
its `constexpr` globals. It lacks `module.NAME`, a helper's defaults, dtypes and functions under another name, and
whatever an object's `repr` does not show. If in doubt we include a value, which at worst costs a compile.
"""

import dataclasses
import enum
import hashlib
import inspect
import numbers
import os
import textwrap
import threading
import types
import uuid
from collections.abc import Iterable, Mapping
from typing import Any

import triton.language as tl
from triton.runtime.jit import JITFunction

from ...utils.signals import suppress
from ..versions import triton_version
from . import libraries, references
from .references import Reference, is_jit

MAX_VALUES = 20_000

_PLAIN = (type(None), numbers.Number, str, bytes, range, slice, types.EllipsisType)
_IMPLICIT_METHODS = {f"__{name}__" for name in ("call", "getitem", "getattr", "index", "int", "float", "bool", "len")}
_IMPURE_BUILTINS = ("open", "eval", "globals", "__import__")
_THIS_RUN = uuid.uuid4().hex
_ABSENT = object()


def only_this_process() -> str:
    """Text for a value that cannot be described. It is unique, so no other process gets this one's kernel."""
    return f"{_THIS_RUN}/{os.getpid()}"


class KernelConstants:
    """Everything that a kernel reaches from its source and its `constexpr` arguments."""

    def __init__(self, kernel: Any, arguments: Mapping[Any, Any]) -> None:
        self.functions: list[Any] = []  # The kernel and its helpers, but for Triton's own.
        self.runs_user_code = False  # A value comes from Python code, and so may depend on the thread that asks.
        self._missing: set[str] = set()  # One line for each value that Triton's key lacks.
        self._links: set[str] = set()  # Which of the values in Triton's key are the same object.
        self._labels: dict[tuple[int, bool], tuple[str, object]] = {}
        self._words: set[str] = set()  # Every attribute name that a source may look up.
        self._holders: list[tuple[str, object, set[str]]] = []  # Label, object, and its attributes visited so far.
        self._visits = 0
        self._triton = triton_version()
        kernel.cache_key  # noqa: B018 (It has Triton record the globals that it saw.)
        self._read_body("kernel", kernel, in_key=True)
        for key, value in sorted(arguments.items(), key=lambda item: str(item[0])):
            # Since Triton 3.3 the key has the hash of a function that is an argument, and before that its name.
            self._visit(f"argument {key}", value, in_key=not is_jit(value) or self._triton >= (3, 3), is_direct=True)
        self._read_attributes()
        self.runs_user_code |= any(_THIS_RUN in line for line in self._missing)

    def digest(self) -> str:
        """A hash of what Triton's key lacks. Empty if it lacks nothing."""
        lines = sorted(self._missing | self._links)
        return hashlib.sha256("\n".join(lines).encode(errors="replace")).hexdigest() if self._missing else ""

    def _read_body(self, label: str, function: Any, *, in_key: bool) -> None:
        if is_jit(function):
            self.functions.append(function)
        source, scope = references.parse(_source_of(function)), references.scope_of(function)
        if not isinstance(function, JITFunction):  # A `constexpr_function` runs as Python.
            read = (scope[reference.name] for reference in source.references if reference.name in scope)
            self.runs_user_code |= bool(source.imports) or not all(map(_holds_no_state, read))
        self._words |= source.words
        if source.imports:
            scope = {**scope, **references.imported_by(source, scope)}
        for reference in source.references:
            if reference.name in _IMPURE_BUILTINS and reference.is_called:
                self._missing.add(only_this_process())
            if reference.name in scope and _may_be_global(reference, scope[reference.name]):
                self._follow(f"{label}/{reference}", function, reference, scope[reference.name], in_key=in_key)

    def _follow(self, label: str, function: Any, reference: Reference, value: Any, *, in_key: bool) -> None:
        if in_key and self._is_hashed_global(function, reference.name, value):
            return self._visit(label, value, in_key=True)
        if libraries.is_definition(value) and not libraries.has_usual_name(reference.name, value, function):
            self._missing.add(f"{label}: {reference.name} is {libraries.name_of(value)}")
        is_pure = libraries.is_definition(value) and libraries.is_pure(value)
        is_fixed = is_pure or value is getattr(tl, reference.name, _ABSENT)  # Only the installed versions decide it.
        for step in reference.steps:
            if is_jit(value) or (part := self._read(value, step)) is _ABSENT:
                break
            if isinstance(value, types.ModuleType):
                is_fixed = libraries.is_fixed_module(value)
            else:
                is_fixed = is_fixed and libraries.is_from_triton(value)
            value = part
        if isinstance(value, types.ModuleType):
            is_fixed = libraries.is_fixed_module(value)
        # A user may have put a function of their own into one of Triton's modules.
        if not is_fixed or (callable(value) and not libraries.provides(value)):
            is_hashed = is_jit(value) and self._hashes_helper(reference)
            is_hashed |= hasattr(value, "hash_attrs")  # An aggregate, whose methods Triton hashes.
            self._visit(label, value, in_key=in_key and is_hashed, is_direct=True)
        return None

    def _is_hashed_global(self, function: Any, name: str, value: Any) -> bool:
        """Triton's key has the value that the global had when the function was first hashed."""
        if self._triton < (3, 5) or not isinstance(value, tl.constexpr):
            return False
        recorded = [seen for (seen_name, _), (seen, _) in function.used_global_vals.items() if seen_name == name]
        return repr(value) in map(repr, recorded)

    def _hashes_helper(self, reference: Reference) -> bool:
        if reference.is_also_local or not all(isinstance(step, str) for step in reference.steps):
            return False
        if self._triton < (3, 0):
            return reference.is_called and not reference.is_within_call
        return self._triton >= (3, 2) or reference.is_called or reference.is_argument

    def _visit(self, label: str, value: Any, *, in_key: bool, is_direct: bool = False) -> None:
        """`in_key` says that Triton's key has the value's text or, for a function that `is_direct`, its hash."""
        self._visits += 1
        if self._visits > MAX_VALUES:
            self._missing.add(only_this_process())
        elif isinstance(value, tl.constexpr):
            self._visit(label, value.value, in_key=in_key)
        elif isinstance(value, enum.Enum) and not libraries.provides(value):
            self._visit(f"{label}={value.name}", value.value, in_key=False)
        elif isinstance(value, _PLAIN):
            self._record(label, repr(value), in_key=in_key)
            if isinstance(value, str) and value.isidentifier():
                self._words.add(value)
        elif isinstance(value, types.MethodType | types.BuiltinMethodType) and not libraries.is_definition(value):
            self._visit(f"{label}.self", value.__self__, in_key=False)
            self._visit(label, getattr(value, "__func__", value.__name__), in_key=False)
        elif is_jit(value) and hasattr(value, "__func__"):  # A bound `constexpr_function`.
            self._visit(f"{label}.self", value.__self__, in_key=False)
            self._visit(label, value.__func__, in_key=in_key, is_direct=is_direct)
        elif libraries.is_definition(value) and not isinstance(value, types.ModuleType):
            text = libraries.name_of(value) if libraries.is_pure(value) else only_this_process()
            self._record(label, text, in_key=in_key)
        else:
            in_key &= is_direct or not (is_jit(value) or isinstance(value, types.FunctionType))
            if (key := (id(value), in_key)) in self._labels:
                (self._links if in_key else self._missing).add(f"{label} is {self._labels[key][0]}")
            else:
                self._labels[key] = label, value  # Keeping the value keeps its id from being used again.
                self._visit_parts(label, value, in_key=in_key)

    def _visit_parts(self, label: str, value: Any, *, in_key: bool) -> None:
        if is_jit(value) or isinstance(value, types.FunctionType):
            return self._visit_function(label, value, in_key=in_key and is_jit(value))
        kind = value if isinstance(value, type | types.ModuleType) else type(value)
        self._record(label, libraries.name_of(kind), in_key=in_key)
        if type(value) is getattr(tl, "tuple", None):
            value = value.values
        if isinstance(value, Mapping):
            self._visit_each(label, ((repr(key), part) for key, part in value.items()), in_key=in_key)
        elif isinstance(value, list | tuple):
            names = getattr(value, "_fields", range(len(value)))
            self._visit_each(label, zip(names, value, strict=True), in_key=in_key)
        elif isinstance(value, set | frozenset):
            self._visit_each(label, enumerate(sorted(value, key=repr)), in_key=in_key)
        elif hasattr(value, "tolist") and not isinstance(value, type):  # The text of a long array is cut short.
            return self._visit(label, value.tolist(), in_key=False)
        elif isinstance(value, types.ModuleType):
            # A `getattr` with a computed name may read any of these.
            constants = ((name, part) for name, part in vars(value).items() if isinstance(part, tl.constexpr))
            self._visit_each(label, constants, in_key=False)
            return self._holders.append((label, value, set()))
        elif isinstance(value, type) and (methods := getattr(value, "hash_attrs", ())):
            for index, method in enumerate(methods):
                self._visit(f"{label}.{index}", method, in_key=in_key, is_direct=True)
            return self._visit_each(label, getattr(value, "__aggregate_defaults__", {}).items(), in_key=False)
        elif libraries.provides(value) and not isinstance(value, types.SimpleNamespace):
            return self._record(label, only_this_process() if " at 0x" in repr(value) else repr(value), in_key=in_key)
        elif not isinstance(value, type):
            self._visit_fields(label, value, in_key=in_key)
        if not libraries.provides(value):
            self._holders.append((label, value, set(_fields_of(value))))
            self._words |= {name for name in _defined_by_user(value) if name in _IMPLICIT_METHODS}
        return None

    def _visit_fields(self, label: str, value: Any, *, in_key: bool) -> None:
        self.runs_user_code |= isinstance(value, threading.local)
        shown = {field.name for field in dataclasses.fields(value) if field.repr} if _has_plain_repr(value) else ()
        for name in sorted(_fields_of(value)):
            self._visit(f"{label}.{name}", getattr(value, name), in_key=in_key and name in shown)
        if not (hasattr(value, "__dict__") or hasattr(value, "__slots__")):  # An extension's object.
            self._record(label, only_this_process() if " at 0x" in repr(value) else repr(value), in_key=in_key)

    def _visit_function(self, label: str, function: Any, *, in_key: bool) -> None:
        self.runs_user_code |= not is_jit(function)
        function = function if is_jit(function) else inspect.unwrap(function)  # As from `@tl.core.builtin`.
        try:
            source = _source_of(function)
            references.parse(source)
        except (OSError, SyntaxError, AttributeError, TypeError):  # A lambda, or a function that has no file.
            return self._record(label, only_this_process(), in_key=False)
        self._record(label, f"{source} {getattr(function, 'noinline', None)}", in_key=in_key)
        written = references.parse(source).literal_defaults
        for name, parameter in inspect.signature(function.fn if is_jit(function) else function).parameters.items():
            if parameter.default is not parameter.empty and name not in written:
                self._visit(f"{label}({name})", parameter.default, in_key=False)
        return self._read_body(label, function, in_key=in_key)

    def _visit_each(self, label: str, parts: Iterable[tuple[object, Any]], *, in_key: bool) -> None:
        for name, part in list(parts):
            self._visit(f"{label}[{name}]", part, in_key=in_key)

    def _read_attributes(self) -> None:
        """Visit every attribute that any source names, on each module, class or object that is passed around whole."""
        while unread := [(label, holder, read) for label, holder, read in self._holders if self._words - read]:
            for label, holder, read in unread:
                names = sorted(self._words - read)
                read.update(names)
                own = vars(holder) if isinstance(holder, types.ModuleType) else _defined_by_user(holder)
                for name in filter(own.__contains__, names):
                    if (part := self._read(holder, name)) is not _ABSENT:
                        self._visit(f"{label}.{name}", part, in_key=False)

    def _read(self, holder: Any, step: str | tuple[Any]) -> Any:
        self.runs_user_code |= _is_computed(holder, step)
        return _step(holder, step)

    def _record(self, label: str, text: str, *, in_key: bool) -> None:
        if not in_key:
            self._missing.add(f"{label} = {text}")


def _source_of(function: Any) -> str:
    return str(function.src) if is_jit(function) else textwrap.dedent(inspect.getsource(function))


def _may_be_global(reference: Reference, value: Any) -> bool:
    """False for a kernel's own variable, whose name a script often uses for a tensor too."""
    if not reference.is_also_local or isinstance(value, tl.constexpr):
        return True
    return reference.is_read_first and isinstance(value, _PLAIN)


def _step(value: Any, step: str | tuple[Any]) -> Any:
    if isinstance(value, tl.constexpr) and step != "value":
        value = value.value
    with suppress(Exception):  # Triton meets the same error, if it comes to that line.
        return getattr(value, step) if isinstance(step, str) else value[step[0]]
    return _ABSENT


def _holds_no_state(value: Any) -> bool:
    """A helper counts too, since its own body is judged when it is visited."""
    if isinstance(value, tl.constexpr):
        value = value.value
    if isinstance(value, types.ModuleType):
        return libraries.is_fixed_module(value)
    return isinstance(value, _PLAIN) or is_jit(value) or libraries.is_from_triton(value)


def _is_computed(holder: Any, step: str | tuple[Any]) -> bool:
    """Whether the step is more than a look-up: a property, a `__getattr__`, or a read of a thread's own value."""
    if isinstance(holder, tl.constexpr):
        holder = holder.value
    if libraries.is_from_triton(holder):
        return False
    if not isinstance(step, str):
        return not isinstance(holder, type) and "__getitem__" in _defined_by_user(holder)
    stored = inspect.getattr_static(holder, step, _ABSENT)
    if stored is _ABSENT or isinstance(holder, threading.local):
        return True
    if isinstance(stored, property):
        return not libraries.provides(stored.fget)
    return "__get__" in _defined_by_user(stored) or "__getattribute__" in _defined_by_user(holder)


def _fields_of(value: Any) -> list[str]:
    if isinstance(value, type | tuple):
        return list(getattr(value, "_fields", ()))
    slots = [name for name, slot in _defined_by_user(value).items() if isinstance(slot, types.MemberDescriptorType)]
    return [*getattr(value, "__dict__", ()), *(name for name in slots if hasattr(value, name))]


def _defined_by_user(value: Any) -> dict[str, Any]:
    kinds = (value if isinstance(value, type) else type(value)).__mro__
    return {name: part for kind in reversed(kinds) if not libraries.provides(kind) for name, part in vars(kind).items()}


def _has_plain_repr(value: Any) -> bool:
    """Whether it is a dataclass whose text is the generated one, which shows its fields."""
    is_generated = hasattr(type(value).__repr__, "__wrapped__") and "__str__" not in _defined_by_user(value)
    return dataclasses.is_dataclass(value) and is_generated
