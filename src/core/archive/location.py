"""Where a job's archives are, and how their failures are handled."""

import contextlib
import os
from collections.abc import Callable, Iterator

from ..errors import CompileOnceError, DamagedEntryError, ScratchError, StoreLostError
from ..recorder.stats import Stats
from ..settings import Settings
from ..utils.faults import Faults
from ..utils.files import digest_of
from ..utils.log import printable
from ..utils.signals import raise_if_from_signal
from ..utils.urls import describe_failure, without_password
from ..worker_env import WorkerEnv
from .storage import Storage, UntrustedFileError, import_client, open_storage


class ArchiveLocation:
    """The address and settings of an archive, which its readers and writers share."""

    def __init__(
        self, address: str, worker_env: WorkerEnv, faults: Faults, stats: Stats, *, is_base: bool = False
    ) -> None:
        self.settings = Settings(**worker_env.settings)
        self.stack, self.run_dir = worker_env.stack, worker_env.run_dir
        self.name = printable(without_password(address))
        self.faults = faults
        self.is_read_only = is_base or self.settings.archive_read_only
        self._is_default = not is_base and self.settings.archive is None
        self.digest = digest_of(os.fsencode(address))[:16]
        self._path, self._stats = address, stats
        self._damaged: set[str] = set()

    def import_client(self) -> None:
        import_client(self._path)

    def open(self) -> Storage:
        """Never called on the training thread, since a client may connect as it is made."""
        return open_storage(self._path, trust_others=self.settings.archive_trust_others, private=self._is_default)

    def check_exists(self, storage: Storage) -> None:
        """Raise if a read-only archive is missing. A job that writes would create it, or report why it cannot."""
        if self.is_read_only and not self._is_default and (missing := storage.missing()):
            raise CompileOnceError(f"there is no such {missing}: check the name, or fill it from a job that may write")

    @contextlib.contextmanager
    def guard(self, action: str, fallback: str, is_news: Callable[[], bool] = lambda: True) -> Iterator[None]:
        """Turn any failure of the storage into one warning. It is not our own fault, so `strict` does not apply."""
        try:
            yield
        except StoreLostError:
            pass  # The rank reports that where it next needs the store.
        except ScratchError as error:
            message = f"{self.run_dir}, on this node, cannot hold the packs for the archive ({error}); {fallback}"
            self.faults.warn_once(ScratchError, message)
        except Exception as error:
            raise_if_from_signal(error)
            cause = describe_failure(error, self._path)
            if is_news():
                message = f"{action} the archive {self.name} failed ({cause}); {fallback}"
                self.faults.warn_once((self.digest, action), message)

    def warn_of_skipped(self, file: str, error: DamagedEntryError | PermissionError) -> None:
        if isinstance(error, UntrustedFileError):
            self.faults.warn_once(
                (self.digest, "untrusted packs"),
                f"the archive {self.name} has packs that another user could have written, such as {file}, and they "
                "are not loaded. If you trust whoever can write there with your job, set archive_trust_others=True.",
            )
        elif isinstance(error, PermissionError):
            cause = describe_failure(error, self._path)
            self.faults.warn_once("refused packs", f"the archive {self.name} refuses to give {file} ({cause})")
        elif file not in self._damaged:
            self._damaged.add(file)
            self._stats.add("damaged")
            self.faults.warn_once(
                "damaged packs", f"{file} in the archive {self.name} is damaged ({error}), so that part is skipped"
            )
