"""Names Python code that is not torch's: functions and classes, with every value that they can reach.

The name is the digest of a pickle that is never loaded. It has a function's bytecode and not its file, so it is the
same in any script. What cannot be shown to be the same in another process raises `NotPlain`.
"""

import copyreg
import dis
import functools
import hashlib
import importlib.util
import io
import logging
import os
import pickle
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch

from .....utils.log import describe
from .....utils.signals import raise_if_from_signal
from . import NotPlain, origin

MAX_VALUES = 200_000
MAX_ELEMENTS = 4096
_SAMPLE_BYTES = 1 << 20
_PLAIN_OBJECT_BYTES = type("Plain", (), {}).__basicsize__
_HEAP_TYPE = 1 << 9  # The flag of a class that was made at run time.

_PICKLED_AS_IS = (type(None), bool, int, float, str, bytes, tuple, list, dict)
# The rest of the standard library can read files, variables or the time.
_PURE_MODULES = frozenset(
    {"builtins", "math", "cmath", "operator", "functools", "itertools", "collections", "typing", "types", "abc"}
    | {"dataclasses", "enum", "contextlib", "copy", "copyreg", "numbers", "fractions", "re", "string", "bisect"}
    | {"heapq", "warnings", "logging", "inspect", "textwrap", "reprlib", "thread", "__future__"}
)
_IMPURE_BUILTINS = frozenset({"open", "input", "eval", "exec", "globals", "__import__"})
_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
# Of Triton's kernels and tuners. Their other fields are caches.
_TRITON_FIELDS = ("fn", "configs", "keys", "values", "reset_to_zero", "restore_value", "early_config_prune")
_TRITON_KERNELS = ("triton.runtime.jit", "triton.runtime.autotuner")


class PythonCode(pickle.Pickler):
    """The digest of all that is added."""

    def __init__(self) -> None:
        super().__init__(output := io.BytesIO(), protocol=4)
        self.fast = True  # Otherwise the pickle would show which equal strings happen to be one object.
        self.is_distributed = False  # It uses torch.distributed, and so may depend on the rank.
        self.has_foreign = False
        self.operators: set[str] = set()  # The custom ones.
        self._output = output
        self._seen: dict[int, tuple[int, object]] = {}
        self._count = 0

    def add(self, value: object, what: str) -> None:
        try:
            self.dump(value)
        except Exception as error:  # An object's own `__reduce__` may raise anything.
            raise_if_from_signal(error)
            cause = (
                str(error)
                if isinstance(error, NotPlain)
                else f"it reaches a value that has no name ({describe(error)})"
            )
            raise NotPlain(f"{what} cannot be named: {cause}") from None

    def digest(self) -> str:
        return hashlib.sha256(self._output.getvalue()).hexdigest()

    def persistent_id(self, value: Any) -> Any:
        """What is pickled in place of a value, or `None` for the value itself."""
        self._count += 1
        if self._count > MAX_VALUES:
            raise NotPlain(f"it reaches more than {MAX_VALUES} values")
        if type(value) in _PICKLED_AS_IS:
            return None
        if type(value) in (set, frozenset):
            return "set", sorted(value, key=repr)
        if id(value) in self._seen:
            return "again", self._seen[id(value)][0]
        self._seen[id(value)] = len(self._seen), value
        return self._describe(value)

    def _describe(self, value: Any) -> Any:
        if origin.is_operator(value):
            return self._operator(value)
        if isinstance(value, torch._library.custom_ops.CustomOpDef):
            return "definition", value._opoverload
        if isinstance(value, torch._ops.HigherOrderOperator):
            return self._provided(type(value)), value.__name__
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        if isinstance(value, logging.Logger):
            return "a logger"
        if isinstance(value, types.ModuleType):
            return self._module(value)
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, types.CodeType):
            return _code(value)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, types.BuiltinFunctionType) and isinstance(value.__self__, types.ModuleType | None):
            return self._provided(value) if origin.is_provided(value) else self._extension(value)
        return self._object(value)

    def _operator(self, operator: Any) -> Any:
        if not origin.is_custom_operator(operator):
            self.is_distributed |= origin.namespace_of(operator) in origin.DISTRIBUTED_NAMESPACES
            return str(operator)
        if not hasattr(operator, "_schema"):  # A packet of overloads.
            return [getattr(operator, overload) for overload in operator.overloads()]
        self.has_foreign = True
        self.operators.add(str(operator))
        definition = torch._library.custom_ops.OPDEFS.get(operator.name())
        # The dispatcher does not give back a function that was registered with `Library.impl`, nor any in C++.
        if definition is None or _has_other_kernels(operator, definition):
            raise NotPlain(f"{operator} is not defined by torch.library.custom_op alone")
        fields = {name: part for name, part in vars(definition).items() if name not in ("_lib", "_backend_fn_callers")}
        rules = torch._library.simple_registry.singleton.find(operator.name()).torch_dispatch_rules._data
        overrides = operator.py_kernels, operator.python_key_table, rules
        decomposition = torch._decomp.decomposition_table.get(operator)
        return str(operator._schema), fields, list(map(dict, overrides)), decomposition

    def _tensor(self, tensor: torch.Tensor) -> Any:
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.is_cpu
        if not is_plain or tensor.numel() > MAX_ELEMENTS:
            raise NotPlain(f"it holds a {type(tensor).__name__} of shape {tuple(tensor.shape)} on {tensor.device}")
        return str(tensor.dtype), tuple(tensor.shape), tensor.stride(), repr(tensor.tolist())

    def _module(self, module: types.ModuleType) -> Any:
        """A module that is used as a value may be asked for any attribute."""
        if isinstance(module, torch._ops._Ops | torch._ops._OpNamespace):
            if module.__name__.rpartition(".")[2] not in origin.TORCH_NAMESPACES:
                raise NotPlain(f"it looks operators up in {module.__name__}")
            return module.__name__
        if origin.is_provided(module):
            return self._provided(module)
        return {name: part for name, part in vars(module).items() if not name.startswith("__")}

    def _function(self, function: types.FunctionType) -> Any:
        if origin.is_provided(function):
            is_global = getattr(sys.modules.get(function.__module__), function.__name__, None) is function
            is_wrapper = origin.has_foreign_code(function) or not is_global
            return self._provided(function), origin.closure_of(function) if is_wrapper else None
        self.has_foreign = True
        scope = function.__globals__ | origin.closure_of(function)
        attributes = {name: part for name, part in vars(function).items() if "dynamo" not in name}
        reached = list(self._reached_from(function.__code__, scope))
        return function.__code__, function.__defaults__, function.__kwdefaults__, attributes, reached

    def _class(self, kind: type) -> Any:
        if origin.is_provided(kind):
            return self._provided(kind)
        self.has_foreign = True
        if not kind.__flags__ & _HEAP_TYPE or isinstance(vars(kind).get("__new__"), types.BuiltinFunctionType):
            return self._extension(kind)
        members = {name: part for name, part in vars(kind).items() if _is_member(name, part)}
        return kind.__qualname__, kind.__bases__, type(kind), members

    def _object(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, types.MethodType):
            return value.__func__, value.__self__
        if isinstance(value, staticmethod | classmethod | functools._lru_cache_wrapper):
            return kind, value.__wrapped__
        if isinstance(value, property):
            return value.fget, value.fset
        if isinstance(value, types.MappingProxyType):
            return dict(value)
        if any(base.__module__ in _TRITON_KERNELS for base in kind.__mro__) and hasattr(value, "fn"):
            return kind, {name: getattr(value, name, None) for name in (*_TRITON_FIELDS, "src", "do_not_specialize")}
        if _has_only_attributes(value):
            return kind, vars(value)  # Its `__getstate__` might leave something out.
        reduced = None if kind in copyreg.dispatch_table else value.__reduce_ex__(4)
        if isinstance(reduced, str):  # It would be pickled by its name alone.
            return (kind, reduced) if origin.is_provided(value) else self._extension(value)
        return None

    def _provided(self, value: Any) -> str:
        module = origin.module_of(value)
        name = getattr(value, "__qualname__", "")
        package = module.partition(".")[0]
        is_impure = package in sys.stdlib_module_names and not {package, package.lstrip("_")} & _PURE_MODULES
        if is_impure:
            raise NotPlain(f"it uses {module}, which can read what is outside the program")
        self.is_distributed |= module.startswith("torch.distributed")
        return f"{module}.{name}"

    def _extension(self, value: Any) -> Any:
        """Compiled code is named by its library's size and both its ends, which hold the build's id and its symbols."""
        self.has_foreign = True
        module = str(getattr(value, "__module__", None))
        path = getattr(sys.modules.get(module), "__file__", None)
        if path is None:
            raise NotPlain(f"it uses {value!r:.60}, which has no source")
        with open(path, "rb") as file:
            size, head = os.fstat(file.fileno()).st_size, file.read(_SAMPLE_BYTES)
            file.seek(max(0, size - _SAMPLE_BYTES))
            sample = hashlib.sha256(head + file.read()).hexdigest()
        version = getattr(sys.modules.get(module.partition(".")[0]), "__version__", None)
        return module, getattr(value, "__name__", None), str(version), size, sample

    def _reached_from(self, code: types.CodeType, scope: dict[str, Any]) -> Iterator[Any]:
        """The value of each global, closure variable and import that the code reads, followed through modules."""
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        self.is_distributed |= "distributed" in code.co_names
        for at, step in enumerate(steps):
            if step.opname == "IMPORT_NAME":
                yield from _imported(step.argval, steps[at - 2].argval, steps[at - 1].argval, code, scope)
            elif step.opname in _LOADS and step.argval in scope:
                yield self._follow(scope[step.argval], steps[at + 1 :])
            elif step.opname in _LOADS and step.argval in _IMPURE_BUILTINS:
                raise NotPlain(f"it calls {step.argval}")
        for constant in code.co_consts:
            if isinstance(constant, types.CodeType):
                yield from self._reached_from(constant, scope)

    def _follow(self, value: Any, steps: list[dis.Instruction]) -> Any:
        for step in steps:
            is_namespace = isinstance(value, types.ModuleType) or origin.module_of(value).startswith("torch.backends")
            if step.opname not in _ATTRIBUTE_LOADS or not is_namespace:
                break
            if origin.is_provided(value):
                self._provided(value)
            value = getattr(value, step.argval, "absent")
        return value


def _code(code: types.CodeType) -> Any:
    names = code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    arguments = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
    return code.co_code, code.co_consts, names, arguments, getattr(code, "co_exceptiontable", b"")


def _imported(name: str, level: int, members: Any, code: types.CodeType, scope: dict[str, Any]) -> Iterator[Any]:
    """For an import inside a function. It is not run here, since that could change the program."""
    name = importlib.util.resolve_name("." * level + name, scope.get("__package__"))
    module = sys.modules.get(name)
    if module is None or (module is torch and "ops" in code.co_names):
        raise NotPlain(f"it imports {name} as it runs")
    if origin.is_provided(module) or not members:
        yield module
    for member in members or ():
        if not hasattr(module, member):
            raise NotPlain(f"it imports {name}.{member} as it runs")
        yield getattr(module, member)


def _is_member(name: str, part: Any) -> bool:
    """False for what Python itself keeps in a class, such as its module's name and the descriptors of its slots."""
    if isinstance(part, types.MemberDescriptorType | types.GetSetDescriptorType) or name == "_abc_impl":
        return False
    return not name.startswith("__") or callable(part) or isinstance(part, classmethod | property)


def _has_only_attributes(value: Any) -> bool:
    """Whether `vars` shows all of an object. Slots, and a base class in C, make it larger than a plain one."""
    kind = type(value)
    is_small = kind.__basicsize__ <= _PLAIN_OBJECT_BYTES and not kind.__itemsize__
    return is_small and hasattr(value, "__dict__") and not any(vars(base).get("__slots__") for base in kind.__mro__)


def _has_other_kernels(operator: Any, definition: Any) -> bool:
    """A fake, which torch 2.7 registers through a library of its own, comes before any kernel for `Meta`."""
    prefix = operator.name().replace("::", "/") + "/"
    registered = {key for key in torch.library._impls if key.startswith(prefix) and key != f"{prefix}Meta"}
    is_overridden = "(inactive)" in torch._C._dispatch_dump(operator.name())
    return is_overridden or not registered <= definition._lib._op_impls
