"""Give an object that was made from its stored attributes those that its class has gained since."""

import contextlib
import dataclasses
import types
from collections.abc import Callable, Mapping
from typing import Any

from kerchive.display import printable
from kerchive.errors import RebuildError
from kerchive.frameworks import Framework
from kerchive.frameworks.base.configs import named_parameters
from kerchive.frameworks.kinds import Role
from kerchive.introspection import constructors
from kerchive.state import live_codec
from kerchive.state.walk import StateNode, Walk


def add(
    fw: Framework,
    obj: Any,
    internals: Mapping[str, Any],
    build: Callable[[Any], None] | None,
    label: str,
) -> None:
    """Set what the constructor assigns now and did not then, or raise a `RebuildError`.

    `internals` are the record's. `build` builds another instance as `obj` was, if it was built.
    """
    facts = fw.objects.facts(type(obj))
    names = _missing(fw, obj, internals, is_built=build is not None)
    arguments, parameters = internals.get("arguments"), internals.get("parameters")
    has_new_parameter = parameters is not None and set(named_parameters(type(obj))) - {*parameters}
    if not names and not has_new_parameter:
        return
    values = _from_new_instance(fw, obj, names, arguments, build)
    if not names:
        return  # Its dicts of settings have what they gained.
    if values is None:
        values = constructors.work_out(obj, facts.user_classes, names, parameters)
        values |= _from_field_defaults(obj, names)
    known = Walk(fw).visit({"": obj})
    used = facts.user.mentioned_outside_constructors
    for name in sorted(names):
        if name not in values:
            problem = "depends on arguments that the file does not have"
        elif values[name] is constructors.UNSET:
            continue
        elif _has_new_weights(known, values[name]):
            problem = "has weights that the file does not have"
        else:
            fw.objects.set_attribute(obj, name, values[name])
            continue
        if name in used or (not name.startswith("_") and facts.base is None):
            raise RebuildError(
                f"{label} lacks the attribute {printable(name)}, which its class has gained since "
                f"the save, and which {problem}. Build the model yourself and use restore(), or "
                "load it with the class as it was."
            )


def _missing(fw: Framework, obj: Any, internals: Mapping[str, Any], *, is_built: bool) -> set[str]:
    """The attributes that the class's code assigns, but for those that the original lacked too."""
    facts, cls = fw.objects.facts(type(obj)), type(obj)
    names = set(fw.objects.assigned_at_setup(cls, is_built=is_built))
    unset = internals.get("unset", ())
    names -= {*fw.objects.every_attribute(obj), *(unset or ())}
    if unset is not None:
        # A property keeps its value elsewhere.
        return {name for name in names if not hasattr(type(getattr(cls, name, None)), "__set__")}
    if not (names := {name for name in names if not hasattr(cls, name)}):
        return names
    # The record does not say what the original lacked, so count only what it cannot have lacked.
    arguments = internals.get("arguments")
    if arguments is not None and set(named_parameters(cls)) - {*arguments, "name"}:
        return names - facts.core_names
    return (names - facts.core_names) & constructors.always_assigned(facts.user_classes)


def _from_new_instance(
    fw: Framework,
    obj: Any,
    names: set[str],
    arguments: Mapping[str, Any] | None,
    build: Callable[[Any], None] | None,
) -> dict[str, Any] | None:
    """The attributes of another instance, where Keras has kept the constructor's arguments."""
    if arguments is None:
        return None
    with contextlib.suppress(Exception):
        other = type(obj)(**arguments)
        if build is not None and not names <= fw.objects.every_attribute(other).keys():
            build(other)
        attributes = {
            name: types.MethodType(value.__func__, obj)
            if isinstance(value, types.MethodType) and value.__self__ is other
            else value
            for name, value in fw.objects.every_attribute(other).items()
        }
        # A new argument may also be kept in a dict of settings that the object had already.
        not_given = set(named_parameters(type(obj))) - arguments.keys()
        for name, old in fw.objects.user_attributes(obj).items():
            new = attributes.get(name)
            if isinstance(old, dict) and isinstance(new, dict):
                gained = {key: new[key] for key in not_given if key in new and key not in old}
                if gained and live_codec.is_data(fw, gained):
                    old.update(gained)
        return {name: attributes.get(name, constructors.UNSET) for name in names}
    return None


def _from_field_defaults(obj: Any, names: set[str]) -> dict[str, Any]:
    """A dataclass's `__init__` has no source, but its fields say what it would assign."""
    fields = dataclasses.fields(obj) if dataclasses.is_dataclass(obj) else ()
    return {
        field.name: field.default_factory()
        for field in fields
        if field.name in names and field.default_factory is not dataclasses.MISSING
    }


def _has_new_weights(known: Walk, value: Any) -> bool:
    """Whether a value has or will make weights, apart from those of the `known` objects."""
    fw, found = known.fw, []

    def enter(node: StateNode) -> bool:
        if known.find(node.obj) is not None or node.role in (Role.METRIC, Role.HOLDER):
            return node.role is Role.HOLDER and not fw.objects.is_keras(type(node.obj))
        if node.role is Role.VARIABLE:
            found.append(known.find(node.obj) is None)
        elif node.role is Role.LAYER and not node.obj.built:
            facts = fw.objects.facts(type(node.obj))
            initialises = any("initializer" in name for name in facts.concrete.init_parameters)
            found.append(facts.defines("build") or initialises)
        return True

    if known.edges.may_hold_state(value):
        Walk(fw, enter=enter).visit({"": value})
    return any(found)
