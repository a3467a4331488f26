"""Reads the value of a setting as a person may type it. Each function raises `ValueError(<what was expected>)`."""

import math
import numbers
import os
import re

from .urls import without_password

MAX_SECONDS = 7 * 24 * 3600
MAX_SIZE = 1_000_000
OFF = "off"

_BOOLEANS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)
# What YAML, JSON and templates print for a value that was left out.
_NOTHING = ("none", "null", "nil", "<nil>", "<no value>", "undefined")


def as_flag(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in _BOOLEANS:
        raise ValueError("true or false (also 1/0, yes/no, on/off)")
    return _BOOLEANS[word]


def _number(value: object) -> float:
    try:
        return float(str(value)) if isinstance(value, str | numbers.Real) and not isinstance(value, bool) else math.nan
    except ValueError:
        return math.nan


def as_seconds(value: object) -> float:
    if not 0 <= (seconds := _number(value)) <= MAX_SECONDS:
        raise ValueError(f"a number of seconds from 0 to {MAX_SECONDS}, with no unit, such as 90 or 0.5")
    return seconds


def as_timeout(value: object) -> float:
    if not (seconds := as_seconds(value)):
        raise ValueError("a number of seconds above 0, such as 90: a wait cannot be made endless or skipped")
    return seconds


def as_size(value: object) -> float:
    if not 0 < (size := _number(value)) <= MAX_SIZE:
        raise ValueError(f"a number above 0 and up to {MAX_SIZE}, with no unit, such as 50 or 0.5")
    return size


def as_names(value: object) -> tuple[str, ...]:
    parts = value if isinstance(value, list | tuple | set | frozenset) else [value]
    names = [name for part in parts for name in re.findall(r"[^\s,;]+", part if isinstance(part, str) else "?!")]
    if not all(re.fullmatch(r"[\w*?]+", name) for name in names):
        raise ValueError("the names of kernel functions, without their module, such as 'ring_matmul,all_gather_*'")
    return tuple(sorted({name for name in names if name.lower() not in _NOTHING}))


def as_archive(value: object) -> str:
    text = str(value).strip()
    if _BOOLEANS.get(word := os.path.expandvars(text).lower()) is False or word in _NOTHING:
        return OFF
    if isinstance(value, str) and (url := re.match(r"((?:[\w+-]+::)*[\w+-]+)://(.*)", text, re.DOTALL)):
        if url[1].lower() in ("file", "local"):
            return _path(url[2])
        import fsspec

        for protocol in set(url[1].split("::")) - {*fsspec.available_protocols(), *fsspec.registry}:
            raise ValueError(f"a URL that fsspec knows, such as s3://bucket/kernels, but it has no {protocol!r}")
        if not url[2].strip("/") or not text.isprintable():
            raise ValueError("a URL with a place in it, such as s3://bucket/kernels")
        return _expanded(text).rstrip("/")
    # pathlib folds the two slashes of a URL into one.
    if not isinstance(value, str | os.PathLike) or word in _BOOLEANS or re.match(r"[\w+-]{2,}:/", text):
        raise ValueError("a folder such as /shared/kernels, a string such as 's3://bucket/kernels', or off")
    return _path(value)


def as_file(value: object) -> str | None:
    if (word := _word(value)) in _NOTHING or _BOOLEANS.get(word) is False:
        return None
    if word in _BOOLEANS:
        raise ValueError(f"the path of a file, such as report.json, not a switch (a file of that name is ./{word})")
    if not isinstance(value, str | os.PathLike) or "://" in str(value) or str(value).strip()[-1:] in ("", "/"):
        raise ValueError("the path of a file, such as report.json")
    if os.path.isdir(path := _path(value)):
        raise ValueError("the path of a file, such as report.json, not of a folder")
    return None if path == os.devnull else path


def _expanded(text: str) -> str:
    text = os.path.expandvars(text)
    unset = re.search(r"\$\{?[A-Za-z_]\w*\}?", text)
    if unset and unset[0] not in without_password(text):  # It may be the end of a password.
        raise ValueError("a URL whose variables are all set, but one in its credentials is not (a plain $ is %24)")
    if unset:
        raise ValueError(f"a path whose variables are all set, but {unset[0]} is not")
    return text


def as_folder(value: object) -> str | None:
    if (word := _word(value)) in _NOTHING:
        return None
    if word in _BOOLEANS:
        raise ValueError(f"the path of a folder, not a switch (a folder of that name is ./{word})")
    return _path(value)


def _word(value: object) -> str:
    """The value as a keyword such as "off". A `Path` never is one, since `Path("./off")` drops its `./`."""
    return os.path.expandvars(value).strip().lower() if isinstance(value, str) else ""


def _path(value: object) -> str:
    text = os.fspath(value) if isinstance(value, str | os.PathLike) else None
    if not isinstance(text, str) or not text.strip() or "\0" in text:
        raise ValueError("the path of a folder, such as /local/scratch/kernels")
    path = os.path.expanduser(_expanded(text.strip()))
    if re.match(r"\w+://", path):
        raise ValueError("a folder on this node, such as /local/scratch/kernels, not a URL")
    return os.path.abspath(path)
