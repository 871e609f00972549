"""The variables, layers and optimizers that a model's code reaches through the script.

They are globals, class attributes and variables of enclosing functions. A file has them under
`@script`. Unlike the rest of a model, they are shared with whatever else the script does.
"""

import gc
import types
from typing import Any

import numpy as np

from kerchive.frameworks import Framework, generators
from kerchive.frameworks.kinds import Role
from kerchive.snapshot import Snapshot, paths
from kerchive.snapshot.manifest import State
from kerchive.state import children, libraries, live_codec
from kerchive.state.branches import Branch
from kerchive.state.locate import Locator
from kerchive.state.walk import Walk

_TO_PREDICT = ("call", "__call__", "predict_step")
_TO_TRAIN = (
    *_TO_PREDICT,
    *("train_step", "test_step", "compute_loss", "compute_metrics", "metrics"),
    *("update_state", "result", "update_step", "apply", "apply_gradients"),
)


def find(walk: Walk) -> dict[str, Any]:
    """What the code of a finished walk's objects reaches, by the names that lead to each."""
    fw, steps = walk.fw, _TO_TRAIN if walk.edges.compiled else _TO_PREDICT

    def script_of(obj: Any) -> children.Script | None:
        facts = fw.objects.facts(obj if isinstance(obj, type) else type(obj))
        if facts.base is None:
            return children.script_of(obj, lambda name: not name.endswith("init__"))
        return children.script_of(obj, facts.user.mentioned_from(steps).__contains__)

    code: dict[Any, Any] = {}
    for node in walk:
        if node.role is not Role.VARIABLE and not node.path.startswith(paths.STATE):
            code[type(node.obj)] = node.obj
            code |= {id(function): function for function in _functions_of(walk, node.obj)}
    found: dict[str, Any] = {}
    taken: set[str] = set()
    for obj in code.values():
        if (script := script_of(obj)) is None:
            continue
        own = children.of(obj).items if isinstance(obj, types.FunctionType) else {}
        for path, value in libraries.state_within(
            fw, {**own, **children.of(script).items}, script_of
        ):
            if not any(value is other for other in found.values()):
                found[paths.unique(path.replace("/", "."), taken)] = value
    return found


def _functions_of(walk: Walk, obj: Any) -> list[Any]:
    """The user's functions and callable objects that one object holds, such as its loss."""
    fw = walk.fw
    held = [obj, *getattr(obj, "__dict__", {}).values()]
    if fw.objects.is_model(obj) and walk.edges.compiled:
        arguments = fw.layers.compile_arguments(obj) or {}
        held += (leaf for leaf, _ in live_codec.leaves(fw, list(arguments.values())))
    return [
        value
        for value in held
        if type(value) is types.FunctionType and children.is_users_function(value)
    ]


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
    """Whether the variables under one of the script's objects are not the stored ones."""
    if fw.objects.role(value) is Role.METRIC:
        return False  # Each call of `fit` or `evaluate` resets it.
    stored = snapshot.manifest.state
    walk = Walk(fw, locate=Locator(stored)).visit(as_roots({name: value}))
    return not all(
        live_codec.same(
            fw, np.asarray(fw.variables.read(node.obj)), snapshot.tensor(node.stored or "")
        )
        for node in walk.having(Role.VARIABLE)
        if node.stored in stored.variables
    )


def to_fill(walk: Walk, stored: State, *, with_generators: bool) -> dict[str, Any]:
    """What a restore sets: all that the file has, but for the parts of the model that was saved.

    A global that led into that model does not lead into this one, unless it is its optimizer. Like
    the process's generators, the script's are set only `with_generators`.
    """
    if not is_in(stored):
        return {}
    wanted = {}
    for name, value in find(walk).items():
        target = stored.links.get(paths.join(paths.SCRIPT, name), paths.SCRIPT)
        is_own = target.startswith((paths.SCRIPT, paths.CAPTURED)) or target == paths.OPTIMIZER
        if (
            is_own
            and walk.find(value) is None
            and (with_generators or not is_generator(walk.fw, value))
        ):
            wanted[name] = value
    return wanted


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
    used = {id(value) for value in find(others).values()} | {id(node.obj) for node in others}
    return {
        name
        for name, value in found.items()
        if id(value) in used
        or (fw.objects.role(value) is Role.OPTIMIZER and fw.optimizers.keys(value) is not None)
    }
