"""Entries: named files that one rank builds and the others receive. This is all that a compiler's adapter needs."""

from ..cache.entry import Files
from ..cache.node_cache import Entry
from ..exchange.records import State
from ..exchange.task_board import TaskBoard
from .build import Build
from .kinds import EntryKey, EntryKind
from .peers import Peers
from .shared_cache import SharedCache

__all__ = ["Build", "Entry", "EntryKey", "EntryKind", "Files", "Peers", "SharedCache", "State", "TaskBoard"]
