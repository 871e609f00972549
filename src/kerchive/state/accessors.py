"""State that users keep outside variables: hooks, generators and plain attributes."""

import functools
import inspect
import re
import tempfile
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from kerchive.display import printable
from kerchive.errors import FormatError
from kerchive.frameworks import Framework, generators
from kerchive.frameworks.kinds import Role, StateAccessor
from kerchive.introspection import named_parts
from kerchive.snapshot import structs
from kerchive.state import libraries, live_codec

# A key among the own variables of a file of Keras's, which holds nothing else for the layer. No
# real key is like it, as HDF5 allows no slash in a name.
IS_WHOLE = "/is_whole"
# Attributes that an unedited script may draw anew each time that it runs.
_DRAWN = re.compile(r"(\w*_)?seed")


def hooks(fw: Framework, obj: Any) -> dict[str, StateAccessor]:
    """Accessors for the saving methods that a user's class defines, by their names in a path."""
    facts = fw.objects.facts(type(obj))
    accessors = {}
    if facts.defines("save_own_variables") or facts.defines("load_own_variables"):
        put = functools.partial(_load_own_variables, fw, obj)
        accessors["@own_variables"] = StateAccessor(functools.partial(_own_variables, fw, obj), put)
    if facts.defines("save_assets") and hasattr(obj, "load_assets"):
        put = functools.partial(_load_assets, fw, obj)
        accessors["@assets"] = StateAccessor(functools.partial(_assets, obj), put, traced=True)
    # Such a method on a layer may as well be about an RNN's state, so its arguments must fit.
    has_both = facts.defines("get_state") and facts.defines("set_state")
    if has_both and _takes(obj.get_state, 0) and _takes(obj.set_state, 1):
        accessors |= protocol(obj)
    return accessors


def _takes(method: Any, count: int) -> bool:
    """Whether a method can be called with `count` arguments."""
    try:
        inspect.signature(method).bind(*[None] * count)
    except (TypeError, ValueError):
        return False
    return True


def protocol(obj: Any) -> dict[str, StateAccessor]:
    """The accessor of a random generator, or of anything with `get_state` and `set_state`."""
    found = generators.accessors(obj)
    # A PyTorch generator has those two methods, and a subclass may keep more in them.
    if found and "@torch_generator" not in found:
        return found
    # A dict whose keys are also its attributes raises a KeyError for one that it lacks.
    owner = type(obj) if isinstance(obj, dict) else obj
    if callable(getattr(owner, "get_state", None)) and callable(getattr(owner, "set_state", None)):
        return {"@get_state": StateAccessor(obj.get_state, obj.set_state, traced=True)}
    return {}


def _own_variables(fw: Framework, obj: Any) -> dict[str, Any]:
    store: dict[str, Any] = {}
    obj.save_own_variables(store)
    return {key: _as_dataset(fw, value) for key, value in store.items()}


def _as_dataset(fw: Framework, value: Any) -> Any:
    """A value as Keras's HDF5 store would return it, which `load_own_variables` expects."""
    role = fw.objects.role(value)
    if role is Role.VARIABLE:
        return value
    if role is Role.TENSOR and (found := fw.variables.from_tensor(value)):
        return found.array
    if isinstance(value, str | bytes):
        return np.array(value.encode() if isinstance(value, str) else value, object)
    return np.asarray(value)


def _load_own_variables(fw: Framework, obj: Any, store: dict[str, Any]) -> None:
    # A hook that calls Keras's own merges LoRA into the kernel, and zeroes the adapters. Our own
    # files have filled the variables by now, and those values are the exact ones.
    is_filled = not store.pop(IS_WHOLE, False)
    tracked = fw.objects.tracked(obj) if is_filled and getattr(obj, "lora_enabled", False) else {}
    variables = tracked.get("trainable", []) + tracked.get("non_trainable", [])
    exact = [live_codec.detached(fw, variable) for variable in variables]
    obj.load_own_variables(store)
    for variable, value in zip(variables, exact, strict=True):
        fw.variables.write(variable, value)


def _assets(obj: Any) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory(prefix="kerchive-") as folder:
        obj.save_assets(folder)
        files = sorted(path for path in Path(folder).rglob("*") if path.is_file())
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def _load_assets(fw: Framework, obj: Any, files: dict[str, bytes]) -> None:
    with tempfile.TemporaryDirectory(prefix="kerchive-") as folder:
        for name, content in files.items():
            target = Path(folder, *PurePosixPath(name).parts)
            if not target.resolve().is_relative_to(Path(folder).resolve()):
                raise FormatError(f"The asset {printable(name)} lies outside its folder.")
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(content)
        with fw.configs.reading_assets():
            obj.load_assets(folder)


class PlainAttributes:
    """The plain data among the attributes of an object of the user's.

    `load` brings all of it back. `restore` brings back arrays, and what the object's own methods
    change as it runs; the rest are settings, which the caller may have changed on purpose.
    """

    def __init__(self, fw: Framework, obj: Any, *, loading: bool) -> None:
        self._fw = fw
        self._obj = obj
        self._loading = loading
        # `obj` may be the few fields that a function names of another object.
        self._origin = obj.__origin__ if isinstance(obj, named_parts.Fields) else obj
        self._assigned = fw.objects.facts(type(self._origin)).user

    def accessor(self) -> StateAccessor:
        return StateAccessor(
            self._get, self._set, self._check, traced=True, other_settings=self._other_settings
        )

    def _get(self) -> dict[str, Any]:
        attributes = self._fw.objects.user_attributes(self._obj)
        return {
            name: value
            for name, value in libraries.without_working_data(
                self._fw, self._obj, attributes
            ).items()
            if self.is_stored(name, value)
        }

    def is_stored(self, name: str, value: Any) -> bool:
        """Whether an attribute is kept here. Named tuples and enums are, where they are state."""
        fw, assigned = self._fw, self._assigned
        is_optimizer = fw.objects.role(self._obj) is Role.OPTIMIZER
        if name in assigned.from_config or (is_optimizer and name in assigned.built):
            return False
        if live_codec.is_data(fw, value):
            return True
        return live_codec.is_data(fw, value, structs.IMMUTABLE) and (
            name in assigned.running or live_codec.has_arrays(fw, value)
        )

    def _is_state(self, name: str, value: Any) -> bool:
        """Whether an attribute is brought back, and not left as a setting."""
        if name in self._assigned.running or live_codec.has_arrays(self._fw, value):
            return True
        # A dict that a constructor made is often keyed by ids, which are new in each process.
        is_index = isinstance(value, dict) and name in self._assigned.constructed
        return self._loading and not is_index

    def changes(self, stored: dict[str, Any]) -> dict[str, Any]:
        """The stored attributes that `set` would change."""
        return {n: v for n, v in self._differing(stored).items() if self._is_state(n, v)}

    def _other_settings(self, stored: dict[str, Any]) -> list[str]:
        """The settings that differ from the stored ones, and are left as they are."""
        differing = self._differing(stored).items()
        return [n for n, v in differing if not self._is_state(n, v) and not _DRAWN.fullmatch(n)]

    def _differing(self, stored: dict[str, Any]) -> dict[str, Any]:
        """The stored attributes that may be set, and that differ from the live ones."""
        fw, facts = self._fw, self._fw.objects.facts(type(self._obj))
        live = fw.objects.every_attribute(self._obj)
        keras_names = facts.core_names | (facts.concrete.anywhere - facts.user.anywhere)

        def may_set(name: str) -> bool:
            if name in keras_names or name.startswith("__"):
                return False
            if name in live:
                is_data = live_codec.is_data(fw, live[name], structs.IMMUTABLE)
                return is_data and not libraries.is_transient(fw, self._obj, name, live[name])
            is_whole = self._obj is self._origin
            return is_whole and not callable(getattr(type(self._obj), name, None))

        return {
            name: value
            for name, value in stored.items()
            if may_set(name) and not (name in live and live_codec.same(fw, live[name], value))
        }

    def _check(self, stored: dict[str, Any]) -> str | None:
        """Why a stored array does not fit the attribute that holds it now, if it does not."""
        live = self._get()
        for name, value in stored.items():
            if not self._loading and name in live and name not in self._assigned.running:
                theirs, ours = (
                    [tuple(array.shape) for array in live_codec.arrays_in(self._fw, side)]
                    for side in (value, live[name])
                )
                if theirs and ours and theirs != ours:
                    return f"{name}: stored {theirs[0]}, model has {ours[0]}"
        return None

    def _set(self, stored: dict[str, Any]) -> None:
        for name, value in self.changes(stored).items():
            if self._origin is not self._obj:
                named_parts.write_back(self._obj, name, value)
            self._fw.objects.set_attribute(self._obj, name, value)
