"""`save` and `save_async`."""

from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

from kerchive.distributed import TIMEOUT_SECONDS, ClusterChoice, worker_group
from kerchive.formats import registry
from kerchive.locations import PathOrFile, StorageOptions, label
from kerchive.reports import SaveReport
from kerchive.saving import background
from kerchive.saving.pipeline import publish
from kerchive.saving.request import SaveRequest
from kerchive.saving.target import Destination, SaveTarget, destination_of
from kerchive.stores import resolve


def save(
    obj: Any,
    target: PathOrFile,
    *,
    state: Mapping[str, Any] | None = None,
    metadata: Any = None,
    code: bool = False,
    architecture: bool = True,
    include_optimizer: bool = True,
    format: str | None = None,
    overwrite: bool = True,
    durable: bool = True,
    storage_options: Mapping[str, Any] | None = None,
    cluster: ClusterChoice = None,
    timeout: float = TIMEOUT_SECONDS,
) -> SaveReport:
    """Save a model or an optimizer, with all that is needed to go on training it.

    The target is replaced in one step, so a failed or killed save leaves what was there.

    Args:
        obj: A Keras model or optimizer.
        target: A path, a URL, an open binary file, or an open h5py file or group. Missing
            folders are made.
        state: Anything else that belongs with it, by name: models, optimizers, metrics,
            callbacks, random generators, plain data and dataclasses, or objects with `get_state`
            and `set_state` or with a `state_dict`.
        metadata: Plain data for `open(...).metadata`.
        code: Also store the source of your classes, for `load(..., run_code=True)`.
        architecture: False stores the state alone, for `restore`.
        include_optimizer: False leaves out the optimizer, the loss and the metrics.
        format: "kerchive", "keras", "weights", "safetensors" or "saved_model". By default, names
            that end in .keras, .weights.h5 or .safetensors get that format, and all others ours.
        overwrite: False refuses a target that exists.
        durable: False skips waiting for the disk. The file then survives a crash of the process,
            but maybe not of the machine.
        storage_options: Options for the driver of a URL's store.
        cluster: On several workers, all make this call. False saves from this one alone, and a
            `Cluster` names an engine that is not detected.
        timeout: Seconds to wait for another worker.
    """
    request = SaveRequest(
        obj, state, metadata, code, architecture, include_optimizer=include_optimizer
    )
    where = _target(target, storage_options, format, overwrite=overwrite, durable=durable)
    workers = worker_group(cluster, timeout)
    return publish(
        workers, request, where, background.default_writer(), in_background=False
    ).result()


def save_async(
    obj: Any,
    target: PathOrFile,
    *,
    state: Mapping[str, Any] | None = None,
    metadata: Any = None,
    code: bool = False,
    architecture: bool = True,
    include_optimizer: bool = True,
    format: str | None = None,
    overwrite: bool = True,
    durable: bool = True,
    storage_options: Mapping[str, Any] | None = None,
    cluster: ClusterChoice = None,
    timeout: float = TIMEOUT_SECONDS,
) -> Future[SaveReport]:
    """Like `save`, but return once the state is copied, and write on another thread.

    One such write is in flight at a time, beside those of runs, and the interpreter waits for it
    at exit. A failure that nobody has taken from the future is raised by the next save.
    """
    request = SaveRequest(
        obj, state, metadata, code, architecture, include_optimizer=include_optimizer
    )
    where = _target(target, storage_options, format, overwrite=overwrite, durable=durable)
    workers = worker_group(cluster, timeout)
    return publish(workers, request, where, background.default_writer(), in_background=True)


def _target(
    target: PathOrFile,
    options: StorageOptions,
    format: str | None,
    *,
    overwrite: bool,
    durable: bool,
) -> SaveTarget:
    def find() -> Destination:
        # The target may be a file that a run is writing.
        background.settle_before_using(target, options)
        return destination_of(target, options)

    name = label(target) if resolve.has_path(target) else str(getattr(target, "name", ""))
    return SaveTarget(label(target), find, overwrite, durable, registry.for_target(name, format))
