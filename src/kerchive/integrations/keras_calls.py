"""What Keras's saving and loading functions do under `patch_keras`.

Each method gets Keras's own function first, and then the caller's arguments.
"""

import contextlib
import contextvars
import errno
import functools
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from kerchive import frameworks, locations, stores
from kerchive.api.load import load
from kerchive.api.save import save
from kerchive.distributed import ClusterChoice, WorkerGroup, calls, worker_group
from kerchive.errors import (
    CorruptError,
    FormatError,
    KerchiveError,
    NotFoundError,
    StoreError,
    TrustError,
    UsageError,
)
from kerchive.formats import registry
from kerchive.formats.base import NATIVE, RawFile
from kerchive.formats.saved_model import GRAPH_FILE, SavedModelFolder
from kerchive.frameworks import exporting, patching
from kerchive.integrations import attendance, weights
from kerchive.runs import sources
from kerchive.runs.directory import discover
from kerchive.runs.manager import as_number
from kerchive.saving import background
from kerchive.stores import resolve

Stock = Callable[..., Any]

_HDF5 = (".h5", ".hdf5")
_AREAS = ("layers", "activations", "losses", "metrics", "optimizers", "regularizers", "constraints")
# The URLs that Keras reaches by itself, through TensorFlow or Hugging Face's client.
_STOCK_URL = re.compile(r"(gs|s3|hdfs|hf|ram)://")
# What ModelCheckpoint has found out about the workers, for the save that it then makes.
_in_checkpoint = contextvars.ContextVar[ClusterChoice | str]("cluster", default="unknown")


class MissingModelError(NotFoundError, ValueError):
    """Keras raises a ValueError for a missing `.keras` file, and an OSError for others."""


class NoModelError(FormatError, OSError, ValueError):
    """Keras raises an OSError or a ValueError for a file that it cannot read."""


class DamagedModelError(CorruptError, NoModelError):
    """The same, for one that was a model's file."""


class UnsafeModelError(TrustError, ValueError):
    """Keras raises a ValueError for what `safe_mode` forbids."""


@dataclass(frozen=True)
class PatchOptions:
    """The arguments of `patch_keras`, which explains each."""

    trusted: tuple[str, ...]
    run_code: bool
    storage_options: Mapping[str, Any] | None
    cluster: ClusterChoice
    timeout: float


def _is_url(place: Any) -> bool:
    return bool(re.match(r"(?!file:)[\w+.:-]{2,}://", locations.label(place)))


def _name_of(place: Any) -> str:
    """A path or a URL, or else an open file's name."""
    is_path = resolve.has_path(place)
    return locations.label(place) if is_path else str(getattr(place, "name", ""))


class KerasCalls:
    """The patched functions of one Keras."""

    def __init__(self, package: patching.KerasPackage, options: Callable[[], PatchOptions]) -> None:
        self._package, self._options = package, options

    def save_model(
        self, stock: Stock, model: Any, filepath: Any, overwrite: bool = True, *args: Any, **kw: Any
    ) -> Any:
        given = dict(
            zip(["save_format" if self._package.is_keras2 else "zipped"], args, strict=False)
        )
        given |= kw
        write = functools.partial(stock, model, **given)
        format = self._model_format(filepath, given)
        if format is None:
            return self._leave_to_keras(write, filepath, overwrite=overwrite)
        has_optimizer = bool(given.get("include_optimizer", True))
        if format == "keras":
            # Keras 3 ignores the other arguments for this format, and Keras 2 refuses them.
            write = functools.partial(stock, model)
        return self._save(
            model, filepath, format, write, overwrite=overwrite, include_optimizer=has_optimizer
        )

    def _model_format(self, target: Any, given: Mapping[str, Any]) -> str | None:
        """The format that `model.save` writes. None for what only Keras writes, or refuses."""
        name, is_keras2 = _name_of(target), self._package.is_keras2
        known = {"save_format", "include_optimizer"}
        known |= {"options", "signatures", "save_traces"} if is_keras2 else {"zipped"}
        if name.startswith("hf://") or given.get("zipped") is False or given.keys() - known:
            return None
        format = registry.for_target(name).name
        # The architecture would be lost, and Keras keeps it whatever the name.
        format = NATIVE if format == "weights" else format
        if not is_keras2:
            return format
        asked = given.get("save_format")
        is_unnamed = format == NATIVE and resolve.has_path(target) and not name.endswith(_HDF5)
        if asked in ("tf", "tensorflow") or (is_unnamed and not asked):
            return "saved_model" if self._may_replace_folder(target) else None
        named = {"h5": NATIVE, "hdf5": NATIVE, "keras": "keras", "keras_v3": "keras"}
        return named.get(asked) if asked else format

    def _may_replace_folder(self, target: Any) -> bool:
        """Whether a folder holds a SavedModel at most. Keras also writes one among other files."""
        if _is_url(target):
            return True
        names = os.listdir(target) if os.path.isdir(target) else []
        return all(name.endswith(".pb") or name in ("variables", "assets") for name in names)

    def save_weights(
        self, stock: Stock, model: Any, filepath: Any, overwrite: bool = True, *args: Any, **kw: Any
    ) -> Any:
        given = dict(zip(["max_shard_size"], args, strict=False)) | kw
        write = functools.partial(stock, model, **given)
        format = self._weights_format(filepath, given)
        if format is None:
            return self._leave_to_keras(write, filepath, overwrite=overwrite)
        options = {"architecture": False, "include_optimizer": False} if format == NATIVE else {}
        return self._save(model, filepath, format, write, overwrite=overwrite, **options)

    def _weights_format(self, target: Any, given: Mapping[str, Any]) -> str | None:
        """The format that `save_weights` writes. None for shards and TensorFlow's checkpoints."""
        name, asked = _name_of(target), given.get("save_format")
        format = registry.for_target(name).name
        if given.get("max_shard_size") is not None or asked not in (None, "h5", "hdf5", "keras"):
            return None
        if format in ("weights", "safetensors"):
            return format
        if format == NATIVE and (asked or name.endswith(_HDF5)):
            return None if given.get("objects_to_skip") else NATIVE
        return None

    def _save(
        self, model: Any, target: Any, format: str, write: Stock, *, overwrite: bool, **more: Any
    ) -> None:
        options = self._options()
        cluster = self._cluster("save", target, needs_all=self._needs_all(model, format))
        if not overwrite and resolve.has_path(target):
            workers = worker_group(cluster, options.timeout)
            with workers.together(f"ask about {locations.label(target)}"):
                if not workers.from_chief(lambda: self._may_write(target, format), bool):
                    return

        is_of_stock = format in ("keras", "weights", "saved_model")
        with exporting.written_by(write) if is_of_stock else contextlib.nullcontext():
            save(
                model,
                target,
                format=format,
                storage_options=self._storage_options(target),
                cluster=cluster,
                timeout=options.timeout,
                **more,
            )

    def _may_write(self, target: Any, format: str) -> bool:
        address = self._address(target)
        try:
            (address.child(GRAPH_FILE) if format == "saved_model" else address).open().close()
        except NotFoundError:
            return True
        return self._package.may_overwrite(address.name)

    def save_checkpoint(
        self, stock: Stock, callback: Any, epoch: int, batch: Any, logs: Any
    ) -> None:
        """`ModelCheckpoint._save_model`, with the chief's logs, so that all decide alike."""
        target = callback.filepath
        choose = self._weights_format if callback.save_weights_only else self._model_format
        if (format := choose(target, {})) is None:
            self._require_reachable_by_keras(target)
            stock(callback, epoch, batch, logs)
            return
        needs_all = self._needs_all(callback.model, format)
        cluster = self._cluster("checkpoint", target, needs_all=needs_all)
        workers = worker_group(cluster, self._options().timeout)
        if workers.size > 1:
            numbers = {name: as_number(value) for name, value in (logs or {}).items()}
            chiefs = workers.poll("run ModelCheckpoint", numbers, lambda sent: sent[0])
            logs = (logs or {}) | {name: n for name, n in chiefs.items() if n is not None}
        token = _in_checkpoint.set(cluster)
        try:
            with patching.without_folders():
                stock(callback, epoch, batch, logs)
        finally:
            _in_checkpoint.reset(token)

    def load_model(
        self,
        stock: Stock,
        filepath: Any,
        custom_objects: Mapping[str, Any] | None = None,
        compile: bool = True,
        safe_mode: bool | None = None,
        **kw: Any,
    ) -> Any:
        options = self._options()
        is_safe = self._package.is_safe(safe_mode) and not options.run_code
        read = functools.partial(
            stock, custom_objects=custom_objects, compile=compile, safe_mode=is_safe, **kw
        )
        if _name_of(filepath).startswith("hf://"):
            return self._leave_to_keras(read, filepath)
        cluster = self._cluster("load", filepath)
        kind = self._kind(worker_group(cluster, options.timeout), filepath)
        if kind == "saved_model" and self._package.is_keras2:
            return self._load_saved_model(read, filepath)
        try:
            return load(
                filepath,
                custom_objects=_also_for_keras(custom_objects or {})
                if kind == "ours"
                else custom_objects,
                trusted=options.trusted,
                run_code=not is_safe,
                compile=bool(compile),
                into="tf_keras" if self._package.is_keras2 else "keras3",
                storage_options=self._storage_options(filepath),
                cluster=cluster,
                timeout=options.timeout,
            )
        except KerchiveError as error:
            # Whatever stock Keras opened with these arguments still opens. But Keras 2 runs the
            # lambdas of an .h5 file even for a caller who asks for safe mode.
            is_unsafe = safe_mode and self._package.is_keras2 and isinstance(error, TrustError)
            if kind in ("other", "folder") and not is_unsafe:
                with contextlib.suppress(Exception):
                    return self._read_with_keras(read, filepath)
            raise _as_keras_raises(error) from error.__cause__

    def _load_saved_model(self, read: Stock, source: Any) -> Any:
        if not _is_url(source):
            return self._read_with_keras(read, source)
        with SavedModelFolder(self._address(source)).local_copy() as copy, patching.unpatched():
            return read(copy)

    def load_weights(
        self, stock: Stock, model: Any, filepath: Any, skip_mismatch: bool = False, **kw: Any
    ) -> Any:
        read = functools.partial(stock, model, skip_mismatch=skip_mismatch, **kw)
        workers = worker_group(self._cluster("load", filepath), self._options().timeout)
        kind = self._kind(workers, filepath)
        is_one_file = kind == "other" and not _name_of(filepath).endswith(".json")
        if (
            kind == "missing"
            and _is_url(filepath)
            and _name_of(filepath).endswith((*_HDF5, ".keras"))
        ):
            raise MissingModelError(f"There is no file at {locations.label(filepath)}.")
        if kind != "ours":
            with weights.all_or_nothing(model):
                return (self._read_with_keras if is_one_file else self._leave_to_keras)(
                    read, filepath
                )
        if unknown := {name for name in kw.keys() - {"by_name", "options"} if kw[name]}:
            raise UsageError(f"{min(unknown)}= does not apply to this file. Use kerchive.restore.")

        def with_keras(path: str) -> None:
            with patching.unpatched():
                read(path)

        fill = functools.partial(
            weights.load_from,
            workers,
            model,
            stock=with_keras,
            by_name=bool(kw.get("by_name")),
            skip_mismatch=skip_mismatch,
        )
        with calls.on_all_workers(workers, f"load weights from {locations.label(filepath)}"):
            found = sources.find(workers, filepath, self._storage_options(filepath))
            return sources.use(workers, found, fill)

    def _kind(self, workers: WorkerGroup, source: Any) -> str:
        """What the chief finds: "ours", "saved_model", "folder", "other" or "missing"."""
        if not resolve.has_path(source):
            return "ours"
        background.settle_before_using(source, self._storage_options(source))
        with workers.together(f"look at {locations.label(source)}"):
            return workers.from_chief(lambda: self._look_at(source), str)

    def _look_at(self, source: Any) -> str:
        address = self._address(source)
        try:
            with contextlib.closing(address.open()) as reader:
                file = RawFile(address.name, reader)
                ours = (registry.named(name).open(file) for name in (NATIVE, "safetensors"))
                return "ours" if any(ours) else "other"
        except FormatError:
            return "ours"
        except StoreError as error:
            is_folder = error.errno == errno.EISDIR
            if not (is_folder or isinstance(error, NotFoundError)):
                raise
        with contextlib.suppress(StoreError):
            if GRAPH_FILE in (names := address.names()):
                return "saved_model"
            if discover(locations.Folder(source, self._storage_options(source))) is not None:
                return "ours"
            is_folder |= bool(names)
        return "folder" if is_folder else "missing"

    def _read_with_keras(self, read: Stock, source: Any) -> Any:
        filename = os.path.basename(locations.label(source).partition("?")[0])
        with weights.local_path(self._address(source), filename) as path, patching.unpatched():
            return read(path)

    def _leave_to_keras(self, call: Stock, place: Any, **kw: Any) -> Any:
        self._require_reachable_by_keras(place)
        with patching.unpatched():
            return call(place, **kw)

    def _require_reachable_by_keras(self, place: Any) -> None:
        """Refuse a URL that Keras would take for a local folder."""
        name = _name_of(place)
        if _is_url(place) and not _STOCK_URL.match(name):
            raise UsageError(
                f"With this name and these arguments, only Keras handles {name}, and it cannot "
                "reach that store. Use one file, such as model.h5 or model.weights.h5."
            )
        if resolve.has_path(place) and not _is_url(place):
            self._address(place)

    def _needs_all(self, model: Any, format: str) -> bool:
        """Whether no worker could save the model alone."""
        fw = frameworks.of(model)
        if fw.backend == "tensorflow":
            return format == NATIVE
        return any(map(fw.variables.is_sharded, getattr(model, "weights", ())))

    def _cluster(self, verb: str, place: Any, *, needs_all: bool = False) -> ClusterChoice:
        """The `cluster=` of a call: False if some workers do not make it."""
        if not isinstance(known := _in_checkpoint.get(), str):
            return known
        if (given := self._options().cluster) is not None or needs_all:
            return given
        call = f"{verb} {locations.label(place)}"
        return None if resolve.has_path(place) and attendance.is_made_by_all(call) else False

    def _storage_options(self, place: Any) -> locations.StorageOptions:
        return self._options().storage_options if _is_url(place) else None

    def _address(self, place: Any) -> stores.Address:
        return stores.address(place, self._storage_options(place))


def _also_for_keras(custom_objects: Mapping[str, Any]) -> dict[str, Any]:
    """`custom_objects`, in which a name also replaces Keras's own class of that name."""
    given = dict(custom_objects)
    return given | {f"keras.{area}.{name}": given[name] for name in given for area in _AREAS}


def _as_keras_raises(error: KerchiveError) -> KerchiveError:
    """The error, as a kind that a handler for Keras's own also catches."""
    if isinstance(error, NotFoundError):
        return MissingModelError(str(error))
    if isinstance(error, CorruptError):
        return DamagedModelError(str(error), error.damaged)
    if type(error) is FormatError:
        return NoModelError(str(error))
    if isinstance(error, TrustError):
        advice = "Give trusted= and run_code= to patch_keras. safe_mode=False allows everything."
        return UnsafeModelError(f"{error}\n{advice}", error.trusted, error.run_code)
    return error
