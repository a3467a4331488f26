"""Finds, from a kernel's source, the integer arguments that say where it works, and not how much."""

import ast
import functools
import re

_RANDOM = re.compile(r"rand\w*|philox")


@functools.lru_cache(maxsize=1024)
def offsets_and_seeds(source: str) -> frozenset[str]:
    """The names that are only ever added to something, or handed to a random generator."""
    nodes = list(ast.walk(ast.parse(source)))
    operands: set[ast.AST] = set()
    for node in nodes:
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
            operands |= {node.left, node.right}
        elif isinstance(node, ast.AugAssign) and isinstance(node.op, ast.Add):
            operands.add(node.value)
        elif isinstance(node, ast.Call) and _RANDOM.fullmatch(ast.unparse(node.func).rpartition(".")[2]):
            operands |= {*node.args, *(keyword.value for keyword in node.keywords)}
    # `(n + BLOCK - 1) // BLOCK` counts blocks.
    divisions = (node for node in nodes if isinstance(node, ast.BinOp) and isinstance(node.op, ast.FloorDiv))
    operands -= {part for division in divisions for part in ast.walk(division)}
    names = [node for node in nodes if isinstance(node, ast.Name)]
    return frozenset({name.id for name in names} - {name.id for name in names if name not in operands})
