"""Fold neighbouring blocks that repeat into one row."""

import re
from collections.abc import Hashable
from typing import NamedTuple

from kerchive.cli.tree import Node
from kerchive.snapshot import paths
from kerchive.tools.outline import Outline

_LONGEST_BLOCK = 64
# A layer's own few weights are each worth a row.
_FEW_TENSORS = 8
# What numbers a block, as in "dense_3" and "block5b".
_NUMBER = re.compile(r"_?\d+(?:[a-z](?![a-z]))?")
_WORD = re.compile(r"[^\s(),=\[\]]+")


class _Form(NamedTuple):
    """What a node is, apart from its values and the numbers in its names."""

    # Equal for the same classes, settings, shapes, dtypes and trainable weights.
    kind: int
    # The positions of the layers that its settings name, such as those that feed it.
    wires: tuple[int, ...]


class Repeats:
    """Finds repeats among the siblings of one tree."""

    def __init__(self, outline: Outline, root: Node) -> None:
        self._outline = outline
        layers = (node.layer for node in root.walk() if node.layer is not None)
        self._positions = {layer.path: number for number, layer in enumerate(layers)}
        self._kinds: dict[Hashable, int] = {}
        self._forms: dict[Node, _Form] = {}

    def _form(self, node: Node) -> _Form:
        if node not in self._forms:
            inner = [self._form(child) for child in node.members or node.children]
            wires = [wire for form in inner for wire in form.wires]
            own: list[Hashable] = [_NUMBER.sub("", node.label), *(form.kind for form in inner)]
            if node.path is not None:
                info = self._outline.tensors[node.path]
                own += info.dtype, info.shape, node.path in self._outline.trainable
            if (layer := node.layer) is not None:
                own += layer.cls, layer.trainable
                for key, setting in self._outline.settings(layer).items():
                    own += key, self._unwired(setting, layer.path, wires)
            kind = self._kinds.setdefault(tuple(own), len(self._kinds))
            self._forms[node] = _Form(kind, tuple(wires))
        return self._forms[node]

    def _unwired(self, setting: str, path: str, wires: list[int]) -> str:
        """A setting without the layers that it names, whose positions are added to `wires`."""
        # Keras's files name a layer within its model, and ours by its whole path.
        scopes = self._outline.parent(path), path, ""

        def blank(word: re.Match[str]) -> str:
            for scope in scopes:
                if (position := self._positions.get(paths.join(scope, word[0]))) is not None:
                    wires.append(position)
                    return "<layer>"
            return word[0]

        return _WORD.sub(blank, setting)

    def _repeats(self, nodes: list[Node], start: int, length: int) -> int:
        """How many times in a row the block of `length` nodes at `start` occurs."""
        count, first_moves = 1, None
        for at in range(start + length, len(nodes) - length + 1, length):
            if self._form(nodes[at]).kind != self._form(nodes[start]).kind:
                break
            block = nodes[at : at + length]
            pairs = [
                (self._form(a), self._form(b))
                for a, b in zip(nodes[at - length : at], block, strict=True)
            ]
            if any(a.kind != b.kind or len(a.wires) != len(b.wires) for a, b in pairs):
                break
            # Each wire moves along with the block, or stays on a layer that all blocks share.
            moves = [y - x for a, b in pairs for x, y in zip(a.wires, b.wires, strict=True)]
            layers = sum(inner.layer is not None for node in block for inner in node.walk())
            if not set(moves) <= {0, layers} or first_moves not in (None, moves):
                break
            count, first_moves = count + 1, moves
        return count

    def folded(self, nodes: list[Node]) -> list[Node]:
        """The siblings, with one node in place of each run of repeats."""
        if len(nodes) <= _FEW_TENSORS and all(node.path is not None for node in nodes):
            return nodes
        found, start = [], 0
        while start < len(nodes):
            lengths = range(1, min(_LONGEST_BLOCK, (len(nodes) - start) // 2) + 1)
            runs = ((length, self._repeats(nodes, start, length)) for length in lengths)
            length, count = max(runs, key=lambda run: run[0] * (run[1] - 1), default=(1, 1))
            run = nodes[start : start + length * count]
            if count == 1:
                found.append(run[0])
            else:
                inner = run[0].children if length == 1 else self.folded(run[:length])
                found.append(Node(_span(run), inner, members=run, repeats=count))
            start += len(run)
        return found


def _span(run: list[Node]) -> str:
    """A name for a run of nodes: "block_0..11" if they count up by one, or else "a .. z"."""
    first, last = run[0].label, run[-1].label
    same = next(
        (n for n, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), len(first)
    )
    head = first[:same].rstrip("0123456789")
    if numbered := re.fullmatch(r"([0-9]{1,9})(.*)", first[len(head) :]):
        number, tail = int(numbered[1]), numbered[2]
        if all(node.label == f"{head}{number + n}{tail}" for n, node in enumerate(run)):
            return f"{head}{number}..{number + len(run) - 1}{tail}"
    return f"{first} .. {last}"
