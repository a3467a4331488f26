"""Tells the program's own files from those of torch, of Python and of this library."""

import contextlib
import os
import sys

_OURS = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))


def is_users_file(path: str) -> bool:
    torch = os.path.dirname(str(sys.modules["torch"].__file__))
    return not path.startswith((torch + os.sep, _OURS + os.sep, contextlib.__file__))
