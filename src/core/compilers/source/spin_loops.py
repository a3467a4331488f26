"""Finds, in a kernel's source, a loop whose end depends on what it reads from memory."""

import ast
import functools
import re
from collections.abc import Iterator

import triton.language as tl

_READS = re.compile("load|atomic|asm|extern")
_BRANCH_IN_ASSEMBLY = re.compile(r"\b(bra|s_cbranch\w*)\b")
_ARITHMETIC = {*vars(tl), "to", "min", "max", "int", "float", "range"}


@functools.lru_cache(maxsize=1024)
def has_spin_loop(source: str) -> bool:
    if "inline_asm" in source and _BRANCH_IN_ASSEMBLY.search(source):
        return True
    loops = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.While))
    return "while" in source and any(map(_ends_on_memory, loops))


def _ends_on_memory(loop: ast.While) -> bool:
    from_memory: set[str] = set()
    while new := set(_assigned_from_memory(loop, from_memory)) - from_memory:
        from_memory |= new
    return _reads(loop.test, from_memory)


def _assigned_from_memory(loop: ast.While, from_memory: set[str]) -> Iterator[str]:
    for statement in ast.walk(loop):
        if isinstance(statement, ast.If):
            depends_on: ast.AST | None = statement.test
        elif isinstance(statement, ast.Assign | ast.AugAssign | ast.AnnAssign):
            depends_on = statement.value
        else:
            continue
        if depends_on and _reads(depends_on, from_memory):
            names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
            yield from (name.id for name in names if isinstance(name.ctx, ast.Store))


def _reads(expression: ast.AST, from_memory: set[str]) -> bool:
    """A call of a helper counts as a read."""
    for node in ast.walk(expression):
        if isinstance(node, ast.Name) and node.id in from_memory:
            return True
        if isinstance(node, ast.Call):
            callee = ast.unparse(node.func).rpartition(".")[2]
            if callee not in _ARITHMETIC or _READS.search(callee):
                return True
    return False
