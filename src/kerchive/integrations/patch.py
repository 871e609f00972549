"""`patch_keras`: put kerchive behind Keras's own calls, and take it out again."""

import contextlib
import threading
from collections.abc import Iterable, Mapping
from typing import Any, Self

from kerchive.distributed import TIMEOUT_SECONDS, Cluster, worker_group
from kerchive.errors import UsageError
from kerchive.frameworks import patching
from kerchive.integrations import pickling
from kerchive.integrations.keras_calls import PatchOptions
from kerchive.integrations.keras_json import KerasJson
from kerchive.integrations.keras_loads import KerasLoads
from kerchive.integrations.keras_saves import KerasSaves
from kerchive.loading import checks

_MODEL_METHODS: dict[str, Any] = {
    "__reduce__": pickling.reduce,
    "__copy__": pickling.deepcopy,
    "__deepcopy__": pickling.deepcopy,
}

_lock = threading.RLock()
# The patches that are in force. The last one's options hold.
_active: list["KerasPatch"] = []
_installed = contextlib.ExitStack()


def _install(package: patching.KerasPackage) -> None:
    def options() -> PatchOptions:
        return _active[-1].options

    saves, loads = KerasSaves(package, options), KerasLoads(package, options)
    functions: dict[str, Any] = {
        "save_model": saves.save_model,
        "save_weights": saves.save_weights,
        "load_model": loads.load_model,
        "load_weights": loads.load_weights,
        "model_from_json": KerasJson(package, options).model_from_json,
    }
    of_checkpoint: dict[str, Any] = {"_save_model": saves.save_checkpoint}
    _installed.callback(package.patch(functions, _MODEL_METHODS, of_checkpoint))


class KerasPatch:
    """One call of `patch_keras`. `undo`, or the end of a `with` block, ends it."""

    def __init__(self, options: PatchOptions) -> None:
        self.options = options
        with _lock:
            _active.append(self)
            try:
                if len(_active) == 1:
                    _installed.callback(patching.for_each_keras(_install))
            except BaseException:
                self.undo()
                raise

    def undo(self) -> None:
        """Give Keras its own functions back, unless another patch is still in force."""
        with _lock:
            if _active == [self]:
                _installed.close()
            if self in _active:
                _active.remove(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


def patch_keras(
    *,
    trusted: str | Iterable[str] = (),
    run_code: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    cluster: Cluster | bool | None = None,
    timeout: float = TIMEOUT_SECONDS,
) -> KerasPatch:
    """Have Keras's own calls save and load through kerchive, in this process, from now on.

    That covers `model.save`, `save_weights`, `load_model`, `load_weights`, `model_from_json`,
    `ModelCheckpoint`, `pickle` and `copy`, in Keras 3 and tf_keras, whether they are imported
    before or after.

    Args:
        trusted: Modules from which `load_model` may import classes and functions.
        run_code: Let `load_model` run a file's code, as `safe_mode=False` does for one call.
        storage_options: Options for the driver of each URL's store. Local paths ignore them.
        cluster: By default, any of several workers may make a call, and none waits for the others.
            True says that all make every call, as they do `save`. Otherwise as for `save`.
        timeout: Seconds to wait for another worker.

    Returns:
        The patch, which is a context manager and has an `undo` method.

    Examples:
        >>> with kerchive.patch_keras():
        ...     model.save("model.h5")
        ...     copy = keras.models.load_model("model.h5")
        >>> kerchive.open("model.h5").format
        'kerchive'

    Arguments of Keras calls:
        - `overwrite=False` asks on the terminal, as Keras does.
        - `include_optimizer=False` also works for `.keras`, where Keras 3 ignores it.
        - `by_name` and `skip_mismatch` work as in Keras. A file without a stock view is matched by
          attribute names, and a warning lists what was left out.
        - `custom_objects` also replaces Keras's own names, such as `"relu"`.
        - `safe_mode=False` and `enable_unsafe_deserialization()` mean `run_code=True`. On tf_keras,
          a SavedModel needs that if its graph uses files or calls Python. For `model_from_json`,
          pass `run_code=True` here.
        - `load_weights` of a kerchive file also sets arrays and vocabularies, and leaves the
          optimizer and the seeds alone. For Keras's files, it keeps the old values so that it can
          undo a failure: 48 MB in memory, and the rest in `TMPDIR` if there is room.

    Where Keras takes over:
        - Every file passes kerchive's checks first, also one from `hf://`. If kerchive then cannot
          build it, Keras tries. Each config is checked as Keras reaches it, and the result must
          hold every stored weight.
        - A kerchive file is loaded from its stock view if it does not build, if its `model_config`
          was edited, or if a constructor makes parts that have no consent.
        - In graph mode, tf_keras writes and reads its own files, under the same checks. A failed
          `load_weights` is not undone there.
        - TensorFlow's file systems, such as `ram://`, serve URLs that kerchive has no driver for,
          unless you give `storage_options`. Those saves are not atomic.
        - Formats of several files are not atomic, and take only Keras's URLs: `zipped=False`,
          `max_shard_size`, TensorFlow's and Orbax's checkpoints, saves to `hf://`, and a SavedModel
          in a folder with other files. A remote SavedModel is overwritten file by file.

    Pickles:
        Loading a pickle needs kerchive, but not the patch. A joblib worker that sends a model back
        must call `patch_keras` itself.

    Several workers by default:
        - Each caller posts its own state on the framework's key-value store. It then writes the
          file with the posts of all workers that are saving the same weights to the same place.
        - A post holds up to 4 MiB, and a warning says whose state is left out. A worker keeps the
          posts for its last 16 file names.
        - If one worker saves the same weights again, the others' states stay in the file, unless
          PyTorch's default process group has run a collective in between.
        - A load takes that worker's own state, or else that of the first worker that saved.
        - Keras's formats hold the state of the last worker to write. `ModelCheckpoint` goes by each
          worker's own logs.
        - All workers must save a sharded model, or one with batch statistics under
          `MultiWorkerMirroredStrategy`. If they give different names, stock Keras writes each file.
    """
    if not isinstance(run_code, bool):
        raise UsageError(f"run_code= takes True or False, but got {run_code!r}.")
    if not isinstance(storage_options, Mapping | None):
        raise UsageError("storage_options= takes a dict of options for the store's driver.")
    worker_group(None if cluster is True else cluster, timeout)
    names = checks.names_in(trusted, "trusted")
    return KerasPatch(PatchOptions(names, run_code, storage_options, cluster, timeout))
