"""Turns the library's own failures into warnings. No other module catches them."""

import contextlib
import traceback
from collections.abc import Iterator

from ..errors import CompileOnceError, StoreLostError
from .log import describe, log
from .signals import is_from_signal

_USER_ERROR = "_compile_once_theirs"


@contextlib.contextmanager
def user_code() -> Iterator[None]:
    """Mark what the block raises as the user's own error, which every guard lets through unchanged."""
    try:
        yield
    except Exception as error:
        vars(error)[_USER_ERROR] = True
        raise


class Faults:
    """The error policy of a process: warn once for each failure, or raise it if `strict`."""

    def __init__(self, *, strict: bool) -> None:
        self.strict = strict
        self._warned: set[object] = set()

    @contextlib.contextmanager
    def guard(self, action: str, fallback: str, *, report_loss: bool = True, can_raise: bool = True) -> Iterator[None]:
        """Turn a failure in the block into one warning, "<action> failed; <fallback>", and go on after the block.

        A lost store is a peer's failure and not ours, so even a strict job outlives it. On a thread of ours
        nothing could catch an error, and `can_raise` is false.
        """
        try:
            yield
        except StoreLostError as error:
            if report_loss:
                self.warn_once(StoreLostError, f"{error}. From now on this rank shares kernels only within its node.")
        except Exception as error:
            if hasattr(error, _USER_ERROR) or is_from_signal(error):
                raise
            message = f"{action} failed ({describe(error)})"
            if not (self.strict and can_raise):
                origin = traceback.extract_tb(error.__traceback__)[-1]
                topic = origin.filename, origin.lineno
                self.warn_once(topic, f"{message}; {fallback}. Set strict=True for the traceback.")
            elif isinstance(error, CompileOnceError):
                raise
            else:
                raise CompileOnceError(f"{message}, and strict=True") from error

    def warn_once(self, topic: object, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            log.warning("%s", message)
