"""Names the C++ compiler and the processor, for which a command line with `-march=native` does not speak."""

import functools
import os
import re
import shlex
import subprocess
from pathlib import Path

_PROCESSOR = re.compile(r"^(?:vendor_id|cpu family|model|flags|Features|CPU implementer|CPU part|cpu|isa)\s*:.*", re.M)
_SEARCH_PATHS = ("CPATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH", "COMPILER_PATH", "GCC_EXEC_PREFIX")


def identity(compiler: str) -> tuple[object, ...]:
    """`compiler` is a command, such as `g++` or `ccache clang++`."""
    return _version(compiler, os.environ.get("PATH")), _processor(), [os.environ.get(name) for name in _SEARCH_PATHS]


@functools.cache
def _version(compiler: str, path: str | None) -> bytes:
    command = [*shlex.split(compiler), "--version"]
    return subprocess.run(command, capture_output=True, check=False, env=os.environ | {"LC_ALL": "C"}).stdout


@functools.cache
def _processor() -> list[str]:
    return sorted(set(_PROCESSOR.findall(Path("/proc/cpuinfo").read_text())))
