"""Pickle and copy a model as the bytes of a kerchive file. Pickles hold the name `rebuild`."""

import collections
import io
import pickle
from typing import Any

from kerchive import frameworks
from kerchive.errors import UnsavableError, UsageError
from kerchive.frameworks import patching
from kerchive.integrations import keras_errors, own_code
from kerchive.integrations.keras_calls import Stock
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


def reduce(stock: Stock, model: Any) -> Any:
    """`Model.__reduce__`. What kerchive cannot record, Keras may."""
    try:
        return _reduce(model)
    except (UnsavableError, UsageError) as error:
        with keras_errors.in_place_of(error, "The pickle"), patching.unpatched():
            return stock(model)


def _reduce(model: Any) -> tuple[Any, ...]:
    """The pickler takes the classes along in its own way, if it can."""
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


def deepcopy(_stock: Stock | None, model: Any, memo: dict[int, Any] | None = None) -> Any:
    """`Model.__deepcopy__`. The copy has the very same classes."""
    # Its class may say how it is to be copied.
    if type(model).__reduce__ is frameworks.of(model).objects.keras.Model.__reduce__:
        try:
            classes, has_twins = _classes_of(model)
            content = _content(model, code=has_twins)
        except (UnsavableError, UsageError):
            pass
        else:
            return rebuild(content, classes)
    return pickle.loads(pickle.dumps(model))
