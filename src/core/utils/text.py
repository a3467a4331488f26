"""Counts, sizes and lists of ranks, as they are written in messages."""

from collections.abc import Callable, Collection, Sequence


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def format_size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} TiB"


def format_ranks(ranks: Collection[int], limit: int = 8) -> str:
    more = f" and {len(ranks) - limit} more" * (len(ranks) > limit)
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, sorted(ranks)[:limit]))}{more}" if ranks else ""


def table(rows: Sequence[Sequence[object]], align: Callable[[str, int], str] = str.ljust) -> list[str]:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(align, row, widths)).rstrip() for row in cells]
