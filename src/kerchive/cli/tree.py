"""Trees of layers and tensors, and how much of one to show."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from kerchive.snapshot.summary import LayerSummary
from kerchive.tools.outline import Name

# More siblings than this are grouped by how their names begin.
_MANY = 16
# Up to a number that more than a number follows, as "block2a_" in "block2a_conv".
_NUMBERED = re.compile(r".*?\d[^\W_]*_(?=.*[^\d_])")


@dataclass(eq=False)
class Node:
    """A row of a tree: a layer, a tensor, or several of them."""

    name: str
    children: list["Node"] = field(default_factory=list)
    layer: LayerSummary | None = None
    # The path of a tensor, or of plain data.
    path: str | None = None
    # What the row stands for, if not for its children, as with a block that repeats.
    members: list["Node"] | None = None
    repeats: int = 1

    @property
    def label(self) -> str:
        return self.name.lstrip("/.") or self.name

    @functools.cached_property
    def paths(self) -> list[str]:
        """The paths of all the tensors that the row stands for."""
        own = [] if self.path is None else [self.path]
        return own + [path for node in self.members or self.children for path in node.paths]

    def walk(self) -> Iterator["Node"]:
        """This node and all that it stands for, parents first."""
        yield self
        for node in self.members or self.children:
            yield from node.walk()


def grow(layers: Iterable[tuple[Name, LayerSummary]], leaves: Iterable[tuple[Name, str]]) -> Node:
    """The tree of some layers and paths. Levels that only lead to one thing share a row."""
    nodes: dict[Name, Node] = {(): Node("")}

    def at(name: Name) -> Node:
        for depth in range(1, len(name) + 1):
            if name[:depth] not in nodes:
                nodes[name[:depth]] = Node(name[depth - 1])
                nodes[name[: depth - 1]].children.append(nodes[name[:depth]])
        return nodes[name]

    for name, layer in layers:
        at(name).layer = layer
    for name, path in leaves:
        at(name[:-1]).children.append(Node(name[-1], path=path))
    for name, node in reversed(nodes.items()):
        if node.layer is not None:
            node.children.sort(key=lambda child: child.path is None)
        elif name and len(node.children) == 1:
            only = node.children[0]
            node.name, node.children, node.path = node.name + only.name, only.children, only.path
    return nodes[()]


def grouped(nodes: list[Node], known: int = 0) -> list[Node]:
    """Many siblings, with neighbours such as `conv2_a` and `conv2_b` gathered under `conv2_*`.

    Their names are `known` to agree in so many characters.
    """
    if len(nodes) <= _MANY:
        return nodes
    runs: list[tuple[str, list[Node]]] = []
    for node in nodes:
        found = _NUMBERED.match(node.label, known)
        prefix = node.label[: found.end()] if found else ""
        if not (prefix and runs and runs[-1][0] == prefix):
            runs.append((prefix, []))
        runs[-1][1].append(node)
    if len(runs) == 1:
        return grouped(nodes, len(runs[0][0]))
    return [Node(f"{p}*", grouped(run, len(p))) if run[1:] else run[0] for p, run in runs]


def rearranged(node: Node, arrange: Callable[[list[Node]], list[Node]]) -> Node:
    """Apply `arrange` to each list of siblings, the innermost first."""
    node.children = arrange([rearranged(child, arrange) for child in node.children])
    return node


def rows(
    node: Node, is_open: Callable[[Node, int], bool], depth: int = 0
) -> list[tuple[Node, int]]:
    """A node and what shows below it, each with its depth."""
    below = node.children if is_open(node, depth) else []
    return [(node, depth), *(row for child in below for row in rows(child, is_open, depth + 1))]


def is_cut(shown: list[tuple[Node, int]]) -> bool:
    """Whether the rows leave something out."""
    nodes = {node for node, _ in shown}
    return any(n.members or (n.children and n.children[0] not in nodes) for n in nodes)
