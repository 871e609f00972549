"""The tables of differences that `diff` prints."""

import collections
import math
import re
from collections.abc import Iterator

from kerchive.cli import output, tree
from kerchive.cli.output import Cell
from kerchive.cli.tree import Node
from kerchive.display import counted, natural, percent
from kerchive.formats import statistics
from kerchive.snapshot.paths import lineage
from kerchive.tools.diff import Comparison

_WEIGHT_ROWS, _STATE_ROWS, _ARCHITECTURE_ROWS = 40, 12, 10
_MOST_SIBLINGS = 32
_STYLES = {"added": "green", "removed": "red", "changed": "yellow", "renamed": "cyan"}


def _brief(change: str) -> str:
    """A change from one object to another, less the arguments that both have."""
    found = re.fullmatch(r"(\S+ was \w+)\(([^()]*)\)(, is \w+)\(([^()]*)\)", change)
    if found is None:
        return change
    old, new = found[2].split(", "), found[4].split(", ")
    shared = {argument for argument in old if argument in new and "=" in argument}
    was, now = (
        ", ".join([x for x in side if x not in shared] + ["..."] * bool(shared))
        for side in (old, new)
    )
    return f"{found[1]}({was}){found[3]}({now})"


class ChangeTree:
    """What differs between two files, summed up by layer."""

    def __init__(self, comparison: Comparison) -> None:
        self._report, self._a, self._b = comparison
        self._details = {path: (kind, details) for kind, path, details in self._report.rows()}
        for path, other in self._report.renamed.items():
            self._details[path] = "renamed", f"is now {self._b.name_of(other)}"

    def show(self, depth: int | None, *, whole: bool, with_state: bool) -> None:
        """Print `depth` levels, or else the `whole` trees, or else as much as suits a screen."""
        is_cut = self._show_architecture(whole=whole)
        state = set(self._report.training_state)
        for title, is_state, is_whole, room in (
            ("Weights", False, whole, _WEIGHT_ROWS),
            ("Training state, and other data", True, with_state, _STATE_ROWS),
        ):
            if not (paths := [path for path in self._details if (path in state) == is_state]):
                continue
            root = self._grow(paths, is_state=is_state)
            if depth is not None and (is_whole or not is_state):
                shown = tree.rows(root, lambda _, level: level < max(depth, 1))
            else:
                shown = tree.rows(root, lambda *_: True) if is_whole else self._fit(root, room)
            is_cut |= tree.is_cut(shown)
            rows = (self._row(node, level, is_state=is_state) for node, level in shown[1:])
            output.table((title, "" if is_state else "Change", "Details"), rows, " > ")
            output.line()
        output.line(self._report.summary(self._b.name_of))
        if any(path not in state for path in self._report.changed):
            output.line(
                "Change: the norm of the difference over the old norm, in tensors that differ."
            )
        if is_cut:
            output.line("To open rows up, use --depth N, --only GLOB or --all.")

    def _show_architecture(self, *, whole: bool) -> bool:
        """Print each change once, with the layers that have it. Returns whether any is left out."""
        alike: dict[str, list[str]] = {}
        for number, change in enumerate(self._report.architecture):
            path, colon, what = change.partition(": ")
            what = what if whole else _brief(what)
            outline = self._b if path in self._b.layers else self._a
            name = outline.name_of(path) if path in outline.layers else path
            # Two formats can have one layer at two paths, which its name would not tell apart.
            name = path if name in self._a.layers or name in self._b.layers else name
            alike.setdefault(f"{number} {what}" if whole else f"- {what}", []).append(name + colon)
        lines = []
        for key, (first, *others) in alike.items():
            if len(others) > 2:
                first = f"{first[:-2]} and {len(others):,} more layers: "
            elif others:
                first = ", ".join(name[:-2] for name in (first, *others)) + ": "
            lines.append(first + key.partition(" ")[2])
        if not whole and (more := len(lines) - _ARCHITECTURE_ROWS) > 1:
            lines[-more:] = [f"... and {more:,} more"]
        if lines:
            output.table(("Architecture",), ([line] for line in lines))
            output.line()
        return len(lines) < len(self._report.architecture)

    def _grow(self, paths: list[str], *, is_state: bool) -> Node:
        """The tree of some paths, in the order of the model's layers."""
        a, b = self._a, self._b
        order = {path: n for n, path in enumerate({**b.layers, **a.layers})}

        def position(path: str) -> tuple[list[int], list[str]]:
            if is_state:
                return [path.startswith("@")], []
            if (owner := b.owners.get(path) or a.owners.get(path)) is None:
                return [len(order)], natural(path)
            return [order[p] for p in reversed([*lineage(owner.path)]) if p in order], []

        names = (
            (b.names.get(p) or a.names.get(p) or b.place(p), p) for p in sorted(paths, key=position)
        )
        return tree.grow((), names)

    def _fit(self, root: Node, room: int) -> list[tuple[Node, int]]:
        """As many whole levels as there is room for."""
        if len(shown := tree.rows(root, lambda *_: True)) <= room:
            return shown
        root = tree.rearranged(tree.rearranged(root, tree.grouped), self._largest)
        opened, level = {root}, root.children
        room -= len(level)
        # Layers are opened before tensors are listed, so that each layer gets its own sum.
        while level := [n for n in level if any(child.children for child in n.children)]:
            if (room := room - sum(len(node.children) for node in level)) < 0:
                break
            opened.update(level)
            level = [child for node in level for child in node.children]
        return tree.rows(root, lambda node, _: node in opened)

    def _largest(self, nodes: list[Node]) -> list[Node]:
        """The siblings that changed most, in their order, and one row for the rest."""
        if len(nodes) <= _MOST_SIBLINGS:
            return nodes

        def weight(node: Node) -> float:
            relative = self._relative(node)
            is_ordinary = relative is not None and not math.isnan(relative)
            return (relative or 0) if is_ordinary and len(self._counts(node)) == 1 else math.inf

        ranked = sorted(nodes, key=weight, reverse=True)
        kept, rest = set(ranked[: _MOST_SIBLINGS - 2]), ranked[_MOST_SIBLINGS - 2 :]
        return [*filter(kept.__contains__, nodes), Node(f"{len(rest):,} more", members=rest)]

    def _relative(self, node: Node) -> float | None:
        changed = self._report.changed
        return statistics.relative(changed[path] for path in node.paths if path in changed)

    def _kinds(self, node: Node) -> Iterator[str]:
        for path in node.paths:
            change = self._report.changed.get(path)
            if change is not None and change.before.shape != change.after.shape:
                yield "reshaped"
            elif change is not None and change.before.dtype != change.after.dtype:
                yield f"now {change.after.dtype}"
            else:
                yield self._details[path][0]

    def _counts(self, node: Node) -> collections.Counter[str]:
        return collections.Counter(self._kinds(node))

    def _row(self, node: Node, level: int, *, is_state: bool) -> list[Cell]:
        name, relative = "  " * (level - 1) + node.label, self._relative(node)
        change: Cell = ""
        if relative is not None and not is_state:
            change = percent(relative), "red" if math.isnan(relative) else ""
        if node.path is not None:
            kind, details = self._details[node.path]
            said = details if kind == "changed" else f"{kind}: {details}"
            return [name, change, (said, _STYLES[kind])]
        (kind, count), *others = self._counts(node).items()
        counts = [f"{counted(count, 'item' if is_state else 'tensor')} {kind}"]
        return [(name, "bold"), change, ", ".join(counts + [f"{n:,} {k}" for k, n in others])]
