"""Reads the value of a setting as a person may type it. Each function raises `ValueError(<what was expected>)`."""

import math
import numbers
import os
import re
import unicodedata

from .urls import without_password

MAX_SECONDS = 7 * 24 * 3600
MAX_SIZE = 1_000_000
MAX_ARCHIVES = 8
OFF = "off"

_BOOLEANS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)
# What YAML, JSON and templates print for a value that was left out.
_NOTHING = ("none", "null", "nil", "<nil>", "<no value>", "undefined")
_OTHER_SWITCHES = ("disable", "disabled", "enable", "enabled", "auto", "default", "unset", "never", "y", "n")
_QUOTES = "\"'`\u2018\u2019\u201a\u201c\u201d\u201e\u00ab\u00bb"
_SCHEME = r"(?:[\w+-]+::)*[\w+-]+"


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
    _refuse_leftovers(text)
    if re.search(rf"[,;]\s*(/[^/]|~|{_SCHEME}://)|\s{_SCHEME}://|^/[^:]*:/", without_password(text)):
        raise ValueError("one place. Several go into base_archives, with commas between them")
    if isinstance(value, str) and (url := re.match(rf"({_SCHEME})://(.*)", text, re.DOTALL)):
        if url[1].lower() in ("file", "local"):
            return _path(url[2])
        import fsspec

        for protocol in set(url[1].split("::")) - {*fsspec.available_protocols(), *fsspec.registry}:
            raise ValueError(f"a URL that fsspec knows, such as s3://bucket/kernels, but it has no {protocol!r}")
        if not url[2].strip("/") or not text.isprintable():
            raise ValueError("a URL with a place in it, such as s3://bucket/kernels")
        return _expanded(text).rstrip("/")
    # pathlib folds the two slashes of a URL into one.
    if not isinstance(value, str | os.PathLike) or _is_broken_url(text) or _is_switch(_word(value)):
        raise ValueError(
            "a folder such as /shared/kernels or ./kernels, a string such as 's3://bucket/kernels', or off"
        )
    return _path(value)


def as_archives(value: object) -> tuple[str, ...]:
    """Several, as a list or as one text with commas."""
    parts = list(value) if isinstance(value, list | tuple) else _split(value) if isinstance(value, str) else [value]
    places = dict.fromkeys(as_archive(part) for part in parts if str(part).strip())
    if len(places) > MAX_ARCHIVES:
        raise ValueError(f"at most {MAX_ARCHIVES} archives, since a miss asks each in turn")
    return tuple(place for place in places if place != OFF)


def _split(text: str) -> list[str]:
    """A URL that was cut at a comma would show a part of its secret as a folder's name."""
    parts = [part.strip() for part in text.split(",")]
    follows_url = follows_parameters = False
    for part in filter(None, parts):
        is_url = bool(re.match(rf"{_SCHEME}://", part))
        if follows_url and not is_url and (part[0] not in "/~$." or "@" in part):
            raise ValueError("a URL or an absolute path after each URL. A comma inside a URL is written %2C")
        if follows_parameters and not is_url:
            raise ValueError("file:// before a folder that follows a URL with parameters. A comma in those is %2C")
        follows_url |= is_url and not part.startswith("file://")
        follows_parameters = is_url and any(mark in part for mark in "?#;")
    return parts


def _is_broken_url(text: str) -> bool:
    """Such as `s3:/bucket`, or `s3//bucket`. Without the colon, only a known scheme is taken for one."""
    if re.match(r"[\w+-]*\s*:/", text):
        return True
    if not (start := re.match(r"([\w+-]+)(:|;?//)", text)):
        return False
    import fsspec

    return start[1].lower() in set(fsspec.available_protocols()) - {"data", "dir", "local"}


def _is_switch(word: str) -> bool:
    return word in _BOOLEANS or word in _OTHER_SWITCHES


def _refuse_leftovers(text: str) -> None:
    """What an editor, a template or a missing shell has left in a place's name, which would become a folder's."""
    if text[:1] in tuple(_QUOTES) or text[-1:] in tuple(_QUOTES):
        raise ValueError("a place with no quotes in its name. Type any that the shell needs as plain ones")
    if any(unicodedata.category(character) == "Cf" for character in text):
        raise ValueError("a place with no invisible character in its name. Type it again, instead of pasting it")
    if text.startswith(("[", "<", "{", "$(")) or "{{" in text:
        raise ValueError("the place itself, with no brackets and no template that is still to be filled in")


def as_file(value: object) -> str | None:
    """A file, or a folder for files. The path of a folder keeps its last slash, since it may not exist yet."""
    if (word := _word(value)) in _NOTHING or _BOOLEANS.get(word) is False:
        return None
    if _is_switch(word):
        raise ValueError(f"the path of a file, such as report.json, not a switch (a file of that name is ./{word})")
    if not isinstance(value, str | os.PathLike) or "://" in str(value) or not str(value).strip("/ "):
        raise ValueError("the path of a file, such as report.json, or of a folder, such as /shared/reports/")
    path = _path(value)
    if _expanded(str(value).strip()).endswith("/") or os.path.isdir(path):
        return os.path.join(path, "")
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
    if _is_switch(word):
        raise ValueError(f"the path of a folder, not a switch (a folder of that name is ./{word})")
    return _path(value)


def _word(value: object) -> str:
    """The value as a keyword such as "off". A `Path` never is one, since `Path("./off")` drops its `./`."""
    return os.path.expandvars(value).strip().lower() if isinstance(value, str) else ""


def _path(value: object) -> str:
    text = os.fspath(value) if isinstance(value, str | os.PathLike) else None
    if not isinstance(text, str) or not text.strip() or "\0" in text:
        raise ValueError("the path of a folder, such as /local/scratch/kernels")
    _refuse_leftovers(text.strip())
    path = os.path.expanduser(_expanded(text.strip()))
    if path.startswith("~"):
        raise ValueError("a ~ that stands for a home folder on this node. Write the whole path instead")
    if re.match(r"\w+://", path):
        raise ValueError("a folder on this node, such as /local/scratch/kernels, not a URL")
    return os.path.abspath(path)
