"""The stored form of a stage's parameters that are not JSON. Only code is pickled."""

from typing import Any

import msgspec
from pyspark import cloudpickle

from kerchive import frameworks
from kerchive.architecture.trust import Consent
from kerchive.display import printable
from kerchive.errors import CorruptError, RebuildError, TrustError, VersionError
from kerchive.frameworks import Framework
from kerchive.legacy import importing
from kerchive.migrations import spark_stages
from kerchive.spark import stored_values
from kerchive.spark.horovod import Store
from kerchive.spark.serialized_model import SerializedModel

_VERSION = 2
_STORE_PATHS = ("prefix_path", "train_path", "val_path", "runs_path")


class _Header(msgspec.Struct):
    """What every version of a stored stage has."""

    version: int


class StoredStage(_Header):
    """A stage's parameters. The fields' names are in files: see docs/spark.md."""

    model: SerializedModel | None = None
    # The paths of a `Store`.
    store: dict[str, str | None] | None = None
    # The other parameters by name: each as a kerchive file, or else as a pickle.
    files: dict[str, bytes] = {}
    pickles: dict[str, bytes] = {}


def framework_of(model: Any) -> Framework:
    """The Keras of a stage's model, which may be None."""
    return importing.default_framework() if model is None else frameworks.of(model)


def encode(values: dict[str, Any]) -> bytes:
    """The bytes that hold `values`."""
    stage, model = StoredStage(_VERSION), values.get("model")
    for name, value in values.items():
        if name == "model":
            stage.model = SerializedModel.of(model)
        elif isinstance(value, Store):
            stage.store = {path: getattr(value, path) for path in _STORE_PATHS}
        elif content := stored_values.encode(framework_of(model), name, value, model):
            stage.files[name] = content
        else:
            stage.pickles[name] = cloudpickle.dumps(value)
    return msgspec.msgpack.encode(stage)


def decode(blob: bytes, name: str, consent: Consent) -> dict[str, Any]:
    """What `encode` was given. `name` is the stage's, for errors."""
    try:
        if spark_stages.is_pickle(blob):
            stage, values = _from_pickle(blob, name, consent)
        else:
            stage, values = _from_msgpack(blob, name), {}
    except msgspec.DecodeError as error:
        raise damaged(name, f"its data has another form ({printable(error)})") from error
    pickled = [*stage.pickles, *["model"] * bool(stage.model and stage.model.pickled)]
    if pickled and not consent.run_code:
        raise _needs_consent(name, f"its {printable(', '.join(pickled))}")
    if stage.model is not None:
        values["model"] = stage.model.open_with(consent)
    values |= {key: _unpickled(content, name, consent) for key, content in stage.pickles.items()}
    try:
        if stage.store is not None:
            values["store"] = Store.create(**{path: stage.store[path] for path in _STORE_PATHS})  # type: ignore[arg-type]
        for key, content in stage.files.items():
            fw = framework_of(values.get("model"))
            values[key] = stored_values.decode(fw, key, content, consent)
    except (TypeError, LookupError, AttributeError) as error:
        raise damaged(name, f"a parameter has another form ({printable(error)})") from error
    return values


def _from_msgpack(blob: bytes, name: str) -> StoredStage:
    if (version := msgspec.msgpack.decode(blob, type=_Header).version) > _VERSION:
        raise VersionError(
            f"Cannot load {name}: it is stored in version {version}, and this release reads up to "
            f"{_VERSION}. Upgrade kerchive."
        )
    return msgspec.msgpack.decode(blob, type=StoredStage)


def _from_pickle(blob: bytes, name: str, consent: Consent) -> tuple[StoredStage, dict[str, Any]]:
    """A stage of version 1, and its parameters but the model."""
    if not isinstance(values := _unpickled(blob, name, consent), dict):
        raise damaged(name, "its parameters are not a dict")
    fields = {"version": 1, "model": spark_stages.model_fields(values.pop("model", None))}
    return msgspec.convert(fields, StoredStage, builtin_types=[bytes]), values


def _unpickled(content: bytes, name: str, consent: Consent) -> Any:
    try:
        return spark_stages.unpickle(content, run_code=consent.run_code)
    except TrustError as error:
        raise _needs_consent(name, printable(error)) from None
    except (ImportError, AttributeError) as error:
        raise RebuildError(
            f"A parameter of {name} needs code that is not here: {printable(error)}. Install the "
            "packages that it was saved with."
        ) from error
    except Exception as error:
        # A damaged pickle can raise anything.
        raise damaged(name, f"its parameters cannot be unpickled ({printable(error)})") from error


def _needs_consent(name: str, what: str) -> TrustError:
    message = f"Loading {name} needs your consent to unpickle {what}, which can run any code."
    return TrustError(message, run_code=True)


def damaged(name: str, why: str) -> CorruptError:
    """The error for a stage that cannot be read."""
    return CorruptError(f"Cannot load {name}: {why}. Save it again, or copy it again in full.")
