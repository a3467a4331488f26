"""Every setting, declared once. Keywords, variables and the manual's table all come from `Settings`."""

import dataclasses
import difflib
import inspect
import math
import numbers
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Concatenate, ParamSpec, TypeVar

from .errors import SettingsError
from .log import log

PREFIX = "COMPILE_ONCE_"
MAX_SECONDS = 7 * 24 * 3600

_P = ParamSpec("_P")
_R = TypeVar("_R")
_WORDS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)


def _flag(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in _WORDS:
        raise ValueError("true or false (also 1/0, yes/no, on/off)")
    return _WORDS[word]


def _seconds(value: object) -> float:
    try:
        is_number = isinstance(value, str | numbers.Real) and not isinstance(value, bool)
        seconds = float(str(value)) if is_number else math.nan
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds <= MAX_SECONDS:
        raise ValueError(f"a number of seconds from 0 to {MAX_SECONDS}, with no unit, such as 90 or 0.5")
    return seconds


def _timeout(value: object) -> float:
    if not (seconds := _seconds(value)):
        raise ValueError("a number of seconds above 0, such as 90: a wait cannot be made endless or skipped")
    return seconds


def _folder(value: object) -> str:
    text = os.fspath(value) if isinstance(value, str | os.PathLike) else None
    if not isinstance(text, str) or not text.strip() or "\0" in text:
        raise ValueError("the path of a folder, such as /local/scratch/kernels")
    path = os.path.expanduser(os.path.expandvars(text.strip()))
    if unset := re.search(r"\$\{?[A-Za-z_]\w*\}?", path):
        raise ValueError(f"a path whose variables are all set, but {unset.group()} is not")
    if re.match(r"\w+://", path):
        raise ValueError("a folder on this node, such as /local/scratch/kernels, not a URL")
    return os.path.abspath(path)


def _setting(default: Any, parse: Callable[[object], Any], doc: str) -> Any:
    return dataclasses.field(default=default, metadata={"parse": parse, "doc": doc})


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The settings of a job, after validation."""

    cache_dir: str | os.PathLike[str] | None = _setting(
        None, _folder, "Folder for Triton's and Inductor's caches on each node. Unset, their own folders are probed."
    )
    move_jit_caches: bool = _setting(
        False, _flag, "Also move other compilers' caches off network file systems. Off, they move only if unusable."
    )
    warmup: bool = _setting(
        False, _flag, "Callbacks rehearse the first step of each phase, so that all its kernels compile at once."
    )
    share_work: bool = _setting(
        True, _flag, "Every rank compiles autotune candidates. Off, only the rank that times them does."
    )
    quick_tuning: bool = _setting(
        True, _flag, "Time all candidates briefly and the best few in full. Off, Triton's timer runs on all of them."
    )
    keep_ir: bool = _setting(
        False, _flag, "Send each kernel's IR with its binary. Off, a rank that reads `kernel.asm` rebuilds the IR."
    )
    leader_grace_s: float = _setting(
        2.0, _seconds, "How long another rank leaves a new kernel to rank 0 before it claims the kernel itself."
    )
    wait_timeout_s: float | None = _setting(
        None,
        _timeout,
        "How long a rank waits for a peer that makes no progress. Unset: 120, or half the shortest collective timeout.",
    )
    barrier_timeout_s: float = _setting(
        1800.0, _timeout, "How long a barrier waits for ranks inside it, and how far collective timeouts are stretched."
    )
    strict: bool = _setting(False, _flag, "Raise the library's own failures, instead of warning and compiling locally.")
    disable: bool = _setting(False, _flag, "Do nothing at all. Here the variable wins over the keyword.")


FIELDS = {field.name: field for field in dataclasses.fields(Settings)}


def variable_of(name: str) -> str:
    return PREFIX + name.upper()


def validate(keywords: Mapping[str, object]) -> dict[str, Any]:
    """Parse the keywords that were given. `None` stands for one that was not."""
    for name in keywords.keys() - FIELDS.keys():
        raise SettingsError(f"{name!r} is not a setting of compile-once. {_suggest(name, FIELDS)}")
    return {name: _parse(name, name, value) for name, value in keywords.items() if value is not None}


def resolve(keywords: Mapping[str, object], environ: Mapping[str, str] = os.environ) -> Settings:
    """Combine keywords, variables and defaults, in that order of precedence."""
    values = validate(keywords)
    for name in FIELDS:
        # `docker run --env-file` keeps quotes, which would turn an absolute path into a relative one.
        text = re.sub(r"""^(["'])(.*)\1$""", r"\2", environ.get(variable_of(name), "").strip())
        if text.strip() and (name not in values or name == "disable"):
            values[name] = _parse(name, variable_of(name), text)
    return Settings(**values)


def warn_of_unknown_variables(environ: Mapping[str, str] = os.environ) -> None:
    known = [variable_of(name) for name in FIELDS]
    for name in environ:
        if re.match(r"compile[_-]?once", name, re.IGNORECASE) and name not in known:
            log.warning("%s is set, but is not a setting and has no effect. %s", name, _suggest(name.upper(), known))


def _parse(name: str, source: str, value: object) -> Any:
    try:
        return FIELDS[name].metadata["parse"](value)
    except ValueError as expected:
        raise SettingsError(
            f"{source}={value!r} cannot be used: expected {expected}. Correct it, or leave it out for the default."
        ) from None


def _suggest(name: str, known: Iterable[str]) -> str:
    names = {other.removeprefix(PREFIX): other for other in known}
    close = difflib.get_close_matches(name.removeprefix(PREFIX), names, n=1)
    return f"Did you mean {names[close[0]]}?" if close else f"The settings are: {', '.join(names.values())}."


def _spell_out(function: Any) -> Any:
    """Replace `**keywords` in a signature by the settings, since LightningCLI and `help()` read signatures.

    Each default is `None`: LightningCLI passes defaults back as keywords, and real ones would hide the variables.
    """
    signature = inspect.signature(function)
    kinds: dict[str, Any] = {name: str if f.metadata["parse"] is _folder else f.type for name, f in FIELDS.items()}
    parameters = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
    parameters += [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind | None)
        for name, kind in kinds.items()
    ]
    function.__signature__ = signature.replace(parameters=parameters)
    return function


def function_takes(_: Callable[_P, Settings]) -> Callable[[Callable[..., _R]], Callable[_P, _R]]:
    """Give a function the keywords of `Settings`, for type checkers and at run time."""
    return _spell_out


def method_takes(_: Callable[_P, Settings]) -> Callable[[Callable[..., _R]], Callable[Concatenate[Any, _P], _R]]:
    """Give a method the keywords of `Settings`, for type checkers and at run time."""
    return _spell_out
