"""`save`."""

import time
from collections.abc import Mapping
from typing import Any

from kerchive import frameworks
from kerchive.api import collector
from kerchive.api.places import Destination, Place
from kerchive.api.reports import SaveReport, StockSupport
from kerchive.capture.take import take
from kerchive.errors import UnsavableError, UsageError, printable

__version__ = "0.1.0"

# Other tools go by these endings, and would misread a kerchive file that had one.
_OTHER_FORMATS = (".keras", ".weights.h5", ".safetensors")


@collector.paused()
def save(
    obj: Any,
    target: Place,
    *,
    state: Mapping[str, Any] | None = None,
    metadata: Any = None,
    code: bool = False,
    architecture: bool = True,
    format: str | None = None,
    overwrite: bool = True,
    durable: bool = True,
    storage_options: Mapping[str, Any] | None = None,
) -> SaveReport:
    """Save a model or an optimizer, with all that is needed to go on training it.

    The target is replaced in one step, so a failed or killed save leaves what was there.

    Args:
        obj: A Keras model or optimizer.
        target: A path, a URL, an open binary file, or an open h5py file or group. Missing
            folders are made.
        state: Anything else that belongs with it, by name: models, optimizers, metrics,
            callbacks, random generators, plain data, or objects with `get_state` and `set_state`.
        metadata: Plain data for `open(...).metadata`.
        code: Also store the source of your classes, for `load(..., run_code=True)`.
        architecture: False stores the state alone, for `restore`.
        format: None or "kerchive".
        overwrite: False refuses a target that exists.
        durable: False skips waiting for the disk. The file then survives a crash of the process,
            but maybe not of the machine.
        storage_options: Options for the driver of a URL's store.
    """
    started = time.perf_counter()
    fw = frameworks.of(obj)
    destination = Destination(target, storage_options)
    _check_format(format, destination.name)
    try:
        snapshot = take(
            fw,
            obj,
            state=state,
            metadata=metadata,
            code=code,
            architecture=architecture,
            version=__version__,
        )
    except RecursionError:
        raise UnsavableError(
            "The model or its state nests too deeply to record. Flatten it, or pass "
            "architecture=False if the nesting is in the model's attributes."
        ) from None
    nbytes = destination.write(snapshot, overwrite=overwrite, durable=durable)
    view = None if destination.is_group else snapshot.stock_view
    support: StockSupport = None
    if view is not None:
        support = "weights" if view.model_config is None else "model"
    return SaveReport(
        target=destination.name,
        tensors=len(snapshot.manifest.tensors),
        nbytes=nbytes,
        seconds=time.perf_counter() - started,
        stock_view=support,
        notes=tuple(snapshot.notes),
    )


def _check_format(format: str | None, name: str) -> None:
    if format not in (None, "kerchive"):
        raise UsageError(f'This release writes only format="kerchive", not {printable(format)!r}.')
    if format is None and (ending := next(filter(name.lower().endswith, _OTHER_FORMATS), None)):
        raise UsageError(
            f"The ending {ending} stands for another format, which this release does not write. "
            'End the name in .h5, or pass format="kerchive" to use it all the same.'
        )
