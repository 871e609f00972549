"""Text for people: in errors, on a terminal and in a notebook. Names from files stay plain text."""

import html
import itertools
import math
import re
from collections.abc import Iterable, Sequence

_MOST_HTML_ROWS = 200


def printable(text: object, limit: int = 160) -> str:
    """Make a name from a file or a user safe and short enough for a terminal."""
    shown = str(text)
    if len(shown) > limit:
        shown = f"{shown[: limit - 20]}...{shown[-17:]}"
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in shown)


def source_lines(source: str, most: int = 20) -> list[str]:
    """The first lines of some source from a file, safe and short enough for a terminal."""
    lines = [printable(line, 400) for line in source.split("\n")]
    return lines if len(lines) <= most else [*lines[:most], "..."]


def on_one_line(error: BaseException) -> str:
    return " ".join(str(error).split())


def size(nbytes: int) -> str:
    """A number of bytes in words, such as "1.5 MB"."""
    amount = float(nbytes)
    for unit in ("bytes", "kB", "MB", "GB"):
        if amount < 1000 or unit == "GB":
            break
        amount /= 1000
    return f"{amount:.{0 if unit == 'bytes' else 1}f} {unit}"


def counted(count: int, noun: str) -> str:
    """A count with its noun, such as "1 layer" or "2 layers"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def natural(text: str) -> list[str]:
    """A key that sorts "layer_2" before "layer_10"."""
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", text)]


def percent(ratio: float) -> str:
    """A relative change in words. It is infinite from zero, and NaN if a value is not finite."""
    if not math.isfinite(ratio):
        return "not finite" if math.isnan(ratio) else "from zero"
    return f"{100 * ratio:,.0f}%" if 1 <= ratio < 1e4 else f"{100 * ratio:.3g}%"


def table(rows: dict[str, str]) -> str:
    """Lay names and their explanations out as two indented columns."""
    names = [printable(name) for name in rows]
    width = min(max(map(len, names), default=0), 60)
    lines = zip(names, rows.values(), strict=True)
    return "\n".join(f"  {name:<{width}}  {printable(why, 400)}" for name, why in lines)


def html_table(caption: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A table for a notebook, with every cell escaped."""
    rest = iter(rows)
    body = [_html_row(row, "td") for row in itertools.islice(rest, _MOST_HTML_ROWS)]
    if more := sum(1 for _ in rest):
        body.append(_html_row([f"and {more:,} more"], "td"))
    head = _html_row(header, "th") if header and body else ""
    title = f"<p><b>{html.escape(printable(caption, 600))}</b></p>"
    return f"{title}<table>{head}{''.join(body)}</table>" if body else title


def _html_row(cells: Sequence[object], tag: str) -> str:
    texts = (html.escape(printable(cell, 400)) for cell in cells)
    return f"<tr>{''.join(f'<{tag} style=text-align:left>{text}</{tag}>' for text in texts)}</tr>"
