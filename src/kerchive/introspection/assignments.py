"""Which attributes a class's code assigns, read from its bytecode.

This tells Keras's bookkeeping from a user's attributes without a list of private names that
every Keras release would outdate, and without building a sample object, which would use up
names and random numbers.
"""

import dis
import functools
import types
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

_STORE_ATTR = dis.opmap["STORE_ATTR"]
_CONSTRUCTORS = (
    "__new__",
    "__init__",
    "__post_init__",
    "from_config",
    "build",
    "build_from_config",
)
_BUILDERS = ("build", "_create_slots")
_LOADERS = ("load_own_variables", "load_assets", "set_state")


def functions_in(member: Any) -> Iterator[types.FunctionType]:
    """The Python functions behind a class member, through descriptors and decorators."""
    pending, seen = [member], set()
    while pending:
        current = pending.pop()
        if id(current) in seen:
            continue
        seen.add(id(current))
        if isinstance(current, property):
            pending += (current.fget, current.fset)
        elif isinstance(current, functools.cached_property):
            pending.append(current.func)
        elif not isinstance(current, type) and hasattr(current, "__wrapped__"):
            pending.append(current.__wrapped__)
        if isinstance(current, types.FunctionType):
            yield current
            pending += (
                v for v in closure_of(current).values() if isinstance(v, types.FunctionType)
            )


def closure_of(function: types.FunctionType) -> dict[str, Any]:
    """The values of a function's free variables, by name."""
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            values[name] = cell.cell_contents
        except ValueError:
            continue  # Not assigned yet.
    return values


def code_objects(code: types.CodeType) -> Iterator[types.CodeType]:
    """A code object, and then all that are nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from code_objects(constant)


def parameters_of(code: types.CodeType) -> tuple[str, ...]:
    """The names of a function's parameters, without `*args` and `**kwargs`."""
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


def _assigned_in(code: types.CodeType) -> Iterator[str]:
    """The names of the attributes that the code assigns, on any object."""
    # Fifty times faster than dis.get_instructions, which matters for Keras's base classes.
    raw = code.co_code
    operations = raw[::2]
    index = operations.find(_STORE_ATTR)
    while index >= 0:
        argument = raw[2 * index + 1]
        if index and operations[index - 1] == dis.EXTENDED_ARG:
            argument |= raw[2 * index - 1] << 8
        yield code.co_names[argument]
        index = operations.find(_STORE_ATTR, index + 1)


def assigned_by(cls: type, method: str) -> frozenset[str]:
    """The attributes that one of a class's methods itself assigns."""
    functions = functions_in(getattr(cls, method, None))
    return frozenset(name for function in functions for name in _assigned_in(function.__code__))


def order_of_setup(classes: tuple[type, ...]) -> dict[str, int]:
    """For each attribute that `__init__` and `build` assign, the place of its last assignment."""
    methods = (vars(cls).get(name) for name in ("__init__", "build") for cls in reversed(classes))
    codes = (function.__code__ for method in methods for function in functions_in(method))
    names = (name for code in codes for name in _assigned_in(code))
    return {name: number for number, name in enumerate(names)}


@dataclass(frozen=True)
class _Method:
    """The attributes that one method assigns, and all the names that it mentions."""

    name: str
    assigns: frozenset[str]
    mentions: frozenset[str]
    is_property: bool
    parameters: frozenset[str]


@functools.lru_cache(maxsize=1024)
def _methods(cls: type) -> list[_Method]:
    methods = []
    for name, member in vars(cls).items():
        codes = [c for function in functions_in(member) for c in code_objects(function.__code__)]
        if codes:
            assigns = frozenset(attribute for code in codes for attribute in _assigned_in(code))
            mentions = frozenset(mention for code in codes for mention in code.co_names)
            parameters = frozenset(p for code in codes for p in parameters_of(code))
            is_property = isinstance(member, property)
            methods.append(_Method(name, assigns, mentions, is_property, parameters))
    return methods


class Assignments:
    """The attributes that the methods of some classes assign, by when they do it."""

    def __init__(self, classes: Iterable[type]) -> None:
        self._methods = [method for cls in classes for method in _methods(cls)]
        self.anywhere = self._by({method.name for method in self._methods})

    @functools.cached_property
    def in_init(self) -> frozenset[str]:
        """What `__init__` itself assigns."""
        return self._by({"__init__"})

    @functools.cached_property
    def init_parameters(self) -> frozenset[str]:
        """The names of the parameters of each `__init__`."""
        return frozenset().union(*(m.parameters for m in self._methods if m.name == "__init__"))

    @functools.cached_property
    def constructed(self) -> frozenset[str]:
        """What the constructors and `build` assign, with the methods that they call."""
        return self._by(self._reached_from(_CONSTRUCTORS))

    @functools.cached_property
    def built(self) -> frozenset[str]:
        """What `build` assigns, with the methods that it calls."""
        return self._by(self._reached_from(_BUILDERS))

    @functools.cached_property
    def compiled(self) -> frozenset[str]:
        return self._by({"compile"})

    @functools.cached_property
    def from_config(self) -> frozenset[str]:
        return self._by({"from_config"})

    @functools.cached_property
    def running(self) -> frozenset[str]:
        """What changes as the object is used, and so is state and not a setting."""
        setup = self._reached_from(_CONSTRUCTORS) | {"compile", *_LOADERS}
        return self._by({m.name for m in self._methods if not m.is_property} - setup)

    @functools.cached_property
    def mentioned_outside_constructors(self) -> frozenset[str]:
        methods = (m for m in self._methods if m.name not in _CONSTRUCTORS)
        return frozenset().union(*(method.mentions for method in methods))

    def assigned_from(self, methods: Iterable[str]) -> frozenset[str]:
        """What these methods assign, with the methods that they call."""
        return self._by(self._reached_from(methods))

    def mentioned_from(self, methods: Iterable[str]) -> set[str]:
        """These methods' names, and all that they and the methods that they call mention."""
        return self._reached_from(methods)

    def _reached_from(self, names: Iterable[str]) -> set[str]:
        reached, fresh = set(), set(names)
        while fresh:
            reached |= fresh
            fresh = {n for m in self._methods if m.name in fresh for n in m.mentions} - reached
            # A constructor may call the layer to build it; `call` still runs afterwards too.
            fresh -= {"call"}
        return reached

    def _by(self, names: set[str]) -> frozenset[str]:
        """What the methods of these names assign themselves."""
        return frozenset().union(*(m.assigns for m in self._methods if m.name in names))
