"""What the source of a kernel, or of a function that it calls, refers to outside itself."""

import ast
import functools
import sys
import types
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ...utils.signals import suppress


@dataclass(frozen=True)
class Reference:
    """A name, and the attributes and constant indices that follow it, as in `settings.SIZES["small"]`."""

    name: str
    steps: tuple[str | tuple[Any], ...]  # An attribute is a string, and an index is `(index,)`.
    is_also_local: bool  # The function assigns to the name, so it may never read the global.
    is_read_first: bool  # It is read before its first assignment.
    is_called: bool
    is_argument: bool
    is_within_call: bool

    def __str__(self) -> str:
        return self.name + "".join(f".{step}" if isinstance(step, str) else f"[{step[0]!r}]" for step in self.steps)


@dataclass(frozen=True)
class Source:
    """What the source of one function refers to."""

    references: tuple[Reference, ...]
    words: frozenset[str]  # Its attribute names and strings: all that it may look up on an object that it is handed.
    literal_defaults: frozenset[str]  # The parameters whose default value is a literal.
    imports: tuple[ast.Import | ast.ImportFrom, ...]  # Only a function that runs as Python can have any.


@functools.lru_cache(maxsize=1024)
def parse(text: str) -> Source:
    function: Any = ast.parse(text).body[0]
    nodes = [node for statement in function.body for node in ast.walk(statement)]
    parents = {child: node for node in nodes for child in ast.iter_child_nodes(node)}
    parameters = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
    names = sorted((node for node in nodes if isinstance(node, ast.Name)), key=lambda n: (n.lineno, n.col_offset))
    assigned = {node.id: node.lineno for node in reversed(names) if isinstance(node.ctx, ast.Store)}
    reads = [node for node in names if isinstance(node.ctx, ast.Load) or isinstance(parents.get(node), ast.AugAssign)]
    references = [_reference(node, parents, assigned.get(node.id)) for node in reads if node.id not in parameters]
    words = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    words |= {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    return Source(
        tuple(dict.fromkeys(references)),
        frozenset(filter(str.isidentifier, words)),
        _literal_defaults(function.args),
        tuple(node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)),
    )


def scope_of(function: Any) -> Mapping[str, Any]:
    """The globals and closure of a Python function, or of a `@triton.jit` one."""
    python = function.fn if is_jit(function) else function
    closure = {}
    for name, cell in zip(python.__code__.co_freevars, python.__closure__ or (), strict=True):
        with suppress(ValueError):  # The cell is still empty.
            closure[name] = cell.cell_contents
    return function.__globals__ | closure if closure else function.__globals__  # type: ignore[no-any-return]


def imported_by(source: Source, scope: Mapping[str, Any]) -> dict[str, Any]:
    """What the function's own imports give. Triton runs them too, if it comes to those lines."""
    imported: dict[str, Any] = {}
    for statement in source.imports:
        with suppress(ImportError):
            code = compile(ast.Module([statement], []), "<import>", "exec")
            exec(code, {name: scope.get(name) for name in ("__name__", "__package__")}, imported)
    return imported


def is_jit(value: object) -> bool:
    jit = sys.modules["triton.runtime.jit"]
    return isinstance(value, getattr(jit, "JITCallable", jit.JITFunction))


def module_of(value: Any) -> str:
    """Where a module, class or function, or the class of any other value, is defined."""
    if isinstance(value, types.ModuleType):
        return value.__name__
    is_definition = isinstance(value, type | types.FunctionType | types.BuiltinFunctionType) or is_jit(value)
    return str(getattr(value if is_definition else type(value), "__module__", None) or "builtins")


def _literal_defaults(arguments: ast.arguments) -> frozenset[str]:
    positional = zip(reversed(arguments.posonlyargs + arguments.args), reversed(arguments.defaults), strict=False)
    return frozenset(
        parameter.arg
        for parameter, default in [*positional, *zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)]
        if default and all(node.id in ("tl", "float") for node in ast.walk(default) if isinstance(node, ast.Name))
    )


def _reference(name: ast.Name, parents: Mapping[ast.AST, ast.AST], assigned_in_line: int | None) -> Reference:
    node: ast.AST = name
    steps: list[str | tuple[Any]] = []
    while isinstance(parent := parents.get(node), ast.Attribute | ast.Subscript) and parent.value is node:
        if isinstance(parent, ast.Attribute):
            steps.append(parent.attr)
        elif isinstance(parent.slice, ast.Constant):
            steps.append((parent.slice.value,))
        else:
            break
        node = parent
    is_called = isinstance(parent, ast.Call) and parent.func is node
    calls = sum(isinstance(outer, ast.Call) for outer in _ancestors(node, parents))
    return Reference(
        name.id,
        tuple(steps),
        is_also_local=assigned_in_line is not None,
        is_read_first=assigned_in_line is None or name.lineno <= assigned_in_line,
        is_called=is_called,
        is_argument=isinstance(parent, ast.Call | ast.keyword) and not is_called,
        is_within_call=calls > is_called,
    )


def _ancestors(node: ast.AST, parents: Mapping[ast.AST, ast.AST]) -> Iterator[ast.AST]:
    while node in parents:
        yield (node := parents[node])
