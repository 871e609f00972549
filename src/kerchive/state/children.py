"""The children of a Python object: its items, attributes and closure, and what its code names.

Every walk over live objects gets them here. Nothing here knows of Keras.
"""

import collections
import ctypes
import enum
import functools
import gc
import itertools
import queue
import sys
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from kerchive.introspection import origins, source
from kerchive.introspection.assignments import closure_of
from kerchive.snapshot import codec, paths

_CACHE = type(functools.cache(len))
# A cache with more entries remembers results, and is no factory of a few objects.
_MOST_FACTORY_ENTRIES = 16


class Children(NamedTuple):
    """An object's children by their keys, and the ways to change them that it allows."""

    items: Mapping[Any, Any]
    # Takes a key and a value, and replaces or adds that child.
    assign: Callable[[Any, Any], object] | None = None
    remove: Callable[[Any], object] | None = None
    # Takes a key, and has the object make that child itself, as a cached function does.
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
    if isinstance(obj, types.MethodType | types.BuiltinMethodType):
        return Children({"self": obj.__self__, "func": getattr(obj, "__func__", None)})
    if isinstance(obj, functools.partial):
        return Children({"func": obj.func, "args": obj.args, "keywords": obj.keywords})
    if isinstance(obj, _CACHE):
        return _of_cache(obj)
    if isinstance(obj, queue.Queue):
        # It is only looked at, as another thread may be waiting on it.
        return Children({"queue": list(obj.queue)})
    if _is_shared_number(obj):
        return Children({"value": obj.value}, functools.partial(setattr, obj))
    if isinstance(obj, type | types.ModuleType):
        return _of_namespace(obj)
    return of_attributes(obj, attributes_of(obj))


def has_own_rule(obj: Any) -> bool:
    """Whether `of` knows an object's kind, and does not just take its attributes."""
    functions = types.FunctionType, types.MethodType, types.BuiltinMethodType, functools.partial
    others = Script, _CACHE, queue.Queue, type, types.ModuleType
    return isinstance(obj, (*functions, *others)) or _is_shared_number(obj)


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


def _is_shared_number(value: Any) -> bool:
    """Whether it is a `multiprocessing.Value`, through which a script talks to its data workers."""
    cls = type(value)
    is_synchronized = cls.__module__.startswith("multiprocessing.") and hasattr(cls, "value")
    return is_synchronized or isinstance(value, ctypes._SimpleCData)


def is_users_function(function: types.FunctionType) -> bool:
    # Not by `__module__`, which a library's decorator copies from the function that it wraps.
    return origins.is_users(function.__globals__.get("__name__") or "__main__")


def _cells_of(function: types.FunctionType) -> dict[str, types.CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def _of_function(function: types.FunctionType) -> Children:
    """The closure, the attributes and the defaults of a function of the user's."""
    if not is_users_function(function):
        wrapped = vars(function).get("__wrapped__")
        return Children({} if wrapped is None else {"__wrapped__": wrapped})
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
    items: dict[Any, Any] = {"__wrapped__": function.__wrapped__}
    if len(cache) > _MOST_FACTORY_ENTRIES:
        return Children(items)
    following = {id(key): result for key, result in itertools.pairwise(held)}
    for key, entry in list(cache.items()):
        result = following.get(id(key)) if function.cache_info().maxsize else entry
        arguments = key if isinstance(key, tuple) else (key,)
        is_result = type(result) in (*codec.ATOMS, tuple) or hasattr(result, "shape")
        if not arguments or (not is_result and all(map(is_label, arguments))):
            items[arguments] = result
    return Children(items, make=lambda arguments: function(*arguments))


def is_label(key: Any) -> bool:
    """Whether it is a whole number or a short word, as opposed to a file's name or a sentence."""
    if isinstance(key, str):
        return len(key) <= 32 and (not key or key.replace("-", "_").isidentifier())
    return isinstance(key, int | np.integer | enum.Enum)


def _of_namespace(obj: type | types.ModuleType) -> Children:
    """The data among the attributes of a class or a module of the user's."""
    is_module = isinstance(obj, types.ModuleType)
    module = obj.__name__ if is_module else obj.__module__
    # A notebook's `__main__` has all that its cells have ever made.
    is_followed = module != "__main__" if is_module else not isinstance(obj, enum.EnumType)
    if not (is_followed and origins.is_users(module)):
        return Children({})
    items = {
        name: value
        for name, value in vars(obj).items()
        if not (_is_special(name) or hasattr(type(value), "__get__"))
        and not (is_module and isinstance(value, type | types.ModuleType))
    }
    return Children(items, functools.partial(setattr, obj), functools.partial(delattr, obj))


class Script:
    """What some of the user's code shares with the script: globals, closures and classes."""

    def __init__(self) -> None:
        # For each name, the dict that has the variable and its key there, or else its cell.
        self._places: dict[str, tuple[dict[str, Any], str] | types.CellType] = {}
        self._classes: dict[str, type] = {}
        self.functions: list[types.FunctionType] = []

    def add_globals(self, function: types.FunctionType) -> None:
        """Add the globals that a function names, also those in the user's other modules."""
        self.functions.append(function)
        self._places |= _global_places(function)

    def add_closure(self, function: types.FunctionType) -> None:
        self._places |= _cells_of(function)

    def add_class(self, cls: type) -> None:
        self._classes[cls.__name__] = cls

    def place_of(self, name: str) -> tuple[int, str] | None:
        """What tells a variable from all others, whichever function names it."""
        place = self._places.get(name)
        if isinstance(place, tuple):
            return id(place[0]), place[1]
        return None if place is None else (id(place), "")

    def children(self) -> Children:
        items: dict[str, Any] = {}
        for name, place in self._places.items():
            try:
                value = place[0][place[1]] if isinstance(place, tuple) else place.cell_contents
            except (KeyError, ValueError):
                continue  # A built-in name, or one that is not assigned yet.
            if not (isinstance(value, types.ModuleType) or name.startswith("__")):
                items[name] = value
        return Children(self._classes | items, self._assign)

    def _assign(self, name: str, value: Any) -> None:
        place = self._places[name]
        if isinstance(place, tuple):
            place[0][place[1]] = value
        else:
            place.cell_contents = value


def _global_places(function: types.FunctionType) -> dict[str, tuple[dict[str, Any], str]]:
    code, scope = function.__code__, function.__globals__
    named = [*source.global_names(code), *sorted(source.assigned_globals(code))]
    places = {name: (scope, name) for name in named}
    mentioned = sorted(source.mentioned_names(code))
    # A function may import a module itself, which then is no global.
    pending = [(name, scope.get(name, sys.modules.get(name))) for name in mentioned]
    seen = set()
    for prefix, module in pending:
        is_users = isinstance(module, types.ModuleType) and origins.is_users(module.__name__)
        if is_users and id(module) not in seen:
            seen.add(id(module))
            for name in filter(vars(module).__contains__, mentioned):
                places[f"{prefix}.{name}"] = vars(module), name
                pending.append((f"{prefix}.{name}", vars(module)[name]))
    return places


@functools.lru_cache(1024)
def users_classes(cls: type) -> list[type]:
    """Those of a class and its ancestors that are the user's."""
    return [base for base in cls.__mro__ if origins.is_users(base.__module__)]


_methods_of = functools.lru_cache(256)(source.methods_of)


def script_of(obj: Any, methods: Callable[[str], bool] = lambda name: True) -> Script | None:
    """What a function, a class or an instance reaches outside itself. None for another's code.

    `methods` chooses, by their names, the methods that count.
    """
    script = Script()
    if isinstance(obj, types.FunctionType):
        if not is_users_function(obj):
            return None
        script.add_globals(obj)
        return script
    classes = users_classes(obj if isinstance(obj, type) else type(obj))
    for cls in classes:
        script.add_class(cls)
        for method in _methods_of(cls):
            if methods(method.__name__):
                script.add_globals(method)
                script.add_closure(method)
    return script if classes else None
