"""The one boundary at which the library's own failures stop."""

import contextlib
import traceback
from collections.abc import Iterator

from .errors import CompileOnceError, StoreLostError
from .log import describe, log
from .signals import is_from_signal

_THEIRS = "_compile_once_theirs"


@contextlib.contextmanager
def users_code() -> Iterator[None]:
    """Marks what the block raises as the user's own, which passes every shield unchanged."""
    try:
        yield
    except Exception as error:
        vars(error)[_THEIRS] = True
        raise


class Faults:
    def __init__(self, *, strict: bool) -> None:
        self.strict = strict
        self._said: set[object] = set()

    @contextlib.contextmanager
    def shield(self, doing: str, instead: str, *, report_loss: bool = True) -> Iterator[None]:
        """Turn a failure in the block into one warning; the caller goes on after the block.

        A lost store is a peer's failure and not ours, so even a strict job outlives it.
        """
        try:
            yield
        except StoreLostError as error:
            if report_loss:
                self.warn_once(StoreLostError, f"{error}. From now on this rank shares kernels only within its node.")
        except Exception as error:
            if hasattr(error, _THEIRS) or is_from_signal(error):
                raise
            message = f"{doing} failed ({describe(error)})"
            if not self.strict:
                origin = traceback.extract_tb(error.__traceback__)[-1]
                self.warn_once(
                    (origin.filename, origin.lineno), f"{message}; {instead}. Set strict=True for the traceback."
                )
            elif isinstance(error, CompileOnceError):
                raise
            else:
                raise CompileOnceError(f"{message}, and strict=True") from error

    def warn_once(self, topic: object, message: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            log.warning("%s", message)
