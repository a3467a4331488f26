"""Says so when the installed torch is one on which graphs are not shared, or a backward is not lowered early."""

import functools
import sys

from .... import patch_table
from ....patch_table import NEWEST_INDUCTOR, OLDEST_EARLY_BACKWARD, OLDEST_INDUCTOR
from ....utils.log import log
from ...context import CompileContext


def note_if_unsupported(context: CompileContext) -> None:
    """Call this after steps and at the end, since on such a torch no hook sees a graph."""
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    if not (counters.get("inductor") and context.settings.share_graphs) or context.not_shared:
        return
    if not context.peers.are_connected():
        return
    version = patch_table.version_of("torch")
    if OLDEST_INDUCTOR <= version <= NEWEST_INDUCTOR:
        if version < OLDEST_EARLY_BACKWARD and context.rank == 0:
            _log_late_backward()
        return
    known = "{}.{} to {}.{}".format(*OLDEST_INDUCTOR, *NEWEST_INDUCTOR)
    reason = f"that is done on torch {known}, and this is {sys.modules['torch'].__version__}"
    context.not_shared.append(reason)
    if context.rank == 0 and version < OLDEST_INDUCTOR:  # A newer one gets a warning that names all that is lost.
        message = f"graphs are not shared, as {reason}. Set share_graphs=False to accept that."
        context.faults.warn_once("graphs", message)


@functools.cache
def _log_late_backward() -> None:
    log.info("backward graphs are not lowered beside the forward, as that needs torch %d.%d", *OLDEST_EARLY_BACKWARD)
