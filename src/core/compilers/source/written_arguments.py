"""Finds, from a kernel's source, the pointer arguments that it may write through.

It follows each pointer through assignments and helpers. One that is handed to anything not known to only read counts
as written, so a mistake costs a needless copy, and never corrupts a tensor.
"""

import ast
import inspect
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from .references import is_jit, module_of, scope_of

_LOADS = {"load", "load_tensor_descriptor", "_experimental_descriptor_load"}
_PASSES_POINTER_ON = {
    *("make_block_ptr", "advance", "make_tensor_descriptor", "multiple_of", "max_contiguous", "max_constancy"),
    *("to", "cast", "where", "broadcast_to", "reshape", "view", "expand_dims", "trans", "permute", "gather"),
    *("static_assert", "static_print", "device_print", "assume", "len", "isinstance"),
}
_DESCRIBES_POINTER = {"dtype", "type", "shape", "strides", "block_shape", "block_type", "numel"}
_MAX_CALL_DEPTH = 16
# An address that was an integer, or that is inside a descriptor which the program has filled in.
_MAKES_POINTER = re.compile("pointer_type|_descriptor_store|reinterpret_tensor_descriptor")

Pointers = frozenset[str]
_NONE: Pointers = frozenset()
_Calls = dict[object, "_Function"]  # The calls analysed so far, by callee and arguments.


def written_by(kernel: Any, pointers: Collection[str]) -> Pointers:
    return _Function(kernel, {name: frozenset([name]) for name in pointers}, 0, {}).written


def reaches_other_memory(kernel: Any, sources: Iterable[str], large_integers: Collection[str]) -> bool:
    """Whether it may write through an address that does not come from a pointer argument."""
    return any(map(_MAKES_POINTER.search, sources)) or bool(large_integers and written_by(kernel, large_integers))


class _Function:
    """The analysis of one call of a function: for each variable, the kernel's arguments that it may point into."""

    def __init__(self, function: Any, given: Mapping[str, Pointers], depth: int, calls: _Calls) -> None:
        self.written = self.returned = _NONE
        self._variables, self._depth, self._calls = dict(given), depth, calls
        self._scope = scope_of(function)
        nodes = [node for statement in function.parse().body[0].body for node in ast.walk(statement)]
        self._locals = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        self._locals |= set(inspect.signature(function.fn).parameters)
        before = None
        while before != self._variables:  # A loop may use a variable above its assignment.
            before = dict(self._variables)
            for node in nodes:
                self._read(node)

    def _read(self, node: ast.AST) -> None:
        if isinstance(node, ast.Assign):
            self._assign(node.targets, node.value)
        elif isinstance(node, ast.AugAssign | ast.AnnAssign | ast.NamedExpr):
            self._assign([node.target], node.value)
        elif isinstance(node, ast.For | ast.comprehension):
            self._assign([node.target], node.iter)
        elif isinstance(node, ast.Return):
            self.returned |= self._pointers_in(node.value)
        elif isinstance(node, ast.Call):
            self._call(node)

    def _assign(self, targets: list[ast.expr], value: ast.expr | None) -> None:
        if pointers := self._pointers_in(value):
            for name in (node.id for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)):
                self._variables[name] = self._variables.get(name, _NONE) | pointers

    def _pointers_in(self, node: ast.AST | None) -> Pointers:
        if node is None or isinstance(node, ast.Compare):
            return _NONE
        if isinstance(node, ast.Name):
            return self._variables.get(node.id, _NONE)
        if isinstance(node, ast.Attribute) and node.attr in _DESCRIBES_POINTER:
            return _NONE
        if isinstance(node, ast.Call):
            return self._call(node)
        return _NONE.union(*map(self._pointers_in, ast.iter_child_nodes(node)))

    def _call(self, node: ast.Call) -> Pointers:
        """Notes what the call may write, and returns what its result may point into."""
        positional = [self._pointers_in(argument) for argument in node.args]
        named = {str(keyword.arg): self._pointers_in(keyword.value) for keyword in node.keywords}
        if not (given := self._pointers_in(node.func).union(*positional, *named.values())):
            return _NONE
        callee = self._global(node.func)
        if callee is not None and module_of(callee) == "triton.language.random":
            return _NONE
        if is_jit(callee) and self._depth < _MAX_CALL_DEPTH and _binds_plainly(node, callee):
            bound = dict(zip(inspect.signature(callee.fn).parameters, positional, strict=False)) | named
            if (key := (id(callee), frozenset(bound.items()))) not in self._calls:
                self._calls[key] = _Function(callee, bound, self._depth + 1, self._calls)
            self.written |= self._calls[key].written
            return self._calls[key].returned
        if callee is None:  # A method of a tensor or descriptor, or one of Python's own functions.
            name = getattr(node.func, "attr", None) or ("" if self._is_local(node.func) else ast.unparse(node.func))
        else:
            name = getattr(callee, "__name__", "") if module_of(callee).startswith("triton.") else ""
        if name not in _LOADS | _PASSES_POINTER_ON:
            self.written |= given
        return _NONE if name in _LOADS else given

    def _is_local(self, node: ast.expr) -> bool:
        return isinstance(node, ast.Name) and node.id in self._locals

    def _global(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Attribute):
            owner = self._global(node.value)
            return None if owner is None else getattr(owner, node.attr, None)
        return self._scope.get(node.id) if isinstance(node, ast.Name) and not self._is_local(node) else None


def _binds_plainly(call: ast.Call, callee: Any) -> bool:
    if not hasattr(callee, "fn") or any(isinstance(argument, ast.Starred) for argument in call.args):
        return False
    has_rest = callee.fn.__code__.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    return not has_rest and all(keyword.arg for keyword in call.keywords)
