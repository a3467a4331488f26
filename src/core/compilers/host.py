"""Names the C++ compiler and the processor, for which a command line with `-march=native` does not speak."""

import functools
import os
import re
import shlex
import subprocess
from pathlib import Path

_PROCESSOR = re.compile(r"^(?:vendor_id|cpu family|model|flags|Features|CPU implementer|CPU part|cpu|isa)\s*:.*", re.M)
_HEADER_PATHS = ("CPATH", "CPLUS_INCLUDE_PATH")
_SEARCH_PATHS = (*_HEADER_PATHS, "LIBRARY_PATH", "COMPILER_PATH", "GCC_EXEC_PREFIX")
_ANGLE_INCLUDE = re.compile(r"#\s*include\s*<([^>]*)>")


def identity(compiler: str) -> tuple[object, ...]:
    """`compiler` is a command, such as `g++` or `ccache clang++`."""
    return _version(compiler, os.environ.get("PATH")), _processor(), [os.environ.get(name) for name in _SEARCH_PATHS]


def includes_users_header(source: str) -> bool:
    """Whether an `#include <...>` names a whole path, or a file to which a variable leads. No name has its content."""
    folders = [folder for name in _HEADER_PATHS if os.environ.get(name) for folder in os.environ[name].split(":")]
    return any(
        os.path.isabs(header) or any(os.path.exists(os.path.join(folder, header)) for folder in folders)
        for header in _ANGLE_INCLUDE.findall(source)
    )


@functools.cache
def _version(compiler: str, path: str | None) -> bytes:
    command = [*shlex.split(compiler), "--version"]
    return subprocess.run(command, capture_output=True, check=False, env=os.environ | {"LC_ALL": "C"}).stdout


@functools.cache
def _processor() -> list[str]:
    return sorted(set(_PROCESSOR.findall(Path("/proc/cpuinfo").read_text())))
