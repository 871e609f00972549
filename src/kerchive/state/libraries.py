"""Which attributes of another library's layers are state, and which only its working data."""

import collections
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from kerchive.frameworks import Framework, generators
from kerchive.frameworks.kinds import STATEFUL, Role
from kerchive.frameworks.settings import holds_ids
from kerchive.introspection import origins
from kerchive.snapshot import paths
from kerchive.state import accessors, children, live_codec

# How far `state_within` looks: a longer container is a dataset, and is judged by its first item.
_DEEPEST, _MOST_ITEMS = 4, 100


def without_working_data(fw: Framework, obj: Any, attributes: dict[str, Any]) -> dict[str, Any]:
    """The attributes, less those that a library's class keeps only for this process.

    A class that has its own config and save hooks is taken at its word: what those leave out is
    made again from what they hold, such as a tokenizer's tables from its vocabulary.
    """
    facts = fw.objects.facts(type(obj))
    if facts.is_keras:
        return attributes
    return {
        name: value
        for name, value in attributes.items()
        if not is_transient(fw, obj, name, value)
        and (
            not facts.saves_itself
            or name in facts.project.anywhere
            or _is_surely_state(fw, value, is_changing=name in facts.library.running)
        )
    }


def is_transient(fw: Framework, obj: Any, name: str, value: Any) -> bool:
    """Whether an attribute is a set of `id`s, or a helper that a library made on first use."""
    facts = fw.objects.facts(type(obj))
    if name not in facts.library.anywhere or name in facts.project.anywhere:
        is_ids = isinstance(value, set) and bool(value) and holds_ids(value)
        return is_ids and value <= fw.layers.ids_under(obj)
    if isinstance(value, set | dict):
        return bool(value) and holds_ids(value)
    packages = {origins.package_of(cls) for cls in facts.user_classes}
    is_foreign = is_helper(fw, value) and origins.package_of(type(value)) not in packages
    is_tool = (callable(value) or is_foreign) and fw.objects.role(value) is Role.OTHER
    is_setting = hasattr(value, "get_config") or name in facts.library.init_parameters
    return (
        is_tool
        and not is_setting
        and name in facts.library.running
        and not accessors.protocol(value)
    )


def _is_surely_state(fw: Framework, value: Any, *, is_changing: bool) -> bool:
    """Whether a value is a counter, or holds variables or a random generator."""
    if isinstance(value, int | float):
        return is_changing
    for leaf, role in live_codec.types_in(fw, value, frozenset()):
        if role is Role.HOLDER and not fw.objects.is_keras(type(leaf)):
            if getattr(leaf, "variables", None) or hasattr(leaf, "state_dict"):
                return True
        elif role in STATEFUL:
            return True
        if generators.accessors(leaf):
            return True
    return False


def layers_with_aliases(fw: Framework, network: Any) -> Iterator[tuple[Any, str | None]]:
    """A network's layers. One whose name Keras made up comes with its class and position."""
    counts = collections.Counter[str]()
    for layer in network.layers:
        kind, is_unnamed = type(layer).__name__, fw.graphs.has_generated_name(layer)
        yield layer, f"#{paths.escape(kind)}.{counts[kind]}" if is_unnamed else None
        counts[kind] += is_unnamed


def is_helper(fw: Framework, value: Any) -> bool:
    """Whether it is a library's object that is no layer, such as a sampler or a distribution."""
    role, cls = fw.objects.role(value), type(value)
    if role is Role.HOLDER:
        return fw.objects.arguments(value) is not None
    if role is not Role.OTHER or fw.objects.facts(cls).base or fw.objects.is_keras(cls):
        return False
    package = origins.package_of(cls)
    is_pythons = package in sys.stdlib_module_names or package == "kerchive"
    return (
        bool(children.attributes_of(value))
        and origins.is_library(origins.home_of(cls))
        and not is_pythons
    )


def is_plain_or_scheduler(fw: Framework, value: Any) -> bool:
    """Whether it is a helper that is no module, or one of PyTorch's schedulers."""
    if fw.objects.role(value) is Role.HOLDER:
        return hasattr(value, "get_last_lr")
    return is_helper(fw, value)


def members_of_helper(fw: Framework, helper: Any) -> dict[str, Any]:
    """What a helper is made from. Of one that does not say, only its arrays and its variables.

    The rest of such an object is left alone, as it may hold connections and credentials.
    """
    if (arguments := fw.objects.arguments(helper)) is not None:
        return arguments
    attributes = children.attributes_of(helper)
    if hasattr(type(helper), "get_config") or fw.objects.recipe(helper):
        return attributes
    return {
        name: value
        for name, value in attributes.items()
        if fw.objects.role(value) in (Role.ARRAY, Role.TENSOR)
        or any(state_within(fw, {name: value}))
    }


def state_within(
    fw: Framework, roots: Mapping[Any, Any], follow: Callable[[Any], Any] = lambda obj: None
) -> Iterator[tuple[str, Any]]:
    """The variables, layers and generators in and under plain objects, with their paths.

    `follow` may give one more child of each object, whose own children count as further roots.
    """
    pending = collections.deque([("", 0, roots)])
    seen: dict[int, Any] = {}
    while pending:
        above, depth, items = pending.popleft()
        for name, value in zip(children.names(items), items.values(), strict=True):
            role, path = fw.objects.role(value), paths.join(above, name)
            if role in (Role.ATOM, Role.ARRAY, Role.TENSOR) or id(value) in seen:
                continue
            seen[id(value)] = value
            if role in STATEFUL or generators.is_generator(value):
                yield path, value
            elif depth < _DEEPEST and _may_lead_to_state(fw, value):
                pending.append((path, depth + 1, children.of(value).items))
                if (script := follow(value)) is not None:
                    pending.append(("", 0, children.of(script).items))


def _may_lead_to_state(fw: Framework, value: Any) -> bool:
    role = fw.objects.role(value)
    if role is Role.CONTAINER and len(value) > _MOST_ITEMS:
        return (
            fw.objects.role(next(iter(value.values() if isinstance(value, dict) else value)))
            in STATEFUL
        )
    if role is not Role.OTHER or children.has_own_rule(value):
        return role in (Role.CONTAINER, Role.OTHER) and not isinstance(value, set | frozenset)
    return isinstance(value, types.SimpleNamespace) or not origins.is_framework(
        origins.home_of(type(value))
    )
