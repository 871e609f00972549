"""The list of what a file holds beyond its weights, and its stored source, for `inspect`."""

from typing import Any

from kerchive.cli import output
from kerchive.cli.output import Cell
from kerchive.display import counted, printable
from kerchive.tools.contents import Item

_MOST_ROWS, _BRIEF = 30, 160
# The kinds with many rows that say little come last, and so are the first to be cut.
_LATE_KINDS = ("generator", "settings", "training")


def as_json(items: list[Item], *, with_source: bool) -> list[dict[str, Any]]:
    return [{k: v for k, v in vars(x).items() if with_source or k != "source"} for x in items]


def show(items: list[Item], *, whole: bool) -> None:
    """Print a row for each item, or else for as many as suit a screen."""
    if not items:
        return
    ordered = sorted(items, key=lambda item: (item.kind in _LATE_KINDS, item.kind != "code"))
    shown = ordered if whole else ordered[:_MOST_ROWS]
    rows: list[list[Cell]] = [
        [(item.kind, "yellow" if item.kind == "code" else ""), item.path, _held(item, whole=whole)]
        for item in shown
    ]
    output.table(("Also holds", "At", "Content"), rows, "|  ")
    if rest := ordered[len(shown) :]:
        kinds = ", ".join(dict.fromkeys(item.kind for item in rest))
        output.line(f"... and {len(rest):,} more ({kinds}). --all lists them.")
    if any(item.kind == "code" for item in items):
        output.line("To read the code before you let it run, use --source.")
    output.line()


def _held(item: Item, *, whole: bool) -> str:
    """An item's summary. A long one is cut, and starts with how much there is."""
    if whole or len(item.summary) <= _BRIEF:
        return item.summary
    counts = (len(item.texts), "text"), (len(item.arrays), "array"), (item.numbers, "number")
    amounts = ", ".join(counted(count, noun) for count, noun in counts if count)
    return f"{amounts}: {item.summary[:_BRIEF]} ..."


def show_source(items: list[Item]) -> None:
    """Print each piece of code in full, and then the values of the names that it uses."""
    code = [item for item in items if item.kind in ("code", "global")]
    if not code:
        output.line("The file stores no code.")
    for item in code:
        if item.kind == "global":
            output.verbatim([f"# {item.path} = {item.summary}"])
        elif item.texts or item.source is None:
            # Only bytecode has texts.
            found = f"# The names and texts in it: {' '.join(item.texts)}"
            lines = item.source.split("\n") if item.source else []
            title = f"# {item.path}: {item.summary.partition(', read as')[0]}"
            output.verbatim(["", title, found, *lines])
        else:
            output.verbatim(["", f"# {printable(item.path)}", *item.source.split("\n")])
