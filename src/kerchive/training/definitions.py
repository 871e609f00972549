"""The settings of a script that no attribute holds: code, the constants that it reads, and graphs.

Each is a text, as in `script`, under a name that goes below the path of the object that has it.
"""

import collections
import contextlib
import inspect
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from kerchive.frameworks import Framework, callbacks
from kerchive.frameworks.kinds import Role
from kerchive.introspection import named_parts, origins, references, source
from kerchive.introspection.assignments import closure_of, functions_in
from kerchive.snapshot import paths
from kerchive.state import children, digests, live_codec
from kerchive.state.tracking.changes import ObjectState
from kerchive.state.tracking.members import STEP_METHODS, Member

# Ends the name of a method's code.
CODE = "()"
# Under this name lie the functions that a step calls, and the numbers that they read.
CALLED = "@called"
_COMPUTING = (*STEP_METHODS, "__getitem__")
_NUMBERS = (int, float, bool)
_DRAWING = frozenset({"make_default_seed", "randint", "randrange", "integers", "getrandbits"})


def of(fw: Framework, obj: Any, *, with_constants: bool) -> Iterator[tuple[str, str]]:
    """The name and the text of each such setting of one object."""
    if isinstance(obj, types.FunctionType):
        if with_constants and origins.is_users(obj.__module__ or "__main__"):
            yield from _constants_of(obj)
        return
    yield from _methods_of(fw, type(obj))
    if fw.objects.role(obj) is Role.LAYER:
        for name, value in vars(obj).items():
            if name.endswith("_initializer") and not name.startswith("_"):
                yield name, type(value).__name__
        if fw.graphs.is_network(obj) and not isinstance(obj, fw.objects.keras.Sequential):
            yield "graph", _graph_of(fw, obj)


def called_by(fw: Framework, objects: list[Any], *, with_constants: bool) -> dict[str, str]:
    """The code of the user's functions that these objects' steps call, and its constants."""
    given = {obj for obj in objects if isinstance(obj, types.FunctionType)}
    classes = {cls for obj in objects for cls in fw.objects.facts(type(obj)).user_classes}
    classes = {cls for cls in classes if origins.is_users(cls.__module__)}
    methods = (*_COMPUTING, *callbacks.HOOKS) if with_constants else _COMPUTING
    reached: set[Any] = {x.function for x in references.reached(classes, methods, given)}
    # Several functions may have one name, as lambdas do.
    texts = collections.defaultdict[str, set[str]](set)
    for function in reached:
        if not origins.is_users(function.__module__ or "__main__"):
            continue
        name = f"{CALLED}/{function.__qualname__.rpartition('<locals>.')[2]}"
        if function not in given and function.__name__ not in _COMPUTING:
            texts[name + CODE].add(digests.of(fw, function))
            numbers = [x for x in function.__defaults__ or () if type(x) in _NUMBERS]
            texts[f"{name}/defaults"].add(repr(numbers))
        if not with_constants:
            continue
        own = {} if function in given else dict(_constants_of(function))
        for constant, text in (own | dict(_parts_of_globals(fw, function))).items():
            texts[f"{name}/{constant}"].add(text)
    return {name: ", ".join(sorted(found)) for name, found in texts.items()}


def _parts_of_globals(fw: Framework, function: types.FunctionType) -> Iterator[tuple[str, str]]:
    """The numbers that a function names in a global, such as `args.rate`, and the arrays."""
    named, found = named_parts.of(function), source.globals_of(function)
    pending = [(n, named[n], found[n]) for n in found if type(found[n]) not in _NUMBERS]
    for name, part, whole in pending:
        if type(part) in _NUMBERS:
            yield name, repr(part)
        elif isinstance(part, np.ndarray) and fw.seeds.of_script():
            # Without a seed, it may be drawn anew at each start. A resume then restores it.
            yield name, digests.of(fw, part)
        elif part is not whole and isinstance(part, dict | list | tuple | named_parts.Fields):
            items = children.of(part).items.items()
            pending += ((f"{name}.{key}", item, None) for key, item in items)


def is_changed_by_training(key: str, states: Iterable[ObjectState]) -> bool:
    """Whether a setting is a number in the script that training assigns, such as a counter."""
    if CALLED not in key:
        return False
    own = key.rpartition("/")[2] + "."
    changed = (path.rpartition(f"{paths.SCRIPT}/") for s in states for path in s.paths())
    return any(own.startswith(name.replace("/", ".") + ".") for _, found, name in changed if found)


def is_drawn_seed(fw: Framework, member: Member) -> bool:
    """Whether a member is a seed that its owner may have drawn, in a script that sets none."""
    if not (isinstance(member.key, str) and member.key.endswith("seed")):
        return False
    facts = fw.objects.facts(type(member.owner))
    mentioned = facts.user.mentioned_from(["__init__"]) | facts.concrete.mentioned_from(
        ["__init__"]
    )
    is_repeated = isinstance(member.value, int) and fw.seeds.follows_from_script(member.value)
    return not (_DRAWING.isdisjoint(mentioned) or is_repeated)


def _constants_of(function: types.FunctionType) -> Iterator[tuple[str, str]]:
    """The numbers outside a function that it reads and does not assign."""
    assigned = source.assigned_names(function.__code__)
    for name, value in (source.globals_of(function) | closure_of(function)).items():
        if type(value) in _NUMBERS and name not in assigned:
            yield name, repr(value)


def _methods_of(fw: Framework, cls: type) -> Iterator[tuple[str, str]]:
    """The user's methods that compute a step or load its batch."""
    for owner in reversed(fw.objects.facts(cls).user_classes):
        for name in vars(owner).keys() & set(_COMPUTING):
            for function in functions_in(vars(owner)[name]):
                if function.__name__ == name and origins.is_users(owner.__module__):
                    yield name + CODE, digests.of(fw, function)


def _graph_of(fw: Framework, model: Any) -> str:
    """A digest of what feeds what in a functional model, and of the numbers in its calls."""
    graph = fw.graphs.graph(model)
    assert graph is not None
    texts: dict[int, str] = {}

    def parts_of(value: Any) -> list[str]:
        return [
            texts.get(id(leaf), "") if role is Role.WIRE else repr(leaf)
            for leaf, role in live_codec.leaves(fw, value)
            if role is Role.WIRE or type(leaf) in (int, float)
        ]

    inputs = (leaf for leaf, _ in live_codec.leaves(fw, graph.inputs))
    texts.update((id(tensor), f"input {number}") for number, tensor in enumerate(inputs))
    for call in graph.calls:
        # Some releases of Keras list a mask among the arguments, and others do not.
        named = [value for name, value in sorted(call.kwargs.items()) if "mask" not in name]
        is_layer = fw.objects.role(call.operation) is Role.LAYER
        kind = "layer" if is_layer else type(call.operation).__name__
        text = digests.hashed(repr((kind, parts_of([call.args, named]))))
        for number, tensor in enumerate(call.outputs):
            texts.setdefault(id(tensor), f"{text}.{number}")
    return digests.hashed(repr(parts_of(graph.outputs)))


def is_given_number(callback: Any, attribute: Any, value: Any) -> bool:
    """Whether an attribute holds a number that the constructor was given, and so is no clock's."""
    with contextlib.suppress(TypeError, ValueError):
        given = inspect.signature(type(callback)).parameters
        return isinstance(value, int | float) and str(attribute).lstrip("_") in given
    return False
