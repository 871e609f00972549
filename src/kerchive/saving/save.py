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
        format: "kerchive", "keras", "weights", "safetensors", "saved_model", "onnx" or "tflite".
            By default the target's ending picks it, and an unknown ending gets kerchive's own.
        overwrite: False refuses a target that exists.
        durable: False skips waiting for the disk. The file then survives a crash of the process,
            but maybe not of the machine.
        storage_options: Options for the driver of a URL's store.
        cluster: On several workers, all make this call. False saves from this one alone, and a
            `Cluster` names an engine that is not detected.
        timeout: Seconds to wait for another worker.

    Examples:
        >>> report = kerchive.save(model, "model.h5", metadata={"classes": ["cat", "dog"]})
        >>> report.exact, report.stock_view
        (True, 'model')

    What state can hold:
        - Data: numbers, strings, containers, arrays, any back end's tensors, dates, enums, named
          tuples such as Optax's states, dataclasses and namespaces. `metadata` takes only these.
          Anything else raises an `UnsavableError` with its path.
        - A subclass of `dict` or `list` is stored as its items. Time zones of pytz and dateutil
          come back as `ZoneInfo`, and a zone without a name as its offset.
        - A container of about a thousand small arrays or more, such as a replay buffer, is packed
          into a few tensors.

    Signal handlers:
        A save from a signal handler either works, or raises a `UsageError` before it touches
        anything. Catch that error, or it ends `fit`. It is safer to give the signal to a
        `Checkpoint`, or to set a flag and save from a callback.

        - Between steps and in callbacks, the save works.
        - During a step on PyTorch or TensorFlow, it works but is not exact.
        - It is refused during a step on JAX, an optimizer's update, `set_weights`, building,
          tracing, another kerchive call, and the start or end of a thread.

    Other threads:
        If another thread changes the state during a save, the file is whole, but an array may mix
        older and newer values. Plain lists, dicts, sets and deques are stored as they were at one
        moment. A container of other objects that changes its size may raise a `UsageError`. For a
        consistent file, hold that thread during a `save_async` call. Python's cycle collector is
        paused during a save or a load.

    With a base:
        - The save reads the tensors that it relies on, so a damaged base fails now and not later. A
          process reads a kerchive base again only if it has changed or shown damage.
        - If the base has a base, the new file needs both. `inspect` and `ls` need neither.
        - Before it replaces or prunes a file, kerchive lists the folder to see if another file
          needs it. It reads the header of each file with `.h5` or `.hdf5` in its name, and of up to
          200 others that are not images, sound, video or text. On a disk, that takes 0.1 to 1 ms a
          file, once for each process. Without the right to list or read, it cannot check.
        - A needed base can be replaced only by a kerchive file with the same needed tensors.
        - Several processes may save to one folder. Hidden flag files keep their bases in place, and
          each leaves one byte behind where it may not delete. On a remote store, a save is
          unprotected only if it begins and ends during the commit that replaces its base.

    With a dtype:
        Scalars such as the learning rate, metrics, and the statistics of `Normalization` layers
        keep their type. An optimizer's slots always get `bfloat16`, as their small squares would be
        zero in `float16`.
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

    Examples:
        >>> future = kerchive.save_async(model, "model.h5")
        >>> history = model.fit(x, y, verbose=0)
        >>> future.result().exact
        True

    Waiting:
        - Every later save or read waits for this write. `Run.wait` also raises its failure, and a
          failure that nobody has seen by exit gives the exit status 1.
        - A `Checkpoint` that handles SIGTERM waits for all writes. Outside `fit`, SIGTERM ends the
          process at once, so wait for any write that must not be lost.
        - After Ctrl-C in this call, the write either completes or never starts. Ctrl-C during a
          wait leaves it running.
        - The memory of the copy is kept for the next save.
        - Python 3.12.0 to 3.12.2 start no thread once a script has ended, so there a save to a URL
          waits for its write.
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
