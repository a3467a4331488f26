"""Checks that the archive can be reached and used, and that it has kernels for this stack and these GPUs."""

from pathlib import Path

from ..archive import survey
from ..archive.formats.kernels import folder_of
from ..archive.storage import is_url, open_storage
from ..cache import placement
from ..diagnosis.findings import Finding, ok, warning
from ..settings import Settings
from ..utils.urls import describe_failure, without_password

TOPIC = "archive"


def check(address: str, settings: Settings, stack: str, gpus: list[str]) -> Finding:
    """A job goes on without its archive, so nothing here is a problem."""
    name = without_password(address)
    try:
        storage = open_storage(address, trust_others=settings.archive_trust_others)
        missing, files = storage.missing(), storage.list(folder_of(stack))
        found = survey.survey(storage, stack)
    except Exception as error:  # Each fsspec client has errors of its own.
        cause = describe_failure(error, address)
        return warning(TOPIC, f"{name} cannot be reached ({cause})", "Check its address, and your keys.")
    if missing == "bucket" or (missing and settings.archive_read_only):
        return warning(TOPIC, f"{name} has no such {missing}", "Check the name, or fill it from a job that may write.")
    is_written_here = not (is_url(address) or settings.archive_read_only)
    if is_written_here and (reason := placement.probe(Path(address), code=False)):
        return warning(TOPIC, f"{name} {reason}", "Make it writable, or set COMPILE_ONCE_ARCHIVE_READ_ONLY=1.")
    if not all(file.is_trusted for file in files):
        cure = "If you trust whoever can write there, set COMPILE_ONCE_ARCHIVE_TRUST_OTHERS=1."
        return warning(TOPIC, f"{name} has packs that another user could have written, which are not loaded", cure)
    gpu = next((gpu for gpu in gpus if found and gpu not in found[0].gpus()), None)
    if found and (found[0].stack != stack or gpu):
        return warning(TOPIC, f"{name} {survey.why_missed(found, stack, gpu)}", "The first job here starts cold.")
    return ok(TOPIC, f"{name} has kernels of this stack ({found[0]})" if found else f"{name} has no kernels yet")
