"""Which attributes of another library's layers are state, and which only its working data."""

import sys
from typing import Any

from kerchive.frameworks import Framework, generators
from kerchive.frameworks.kinds import STATEFUL, Role
from kerchive.frameworks.settings import holds_ids
from kerchive.introspection import origins
from kerchive.state import accessors, live_codec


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
    is_tool = (callable(value) or is_helper(fw, value)) and fw.objects.role(value) is Role.OTHER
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


def is_helper(fw: Framework, value: Any) -> bool:
    """Whether it is a library's object that is no layer, such as a sampler or a distribution."""
    role, cls = fw.objects.role(value), type(value)
    if role is Role.HOLDER:
        return fw.objects.arguments(value) is not None
    if role is not Role.OTHER or fw.objects.facts(cls).base or fw.objects.is_keras(cls):
        return False
    package = cls.__module__.partition(".")[0]
    is_pythons = package in sys.stdlib_module_names or package == "kerchive"
    return hasattr(value, "__dict__") and origins.is_library(cls.__module__) and not is_pythons


def is_plain_or_scheduler(fw: Framework, value: Any) -> bool:
    """Whether it is a helper that is no module, or one of PyTorch's schedulers."""
    if fw.objects.role(value) is Role.HOLDER:
        return hasattr(value, "get_last_lr")
    return is_helper(fw, value)


def members_of_helper(fw: Framework, helper: Any) -> dict[str, Any]:
    """What a helper is made from. Of one that says nothing about that, only its arrays.

    The rest of such an object is left alone, as it may hold connections and credentials.
    """
    if (arguments := fw.objects.arguments(helper)) is not None:
        return arguments
    attributes = dict(vars(helper))
    if hasattr(type(helper), "get_config") or fw.objects.recipe(helper):
        return attributes
    return {n: v for n, v in attributes.items() if fw.objects.role(v) in (Role.ARRAY, Role.TENSOR)}
