"""Have Keras write its own formats, to a local path."""

import contextlib
import io
import warnings
from collections.abc import Iterator
from typing import Any

from kerchive.frameworks.framework import Framework


@contextlib.contextmanager
def _on_this_process(fw: Framework, variables: list[Any]) -> Iterator[None]:
    """Within the block, gather JAX arrays that span processes, which stock Keras cannot read."""
    spread = [
        (variable, variable._value)
        for variable in variables
        if fw.backend == "jax"
        and not getattr(fw.variables.native(variable), "is_fully_addressable", True)
    ]
    try:
        for variable, value in spread:
            variable._value = fw.objects.backend.to_tensor(fw.objects.backend.to_numpy(value))
        yield
    finally:
        for variable, value in spread:
            variable._value = value


@contextlib.contextmanager
def uncompiled(models: list[Any]) -> Iterator[None]:
    """Within the block, Keras takes the models for ones that were never compiled."""
    hidden = {"optimizer": None, "compiled": False, "_is_compiled": False}
    kept = [(vars(m), {n: vars(m)[n] for n in hidden if n in vars(m)}) for m in models]
    try:
        for attributes, values in kept:
            attributes.update((name, hidden[name]) for name in values)
        yield
    finally:
        for attributes, values in kept:
            attributes.update(values)


def write(fw: Framework, model: Any, variables: list[Any], format: str, path: str) -> None:
    """Write a model in one of Keras's formats. Every worker must call this, as Keras gathers."""
    with _on_this_process(fw, variables), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if format == "keras":
            model.save(path)
        elif format == "weights":
            model.save_weights(path)
        elif fw.name == "keras3":
            with contextlib.redirect_stdout(io.StringIO()):
                model.export(path, format="tf_saved_model")
        else:
            model.save(path, save_format="tf")
