"""Visit every object with state once, and give it a path."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import xxhash

from kerchive.frameworks import Framework
from kerchive.frameworks.kinds import Role, StateAccessor
from kerchive.snapshot import paths
from kerchive.state.edges import Edge, EdgeFinder


@dataclass(eq=False, slots=True)
class StateNode:
    """One object or accessor that a walk has met, with its path."""

    path: str
    obj: Any
    role: Role
    parent: "StateNode | None"
    # Its counterpart in the stored state, when there is a file to compare with.
    stored: str | None = None
    edges: Sequence[Edge] = ()

    @property
    def is_accessor(self) -> bool:
        return isinstance(self.obj, StateAccessor)

    def lineage(self) -> Iterator["StateNode"]:
        """This node, and then each one above it."""
        node: StateNode | None = self
        while node is not None:
            yield node
            node = node.parent


# Given the parent, the edge and the live path, finds the stored path.
Locate = Callable[[StateNode | None, Edge, str], str | None]


class Walk:
    """The nodes under some roots, found breadth first so that a shared one gets its shortest path.

    `enter` sees each object before its children are listed; False leaves them out. `locate` gives
    each node its path in a file.
    """

    def __init__(
        self,
        fw: Framework,
        *,
        loading: bool = False,
        compiled: bool = True,
        locate: Locate | None = None,
        enter: Callable[[StateNode], bool | None] | None = None,
    ) -> None:
        self.fw = fw
        self._key = fw.variables.key
        self.edges = EdgeFinder(fw, loading=loading, compiled=compiled)
        self._locate = locate
        self._enter = enter
        self._nodes: dict[Any, StateNode] = {}
        # The other paths that lead to a node.
        self.links: dict[str, StateNode] = {}

    def __iter__(self) -> Iterator[StateNode]:
        return iter(list(self._nodes.values()))

    def having(self, role: Role) -> list[StateNode]:
        return [node for node in self._nodes.values() if node.role is role]

    def find(self, obj: Any) -> StateNode | None:
        return self._nodes.get(self._key(obj))

    def children(self, node: StateNode) -> Iterator[tuple[Edge, StateNode]]:
        for edge in node.edges:
            if (child := self.find(edge.child)) is not None:
                yield edge, child

    def add_leaf(self, node: StateNode) -> StateNode:
        """Add a node without listing its children. Returns the object's first node."""
        return self._nodes.setdefault(self._key(node.obj), node)

    def visit(self, roots: dict[str, Any]) -> "Walk":
        """Add all that is under `roots`, given by their paths, and return this walk."""
        # A path that the file knows goes before one that it does not, in case both reach an
        # object. Optimizers go last, when the variables that they work on all have their nodes.
        known: deque[tuple[StateNode, str | None]] = deque()
        unknown, optimizers = known.copy(), known.copy()
        role_of, locate = self.fw.objects.role, self._locate

        def enqueue(parent: StateNode | None, edge: Edge) -> None:
            path = paths.join(parent.path if parent else "", edge.name)
            stored = locate(parent, edge, path) if locate else None
            node = StateNode(path, edge.child, role_of(edge.child), parent, stored)
            queue = known if stored is not None else unknown
            (optimizers if node.role is Role.OPTIMIZER else queue).append((node, edge.alias))

        for path, root in roots.items():
            enqueue(None, Edge(path, root))
        while known or unknown or optimizers:
            fresh, alias = (known or unknown or optimizers).popleft()
            node = self.add_leaf(fresh)
            if alias is not None and fresh.parent is not None:
                self.links[paths.join(fresh.parent.path, alias)] = node
            if node is not fresh:
                self.links[fresh.path] = node
                continue
            self.fw.objects.requirements.check(node.obj)
            if self._enter is None or self._enter(node) is not False:
                node.edges = self.edges.of(node.obj)
                for onward in node.edges:
                    enqueue(node, onward)
        return self

    def variables_by_key(self, optimizer: Any) -> dict[Any, StateNode]:
        """The variables' nodes so far, by the keys under which `optimizer` knows them."""
        found = {}
        for node in self.having(Role.VARIABLE):
            if (key := self.fw.optimizers.key(optimizer, node.obj)) is not None:
                found[key] = node
        return found


def synchronising(fw: Framework) -> Callable[[StateNode], None]:
    """A walk's `enter` that first brings each model's variables up to date."""

    def enter(node: StateNode) -> None:
        if node.role is Role.LAYER and fw.objects.is_model(node.obj):
            fw.layers.synchronise(node.obj)

    return enter


class PlacementDigests(NamedTuple):
    """Digests of how a walk's variables lie on devices. Both are empty on one device."""

    # How the trainable variables are spread.
    sharding: str
    # Which weights are split, and how, frozen ones too.
    splits: str


def placement_digests(walk: Walk) -> PlacementDigests:
    variables, training = walk.fw.variables, (Role.OPTIMIZER, Role.METRIC)
    placements = ((node, variables.placement(node.obj)) for node in walk.having(Role.VARIABLE))
    spread = [(node, placement) for node, placement in placements if placement]
    of_trainable = {
        placement
        for node, placement in spread
        if not node.path.startswith((paths.STATE, paths.OPTIMIZER))
        and variables.is_trainable(node.obj)
    }
    split = [
        (node.stored or node.path, placement)
        for node, placement in spread
        if variables.local_boxes(node.obj) is not None
        and not node.path.startswith(paths.STATE)
        and not any(above.role in training for above in node.lineage())
    ]
    return PlacementDigests(
        xxhash.xxh3_64_hexdigest(" ".join(sorted(of_trainable)).encode()) if of_trainable else "",
        xxhash.xxh3_64_hexdigest(repr(sorted(split)).encode()) if spread else "",
    )
