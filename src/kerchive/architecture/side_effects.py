"""Whether making a layer once more could change anything else in the user's script."""

import dis
import random
import types
from collections.abc import Iterable
from typing import Any

import numpy as np

from kerchive.frameworks import Framework
from kerchive.frameworks.kinds import Role
from kerchive.introspection import origins, references
from kerchive.introspection.assignments import Assignments, code_objects
from kerchive.snapshot import structs

_SETUP = ("__new__", "__init__", "from_config", "build", "build_from_config")
_SEEDING = {"set_random_seed", "set_seed", "manual_seed", "clear_session"}
_CHANGING = {"append", "extend", "insert", "add", "update", "setdefault", "pop", "shuffle", "fill"}
# The ids of the generators behind `random` and `np.random`, which a trial puts back.
_RESTORED = {id(getattr(draw, "__self__", draw)) for draw in (random.random, np.random.random)}


def may_have_any(fw: Framework, layer_classes: Iterable[type]) -> bool:
    """False if the constructors and `build` methods only read what is outside their layer."""
    classes = {cls for layer in layer_classes for cls in fw.objects.facts(layer).user_classes}
    while True:
        reached = list(references.reached(classes, _SETUP, []))
        made = {t for _, t in reached if isinstance(t, type) and origins.is_users(t.__module__)}
        if made <= classes:
            break
        classes |= made
    of_classes = {name: value for cls in classes for name, value in vars(cls).items()}
    # Such as a count of instances.
    if any(isinstance(of_classes.get(name), int) for name in Assignments(classes).constructed):
        return True
    for function, target in reached:
        codes = list(code_objects(function.__code__))
        names = {name for code in codes for name in code.co_names}
        if target is not None:
            targets = [target]
        elif names & _SEEDING or any(_assigns_outside(function, code) for code in codes):
            return True
        else:
            targets = [of_classes[name] for name in names & of_classes.keys()]
        if not all(_stays_as_it_is(fw, each, names, codes) for each in targets):
            return True
    return False


def _assigns_outside(function: types.FunctionType, code: types.CodeType) -> bool:
    """Whether code assigns a `global` or a `nonlocal` of the function."""
    return any(
        step.opname == "STORE_GLOBAL"
        or (step.opname == "STORE_DEREF" and step.argval in function.__code__.co_freevars)
        for step in dis.get_instructions(code)
    )


def _stays_as_it_is(
    fw: Framework, value: Any, names: set[str], codes: list[types.CodeType]
) -> bool:
    """Whether code that mentions `names` can use a value of the script without changing it."""
    role, cls = fw.objects.role(value), type(value)
    if role in (Role.ATOM, Role.TENSOR) or isinstance(value, tuple | type | types.ModuleType):
        return True
    if role in (Role.CONTAINER, Role.ARRAY) or structs.kind_of(cls):
        steps = (step.opname for code in codes for step in dis.get_instructions(code))
        return names.isdisjoint(_CHANGING) and "STORE_SUBSCR" not in steps
    # A generator, an iterator or a layer may change by being used. A function or a dtype does not.
    owner = getattr(value, "__self__", None)
    if not (id(owner) in _RESTORED or isinstance(owner, type | types.ModuleType | None)):
        return False
    is_function = hasattr(value, "__name__") or isinstance(value, property)
    return role is Role.OTHER and (is_function or "dtype" in cls.__name__.lower())
