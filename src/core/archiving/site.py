"""Where a job's archive is, and the one place at which the archive's failures stop."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..cache.archive.storage import Storage, open_storage, without_password
from ..cache.placement import Place, private_name
from ..errors import CompileOnceError, DamagedEntryError, StoreLostError
from ..faults import Faults
from ..handoff import Handoff
from ..log import describe, printable
from ..settings import Settings
from ..signals import raise_if_from_signal
from ..tally import Tally
from ..values import OFF


def archive_of(settings: Settings, places: Iterable[Place]) -> str:
    """By default, where the last of the caches that left a network file system was. Empty if there is none."""
    if settings.archive is not None:
        return "" if settings.archive == OFF else str(settings.archive)
    left = [place.wanted for place in places if place.reason and not place.unusable]
    return str(default_archive(left[-1])) if left else ""


def default_archive(stock_folder: Path) -> Path:
    return stock_folder / private_name() / "archive"


class Site:
    def __init__(self, handoff: Handoff, faults: Faults, tally: Tally) -> None:
        self.settings = Settings(**handoff.settings)
        self.stack = handoff.stack
        self.name = printable(without_password(handoff.archive))
        self.faults = faults
        self._location, self._tally = handoff.archive, tally
        self._damaged: set[str] = set()

    def open(self) -> Storage:
        """This may import a client library, so it is called off the training thread."""
        is_default = self.settings.archive is None
        return open_storage(self._location, trust_others=self.settings.archive_trust_others, private=is_default)

    def check_exists(self, storage: Storage) -> None:
        """A job that writes makes the folder, or learns that it cannot. One that only reads would never be told."""
        if self.settings.archive_read_only and self.settings.archive is not None and (missing := storage.missing()):
            raise CompileOnceError(f"there is no such {missing}: check the name, or fill it from a job that may write")

    @contextlib.contextmanager
    def shield(self, doing: str, instead: str) -> Iterator[None]:
        """Shared storage fails like a peer, and in whatever way its client likes, so even a strict job goes on."""
        try:
            yield
        except StoreLostError:
            pass  # The rank reports that where it next needs the store.
        except Exception as error:
            raise_if_from_signal(error)
            cause = without_password(describe(error))
            self.faults.warn_once((Site, doing), f"{doing} the archive {self.name} failed ({cause}); {instead}")

    def skipped(self, file: str, error: DamagedEntryError | None) -> None:
        if error is None:
            self.faults.warn_once(
                "untrusted packs",
                f"the archive {self.name} has packs that another user could have written, such as {file}, and they "
                "are not loaded. If you trust whoever can write there with your job, set archive_trust_others=True.",
            )
        elif file not in self._damaged:
            self._damaged.add(file)
            self._tally.add("damaged")
            self.faults.warn_once(
                "damaged packs", f"{file} in the archive {self.name} is damaged ({error}), so that part is skipped"
            )
