"""Tables for a notebook. Every cell is escaped, as names come from files."""

import html
import itertools
from collections.abc import Iterable, Sequence

from kerchive.errors import printable

_MOST_ROWS = 200


def _row(cells: Sequence[object], tag: str) -> str:
    texts = (html.escape(printable(cell, 400)) for cell in cells)
    return f"<tr>{''.join(f'<{tag} style=text-align:left>{text}</{tag}>' for text in texts)}</tr>"


def table(caption: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    rest = iter(rows)
    body = [_row(row, "td") for row in itertools.islice(rest, _MOST_ROWS)]
    if more := sum(1 for _ in rest):
        body.append(_row([f"and {more:,} more"], "td"))
    head = _row(header, "th") if header and body else ""
    title = f"<p><b>{html.escape(printable(caption, 600))}</b></p>"
    return f"{title}<table>{head}{''.join(body)}</table>" if body else title
