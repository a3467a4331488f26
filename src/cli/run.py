"""`compile-once run`: runs a script as Python would, with the library already active."""

import argparse
import builtins
import importlib.util
import os
import pkgutil
import runpy
import sys
from collections.abc import Callable
from importlib.machinery import SourceFileLoader, SourcelessFileLoader
from types import ModuleType

from ..core import auto
from ..core.errors import CompileOnceError
from ._common import Commands


def register(commands: Commands) -> None:
    parser = commands.add_parser(
        "run",
        help="run a script or module with the library active",
        usage="%(prog)s [-h] [-m] SCRIPT [ARGUMENT ...]",
        description="Run a script, unedited, with the library active from before its first import. Settings come from "
        "the COMPILE_ONCE_* variables. The script's output, errors and exit code are its own.",
        epilog="For several ranks: torchrun --nproc-per-node 8 -m compile_once run train.py --lr 3e-4",
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="SCRIPT names a module, as for python -m")
    parser.add_argument("argv", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGUMENT ...]", help="what to run")
    parser.set_defaults(handler=_prepare)


def _prepare(arguments: argparse.Namespace) -> Callable[[], object]:
    argv = arguments.argv[1:] if arguments.argv[:1] == ["--"] else arguments.argv
    if not argv:
        raise CompileOnceError("run expects a script, or -m and a module, as in: compile-once run train.py --lr 3e-4")
    target = argv[0]
    if not arguments.is_module and not os.path.exists(target):
        raise CompileOnceError(f"there is no script {target!r} in {os.getcwd()}. For a module, use: run -m NAME")
    sys.argv[:] = [target, *filter(None, [arguments.local_rank]), *argv[1:]]
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.getcwd() if arguments.is_module else os.path.dirname(os.path.realpath(target))
    auto.start()  # It ends with the process, so the script's threads and exit handlers are covered too.
    if not arguments.is_module:
        return lambda: _run_path(os.path.abspath(target))
    # Only the top package is looked for, since finding a module below it would run the script's code here.
    top = target.partition(".")[0]
    if not top or not (top in sys.modules or importlib.util.find_spec(top)):
        raise CompileOnceError(f"there is no module {target!r}: expected a name such as package.train, with no .py")
    return lambda: _run_module(target, alter_argv=True)


def _new_main() -> ModuleType:
    """`runpy.run_path` would put our own back as the script returns. Its threads and exit hooks pickle by that name."""
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    return main


def _run_module(name: str, *, alter_argv: bool) -> None:
    _new_main()
    runpy._run_module_as_main(name, alter_argv)  # type: ignore[attr-defined]  # What `python -m` itself calls.


def _run_path(path: str) -> None:
    if pkgutil.get_importer(path):  # A folder or a zip file with a `__main__.py`.
        sys.path[: not getattr(sys.flags, "safe_path", False)] = [path]
        _run_module("__main__", alter_argv=False)
        return
    main, loader = _new_main(), (SourcelessFileLoader if path.endswith(".pyc") else SourceFileLoader)("__main__", path)
    vars(main).update(__file__=path, __loader__=loader, __cached__=None)
    code = loader.get_code("__main__") if path.endswith(".pyc") else loader.source_to_code(loader.get_data(path), path)
    assert code
    exec(code, vars(main))
