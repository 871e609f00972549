"""The state that a model's code reaches through the script, such as a global optimizer.

They are globals, class attributes and variables of enclosing functions. A file has them under
`@script`. Unlike the rest of a model, they are shared with whatever else the script does.
"""

import gc
import inspect
import types
from collections.abc import Container, Iterator, Mapping
from typing import Any

import numpy as np

from kerchive.frameworks import Framework, generators
from kerchive.frameworks.kinds import Role, StateAccessor
from kerchive.introspection import named_parts, source
from kerchive.snapshot import Snapshot, paths
from kerchive.snapshot.manifest import State
from kerchive.state import children, digests, libraries, live_codec
from kerchive.state.branches import Branch, in_place
from kerchive.state.locate import Locator
from kerchive.state.walk import Walk

_TO_PREDICT = ("call", "__call__", "predict_step")
_TO_TRAIN = (
    *_TO_PREDICT,
    *("train_step", "test_step", "compute_loss", "compute_metrics", "metrics"),
    *("update_state", "result", "update_step", "apply", "apply_gradients"),
)
_MOST_FUNCTIONS = 100


def find(walk: Walk, skipping: Container[int] = ()) -> dict[str, Any]:
    """What the code of a finished walk's objects reaches, by the names that lead to each.

    That is each variable, layer and generator itself, and an accessor for each piece of data. The
    objects whose ids are in `skipping` do not count.
    """
    fw, steps = walk.fw, _TO_TRAIN if walk.edges.compiled else _TO_PREDICT
    found: dict[str, Any] = {}
    places: set[Any] = set()

    def script_of(obj: Any) -> children.Script | None:
        facts = fw.objects.facts(obj if isinstance(obj, type) else type(obj))
        reached = facts.user.mentioned_from(steps) if facts.base else None
        script = children.script_of(
            obj, lambda n: n in reached if reached else not n.endswith("init__")
        )
        if script is not None and isinstance(obj, types.FunctionType):
            # A walk has the variables and arrays in a closure that it meets, but not its counters.
            is_walked = walk.find(obj) is not None
            script.add_closure(obj, source.assigned_names(obj.__code__) if is_walked else None)
        for name, place, accessor in _data_in(fw, script) if script else ():
            if place not in places:
                places.add(place)
                found[paths.unique(name, set(found))] = accessor
        return script

    # One object of each class, and each function by its id.
    code: dict[Any, Any] = {}
    for node in walk:
        is_skipped = id(node.obj) in skipping or node.path.startswith(paths.STATE)
        if not (is_skipped or node.is_accessor or node.role is Role.VARIABLE):
            code |= {type(node.obj): node.obj} | {id(f): f for f in _callables_of(walk, node.obj)}
    for key, obj in code.items():
        if isinstance(key, int):
            roots: Mapping[Any, Any] = {_name_of(obj): obj}
        else:
            script = script_of(obj)
            roots = children.of(script).items if script else {}
        for path, value in libraries.state_within(fw, roots, script_of):
            if id(value) not in places and not _is_the_models(walk, value):
                places.add(id(value))
                found[paths.unique(path.replace("/", "."), set(found))] = value
    return found


def _name_of(function: Any) -> str:
    named = function if isinstance(function, types.FunctionType) else type(function)
    return named.__name__


def _is_the_models(walk: Walk, value: Any) -> bool:
    """Whether the model holds it too. A load must know of an optimizer that is both."""
    node = walk.find(value)
    is_held = node is not None and not node.path.startswith((paths.CAPTURED, paths.SCRIPT))
    return is_held and walk.fw.objects.role(value) is not Role.OPTIMIZER


def _callables_of(walk: Walk, obj: Any) -> Iterator[Any]:
    """The functions and their like that one object holds, such as its activation or its losses."""
    fw = walk.fw
    pending = [obj, *getattr(obj, "__dict__", {}).values()]
    if not fw.objects.facts(type(obj)).is_keras:
        own = fw.objects.user_attributes(obj).values()
        short = [v for v in own if isinstance(v, list | tuple | dict) and len(v) <= _MOST_FUNCTIONS]
        pending += (leaf for leaf, _ in live_codec.leaves(fw, short))
    if fw.objects.is_model(obj) and walk.edges.compiled:
        given = list((fw.layers.compile_arguments(obj) or {}).values())
        leaves = [leaf for leaf, _ in live_codec.leaves(fw, given)]
        # Keras's own loss or metric may wrap a function.
        pending += (*leaves, *(getattr(leaf, "fn", None) for leaf in filter(callable, leaves)))
    for value in filter(callable, pending):
        if isinstance(value, types.FunctionType):
            if children.is_users_function(value):
                yield value
        elif fw.objects.role(value) is Role.OTHER:
            code = value.__func__ if inspect.ismethod(value) else type(value)
            if not fw.objects.is_keras(code):
                yield value


def _data_in(fw: Framework, script: children.Script) -> Iterator[tuple[str, Any, StateAccessor]]:
    """The name, place and accessor of each array that code reads, and each number that it sets."""
    codes = [function.__code__ for function in script.functions]
    assigned = {name for code in codes for name in source.assigned_names(code)}
    mentioned = {name for code in codes for name in source.mentioned_names(code)}
    # Code that needs only an array's shape does not read it.
    read = {id(v) for function in script.functions for v in named_parts.of(function).values()}
    group = script.children()
    for name, value in group.items.items():
        if _is_state(fw, value, is_read=id(value) in read, is_assigned=name in assigned):
            yield name, script.place_of(name), _accessor(fw, script, name)
    for cls in script.classes.values():
        changing = fw.objects.facts(cls).user.running
        for name, value in children.of(cls).items.items():
            if _is_state(fw, value, is_read=name in mentioned, is_assigned=name in changing):
                yield f"{cls.__name__}.{name}", (cls, name), _accessor(fw, cls, name)


def _is_state(fw: Framework, value: Any, *, is_read: bool, is_assigned: bool) -> bool:
    role = fw.objects.role(value)
    if role is Role.TENSOR:
        return is_read and not fw.objects.backend_of(value).is_symbolic(value)
    if role is Role.ARRAY:
        return is_read and value.dtype.kind in "biuf" and not digests.is_on_disk(value)
    return is_assigned and isinstance(value, int | float | np.number)


def _accessor(fw: Framework, owner: Any, name: str) -> StateAccessor:
    def get() -> Any:
        return children.of(owner).items[name]

    def put(stored: Any) -> None:
        old, assign = get(), children.of(owner).assign
        if assign is not None and not live_codec.same(fw, old, stored):
            is_tensor = fw.objects.role(old) is fw.objects.role(stored) is Role.TENSOR
            refill = fw.objects.backend_of(old).refilled if is_tensor else in_place
            assign(name, refill(old, stored))

    return StateAccessor(get, put, traced=True)


def as_roots(found: dict[str, Any]) -> dict[str, Any]:
    return {paths.SCRIPT: Branch(found)} if found else {}


def add(walk: Walk) -> None:
    """Add that state to a finished walk."""
    walk.visit(as_roots(find(walk)))


def is_in(stored: State) -> bool:
    """Whether a file has any of the script's state."""
    held = *stored.variables, *stored.values, *stored.links
    return any(path.startswith(paths.SCRIPT) for path in held)


def differs(fw: Framework, snapshot: Snapshot, name: str, value: Any) -> bool:
    """Whether the state under one of the script's objects is not the stored one."""
    if fw.objects.role(value) is Role.METRIC:
        return False  # Each call of `fit` or `evaluate` resets it.
    stored, decode = snapshot.manifest.state, live_codec.LiveDecoder(fw, snapshot.tensor).decode
    for node in Walk(fw, locate=Locator(stored)).visit(as_roots({name: value})):
        if node.role is Role.VARIABLE and node.stored in stored.variables:
            live, then = np.asarray(fw.variables.read(node.obj)), snapshot.tensor(node.stored)
        elif node.is_accessor and node.stored in stored.values:
            live, then = node.obj.get(), decode(stored.values[node.stored])
        else:
            continue
        if not live_codec.same(fw, live, then):
            return True
    return False


def to_fill(walk: Walk, stored: State, *, with_generators: bool) -> dict[str, Any]:
    """What a restore sets: all that the file has too, and that the model does not hold itself.

    Like the process's generators, the script's are set only `with_generators`.
    """
    if not is_in(stored):
        return {}
    locator = Locator(stored)
    return {
        name: value
        for name, value in find(walk).items()
        if locator.resolve(paths.join(paths.SCRIPT, name)) is not None
        and walk.find(value) is None
        and (with_generators or not is_generator(walk.fw, value))
    }


def is_generator(fw: Framework, value: Any) -> bool:
    """Whether it is a random generator of any library."""
    return bool(generators.accessors(value)) or type(value).__name__ in (
        "SeedGenerator",
        "Generator",
    )


def in_use_by_others(fw: Framework, model: Any, found: dict[str, Any]) -> set[str]:
    """The names in `found` of what another model of this process depends on, or trains with."""
    if not found:
        return set()
    own = {id(node.obj) for node in Walk(fw).visit({"": model} | as_roots(found))}
    gc.collect()
    # By type, as `isinstance` would wake lazy modules and dead proxies.
    models = [x for x in gc.get_objects() if issubclass(type(x), fw.objects.keras.Model)]
    built = (m for m in models if id(m) not in own and getattr(m, "built", False))
    others = Walk(fw).visit({str(id(other)): other for other in built})
    theirs = find(others, skipping=own)
    used = {*map(id, theirs.values()), *(id(node.obj) for node in others)}
    return {
        name
        for name, value in found.items()
        if id(value) in used
        or (isinstance(value, StateAccessor) and name in theirs)
        or (fw.objects.role(value) is Role.OPTIMIZER and fw.optimizers.keys(value) is not None)
    }
