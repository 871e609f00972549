"""Have Keras write its own formats, to a local path."""

import contextlib
import contextvars
import io
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from kerchive.frameworks import patching, sample_run
from kerchive.frameworks.framework import Framework

_writer = contextvars.ContextVar[Callable[[str], object] | None]("writer", default=None)


@contextlib.contextmanager
def written_by(writer: Callable[[str], object]) -> Iterator[None]:
    """Within the block, `writer` writes to a path. It is Keras's call, with a user's arguments."""
    token = _writer.set(writer)
    try:
        yield
    finally:
        _writer.reset(token)


def has_writer() -> bool:
    return _writer.get() is not None


@contextlib.contextmanager
def _on_this_process(fw: Framework, variables: list[Any]) -> Iterator[None]:
    """Within the block, gather JAX arrays that span processes, which stock Keras cannot read.

    They are gathered one by one into the host's memory, as no one device may have room for all.
    """
    spread = [
        (variable, variable._value)
        for variable in variables
        if fw.backend == "jax"
        and not getattr(fw.variables.native(variable), "is_fully_addressable", True)
    ]
    try:
        for variable, value in spread:
            variable._value = fw.objects.backend.to_numpy(value)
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
    with _on_this_process(fw, variables), patching.unpatched(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if (writer := _writer.get()) is not None:
            writer(path)
        elif format == "keras":
            model.save(path)
        elif format == "weights":
            model.save_weights(path)
        else:
            with contextlib.redirect_stdout(io.StringIO()), _keeping_mode(fw, model):
                _FOR_SERVING[format](fw, model, path)


@contextlib.contextmanager
def _keeping_mode(fw: Framework, model: Any) -> Iterator[None]:
    """Undo the `eval()` that an export calls on PyTorch's modules, as training may go on."""
    modes = (
        [(module, module.training) for module in model.modules()] if fw.backend == "torch" else []
    )
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode


def _export(fw: Framework, model: Any, path: str, format: str) -> None:
    """Keras 3's `export`, which takes only a model that has been called."""
    if not model._called:
        sample_run.first_run(fw, model)
    model.export(path, format=format, verbose=False)


def _saved_model(fw: Framework, model: Any, path: str) -> None:
    if fw.name == "keras3":
        _export(fw, model, path, "tf_saved_model")
    else:
        model.save(path, save_format="tf")


def _onnx(fw: Framework, model: Any, path: str) -> None:
    if fw.name == "keras3":
        _export(fw, model, path, "onnx")
        return
    import tf2onnx

    if (specs := model.save_spec()) is None:
        sample_run.first_run(fw, model)
        specs = model.save_spec()
    tf2onnx.convert.from_keras(model, specs[0], output_path=path)


def _tflite(fw: Framework, model: Any, path: str) -> None:
    if fw.name == "keras3" and fw.backend != "jax":
        _export(fw, model, path, "litert")
        return
    # These have no such export, so the converter starts from their SavedModel.
    import tensorflow as tf

    with tempfile.TemporaryDirectory(prefix="kerchive-") as folder:
        _saved_model(fw, model, folder)
        converter = tf.lite.TFLiteConverter.from_saved_model(folder, ["serving_default"])
        Path(path).write_bytes(converter.convert())


_FOR_SERVING = {"saved_model": _saved_model, "onnx": _onnx, "tflite": _tflite}
