"""`save` and `save_async`."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from typing import Any

from kerchive import background, registry
from kerchive.distributed import TIMEOUT_SECONDS, ClusterChoice, worker_group
from kerchive.errors import UsageError
from kerchive.formats.base import NATIVE, Format
from kerchive.loading import checks
from kerchive.locations import PathOrFile, StorageOptions, label, name_of, options_for_each
from kerchive.reports import SaveReport
from kerchive.saving.pipeline import publish
from kerchive.saving.request import SaveRequest
from kerchive.saving.target import SaveTarget, destination_of
from kerchive.snapshot import rounding


def save(
    obj: Any,
    target: PathOrFile,
    *,
    state: Mapping[str, Any] | None = None,
    metadata: Any = None,
    code: bool = False,
    architecture: bool = True,
    include_optimizer: bool = True,
    only: str | Iterable[str] | None = None,
    base: "PathOrFile | None" = None,
    dtype: Any = None,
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
        only: Paths or glob patterns, as for `restore`. The file holds that state and no
            architecture.
        base: A model file of any format. Tensors that it holds already are not stored again, and
            reading the new file then needs it.
        dtype: "bfloat16" or "float16", to which wider variables are rounded, for serving.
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
    where = _target(target, base, storage_options, format, overwrite=overwrite, durable=durable)
    request = SaveRequest(
        obj, state, metadata, code, architecture, include_optimizer=include_optimizer
    )
    request = _narrowed(request, where.format, only, dtype)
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
    only: str | Iterable[str] | None = None,
    base: "PathOrFile | None" = None,
    dtype: Any = None,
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
    where = _target(target, base, storage_options, format, overwrite=overwrite, durable=durable)
    request = SaveRequest(
        obj, state, metadata, code, architecture, include_optimizer=include_optimizer
    )
    request = _narrowed(request, where.format, only, dtype)
    workers = worker_group(cluster, timeout)
    return publish(workers, request, where, background.default_writer(), in_background=True)


def _narrowed(
    request: SaveRequest, format: Format, only: str | Iterable[str] | None, dtype: Any
) -> SaveRequest:
    if format.is_written_by_keras and (only is not None or dtype is not None):
        raise UsageError(
            f'The format "{format.name}" takes neither only= nor dtype=. Save to a .h5 or a '
            ".safetensors."
        )
    return dataclasses.replace(
        request,
        only=None if only is None else checks.names_in(only, "only"),
        dtype=None if dtype is None else rounding.dtype_name(dtype),
    )


def _target(
    target: PathOrFile,
    base: "PathOrFile | None",
    options: StorageOptions,
    format_name: str | None,
    *,
    overwrite: bool,
    durable: bool,
) -> SaveTarget:
    format = registry.for_target(name_of(target), format_name)
    if base is not None and format.name != NATIVE:
        raise UsageError(f'The format "{format.name}" cannot refer to a base. Save to a .h5.')
    for_target, for_base = options_for_each(options, target, base or target)
    bases = None
    if base is not None:
        from kerchive.saving.given_base import GivenBase

        bases = GivenBase(base, for_base, target, for_target)
    find = functools.partial(destination_of, target, for_target)
    return SaveTarget(label(target), find, overwrite, durable, format, bases=bases)
