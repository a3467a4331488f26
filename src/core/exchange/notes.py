"""Short texts that the processes of one attempt leave for each other. The first that is set under a name stands."""

from collections.abc import Callable, Sequence

from ..utils.faults import Faults
from .claims import Claims

_GUARD = ("sharing a note on a candidate", "other ranks find it out themselves")


class Notes:
    """They are kept in the store, and in this process too, which is all that a job without a store has."""

    def __init__(self, get_claims: Callable[[], Claims | None], faults: Faults) -> None:
        self._get_claims, self._faults = get_claims, faults
        self._known: dict[str, str] = {}

    def set_default(self, name: str, text: str) -> str:
        """Returns the text that stands."""
        with self._faults.guard(*_GUARD):
            if name not in self._known and (claims := self._get_claims()):
                text = claims.set_note(name, text)
        return self._known.setdefault(name, text)

    def get(self, names: Sequence[str]) -> list[str | None]:
        with self._faults.guard(*_GUARD):
            if (unknown := [name for name in names if name not in self._known]) and (claims := self._get_claims()):
                found = zip(unknown, claims.notes(unknown), strict=True)
                self._known.update({name: text for name, text in found if text})
        return [self._known.get(name) for name in names]
