"""The name under which a plain graph leaves its node."""

from collections.abc import Mapping
from dataclasses import dataclass

from ....entries.kinds import GRAPH
from ....utils.files import digest_of


@dataclass(frozen=True)
class GraphName:
    """Its text has torch's key, a digest of what that leaves out, and a digest of the rounded sizes."""

    key: str
    digest: str
    sizes: Mapping[str, int]
    operators: frozenset[str]  # The custom ones.
    may_use_old: bool  # Whether torch's key, which is all that version 1 had, is enough for it.
    gpu: int | None  # The index of the graph's GPU, if the graph can be moved to another.
    has_rank: bool = False

    def __str__(self) -> str:
        return f"{self.for_any_size()}{self._of_sizes()}"

    def for_any_size(self) -> str:
        return f"{GRAPH}{self.key}-{self.digest}-"

    def entry(self, key: str, variant: int) -> str:
        """`key` leaves out the index of a graph that can be moved.

        Graphs of one name can have different guards on their shapes. They are numbered as they are made.
        """
        return f"{GRAPH}{key}-{self.digest}-{self._of_sizes()}-{variant}"

    def _of_sizes(self) -> str:
        rounded = [(size - 1).bit_length() for size in self.sizes.values()]  # To a power of two, as Inductor does.
        return digest_parts(rounded)[:8]


def key_in(entry: str) -> str:
    return entry.removeprefix(GRAPH).partition("-")[0]


def digest_parts(parts: object) -> str:
    return digest_of(repr(parts).encode(errors="backslashreplace"))[:32]
