"""Find each live object's counterpart in the stored state, and say which ones are wanted."""

import fnmatch
import re
from collections.abc import Container, Iterable, Mapping

from kerchive.display import printable
from kerchive.errors import UsageError
from kerchive.snapshot import paths
from kerchive.snapshot.manifest import State
from kerchive.state.edges import Edge
from kerchive.state.walk import StateNode, Walk

_ALIAS = re.compile(r"#(.+)(\.\d+)")


class Locator:
    """Maps live nodes to stored paths, through the file's links and `rename=`."""

    def __init__(self, state: State, rename: Mapping[str, str] | None = None) -> None:
        self.links = state.links
        # The names under each stored path.
        self.children: dict[str, set[str]] = {"": set()}
        held = (
            state.variables,
            state.values,
            state.layers,
            state.optimizers,
            state.metrics,
            state.left_out,
        )
        for path in (path for group in (*held, state.links) for path in group):
            self.children.setdefault(path, set())
            for step in paths.lineage(path):
                parent, _, name = step.rpartition("/")
                if name in self.children.setdefault(parent, set()):
                    break
                self.children[parent].add(name)
        self._classes = {info.cls for info in state.layers.values()}
        self._classes |= {info.cls for info in state.optimizers.values()}
        self._sources: dict[str, str] = {}
        # By its new name, the old one of a class, or of an attribute at any depth.
        self._former: dict[str, str] = {}
        for old, new in (rename or {}).items():
            if (found := self._path_named(old)) is not None:
                self._sources[_trim(new)] = found
            elif self.knows(old):
                self._former[new] = old
            else:
                raise UsageError(
                    f"rename= names {printable(old)!r}, which is not in the file. {self.hint()}"
                )
        self._moved = set(self._sources.values())
        self._unused_targets = set(self._sources)

    def _path_named(self, name: str) -> str | None:
        found = self.resolve(_trim(name))
        return self.resolve(paths.escape(name)) if found is None else found

    def knows(self, name: str) -> bool:
        """Whether the file has a path, a class or an attribute of this name."""
        is_attribute = any(name in names for names in self.children.values())
        return is_attribute or name in self._classes or self._path_named(name) is not None

    def former(self, name: str) -> str:
        """What a class or a part of a path was called before `rename=`."""
        if (position := _ALIAS.fullmatch(name)) is not None:
            return f"#{self.former(position[1])}{position[2]}"
        return self._former.get(name, name)

    def hint(self) -> str:
        """A sentence for an error message, which lists the file's top-level names."""
        names = sorted(name for name in self.children[""] if not name.startswith(("@", "#")))
        return f"Its paths start with: {printable(', '.join(names), 600)}."

    def resolve(self, path: str) -> str | None:
        """The stored path that `path` leads to, through links at any depth. None if absent."""
        found = ""
        for name in filter(None, path.split("/")):
            found = paths.join(found, name)
            found = self.links.get(found, found)
        return found if found in self.children else None

    def __call__(self, parent: StateNode | None, edge: Edge, path: str) -> str | None:
        """The stored path of the object that `edge` leads to. None if the file lacks it."""
        if path in self._sources:
            self._unused_targets.discard(path)
            return self._sources[path]
        above = "" if parent is None else parent.stored
        if above is None:
            return None
        if parent is None:
            stored = self.resolve(path)
        else:
            stored = paths.join(above, edge.alias or edge.name)
            if self._former:
                former = paths.join(above, self.former(edge.alias or edge.name))
                stored = former if former in self.children else stored
            stored = self.links.get(stored, stored)
        is_moved = stored in self._moved and (edge.alias or stored == paths.join(above, edge.name))
        return stored if stored in self.children and not is_moved else None

    def check_renames(self) -> None:
        """Refuse a `rename=` whose target the walk did not meet."""
        if self._unused_targets:
            target = printable(min(self._unused_targets))
            raise UsageError(
                f"rename= maps to {target!r}, which is not in the model. "
                "Its keys are paths in the file, and its values are paths in the model."
            )


def _trim(path: str) -> str:
    return path.strip("/")


class Selection:
    """What `only=` selects. A pattern is tried on the file's paths first, then on the model's."""

    def __init__(self, only: Iterable[str] | None, locator: Locator) -> None:
        self.everything = only is None
        self._locator = locator
        self._stored: set[str] = set()
        self._live_patterns: list[str] = []
        self._reached: set[StateNode] = set()
        patterns = list(only or ())
        for pattern in patterns:
            found = _matching(pattern, locator.children, locator.links)
            self._stored |= {locator.resolve(path) or path for path in found}
            if not found:
                self._live_patterns.append(pattern)
        # Passing state= is itself a choice of what to restore.
        if not any(pattern.startswith(paths.STATE) for pattern in patterns):
            self._stored.add(paths.STATE)

    def add_stored(self, path: str) -> None:
        """Select a path of the file, whatever the patterns are."""
        self._stored.add(path)

    def has_stored(self, path: str) -> bool:
        """Whether a path of the file is selected."""
        return self.everything or not self._stored.isdisjoint((*paths.lineage(path), ""))

    def _is_named(self, node: StateNode) -> bool:
        if node.stored is not None and self.has_stored(node.stored):
            return True
        lineage = list(paths.lineage(node.path))
        return (paths.STATE in lineage and paths.STATE in self._stored) or any(
            _matching(pattern, lineage) for pattern in self._live_patterns
        )

    def has(self, node: StateNode) -> bool:
        """Whether a live node is selected."""
        return self.everything or node in self._reached or any(map(self._is_named, node.lineage()))

    def settle(self, walk: Walk) -> None:
        """Also select what a selected object shares, though its own path lies elsewhere."""
        if self.everything:
            return
        by_path = {node.path: node for node in walk} | walk.links
        pending = [node for node in walk if self._is_named(node)]
        for pattern in self._live_patterns:
            if not (found := _matching(pattern, by_path, walk.links)):
                raise UsageError(
                    f"only= names {printable(pattern)!r}, which is in neither the file nor the "
                    f"model. {self._locator.hint()}"
                )
            pending += (by_path[path] for path in found)
        while pending:
            if (node := pending.pop()) not in self._reached:
                self._reached.add(node)
                pending += (child for _, child in walk.children(node))


def _matching(pattern: str, candidates: Iterable[str], links: Container[str] = ()) -> list[str]:
    """The paths among `candidates` that a name or a glob matches."""
    exact = {_trim(pattern), paths.escape(pattern)}
    is_glob = any(mark in pattern for mark in "*?[")

    def is_alias(path: str) -> bool:
        # A layer's class and position, which stand in for its made-up name, are no second name.
        return path in links and _ALIAS.fullmatch(path.rpartition("/")[2]) is not None

    return [
        path
        for path in candidates
        if path in exact
        or (
            is_glob
            and fnmatch.fnmatchcase(path, pattern)
            and ("#" in pattern or not is_alias(path))
        )
    ]
