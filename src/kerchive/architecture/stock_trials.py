"""Try what stock Keras would make of a config, where only running a constructor can tell.

A table of sines comes back as it is, and one of random numbers does not. A trial makes no weights'
values and changes nothing else, and its result is kept for as long as the config is the same.
"""

import contextlib
import json
import warnings
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from kerchive.architecture import side_effects
from kerchive.frameworks import Framework, randomness
from kerchive.frameworks.base.configs import named_parameters
from kerchive.frameworks.kinds import Role
from kerchive.snapshot import paths
from kerchive.state import digests, live_codec, live_settings
from kerchive.state.edges import Edge, EdgeFinder
from kerchive.state.walk import StateNode

# Whether predictions may depend on an attribute, given its object's class and its name.
Matters = Callable[[type, str], bool]


class Outcome(NamedTuple):
    """In what a new layer equals the live one."""

    # In its arrays, in the variables that are not weights, and in all that is drawn at random.
    state: bool
    # In all else but its weights' values.
    settings: bool
    # In which of its variables are frozen.
    flags: bool
    # If not, its constructor was called, as by a script that then calls `load_weights`.
    is_from_config: bool


class _Attribute(NamedTuple):
    """A plain attribute of one of the user's objects."""

    digest: str
    has_arrays: bool


@dataclass
class _Outline:
    """A layer and all under it, in digests that do not depend on generated names."""

    layers: list[Any] = field(default_factory=list)
    settings: list[Any] = field(default_factory=list)
    flags: list[int] = field(default_factory=list)
    other_variables: list[str] = field(default_factory=list)
    # By the number of their object, its class, and their name.
    attributes: dict[tuple[int, type, str], _Attribute] = field(default_factory=dict)

    def differing(self, other: "_Outline", matters: Matters) -> list[_Attribute]:
        """Those of its attributes that matter, and that are not the same in `other`."""
        digests = {key: attribute.digest for key, attribute in other.attributes.items()}
        return [
            attribute
            for key, attribute in self.attributes.items()
            if attribute.digest != digests.get(key) and matters(*key[1:])
        ]


# By a live object's id: what its last trial was made from, and what that gave.
_last_trials: dict[int, tuple[object, Any]] = {}


def _once(obj: Any, inputs: object, trial: Callable[[], Any]) -> Any:
    """The result of `trial`, which runs only if the object's last one had other inputs."""
    if id(obj) not in _last_trials:
        weakref.finalize(obj, _last_trials.pop, id(obj), None)
    if id(obj) not in _last_trials or _last_trials[id(obj)][0] != inputs:
        _last_trials[id(obj)] = inputs, trial()
    return _last_trials[id(obj)][1]


def serves_predictions(fw: Framework, edge: Edge) -> bool:
    """False for an edge to an optimizer, a metric, a loss or one of Keras's seeds."""
    role = fw.objects.role(edge.child)
    if role in (Role.OPTIMIZER, Role.METRIC) or edge.name == paths.LOSS:
        return False
    return role is not Role.HOLDER or not fw.objects.is_keras(type(edge.child))


def is_recurrent_state(fw: Framework, layer: Any, variable: Any) -> bool:
    """Whether a variable is a state of a stateful RNN, which stock Keras starts from zeros."""
    if not isinstance(layer, fw.objects.keras.layers.RNN):
        return False
    return any(state is variable for state, _ in live_codec.leaves(fw, layer.states))


@contextlib.contextmanager
def _aside(fw: Framework) -> Iterator[None]:
    with (
        warnings.catch_warnings(action="ignore"),
        fw.objects.backend.eagerly(),
        fw.stock.aside(),
        fw.seeds.drawn_aside(),
        fw.variables.without_initialisers(lambda shape: None),
    ):
        yield


def try_compile_settings(
    fw: Framework, model: Any, training_config: str, *, with_custom_objects: bool
) -> None:
    """Raise what stock Keras would, as it reads a model's compile settings."""

    def trial() -> str | None:
        given = [leaf for leaf, _ in live_codec.leaves(fw, fw.layers.compile_arguments(model))]
        optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
        # One of the optimizer's attributes may be a schedule.
        known = fw.stock.by_name([*given, optimizer, *filter(callable, vars(optimizer).values())])
        try:
            with _aside(fw):
                fw.stock.try_compile_settings(training_config, known if with_custom_objects else {})
        except Exception as error:
            return str(error) or type(error).__name__
        return None

    # The learning rate may change from save to save, and makes no difference.
    inputs = training_config.partition('"optimizer_config"')[0], with_custom_objects
    if fw.stock.can_make_aside() and (failure := _once(model.optimizer, inputs, trial)):
        raise ValueError(failure)


def run(fw: Framework, layer: Any, matters: Matters, *, is_frozen: bool) -> Outcome | None:
    """Make a layer again, and compare the two. None if that cannot be done, or is not safe.

    `is_frozen` says that a network around it freezes the new one.
    """
    if not fw.stock.can_make_aside():
        return None
    live = _outline(fw, layer, iter(()))
    config = None
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
        config = fw.stock.config(layer)
    builds = [fw.layers.settings(part) for part in live.layers]
    given = config or [each for each in live.attributes.values() if each.has_arrays]
    inputs = given, is_frozen, [(repr(each.build), each.built) for each in builds]
    made = _once(layer, inputs, lambda: _made_again(fw, live, config, builds, matters, is_frozen))
    if made is None:
        return None
    new, is_random, is_from_config = made
    differing = live.differing(new, matters)
    has_state = not is_random and not any(attribute.has_arrays for attribute in differing)
    return Outcome(
        has_state and new.other_variables == live.other_variables,
        not differing and new.settings == live.settings,
        new.flags == live.flags,
        is_from_config,
    )


def _is_functional(fw: Framework, layer: Any) -> bool:
    return fw.graphs.is_network(layer) and not isinstance(layer, fw.objects.keras.Sequential)


def _made_again(
    fw: Framework,
    live: _Outline,
    config: str | None,
    builds: list[Any],
    matters: Matters,
    is_frozen: bool,
) -> tuple[_Outline, bool, bool] | None:
    """The outline of a new layer, whether each new one differs, and whether its config sufficed."""
    layer, classes = live.layers[0], {type(part) for part in live.layers}
    is_own = not all(map(fw.objects.is_keras, classes))
    # A constructor that makes a functional model may download one of keras.applications.
    has_network = any(_is_functional(fw, part) for part in live.layers)
    if is_own and (has_network or side_effects.may_have_any(fw, classes)):
        return None
    attributes = (value for part in live.layers for value in vars(part).values())
    custom_objects = fw.stock.by_name([*live.layers, *filter(callable, attributes)])
    ways: dict[bool, Callable[[], Any]] = {
        True: lambda: fw.stock.layer_from(config or "", custom_objects),
        False: lambda: _from_arguments(fw, layer, config),
    }
    states = [(each, each.get()) for each in randomness.accessors(fw, may_make=False).values()]
    try:
        for is_from_config, make in ways.items():
            with contextlib.suppress(Exception), _aside(fw):
                new = _outline(fw, made := make(), iter(builds))
                if is_frozen:
                    made.trainable = False
                    new = _outline(fw, made, iter(()))
                is_random = bool(
                    live.differing(new, matters)
                    and new.differing(_outline(fw, make(), iter(builds)), matters)
                )
                new.layers.clear()
                return new, is_random, is_from_config
        return None
    finally:
        for generator, state in states:
            if not live_codec.same(fw, generator.get(), state):
                generator.set(state)


def _from_arguments(fw: Framework, layer: Any, config: str | None) -> Any:
    """A layer whose arguments are in the config, or else are the live one's attributes."""
    given = json.loads(config)["config"] if config else {}
    names = set(named_parameters(type(layer))) - {"name", "dtype"}
    kept = {name: getattr(layer, name) for name in names - given.keys()}
    running = fw.objects.facts(type(layer)).user.running
    if kept.keys() & running or not live_codec.is_data(fw, kept):
        raise TypeError("its arguments are not all plain data that stays as it is")
    return type(layer)(**kept, **{name: given[name] for name in names & given.keys()})


def _outline(fw: Framework, root: Any, builds: Iterator[Any]) -> _Outline:
    """Describe a layer. Each layer that is met is first built as the next of `builds` says."""
    found, finder, key_of = _Outline(), EdgeFinder(fw, compiled=False), fw.variables.key
    seen: dict[Any, Any] = {}
    numbers: dict[Any, int] = {}

    def visit(name: str, obj: Any, parent: Any, layer: Any) -> None:
        role, key = fw.objects.role(obj), key_of(obj)
        if key in seen:
            return
        seen[key] = obj
        if role is Role.LAYER:
            layer, wanted = obj, next(builds, None)
            if wanted is not None and wanted.built and not obj.built:
                fw.layers.build(obj, wanted)
            found.layers.append(obj)
            table = live_settings.of(fw, [StateNode("", obj, role, None)])
            found.settings.append((type(obj), obj.dtype_policy.name, table))
        elif role is Role.VARIABLE and not is_recurrent_state(fw, layer, obj):
            numbers[key] = len(numbers)
            found.settings.append(fw.variables.spec(obj))
            found.flags.append(fw.variables.is_trainable(obj))
            if key not in map(key_of, layer.weights):
                found.other_variables.append(digests.of(fw, obj))
        elif name == paths.ATTRIBUTES:
            for attribute, value in obj.get().items():
                place = len(found.settings), type(parent), attribute
                found.attributes[place] = _attribute(fw, value)
            found.settings.append(type(parent))
        edges = finder.of(obj)
        # A network's layers have an order, and names that may have been generated.
        if role is not Role.LAYER or not fw.graphs.is_network(obj):
            edges.sort(key=lambda edge: edge.name)
        for edge in edges:
            if serves_predictions(fw, edge):
                visit(edge.name, edge.child, obj, layer)

    visit("", root, None, root)
    # Stock Keras matches the weights by their order, with the trainable ones first.
    in_order = root.trainable_weights + root.non_trainable_weights
    found.settings.append([numbers.get(key_of(weight)) for weight in in_order])
    found.flags.append(len(root.trainable_weights))
    return found


def _attribute(fw: Framework, value: Any) -> _Attribute:
    has_arrays = live_codec.has_arrays(fw, value)
    # An array comes back from a config as a list.
    if isinstance(value, np.ndarray | list):
        with contextlib.suppress(Exception):
            if (array := np.asarray(value)).dtype.kind in "biuf":
                value = array.astype("float64")
    return _Attribute(digests.of(fw, value), has_arrays)
