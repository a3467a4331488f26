"""Every setting, declared once. Keywords, variables and the manual's table all come from `Settings`."""

import contextlib
import dataclasses
import difflib
import inspect
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Concatenate, ParamSpec, TypeVar

from .errors import SettingsError
from .utils.log import log
from .utils.parsing import (
    as_archive,
    as_archives,
    as_file,
    as_flag,
    as_folder,
    as_names,
    as_seconds,
    as_size,
    as_timeout,
)
from .utils.signals import suppress
from .utils.urls import without_password

PREFIX = "COMPILE_ONCE_"
AUTO_VARIABLE = PREFIX + "AUTO"
DEFAULT_WAIT_S = 120.0

_P = ParamSpec("_P")
_R = TypeVar("_R")


def _setting(default: Any, parse: Callable[[object], Any], doc: str) -> Any:
    return dataclasses.field(default=default, metadata={"parse": parse, "doc": doc})


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The settings of a job, after validation."""

    cache_dir: str | os.PathLike[str] | None = _setting(
        None,
        as_folder,
        "Folder for Triton's and Inductor's caches on each node. By default each stays where it is, if that is local "
        "and works.",
    )
    cache_limit_gb: float = _setting(
        20.0, as_size, "Size of each of those two caches, past which the least recently used entries are removed."
    )
    move_jit_caches: bool = _setting(
        False,
        as_flag,
        "Also move other compilers' caches off network file systems, or with `cache_dir` all of them into it.",
    )
    archive: str | os.PathLike[str] | bool | None = _setting(
        None,
        as_archive,
        "Folder or fsspec URL from which new nodes start warm, or `off`. By default only a cache on a network mount "
        "gets one.",
    )
    base_archives: Sequence[str | os.PathLike[str]] | str = _setting(
        (), as_archives, "Archives that are only read, in this order, after `archive`. In a variable, commas part them."
    )
    archive_read_only: bool = _setting(False, as_flag, "Take from the archive, and write nothing to it.")
    archive_trust_others: bool = _setting(
        False, as_flag, "Also load packs in an archive's folder that another user could have written."
    )
    archive_limit_gb: float = _setting(
        50.0, as_size, "Size of the archive, past which the least recently used packs are removed."
    )
    archive_timeout_s: float = _setting(
        30.0,
        as_timeout,
        "How long a process waits for the archive in all, to read it, and again to write it at the end.",
    )
    warmup: bool = _setting(
        False, as_flag, "Callbacks rehearse the first step of each phase, so that all its kernels compile at once."
    )
    share_work: bool = _setting(
        True, as_flag, "Every rank compiles autotune candidates. Off, only the rank that times them does."
    )
    share_graphs: bool = _setting(
        True, as_flag, "Share plain `torch.compile` graphs with other ranks and the archive. Off, none leaves its node."
    )
    verify: bool = _setting(
        False,
        as_flag,
        "Each rank builds and runs its own kernels and graphs, and compares them with what it would have received.",
    )
    quick_tuning: bool = _setting(
        True,
        as_flag,
        "Drop candidates that cannot win, and time only the best few in full. Off, all are compiled and fully timed.",
    )
    background_tuning: bool = _setting(
        False, as_flag, "Start training on provisional configs, and tune beside the first steps, which are then slower."
    )
    compile_workers: bool = _setting(
        True, as_flag, "Compile autotune candidates in worker processes. Off, they compile on threads of the rank."
    )
    tune_on_every_rank: Sequence[str] | str = _setting(
        (),
        as_names,
        "Kernels that each rank is to time as stock does, by name or pattern, besides those that are not plain.",
    )
    keep_ir: bool = _setting(
        False, as_flag, "Send each kernel's IR with its binary. Off, a rank that reads `kernel.asm` rebuilds the IR."
    )
    leader_grace_s: float = _setting(
        2.0, as_seconds, "How long another rank leaves a new kernel to rank 0 before it claims the kernel itself."
    )
    wait_timeout_s: float | None = _setting(
        None,
        as_timeout,
        "How long a rank waits for a peer that makes no progress. Unset: 120, or half the shortest collective timeout.",
    )
    barrier_timeout_s: float = _setting(
        1800.0,
        as_timeout,
        "How long a barrier waits for ranks inside it, and how far collective timeouts are stretched.",
    )
    store_limit_mb: float = _setting(
        512.0, as_size, "Memory in the job's store, past which the oldest kernels are left to the nodes that have them."
    )
    report_file: str | os.PathLike[str] | None = _setting(
        None, as_file, "File in which rank 0 saves the report, or a folder in which each job gets a file of its own."
    )
    strict: bool = _setting(
        False, as_flag, "Raise the library's own failures, instead of warning and compiling locally."
    )
    disable: bool = _setting(False, as_flag, "Do nothing at all. Here the variable wins over the keyword.")

    def __repr__(self) -> str:
        values = ", ".join(f"{name}={shown(getattr(self, name))}" for name in FIELDS)
        return f"{type(self).__name__}({values})"

    def in_force(self) -> dict[str, Any]:
        """All values, for a report."""
        return {name: masked(getattr(self, name)) for name in FIELDS}

    @property
    def store_bytes(self) -> int:
        return int(self.store_limit_mb * 1e6)


FIELDS = {field.name: field for field in dataclasses.fields(Settings)}


def variable_of(name: str) -> str:
    return PREFIX + name.upper()


def shown(value: object) -> str:
    """The `repr` of a setting's value, without the credentials of a URL."""
    if isinstance(value, list | tuple) and all(isinstance(each, str) for each in value):
        return repr(masked(value))
    return repr(masked(value)) if isinstance(value, str) else without_password(repr(value))


def masked(value: Any) -> Any:
    """A valid value of any setting, without the credentials of a URL."""
    if isinstance(value, list | tuple):
        return type(value)(map(masked, value))
    return without_password(value) if isinstance(value, str) else value


def validate(keywords: Mapping[str, object]) -> dict[str, Any]:
    """Parse the keywords that were given. `None` stands for one that was not."""
    return _parse_all(keywords, {}, skip_bad=_is_disabled(keywords, os.environ))


def resolve(keywords: Mapping[str, object], environ: Mapping[str, str] = os.environ) -> Settings:
    """Combine keywords, variables and defaults, in that order of precedence."""
    return Settings(**_parse_all(keywords, environ, skip_bad=_is_disabled(keywords, environ)))


def resolve_strictly(keywords: Mapping[str, object]) -> Settings:
    """Refuses a bad value even under `disable`. A command that skipped one would delete from another folder."""
    return Settings(**_parse_all(keywords, os.environ, skip_bad=False))


def is_auto() -> bool:
    """It is no setting, since it is read before there is any call that could take a keyword."""
    text = _text_of(AUTO_VARIABLE, os.environ)
    return bool(text.strip() and _parse("disable", AUTO_VARIABLE, text))


def warn_of_unknown_variables() -> None:
    known = [*map(variable_of, FIELDS), AUTO_VARIABLE]
    for name in os.environ:
        if re.match(r"compile[_-]?once", name, re.IGNORECASE) and name not in known:
            log.warning("%s is set, but is not a setting and has no effect. %s", name, _suggest(name.upper(), known))


def _is_disabled(keywords: Mapping[str, object], environ: Mapping[str, str]) -> bool:
    source, value = _given(keywords, environ).get("disable", ("disable", False))
    return bool(_parse("disable", source, value))


def _given(keywords: Mapping[str, object], environ: Mapping[str, str]) -> dict[str, tuple[str, object]]:
    """For each setting that was given, or unknown keyword: the keyword or variable that decides it, and its value."""
    given = {name: (name, value) for name, value in keywords.items() if value is not None or name not in FIELDS}
    for name in FIELDS:
        text = _text_of(variable_of(name), environ)
        if text.strip() and (name not in given or name == "disable"):
            given[name] = (variable_of(name), text)
    return given


def _text_of(variable: str, environ: Mapping[str, str]) -> str:
    """`docker run --env-file` keeps quotes, which would turn an absolute path into a relative one."""
    return re.sub(r"""^(["'])(.*)\1$""", r"\2", environ.get(variable, "").strip())


def _parse_all(keywords: Mapping[str, object], environ: Mapping[str, str], *, skip_bad: bool) -> dict[str, Any]:
    parsed = {}
    for name, (source, value) in _given(keywords, environ).items():
        with suppress(Exception) if skip_bad else contextlib.nullcontext():
            parsed[name] = _parse(name, source, value)
    return parsed


def _parse(name: str, source: str, value: object) -> Any:
    if name not in FIELDS:
        raise SettingsError(f"{name!r} is not a setting of compile-once. {_suggest(name, FIELDS)}")
    try:
        return FIELDS[name].metadata["parse"](value)
    except ValueError as expected:
        raise SettingsError(
            f"{source}={shown(value)} cannot be used: expected {expected}. Correct it, or leave it out for the default."
        ) from None


def _suggest(name: str, known: Iterable[str]) -> str:
    names = {other.removeprefix(PREFIX): other for other in known}
    close = difflib.get_close_matches(name.removeprefix(PREFIX), names, n=1)
    return f"Did you mean {names[close[0]]}?" if close else f"The settings are: {', '.join(names.values())}."


def _expand_signature(function: Any) -> Any:
    """Replace `**keywords` in a signature by the settings, since LightningCLI and `help()` read signatures.

    Each default is `None`: LightningCLI passes defaults back as keywords, and real ones would hide the variables.
    """
    signature = inspect.signature(function)
    several = str | list[str]
    as_text = {as_folder: str, as_file: str, as_archive: str | bool, as_names: several, as_archives: several}
    kinds: dict[str, Any] = {name: as_text.get(f.metadata["parse"], f.type) for name, f in FIELDS.items()}
    parameters = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
    parameters += [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind | None)
        for name, kind in kinds.items()
    ]
    function.__signature__ = signature.replace(parameters=parameters)
    return function


def function_takes(_: Callable[_P, Settings]) -> Callable[[Callable[..., _R]], Callable[_P, _R]]:
    """Give a function the keywords of `Settings`, for type checkers and at run time."""
    return _expand_signature


def method_takes(_: Callable[_P, Settings]) -> Callable[[Callable[..., _R]], Callable[Concatenate[Any, _P], _R]]:
    """Give a method the keywords of `Settings`, for type checkers and at run time."""
    return _expand_signature
