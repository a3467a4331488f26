"""Keeps the credentials in an archive's URL out of all that is shown or saved.

Keys are pasted into URLs unescaped, so a URL parser would cut one at its first `/`, `?` or `#`. Where the text can be
read in two ways, this hides more.
"""

import re
from urllib.parse import unquote

from ..errors import CompileOnceError
from .log import describe, printable

MASK = "***"
_LOGIN_NAME = re.compile(r"[a-z_][a-z0-9_.-]{0,15}:(?!@|x-oauth-basic@)")  # Before those two stands a token.
_PARAMETERS = re.compile(r"[?#;]")


def without_password(location: str) -> str:
    """`location` with its user's password or token, and any parameters, replaced by `***`."""
    for start, end in reversed(_secret_spans(location)):
        location = location[:start] + MASK + location[end:]
    return location


def without_passwords(message: str) -> str:
    """The same for each URL in a sentence."""
    return re.sub(r"\S*[^\s'\"),.:;]", lambda word: without_password(word[0]), message)


def describe_failure(error: BaseException, location: str) -> str:
    """`describe` for an error of the client that was given `location`.

    Clients quote parts of a URL alone, as a host, a port or a bucket. A message that has any word of a secret is
    left out whole, since the rest may be there in another spelling.
    """
    secrets = [location[start:end] for start, end in _secret_spans(location)]
    words = [word for each in secrets for word in re.findall(r"[A-Za-z0-9]{3,}", f"{each} {unquote(each)}") or [each]]
    message = str(error).lower()
    if not isinstance(error, CompileOnceError) and any(word.lower() in message for word in words):
        return f"{type(error).__name__}, whose message may quote the URL's credentials"
    # s3fs raises one PermissionError for AccessDenied, ExpiredToken and others. S3's own code is on its cause.
    response = getattr(error.__cause__, "response", None)
    code = response.get("Error", {}).get("Code") if isinstance(response, dict) else None
    return without_passwords(describe(error)) + (f" [{printable(str(code), 40)}]" if code else "")


def _secret_spans(location: str) -> list[tuple[int, int]]:
    # One slash is enough, since pathlib folds the two. A URL whose scheme was left out still has its password.
    if not re.search(r":/|:.*@|\?.*=", location, re.DOTALL):
        return []
    scheme = re.match(r"[^:@?]*(::[^:@?]*)*://", location)
    start = scheme.end() if scheme else 0
    user_end = location.rfind("@", start)
    parameters = _PARAMETERS.search(location, start)
    if login := _LOGIN_NAME.match(location, start, user_end + 1):
        start = login.end()
    if parameters and parameters.start() < user_end:  # Either mark may be part of the other's secret.
        return [(start, len(location))]
    spans = [(start, user_end), (parameters.end(), len(location)) if parameters else (0, 0)]
    return [(first, last) for first, last in spans if first < last]
