"""Recognises a wrapper that hands its arguments to a function unchanged, and returns that function's result.

Programs wrap the compiler's last stage like this to count or time compiles. We follow every path through the wrapper's
bytecode, since a lambda or a pickled function has no source. Any other wrapper is taken to change the result.
"""

import dis
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import wrapt

from .references import scope_of

_MAX_WRAPPERS = 16
_MAX_STEPS = 5000
# With these a wrapper could change its arguments, or the settings that the wrapped function reads.
_CHANGING_NAMES = {"setattr", "__setattr__", "update", "pop", "setdefault", "patch", "putenv", "knobs"}
_RETURN_NONE = ("append", "print")
_GATHERING = (
    "BUILD_TUPLE",
    "BUILD_LIST",
    "BUILD_MAP",
    "BUILD_CONST_KEY",
    "LIST_",
    "DICT_",
    "CALL_INTRINSIC",
    "PRECALL",
)
_ONLY_POPPING = ("POP_", "STORE_", "DELETE_", "JUMP", "NOP", "NOT_TAKEN", "KW_NAMES", "EXTENDED", "RESUME", "MAKE_CELL")
_PATH_ENDS = ("RAISE", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE")


class _Value(NamedTuple):
    """What is known of a value on the stack."""

    kind: str  # "argument", "name", "constant", "parts", "result", or "other".
    detail: Any = None  # The name, the constant, the parts, or the name of the function that gave the result.


_OTHER, _NONE = _Value("other"), _Value("constant", None)


def passes_through(value: Any, is_original: Callable[[Any], bool], depth: int = 0) -> bool:
    """Whether a call of `value` ends in the original function, with the same arguments and the same result."""

    def leads_to_original(inner: Any) -> bool:
        return inner is not value and passes_through(inner, is_original, depth + 1)

    if is_original(value):
        return True
    if depth > _MAX_WRAPPERS:
        return False
    if type(value) is staticmethod:
        return leads_to_original(value.__func__)
    if issubclass(type(value), wrapt.FunctionWrapper | wrapt.BoundFunctionWrapper):
        wrapper = value._self_wrapper  # It is called with the wrapped function as its first argument.
        if type(wrapper) is not types.FunctionType:
            return False
        return _callee(wrapper.__code__) == wrapper.__code__.co_varnames[0] and leads_to_original(value.__wrapped__)
    if type(value) is not types.FunctionType:
        return False
    callee = _callee(value.__code__)
    return callee is not None and leads_to_original({**scope_of(value), **(value.__kwdefaults__ or {})}.get(callee))


@functools.lru_cache(maxsize=64)
def _callee(code: types.CodeType) -> str | None:
    """The name of the function to which the code passes its arguments, if it returns nothing but that one's result."""
    if not _CHANGING_NAMES.isdisjoint(code.co_names):
        return None
    returned = set(_returned_by(code)) - {_NONE}
    if len(returned) != 1:
        return None
    value = returned.pop()
    return value.detail if value.kind == "result" else None


def _returned_by(code: types.CodeType) -> Iterator[_Value]:
    """Yields `_OTHER` too for a path that changes an argument or the environment."""
    bytecode = dis.Bytecode(code)
    steps = list(bytecode)
    index_of = {step.offset: index for index, step in enumerate(steps)}
    parameters = inspect.getargs(code)
    arguments = {name: _Value("argument", name) for name in (*parameters.args, parameters.varargs, parameters.varkw)}
    paths: list[tuple[int, list[_Value], dict[Any, _Value]]] = [(0, [], arguments)]
    seen = set()
    while paths:
        index, stack, variables = paths.pop()
        state = index, tuple(stack), frozenset(variables.items())
        if state in seen:
            continue
        seen.add(state)
        step = steps[index]
        if len(seen) > _MAX_STEPS or _changes_an_input(step, stack):
            yield _OTHER
            return
        if step.opname.startswith("RETURN"):
            yield _Value("constant", step.argval) if step.opname == "RETURN_CONST" else stack[-1]
            continue
        for handler in getattr(bytecode, "exception_entries", ()):
            if handler.start <= step.offset < handler.end:
                paths.append((index_of[handler.target], [_OTHER] * (handler.depth + handler.lasti + 1), variables))
        if step.opcode in dis.hasjrel + dis.hasjabs and not ("IF_TRUE" in step.opname and stack[-1] == _NONE):
            paths.append((index_of[step.argval], *_after(step, stack, variables, jump=True)))
        if not step.opname.startswith(_PATH_ENDS):
            paths.append((index + 1, *_after(step, stack, variables, jump=False)))


def _changes_an_input(step: dis.Instruction, stack: list[_Value]) -> bool:
    if not step.opname.startswith(("STORE_ATTR", "DELETE_ATTR", "STORE_SUBSCR", "DELETE_SUBSCR")):
        return False
    target = stack[-1 if step.opname.endswith("ATTR") else -2]
    return target.kind == "argument" or target.detail == "environ"


def _after(
    step: dis.Instruction, stack: list[_Value], variables: dict[Any, _Value], *, jump: bool
) -> tuple[list[_Value], dict[Any, _Value]]:
    """The stack and the variables after one instruction."""
    name, stack, variables = step.opname, list(stack), dict(variables)
    growth = dis.stack_effect(step.opcode, step.arg, jump=jump)
    if name.startswith(("LOAD_FAST", "STORE_FAST", "LOAD_DEREF", "STORE_DEREF")):
        actions = [word for word in name.split("_") if word in ("LOAD", "STORE")]  # Python 3.13 joins two in one.
        for action, variable in zip(actions, step.argval if len(actions) > 1 else [step.argval], strict=True):
            if action == "LOAD":
                stack.append(variables.get(variable, _Value("name", variable)))
            else:
                variables[variable] = stack.pop()
    elif name in ("LOAD_GLOBAL", "LOAD_CONST", "LOAD_SMALL_INT", "PUSH_NULL"):
        kind = "name" if name == "LOAD_GLOBAL" else "constant"
        stack += [_Value(kind, step.argval)] + [_NONE] * (growth - 1)
    elif name in ("LOAD_ATTR", "LOAD_METHOD"):
        stack[-1:] = [_Value("other", step.argval)] + [_NONE] * growth
    elif name in ("SWAP", "ROT_TWO"):
        other = -(step.arg or 2)
        stack[-1], stack[other] = stack[other], stack[-1]
    elif name == "COPY":
        stack.append(stack[-step.argval])
    elif name.startswith(_ONLY_POPPING) or name == "COPY_FREE_VARS" or (name == "TO_BOOL" and stack[-1] == _NONE):
        del stack[len(stack) + growth :]
    elif growth > 0 and not name.startswith(_GATHERING):
        stack[-1:] = [_OTHER] * (growth + bool(stack))
    else:
        kept = len(stack) + growth - 1
        stack[kept:] = [_outcome(step, stack[kept:])]
    return stack, variables


def _outcome(step: dis.Instruction, operands: list[_Value]) -> _Value:
    if step.opname.startswith(_GATHERING):
        return _Value("parts", tuple(operands))
    if step.opname.startswith("CALL"):
        function, *given = [value for value in _flattened(operands) if value != _NONE] or [_OTHER]
        if function.detail in _RETURN_NONE:
            return _NONE
        is_unchanged = all(value.kind == "argument" or _names_keywords(value) for value in given)
        return _Value("result", function.detail) if is_unchanged and function.kind in ("name", "argument") else _OTHER
    is_indexing = step.opname == "BINARY_SUBSCR" or step.argrepr == "[]"
    if is_indexing and operands[0].kind == "parts" and operands[1].detail in (-1, len(operands[0].detail) - 1):
        return _Value(*operands[0].detail[-1])  # As in `(count(), original(*args))[1]`.
    return _OTHER


def _flattened(values: Any) -> Iterator[_Value]:
    for value in values:
        yield from _flattened(value.detail) if value.kind == "parts" else [value]


def _names_keywords(value: _Value) -> bool:
    return value.kind == "constant" and type(value.detail) is tuple
