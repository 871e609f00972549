"""What an object is, and which of its attributes are whose."""

import collections
import functools
import importlib
import itertools
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import numpy as np

from kerchive.frameworks import backends
from kerchive.frameworks.backends.base import Backend
from kerchive.frameworks.kinds import Recipe, Role, original_of
from kerchive.frameworks.requirements import Requirements
from kerchive.introspection import constructors, origins
from kerchive.introspection.assignments import Assignments
from kerchive.snapshot import codec

_FRAMEWORK_PACKAGES = sys.stdlib_module_names | {"keras", "tf_keras", "tensorflow", "torch", "jax"}
# Set by Keras from outside a class's own methods, or never the user's whoever sets them.
_BOOKKEEPING = frozenset(
    {
        *("built", "_built", "name", "_name", "history", "stop_training", "use_legacy_config"),
        *("train_function", "test_function", "predict_function", "train_tf_function"),
        *("_layers", "_metrics", "_losses", "_variables", "_weights", "_tracked", "_tracker"),
        *("_trainable_variables", "_non_trainable_variables", "_trainable", "_dtype"),
        *("_trainable_weights", "_non_trainable_weights", "_obj_reference_counts_dict"),
        *("_attribute_sentinel", "_use_resource_variables", "_serialized_attributes"),
        *("_is_wrapped_by_loss_scale_optimizer", "_torch_params", "_call_result"),
        *("_setattr_tracking", "reset_metrics", "_symbolic_build", "_maybe_symbolic_build"),
    }
)
_SAVE_HOOKS = ("save_assets", "save_own_variables")
_BOOKKEEPING_PREFIXES = ("_self_", "_keras_", "_kerchive_", "_tf_", "__")


class ClassFacts(msgspec.Struct, frozen=True, eq=False):
    """Which of a class's ancestors are Keras's and which the user's, and what each assigns."""

    is_keras: bool
    # The nearest ancestor that is Keras's, and the nearest that is a bare base such as Layer.
    base: type | None
    core: type | None
    # The attributes that the bare bases keep for themselves.
    core_names: frozenset[str]
    # What the rest of Keras's classes assign, and what the user's do.
    concrete: Assignments
    user: Assignments
    # The attributes that come from any of Keras's classes, and not from the user's.
    keras_names: frozenset[str]
    user_classes: tuple[type, ...]
    # What the user's assign again, split into those of installed libraries and the project's own.
    library: Assignments
    project: Assignments
    # Whether a library gives it both a config and hooks that save the rest.
    saves_itself: bool

    def defines(self, method: str) -> bool:
        """Whether the user's code defines the method."""
        return any(method in vars(cls) for cls in self.user_classes)


class Objects(ABC):
    """Tells an object's role and whose its attributes are, and sets them as Keras would."""

    # Types and their roles, most specific first.
    roles: list[tuple[Any, Role]]
    # Bare bases, which users subclass and which do nothing by themselves.
    cores: tuple[type, ...]
    # The containers in which Keras wraps lists and dicts in order to watch them.
    watched_containers: tuple[type, ...]
    requirements: Requirements

    def __init__(self, keras: Any, backend: Backend) -> None:
        self.keras = keras
        self.backend = backend
        self._package = keras.__name__
        self._roles: dict[type, Role] = {}
        self._backends: dict[type, Backend] = {}
        self._facts_by_ancestry = functools.lru_cache(1024)(self._facts)

    def private(self, module: str) -> Any:
        """A module of Keras's private `src` package."""
        name = f"{self.keras.__name__}.src.{module}"
        return sys.modules.get(name) or importlib.import_module(name)

    def imported_backends(self) -> Iterator[Backend]:
        """Keras's back end and others in use. Keras 3 keeps vocabularies in TensorFlow on any."""
        yield self.backend
        for name in backends.NAMES:
            if name != self.backend.name and sys.modules.get(name):
                yield backends.named(name)

    def backend_of(self, value: Any) -> Backend:
        if (found := self._backends.get(type(value))) is None:
            found = next(b for b in self.imported_backends() if b.role(value) is not None)
            self._backends[type(value)] = found
        return found

    def is_keras(self, symbol: Any) -> bool:
        """Whether this Keras defines a class or a function."""
        module = getattr(symbol, "__module__", None) or ""
        return bool(module.partition(".")[0] == self._package)

    def is_model(self, obj: Any) -> bool:
        return isinstance(obj, self.keras.Model)

    def role(self, value: Any) -> Role:
        try:
            return self._roles[type(value)]
        except KeyError:
            return self._roles.setdefault(type(value), self._find_role(value))

    def _find_role(self, value: Any) -> Role:
        if type(value) in codec.ATOMS or isinstance(value, np.generic | np.dtype):
            return Role.ATOM
        if type(value) in (np.ndarray, np.memmap):
            return Role.ARRAY
        for kinds, role in self.roles:
            if isinstance(value, kinds):
                return role
        if isinstance(value, list | tuple | dict | set | frozenset | collections.deque):
            return Role.CONTAINER
        roles = (backend.role(value) for backend in self.imported_backends())
        return next(filter(None, roles), Role.OTHER)

    def plain(self, container: Any) -> Any:
        """A container without the wrapper that Keras or a back end put around it."""
        if type(container) in codec.CONTAINERS:
            return container
        if isinstance(container, self.watched_containers):
            if hasattr(container, "__wrapped__"):
                return self.plain(container.__wrapped__)
            if isinstance(container, tuple):
                return tuple(container)
            for kind in (collections.OrderedDict, dict, list, set):
                if isinstance(container, kind):
                    return kind(container)
        return container

    def facts(self, cls: type) -> ClassFacts:
        # By ancestry, since Keras changes a model class's bases when it is first given a graph.
        return self._facts_by_ancestry(cls.__mro__)

    def _facts(self, ancestry: tuple[type, ...]) -> ClassFacts:
        cls = original_of(ancestry[0])
        theirs = [c for c in cls.__mro__ if origins.package_of(c) in _FRAMEWORK_PACKAGES]
        mine = tuple(c for c in cls.__mro__ if c not in theirs)
        core = [c for c in theirs if any(issubclass(bare, c) for bare in self.cores)]
        user, concrete = Assignments(mine), Assignments(c for c in theirs if c not in core)
        claimed = user.anywhere | {name for name in concrete.anywhere if not name.startswith("_")}
        core_names = Assignments(core).anywhere | self.undeclared_names(cls)
        core_names = (core_names - claimed) | _BOOKKEEPING
        bare = next((c for c in cls.__mro__ if c in self.cores), None)
        installed = [c for c in mine if origins.is_library(c.__module__)]
        methods = {name for c in installed for name in vars(c)}
        return ClassFacts(
            is_keras=not mine,
            base=next((c for c in theirs if self.is_keras(c) or c in self.cores), None),
            core=bare,
            core_names=core_names,
            keras_names=(concrete.anywhere - user.anywhere).union(core_names if bare else ()),
            concrete=concrete,
            user=user,
            user_classes=mine,
            library=Assignments(installed),
            project=Assignments(c for c in mine if c not in installed),
            saves_itself="get_config" in methods and not methods.isdisjoint(_SAVE_HOOKS),
        )

    def undeclared_names(self, cls: type) -> frozenset[str]:
        """Attributes that the bare bases set in ways that their bytecode does not show."""
        return frozenset()

    def assigned_at_setup(self, cls: type, *, is_built: bool) -> frozenset[str]:
        """What the user's constructor may assign to an instance, and `build` too if `is_built`."""
        methods = ("__init__", "build") if is_built else ("__init__",)
        return constructors.assigned(self.facts(cls).user_classes, methods)

    def every_attribute(self, obj: Any) -> dict[str, Any]:
        """An object's attributes, with those in `__slots__` and those that Keras keeps."""
        found = dict(getattr(obj, "__dict__", ()))
        for cls in self.facts(type(obj)).user_classes:
            slots = vars(cls).get("__slots__", ())
            for name in (slots,) if isinstance(slots, str) else slots:
                if not name.startswith("__") and hasattr(obj, name):
                    found[name] = getattr(obj, name)
        return found

    def attributes(self, obj: Any) -> dict[str, Any]:
        """An object's attributes, without what Keras's bare bases keep for themselves."""
        facts = self.facts(type(obj))
        return self._attributes_but(obj, facts, facts.core_names if facts.core else frozenset())

    def _attributes_but(self, obj: Any, facts: ClassFacts, names: frozenset[str]) -> dict[str, Any]:
        found = self.every_attribute(obj)
        prefixes = _BOOKKEEPING_PREFIXES if facts.core else ()
        others = itertools.filterfalse(names.__contains__, found)
        return {name: found[name] for name in others if not name.startswith(prefixes)}

    def attributes_named_like_keras(self, obj: Any) -> dict[str, Any]:
        """The user's attributes that `attributes` takes for Keras's, such as `_self_attention`."""
        facts = self.facts(type(obj))
        if facts.is_keras or facts.core is None:
            return {}
        return {
            name: value
            for name, value in self.every_attribute(obj).items()
            if name in facts.user.anywhere
            and not name.startswith("__")
            and (
                name.startswith(_BOOKKEEPING_PREFIXES)
                or (name == "history" and not self.is_model(obj))
            )
        }

    def user_attributes(self, obj: Any) -> dict[str, Any]:
        """The attributes that did not come from Keras's own classes."""
        facts = self.facts(type(obj))
        return self._attributes_but(obj, facts, facts.keras_names)

    @abstractmethod
    def set_attribute(self, obj: Any, name: str, value: Any) -> None:
        """Set an attribute so that Keras tracks it, and lets go of what it replaces."""

    @abstractmethod
    def tracked(self, obj: Any) -> dict[str, list[Any]]:
        """Keras's own lists of an object's variables and children, in the order of `weights`."""

    @abstractmethod
    def set_tracked(self, obj: Any, tracked: dict[str, list[Any]]) -> None:
        """Replace the content of the lists that `tracked` returns."""

    def bookkeeping(self, obj: Any) -> list[Any]:
        """Keras's helper objects whose attributes change when `obj` is built."""
        return []

    def allocate(self, cls: type) -> Any:
        """An instance on which no `__init__` has run."""
        base = self.facts(cls).base
        return object.__new__(cls) if base is None else base.__new__(cls)  # type: ignore[call-overload]

    def recipe(self, value: Any) -> Recipe | None:
        """The maker and arguments that make a framework's object again, if its kind is known."""
        if isinstance(value, self.keras.layers.InputSpec):
            shape = tuple(value.shape) if value.shape else value.shape
            return "input_spec", [{**vars(value), "shape": shape}]
        return next(filter(None, (b.recipe(value) for b in self.imported_backends())), None)

    def arguments(self, value: Any) -> dict[str, Any] | None:
        """The arguments from which a back end's class makes the object again, if they are known."""
        found = (backend.arguments(value) for backend in self.imported_backends())
        return next((arguments for arguments in found if arguments is not None), None)

    def maker(self, name: str) -> Callable[..., Any] | None:
        """The function behind a maker's name from `recipe`. None if it is unknown."""
        if name == "input_spec":
            return lambda fields: self.keras.layers.InputSpec(**fields)
        library = name.partition(".")[0].replace("tf", "tensorflow")
        return backends.named(library).makers.get(name) if library in backends.NAMES else None


def swapped(tracked: dict[str, list[Any]], old: Any, new: Any) -> dict[str, list[Any]]:
    """The lists with `new` in the position of `old`, and nothing in them twice."""
    return {
        name: list({id(x): x for x in (new if item is old else item for item in items)}.values())
        for name, items in tracked.items()
    }
