"""Repeats a call of `ast.parse` that another thread has spoiled.

Python 3.11.0 to 3.11.7 keep one count of the parser's depth for all threads (CPython's gh-106905). If a collection lets
a second thread parse, the first gets a `SystemError`. Our compile threads parse kernels beside the program, so the
thread that fails may be theirs or the program's.
"""

from collections.abc import Callable
from typing import Any

from .. import patch_table
from ..patches import Patches

_RETRIES = 100


def install(patches: Patches) -> None:
    patches.apply(patch_table.AST_PARSE, _parse)


def _parse(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    for _ in range(_RETRIES):
        try:
            return original(*args, **kwargs)
        except SystemError as error:
            if "recursion depth mismatch" not in str(error):
                raise
    return original(*args, **kwargs)
