"""The children of a Python object: its items, attributes and closure, and what its code names.

Every walk over live objects gets them here. Nothing here knows of Keras.
"""

import collections
import contextvars
import ctypes
import enum
import functools
import gc
import importlib
import itertools
import queue
import re
import sys
import threading
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from kerchive.frameworks import generators
from kerchive.introspection import origins, source
from kerchive.introspection.assignments import closure_of, code_objects
from kerchive.snapshot import codec, paths

_CACHE = type(functools.cache(len))
_METHODS = types.MethodType | types.BuiltinMethodType | types.MethodWrapperType
# A cache with more entries remembers results, and is no factory of a few objects.
_MOST_FACTORY_ENTRIES = 16
_MOST_ENTRIES = 1000


class Children(NamedTuple):
    """An object's children by their keys, and the ways to change them that it allows."""

    items: Mapping[Any, Any]
    # Takes a key and a value, and replaces or adds that child.
    assign: Callable[[Any, Any], object] | None = None
    remove: Callable[[Any], object] | None = None
    # Takes a key, and has the object make that child itself, as a cached function does. A
    # LookupError means that it cannot.
    make: Callable[[Any], Any] | None = None


class Part(str):
    """A key that is a part of a path already, such as `@script` or `#Dense.0`."""


SCRIPT = Part(paths.SCRIPT)


def names(keys: Iterable[Any]) -> list[str]:
    """The part of a path for each key. One that is no plain data goes by its position."""
    taken: set[str] = set()
    return [paths.unique(_name(key, position), taken) for position, key in enumerate(keys)]


def _name(key: Any, position: int) -> str:
    if isinstance(key, Part):
        return str(key)
    return paths.escape(str(key)) if is_plain_key(key) else f"#{position}"


def is_plain_key(key: Any) -> bool:
    if isinstance(key, tuple):
        return type(key) is tuple and all(map(is_plain_key, key))
    return type(key) in codec.ATOMS or isinstance(key, np.generic)


def of(obj: Any) -> Children:
    """The children of any object. `script_of` gives those that it shares with the script."""
    if isinstance(obj, Script):
        return obj.children()
    if isinstance(obj, dict):
        return Children(dict(obj.items()), obj.__setitem__, obj.__delitem__)
    if isinstance(obj, list | collections.deque):
        # A copy, which one step of the interpreter makes, as another thread may be adding items.
        items = dict(enumerate(list(obj)))
        return Children(items, functools.partial(_set_or_append, obj), lambda _: obj.pop())
    if isinstance(obj, tuple):
        return Children(dict(enumerate(obj)))
    if isinstance(obj, types.FunctionType):
        return _of_function(obj)
    if isinstance(obj, _METHODS):
        return Children({"self": obj.__self__, "func": getattr(obj, "__func__", None)})
    if isinstance(obj, functools.partial):
        return Children({"func": obj.func, "args": obj.args, "keywords": obj.keywords})
    if isinstance(obj, _CACHE):
        return _of_cache(obj)
    if isinstance(obj, type | types.ModuleType):
        return _of_namespace(obj)
    if _is_decorated(obj):
        return Children({"__wrapped__": obj.__wrapped__})
    return _of_shared(obj) or of_attributes(obj, attributes_of(obj))


def has_own_rule(obj: Any) -> bool:
    """Whether `of` knows an object's kind, and does not just take its attributes."""
    known = types.FunctionType, _METHODS, functools.partial, Script, _CACHE, type, types.ModuleType
    return isinstance(obj, known) or _is_decorated(obj) or _of_shared(obj) is not None


def _is_decorated(obj: Any) -> bool:
    """Whether it is a function under a framework's decorator, such as `tf.function`."""
    is_frameworks = callable(obj) and origins.is_framework(origins.home_of(type(obj)))
    return is_frameworks and isinstance(getattr(obj, "__wrapped__", None), types.FunctionType)


def _of_shared(obj: Any) -> Children | None:
    """The content of an object that threads or processes share. None for any other object.

    One that another thread may be waiting on is only looked at.
    """
    if isinstance(obj, threading.local):
        return Children(dict(vars(obj)), functools.partial(setattr, obj))
    if isinstance(obj, contextvars.ContextVar):
        return Children({"value": obj.get(None)}, lambda _, value: obj.set(value))
    if isinstance(obj, queue.Queue | queue.SimpleQueue):
        return Children({"queue": list(obj.queue) if hasattr(obj, "queue") else obj.qsize()})
    if isinstance(obj, threading.Event):
        return Children({"is_set": obj.is_set()})
    if isinstance(obj, ctypes._SimpleCData):
        return Children({"value": obj.value}, functools.partial(setattr, obj))
    if origins.home_of(type(obj)) == "multiprocessing.sharedctypes":
        is_number = isinstance(inner := obj.get_obj(), ctypes._SimpleCData)
        return _of_shared(inner) if is_number else Children({"value": inner})
    return None


def attributes_of(obj: Any) -> dict[str, Any]:
    """An object's attributes, with those in `__slots__`."""
    found = dict(getattr(obj, "__dict__", ()))
    cls: type = type(obj)
    for name, slot in _slots_of(cls):
        try:
            found[name] = slot.__get__(obj)
        except AttributeError:
            continue  # Not assigned yet.
    return found


@functools.lru_cache(1024)
def _slots_of(cls: type) -> list[tuple[str, Any]]:
    with_slots = (base for base in cls.__mro__ if "__slots__" in vars(base))
    members = (member for base in with_slots for member in vars(base).items())
    return [(name, slot) for name, slot in members if isinstance(slot, types.MemberDescriptorType)]


def of_attributes(obj: Any, attributes: dict[str, Any]) -> Children:
    """Some of an object's attributes as its children."""
    assign, remove = object.__setattr__, object.__delattr__
    return Children(attributes, functools.partial(assign, obj), functools.partial(remove, obj))


def _set_or_append(sequence: Any, index: int, item: Any) -> None:
    if index == len(sequence):
        sequence.append(item)
    else:
        sequence[index] = item


def is_users_function(function: types.FunctionType) -> bool:
    # Not by `__module__`, which a library's decorator copies from the function that it wraps.
    return origins.is_users(function.__globals__.get("__name__") or "__main__")


def _cells_of(function: types.FunctionType) -> dict[str, types.CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def _of_function(function: types.FunctionType) -> Children:
    """The closure, the attributes and the defaults of a function of the user's."""
    if not is_users_function(function):
        # `functools.singledispatch` has further functions in its registry.
        overloads = list(vars(function).get("registry", {}).values())
        inner = {"__wrapped__": vars(function).get("__wrapped__"), "registry": overloads}
        return Children({name: value for name, value in inner.items() if value})
    cells = _cells_of(function)

    def assign(name: str, value: Any) -> None:
        if name in cells:
            cells[name].cell_contents = value
        else:
            setattr(function, name, value)

    attributes = {name: value for name, value in vars(function).items() if not _is_special(name)}
    defaults = {name: getattr(function, name) for name in ("__defaults__", "__kwdefaults__")}
    given = {name: value for name, value in defaults.items() if value}
    return Children(closure_of(function) | attributes | given, assign)


def _is_special(name: str) -> bool:
    return name.startswith("__") or name == "_abc_impl"


def _of_cache(function: Any) -> Children:
    """What a function under `functools.cache` has made and keeps, by the arguments for each."""
    # Only the garbage collector is shown the cache. A bounded one has each result after its key.
    held = gc.get_referents(function)
    cache = next(x for x in reversed(held) if type(x) is dict and x is not vars(function))
    following = {id(key): result for key, result in itertools.pairwise(held)}
    items: dict[Any, Any] = {"__wrapped__": function.__wrapped__}
    for key, entry in list(cache.items())[:_MOST_ENTRIES]:
        result = following.get(id(key)) if function.cache_info().maxsize else entry
        is_fixed = type(result) in codec.ATOMS or (type(result) is tuple and key != ())
        if generators.is_generator(result) or (
            len(cache) <= _MOST_FACTORY_ENTRIES and not is_fixed
        ):
            items[_call_of(key)] = result
    return Children(items, make=lambda call: function(*call[0], **dict(call[1])))


def _call_of(key: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The positional and the named arguments in a cache's key, which has a mark between them."""
    parts = tuple(key) if isinstance(key, tuple | list) else (key,)
    mark = next((n for n, part in enumerate(parts) if type(part) is object), len(parts))
    named = parts[mark + 1 :]
    return parts[:mark], tuple(zip(named[::2], named[1::2], strict=False))


def is_label(key: Any) -> bool:
    """Whether it is a whole number or a short word, and no file's name, sentence or id."""
    if isinstance(key, str):
        return re.fullmatch(r"[A-Za-z_-]{0,32}", key) is not None
    return isinstance(key, int | np.integer | enum.Enum)


def _of_namespace(obj: type | types.ModuleType) -> Children:
    """The data among the attributes of a class or a module of the user's."""
    is_module = isinstance(obj, types.ModuleType)
    module = origins.home_of(obj) if isinstance(obj, type) else obj.__name__
    # A notebook's `__main__` has all that its cells have ever made.
    is_followed = module != "__main__" if is_module else not isinstance(obj, enum.EnumType)
    if not (is_followed and origins.is_users(module)):
        return Children({})
    items = {
        name: value
        for name, value in vars(obj).items()
        if not (
            _is_special(name) or (hasattr(type(value), "__get__") and type(value) is not _CACHE)
        )
        and not (is_module and isinstance(value, type | types.ModuleType))
    }
    return Children(items, functools.partial(setattr, obj), functools.partial(delattr, obj))


class Script:
    """What some of the user's code shares with the script: globals, closures and classes."""

    def __init__(self) -> None:
        self.functions: list[types.FunctionType] = []
        self.classes: dict[str, type] = {}
        self._cells: dict[str, types.CellType] = {}
        # For each name, the dict that has the variable and its key there, or else its cell.
        self._places: dict[str, tuple[dict[str, Any], str] | types.CellType] = {}
        self._modules_seen = 0

    def add_closure(self, function: types.FunctionType, only: set[str] | None = None) -> None:
        cells = _cells_of(function).items()
        self._cells |= {name: cell for name, cell in cells if only is None or name in only}

    def place_of(self, name: str) -> tuple[int, str] | None:
        """What tells a variable from all others, whichever function names it."""
        place = self._places.get(name)
        if isinstance(place, tuple):
            return id(place[0]), place[1]
        return None if place is None else (id(place), "")

    def children(self) -> Children:
        # A function may have imported one of the user's modules since the last look.
        if self._modules_seen != len(sys.modules):
            self._modules_seen = len(sys.modules)
            places = (pair for f in self.functions for pair in _global_places(f).items())
            self._places = {**dict(places), **self._cells}
        items: dict[str, Any] = {}
        for name, place in self._places.items():
            try:
                value = place[0][place[1]] if isinstance(place, tuple) else place.cell_contents
            except (KeyError, ValueError):
                continue  # A built-in name, or one that is not assigned yet.
            if not (isinstance(value, types.ModuleType) or name.startswith("__")):
                items[name] = value
        return Children(self.classes | items, self._assign, make=self._import)

    def _assign(self, name: str, value: Any) -> None:
        place = self._places[name]
        if isinstance(place, tuple):
            place[0][place[1]] = value
        else:
            place.cell_contents = value

    def _import(self, name: str) -> Any:
        """A variable of a module that the code imports as it runs, and has not imported yet."""
        module = name.rpartition(".")[0]
        if any(module in source.imported_names(function.__code__) for function in self.functions):
            importlib.import_module(module)
        return self.children().items[name]


def _global_places(function: types.FunctionType) -> dict[str, tuple[dict[str, Any], str]]:
    """The globals that a function names, also those in the user's other modules."""
    code, scope = function.__code__, function.__globals__
    mentioned = source.mentioned_names(code)
    named = [*source.global_names(code), *sorted(source.assigned_globals(code))]
    if "globals" in mentioned:
        named += (c for inner in code_objects(code) for c in inner.co_consts if type(c) is str)
    places = {name: (scope, name) for name in named}
    pending = [(name, scope.get(name)) for name in named]
    pending += ((name, sys.modules.get(name)) for name in sorted(source.imported_names(code)))
    # Code that works a name out may reach any of a module's data.
    is_dynamic = not mentioned.isdisjoint(("getattr", "setattr", "vars"))
    seen = set()
    for prefix, module in pending:
        if not isinstance(module, types.ModuleType):
            continue
        if origins.is_users(module.__name__) and id(module) not in seen:
            seen.add(id(module))
            found = mentioned.union(_of_namespace(module).items if is_dynamic else ())
            for name in sorted(found & vars(module).keys()):
                places[f"{prefix}.{name}"] = vars(module), name
                pending.append((f"{prefix}.{name}", vars(module)[name]))
    return places


@functools.lru_cache(1024)
def users_classes(cls: type) -> list[type]:
    """Those of a class and its ancestors that are the user's."""
    return [base for base in cls.__mro__ if origins.is_users(origins.home_of(base))]


_methods_of = functools.lru_cache(256)(source.methods_of)


def script_of(obj: Any, methods: Callable[[str], bool] = lambda name: True) -> Script | None:
    """What a function, a class or an instance reaches outside itself. None for another's code.

    `methods` chooses, by their names, the methods that count.
    """
    script = Script()
    if isinstance(obj, types.FunctionType):
        if not is_users_function(obj):
            return None
        script.functions.append(obj)
        return script
    classes = users_classes(obj if isinstance(obj, type) else type(obj))
    for cls in classes:
        script.classes[cls.__name__] = cls
        for method in _methods_of(cls):
            if methods(method.__name__):
                script.functions.append(method)
                script.add_closure(method)
    return script if classes else None
