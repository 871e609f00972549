"""Pickle and copy a model as the bytes of a kerchive file. Pickles hold the name `rebuild`."""

import collections
import inspect
import io
import pickle
from typing import Any

from kerchive.errors import UnsavableError
from kerchive.integrations import own_code
from kerchive.introspection import origins
from kerchive.loading.load import load
from kerchive.saving.save import save


def rebuild(content: bytes, classes: dict[str, Any]) -> Any:
    """The model of a pickle. It needs no consent, as a pickle can run anything already."""
    return load(io.BytesIO(content), custom_objects=classes, run_code=True, cluster=False)


def _content(model: Any, *, code: bool) -> bytes:
    save(model, file := io.BytesIO(), code=code, cluster=False)
    return file.getvalue()


def _classes_of(model: Any) -> tuple[dict[str, Any], bool]:
    """The model's classes and functions by name, and whether some name stands for several."""
    symbols = own_code.symbols_of(model)
    counts = collections.Counter(symbol.label for symbol, _ in symbols)
    # A closure is left to its stored code, whose variables are then the copy's.
    needed = {s.label: live for s, live in symbols if s.code is None or isinstance(live, type)}
    classes = {label: live for label, live in needed.items() if counts[label] == 1}
    return classes, len(classes) < len(needed)


def reduce(model: Any) -> tuple[Any, ...]:
    """`Model.__reduce__`. The pickler takes the classes along in its own way, if it can."""
    classes, has_twins = _classes_of(model)
    importable = {label: live for label, live in classes.items() if origins.importable_name(live)}
    if has_twins or len(importable) < len(classes):
        try:
            return rebuild, (_content(model, code=True), importable)
        except UnsavableError:
            # cloudpickle needs no source.
            if has_twins:
                raise
    return rebuild, (_content(model, code=False), classes)


def deepcopy(model: Any, memo: dict[int, Any] | None = None) -> Any:
    """`Model.__deepcopy__`. The copy has the very same classes."""
    if inspect.getattr_static(model, "__reduce__") is not reduce:
        # Its class says how it is to be copied.
        return pickle.loads(pickle.dumps(model))
    classes, has_twins = _classes_of(model)
    return rebuild(_content(model, code=has_twins), classes)
