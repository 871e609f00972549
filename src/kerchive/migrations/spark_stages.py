"""The pickles in older Spark stages. Version 1 was one pickled dict of all parameters."""

import io
import pickle
from typing import Any

from kerchive.errors import TrustError
from kerchive.migrations.names import current_module

# The first release pickled the model as an object of this class.
_MODEL_CLASS = ("kerchive.spark.parcel", "Parcel")
# All else that a stage without code names. They only hold a path.
_HARMLESS = {("kerchive.spark.horovod", "Store"), ("pathlib", "PosixPath")}


class _PickledModel:
    """Takes the place of `_MODEL_CLASS`, whose attributes are those of a later model's dict."""


class _Unpickler(pickle.Unpickler):
    """Finds our classes under their former names, and no others unless it may run code."""

    run_code = False

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == _MODEL_CLASS:
            return _PickledModel
        if not self.run_code and (module, name) not in _HARMLESS:
            raise TrustError(f"{module}.{name}", run_code=True)
        return super().find_class(current_module(module, name), name)


def is_pickle(blob: bytes) -> bool:
    return blob.startswith(pickle.PROTO)


def unpickle(blob: bytes, *, run_code: bool) -> Any:
    """What a pickle holds. Without `run_code`, a `TrustError` names what it would import."""
    unpickler = _Unpickler(io.BytesIO(blob))
    unpickler.run_code = run_code
    return unpickler.load()


def model_fields(model: Any) -> Any:
    """The dict of a pickled stage's model."""
    return vars(model) if isinstance(model, _PickledModel) else model
