"""Run a graph that was exported for serving, in the runtime that will serve it."""

import importlib.util
import re
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kerchive.errors import UsageError

Arrays = list[NDArray[Any]]
# For each format, the packages of which one must be there to check it.
_RUNTIMES = {"onnx": ("onnxruntime",), "tflite": ("ai_edge_litert", "tensorflow")}
_ONNX_DTYPES = {"float": "float32", "double": "float64", "string": "object"}


def require(format: str) -> None:
    """Refuse to write a file that nothing here could check."""
    if format in _RUNTIMES and not any(map(importlib.util.find_spec, _RUNTIMES[format])):
        raise UsageError(
            f'The format "{format}" needs {_RUNTIMES[format][0]}, which checks the file. '
            f"Install kerchive[{format}], or save to a .h5."
        )


def _fed(names: list[str], inputs: dict[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    """The inputs under the graph's names: by name if the model's are among them, else in order."""
    plain = [re.sub(r":\d+$", "", name) for name in names]
    arrays = [inputs[n] for n in plain] if set(plain) <= inputs.keys() else inputs.values()
    return dict(zip(names, arrays, strict=True))


def _run_onnx(path: str, inputs: dict[str, NDArray[Any]]) -> Arrays:
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    kinds = {given.name: given.type.removeprefix("tensor(")[:-1] for given in session.get_inputs()}
    fed = _fed(list(kinds), inputs)
    typed = {n: array.astype(_ONNX_DTYPES.get(kinds[n], kinds[n])) for n, array in fed.items()}
    return [np.asarray(result) for result in session.run(None, typed)]


def _run_tflite(path: str, inputs: dict[str, NDArray[Any]]) -> Arrays:
    if importlib.util.find_spec("ai_edge_litert"):
        interpreter = importlib.import_module("ai_edge_litert.interpreter").Interpreter
    else:
        interpreter = importlib.import_module("tensorflow").lite.Interpreter
    loaded = interpreter(model_path=path)
    runner = loaded.get_signature_runner(next(iter(loaded.get_signature_list())))
    details = runner.get_input_details()
    # Generated names count up: args_0, args_0_1, args_0_2.
    fed = _fed(sorted(details, key=lambda name: (len(name), name)), inputs)
    results = runner(**{name: array.astype(details[name]["dtype"]) for name, array in fed.items()})
    return list(results.values())


# Each takes a path and the inputs by name, and gives the outputs in an order of its own.
RUNNERS: dict[str, Callable[[str, dict[str, NDArray[Any]]], Arrays]] = {
    "onnx": _run_onnx,
    "tflite": _run_tflite,
}
