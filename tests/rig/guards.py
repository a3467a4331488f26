"""Finds every `with faults.guard(...)` block in the library's source, and makes one of them fail in a rank."""

import ast
import contextlib
import os
import pickle
import sys
import sysconfig
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import compile_once
from compile_once.core.archive.location import ArchiveLocation
from compile_once.core.utils import faults, signals

SOURCE = Path(compile_once.__file__).parent
MESSAGE = "this step was made to fail"
_STANDARD_LIBRARY = (sysconfig.get_path("stdlib"), "<frozen")
_NOT_STEPS = (__file__, faults.__file__, signals.__file__)

failing = None  # The guard whose step fails in this process.


@dataclass(frozen=True)
class Guard:
    name: str  # As in `core/job.py:barrier#2`, the second guarded block of that function.
    file: str
    header: range  # The lines of the `with` clause.
    lines: frozenset  # Those of the block, but for any under `user_code()`, whose errors are not the library's.


def find_all():
    return [guard for path in sorted(SOURCE.rglob("*.py")) for guard in _find_in(path)]


def _find_in(path):
    tree = ast.parse(path.read_text())
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    calls = [node for node in ast.walk(tree) if _is_guard_call(node)]
    # A guard may be returned by a helper, or kept in a variable, before it is entered.
    aliases = {each.name: each.body[-1].value for each in functions if getattr(each.body[-1], "value", None) in calls}
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign) and node.value in calls:
            aliases[_last_name(node.targets[0])] = node.value
    entered, counts = set(), Counter()
    for block in sorted((node for node in ast.walk(tree) if isinstance(node, ast.With)), key=lambda node: node.lineno):
        given = [item.context_expr for item in block.items]
        used = {each if each in calls else aliases.get(_last_name(each)) for each in given} - {None}
        if used:
            entered |= used
            function = [each.name for each in functions if each.lineno <= block.lineno <= each.end_lineno][-1]
            counts[function] += 1
            name = f"{path.relative_to(SOURCE)}:{function}#{counts[function]}"
            yield Guard(name, str(path), range(block.lineno, given[-1].end_lineno + 1), _own_lines(block))
    lost = [call.lineno for call in calls if call not in entered]
    assert not lost, f"{path} makes guards on lines {lost}, but no `with` statement is seen to enter them"


def _own_lines(block):
    lines = set(range(block.body[0].lineno, block.end_lineno + 1))
    for node in ast.walk(block):
        entered = [_last_name(item.context_expr) for item in getattr(node, "items", ())]
        if node is not block and "user_code" in entered:
            lines -= set(range(node.lineno, node.end_lineno + 1))
    return frozenset(lines)


def _is_guard_call(node):
    return isinstance(node, ast.Call) and _last_name(node) == "guard"


def _last_name(node):
    node = getattr(node, "func", node)
    return getattr(node, "attr", None) or getattr(node, "id", None)


def make_fail(guard, folder):
    """Whenever the block runs, its first call of Python code outside the standard library raises.

    That is so only in the first process to get there, since a failure that its peers do not share can hang them.
    """
    global failing
    failing = guard
    for owner in (faults.Faults, ArchiveLocation):
        owner.guard = _wrapped(owner.guard, guard, folder / "failed-in")


def run_with_failure(guard, folder, pickled_work):
    """For a spawned process. It joins the job as it imports Triton, which unpickling its work does."""
    if guard:
        make_fail(guard, folder)
    pickle.loads(pickled_work)()


def has_failed(folder):
    return os.path.lexists(folder / "failed-in")


def _is_step(code):
    file = code.co_filename
    is_standard = file.startswith(_STANDARD_LIBRARY) and "site-packages" not in file
    return not is_standard and file not in _NOT_STEPS and code.co_name != "__del__"


def _wrapped(original, guard, marker):
    return lambda *args, **kwargs: _Failing(original(*args, **kwargs), guard, marker)


class _Failing:
    def __init__(self, real, guard, marker):
        self._real, self._guard, self._marker = real, guard, marker
        self._frame = None

    def __enter__(self):
        self._real.__enter__()
        caller = sys._getframe(1)
        if caller.f_code.co_filename == self._guard.file and caller.f_lineno in self._guard.header:
            self._frame = caller
            sys.setprofile(self._on_event)

    def __exit__(self, *error):
        if self._frame:
            self._frame = None
            sys.setprofile(None)
        return self._real.__exit__(*error)

    def _on_event(self, frame, event, _):
        if event != "call" or self._frame.f_lineno not in self._guard.lines or not _is_step(frame.f_code):
            return
        sys.setprofile(None)
        with contextlib.suppress(FileExistsError):
            os.symlink(str(os.getpid()), self._marker)
        if os.readlink(self._marker) == str(os.getpid()):
            raise RuntimeError(MESSAGE)
