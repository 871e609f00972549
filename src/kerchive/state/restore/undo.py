"""Put objects' attributes back after a failed restore, which may have built them."""

from typing import Any

from kerchive.frameworks import Framework
from kerchive.frameworks.kinds import Role
from kerchive.state.walk import StateNode, Walk

_DEPTH = 3


class AttributeBackup:
    """A copy of objects' attributes and the containers in them, but not of variables' values."""

    def __init__(self, fw: Framework, walk: Walk) -> None:
        self._contents: dict[int, tuple[Any, Any]] = {}
        all_built = all(node.obj.built for node in walk.having(Role.LAYER))
        for node in walk:
            if all_built and _has_only_variables(walk, node):
                continue
            is_object = node.role not in (Role.VARIABLE, Role.CONTAINER) and not node.is_accessor
            if is_object and hasattr(node.obj, "__dict__"):
                for obj in (node.obj, *fw.objects.bookkeeping(node.obj)):
                    self._remember(vars(obj), _DEPTH)

    def _remember(self, container: Any, depth: int) -> None:
        if id(container) in self._contents:
            return
        content = dict(container) if isinstance(container, dict) else list(container)
        self._contents[id(container)] = container, content
        if depth:
            for item in content.values() if isinstance(content, dict) else content:
                if isinstance(item, list | dict | set):
                    self._remember(item, depth - 1)

    def roll_back(self) -> None:
        # Twice, as putting one container back makes Keras's wrappers update others.
        for container, content in [*self._contents.values(), *self._contents.values()]:
            if _is_unchanged(container, content):
                continue
            if isinstance(container, list):
                container[:] = content
            else:
                container.clear()
                container.update(content)


def _has_only_variables(walk: Walk, node: StateNode) -> bool:
    """Whether it is one of Keras's layers of which a restore sets nothing but the variables."""
    fw = walk.fw
    if node.role is not Role.LAYER or not fw.objects.facts(type(node.obj)).is_keras:
        return False
    roles = {fw.objects.role(edge.child) for edge in node.edges}
    return roles <= {Role.VARIABLE} and not fw.layers.derives_constants(node.obj)


def _is_unchanged(container: Any, content: Any) -> bool:
    if len(container) != len(content):
        return False
    if isinstance(content, dict):
        return all(key in container and container[key] is item for key, item in content.items())
    return all(left is right for left, right in zip(container, content, strict=True))
