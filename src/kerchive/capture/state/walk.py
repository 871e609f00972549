"""Visit every object with state once, and give it a path."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import xxhash

from kerchive.capture.state.edges import Edge, Edges
from kerchive.frameworks import Framework
from kerchive.frameworks.kinds import Role, StateAccessor
from kerchive.snapshot import paths


@dataclass(eq=False, slots=True)
class StateNode:
    path: str
    obj: Any
    role: Role
    parent: "StateNode | None"
    # Its counterpart in the stored state, when there is a file to compare with.
    stored: str | None = None
    edges: list[Edge] = field(default_factory=list)

    @property
    def is_cell(self) -> bool:
        return isinstance(self.obj, StateAccessor)

    def lineage(self) -> Iterator["StateNode"]:
        place: StateNode | None = self
        while place is not None:
            yield place
            place = place.parent


# Given the parent, the edge and the live path, finds the stored path.
Locate = Callable[[StateNode | None, Edge, str], str | None]


class Walk:
    """Breadth first, so that a shared object gets its shortest path."""

    def __init__(
        self,
        fw: Framework,
        *,
        loading: bool = False,
        locate: Locate | None = None,
        enter: Callable[[StateNode], bool | None] | None = None,
    ) -> None:
        """`enter` sees each object before its children are listed; False leaves them out."""
        self.fw = fw
        self.edges = Edges(fw, loading=loading)
        self._locate = locate
        self._enter = enter
        self._places: dict[Any, StateNode] = {}
        # The other paths that lead to a place.
        self.links: dict[str, StateNode] = {}

    def __iter__(self) -> Iterator[StateNode]:
        return iter(list(self._places.values()))

    def having(self, role: Role) -> list[StateNode]:
        return [place for place in self._places.values() if place.role is role]

    def find(self, obj: Any) -> StateNode | None:
        return self._places.get(self.fw.variables.key(obj))

    def children(self, place: StateNode) -> Iterator[tuple[Edge, StateNode]]:
        for edge in place.edges:
            if (child := self.find(edge.child)) is not None:
                yield edge, child

    def add_leaf(self, place: StateNode) -> StateNode:
        return self._places.setdefault(self.fw.variables.key(place.obj), place)

    def visit(self, roots: dict[str, Any]) -> "Walk":
        # A way that the file knows goes before one that it does not, in case both reach an
        # object. Optimizers go last, when the variables that they work on all have their places.
        known: deque[tuple[StateNode | None, Edge, str, str | None]] = deque()
        unknown, optimizers = known.copy(), known.copy()

        def enqueue(parent: StateNode | None, edge: Edge) -> None:
            path = paths.join(parent.path if parent else "", edge.name)
            stored = self._locate(parent, edge, path) if self._locate else None
            queue = known if stored is not None else unknown
            if self.fw.objects.role(edge.child) is Role.OPTIMIZER:
                queue = optimizers
            queue.append((parent, edge, path, stored))

        for path, root in roots.items():
            enqueue(None, Edge(path, root))
        while known or unknown or optimizers:
            parent, edge, path, stored = (known or unknown or optimizers).popleft()
            fresh = StateNode(path, edge.child, self.fw.objects.role(edge.child), parent, stored)
            place = self.add_leaf(fresh)
            if edge.alias is not None and parent is not None:
                self.links[paths.join(parent.path, edge.alias)] = place
            if place is not fresh:
                self.links[path] = place
            elif self._enter is None or self._enter(place) is not False:
                place.edges = self.edges.of(place.obj)
                for onward in place.edges:
                    enqueue(place, onward)
        return self

    def variables_by_key(self, optimizer: Any) -> dict[Any, StateNode]:
        """The variables seen so far, as `optimizer` knows them."""
        found = {}
        for place in self.having(Role.VARIABLE):
            if (key := self.fw.optimizers.key(optimizer, place.obj)) is not None:
                found[key] = place
        return found


def synchronising(fw: Framework) -> Callable[[StateNode], None]:
    def enter(place: StateNode) -> None:
        if fw.objects.is_model(place.obj):
            fw.layers.synchronise(place.obj)

    return enter


def sharding_digest(walk: Walk) -> str:
    variables = walk.fw.variables
    found = {
        variables.placement(place.obj)
        for place in walk.having(Role.VARIABLE)
        if not place.path.startswith((paths.STATE, paths.OPTIMIZER))
        and variables.is_trainable(place.obj)
    }
    text = " ".join(sorted(found - {""}))
    return xxhash.xxh3_64_hexdigest(text.encode()) if text else ""
