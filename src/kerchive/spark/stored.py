"""The stored form of a stage's parameters that are not JSON: a pickled dict, by name.

The model in it is plain data, so that a saved stage does not depend on where our classes are.
"""

import io
import pickle
from typing import Any

import msgspec
from pyspark import cloudpickle

from kerchive.display import printable
from kerchive.errors import CorruptError, RebuildError, VersionError
from kerchive.spark.serialized_model import SerializedModel

_VERSION = 1
# Release 0.1.0 pickled the model as an object of this class. The name is in files: never change it.
_RELEASED_CLASS = ("kerchive.spark.parcel", "Parcel")


class StoredModel(msgspec.Struct, frozen=True):
    """A stage's Keras model. The fields' names are in files: see docs/spark.md."""

    version: int
    # A kerchive file.
    content: bytes
    framework: str
    backend: str
    # The modules that its classes come from.
    modules: list[str]
    # A pickled dict of the classes that have no source to store.
    pickled: bytes | None


class _ReleasedModel:
    """Takes the place of `_RELEASED_CLASS`, whose attributes are the fields of version 1."""


class _Unpickler(pickle.Unpickler):
    """Finds our classes under the names that earlier releases pickled them by."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == _RELEASED_CLASS:
            return _ReleasedModel
        return super().find_class(module, name)


def encode(values: dict[str, Any]) -> bytes:
    """The bytes that hold `values`, whose "model", if it has one, is a SerializedModel."""
    if (serialized := values.get("model")) is not None:
        model = StoredModel(
            version=_VERSION,
            content=serialized.content,
            framework=serialized.framework,
            backend=serialized.backend,
            modules=serialized.modules,
            pickled=serialized.pickled,
        )
        values = values | {"model": msgspec.structs.asdict(model)}
    blob: bytes = cloudpickle.dumps(values)
    return blob


def decode(blob: bytes | bytearray, name: str) -> dict[str, Any]:
    """What `encode` was given. It runs the pickle's code. `name` is the stage's, for errors."""
    try:
        values = _Unpickler(io.BytesIO(blob)).load()
    except (ImportError, AttributeError) as error:
        raise RebuildError(
            f"A parameter of {name} needs code that is not here: {printable(error)}. Install the "
            "packages that it was saved with."
        ) from error
    except Exception as error:
        # A damaged pickle can raise anything.
        raise damaged(name, f"its parameters cannot be unpickled ({printable(error)})") from error
    if not isinstance(values, dict):
        raise damaged(name, "its parameters are not a dict")
    if values.get("model") is not None:
        values["model"] = _serialized(values["model"], name)
    return values


def _serialized(data: Any, name: str) -> SerializedModel:
    if isinstance(data, _ReleasedModel):
        data = vars(data) | {"version": 1}
    version = data.get("version") if isinstance(data, dict) else None
    if isinstance(version, int) and version > _VERSION:
        raise VersionError(
            f"The model of {name} is stored in version {version}, and this release reads up to "
            f"{_VERSION}. Upgrade kerchive."
        )
    try:
        model = msgspec.convert(data, StoredModel, builtin_types=[bytes])
    except msgspec.ValidationError as error:
        raise damaged(name, f"its model has another form ({printable(error)})") from error
    return SerializedModel(
        model.content, model.framework, model.backend, model.modules, model.pickled
    )


def damaged(name: str, why: str) -> CorruptError:
    """The error for a stage that cannot be read."""
    return CorruptError(f"Cannot load {name}: {why}. Save it again, or copy it again in full.")
