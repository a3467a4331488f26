"""Tables, as lines of text and as an HTML page that needs no other file and runs no script."""

import html
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..core.utils.log import printable
from ..core.utils.text import table

_STYLE = """
body { font: 15px system-ui, sans-serif; margin: 2em; color-scheme: light dark; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: 0.25em 1em 0.25em 0; text-align: left; border-bottom: 1px solid #8884; }
"""


@dataclass(frozen=True)
class Table:
    """One with no rows is not shown."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[object]]


def as_lines(tables: Sequence[Table]) -> Iterator[str]:
    for each in tables:
        if each.rows:
            yield from ("", *table([each.columns, *each.rows]))


def as_html(title: str, paragraphs: Sequence[str], tables: Sequence[Table]) -> Iterator[str]:
    yield f'<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n{_element("title", title)}\n'
    yield f"<style>{_STYLE}</style>\n{_element('h1', title)}\n"
    yield from (f"{_element('p', text)}\n" for text in paragraphs)
    for each in tables:
        if each.rows:
            yield f"{_element('h2', each.title)}\n<table>\n{_row('th', each.columns)}"
            yield from (_row("td", row) for row in each.rows)
            yield "</table>\n"
    yield "</html>\n"


def _row(tag: str, cells: Sequence[object]) -> str:
    return f"<tr>{''.join(_element(tag, cell) for cell in cells)}</tr>\n"


def _element(tag: str, content: object) -> str:
    return f"<{tag}>{html.escape(printable(str(content), limit=2000))}</{tag}>"
