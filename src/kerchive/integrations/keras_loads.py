"""What `load_model` and `load_weights` do under `patch_keras`.

A refusal of kerchive's is final. Keras reads a file only under the checks of `stock_checks.py`.
"""

import contextlib
import errno
import functools
import os
from collections.abc import Mapping
from typing import Any

from kerchive import background, frameworks, locations, registry
from kerchive.architecture.building import model as loader
from kerchive.architecture.trust import Consent
from kerchive.distributed import WorkerGroup, calls, worker_group
from kerchive.errors import (
    ClusterError,
    CorruptError,
    FormatError,
    KerchiveError,
    NotFoundError,
    StoreError,
    TrustError,
    UsageError,
)
from kerchive.formats.base import NATIVE, RawFile
from kerchive.frameworks import patching
from kerchive.integrations import stock_checks, weights
from kerchive.integrations.keras_calls import HDF5_EXTENSIONS, KerasCalls, Stock
from kerchive.integrations.rollback import all_or_nothing
from kerchive.legacy.saved_model import GRAPH_FILE, SavedModelFolder
from kerchive.loading import sources
from kerchive.loading.load import load
from kerchive.locations import is_url, name_of
from kerchive.runs.directory import discover
from kerchive.stores import resolve

_AREAS = ("layers", "activations", "losses", "metrics", "optimizers", "regularizers", "constraints")


class MissingModelError(NotFoundError, ValueError):
    """Keras raises a ValueError for a missing `.keras` file, and an OSError for others."""


class NoModelError(FormatError, OSError, ValueError):
    """Keras raises an OSError or a ValueError for a file that it cannot read."""


class DamagedModelError(CorruptError, NoModelError):
    """The same, for one that was a model's file."""


class UnsafeModelError(TrustError, ValueError):
    """Keras raises a ValueError for what `safe_mode` forbids."""


class KerasLoads(KerasCalls):
    """The patched loading functions of one Keras."""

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
        consent = Consent(dict(custom_objects or {}), options.trusted, run_code=not is_safe)
        if name_of(filepath).startswith("hf://") and not self._package.is_keras2:
            filepath = self._package.download_from_hub(name_of(filepath))
        try:
            return self._load_model(read, filepath, consent, compile=bool(compile))
        except KerchiveError as error:
            raise _as_keras_raises(error) from error.__cause__

    def _load_model(self, read: Stock, source: Any, consent: Consent, *, compile: bool) -> Any:
        options, given = self._options(), consent.custom_objects
        cluster = self._cluster("load", source)
        kind = self._kind(worker_group(cluster, options.timeout), source)
        if kind == "saved_model" and self._package.is_keras2:
            return self._load_saved_model(read, source, consent)
        try:
            model = load(
                source,
                custom_objects=_also_for_keras(given) if kind == "ours" else given,
                trusted=consent.trusted,
                run_code=consent.run_code,
                compile=compile,
                into="tf_keras" if self._package.is_keras2 else "keras3",
                storage_options=self._storage_options(source),
                cluster=cluster,
                timeout=options.timeout,
            )
        except KerchiveError as error:
            is_refusal = isinstance(error, TrustError | FormatError | ClusterError)
            is_readable = kind == "other" or (kind == "folder" and not is_url(source))
            if is_refusal or not is_readable:
                raise
            return self._build_with_keras(read, source, consent, error)
        if kind == "ours":
            loader.draw_new_seeds(frameworks.of(model), model)
        return model

    def _build_with_keras(
        self, read: Stock, source: Any, consent: Consent, failure: KerchiveError
    ) -> Any:
        """Have Keras build what kerchive could not. If Keras cannot either, raise `failure`."""
        fw = frameworks.named("keras2" if self._package.is_keras2 else "keras3")
        name = self._address(source).name
        with self._local_path(source) as path:
            stock_checks.check_file(path)
            try:
                with stock_checks.checking_configs(fw, name, consent), patching.unpatched():
                    model = read(path)
            except TrustError:
                raise
            except Exception:
                raise failure from failure.__cause__
            if not stock_checks.holds_all_weights(fw, model, path):
                raise failure
        return model

    def _load_saved_model(self, read: Stock, source: Any, consent: Consent) -> Any:
        address = self._address(source)
        folder = SavedModelFolder(address)
        with folder.local_copy() if is_url(source) else self._local_path(source) as path:
            if not consent.run_code:
                stock_checks.check_graph(path, address.name)
            fw = frameworks.named("keras2")
            with stock_checks.checking_configs(fw, address.name, consent), patching.unpatched():
                return read(path)

    def load_weights(
        self, stock: Stock, model: Any, filepath: Any, skip_mismatch: bool = False, **kw: Any
    ) -> Any:
        read = functools.partial(stock, model, skip_mismatch=skip_mismatch, **kw)
        workers = worker_group(self._cluster("load", filepath), self._options().timeout)
        kind = self._kind(workers, filepath)
        is_one_file = name_of(filepath).endswith((*HDF5_EXTENSIONS, ".keras", ".json"))
        if kind == "missing" and is_url(filepath) and is_one_file:
            raise MissingModelError(f"There is no file at {locations.label(filepath)}.")
        if kind != "ours":
            try:
                with all_or_nothing(model):
                    return self._fill_with_keras(read, filepath, kind)
            except FormatError as error:
                raise _as_keras_raises(error) from error.__cause__
        if unknown := {name for name in kw.keys() - {"by_name", "options"} if kw[name]}:
            raise UsageError(f"{min(unknown)}= does not apply to this file. Use kerchive.restore.")
        fill = functools.partial(
            weights.load_from,
            workers,
            model,
            stock=functools.partial(_check_and_read, read),
            by_name=bool(kw.get("by_name")),
            skip_mismatch=skip_mismatch,
        )
        with calls.on_all_workers(workers, f"load weights from {locations.label(filepath)}"):
            found = sources.find(workers, filepath, self._storage_options(filepath))
            return sources.use(workers, found, fill)

    def _fill_with_keras(self, read: Stock, source: Any, kind: str) -> Any:
        if kind != "other":
            # TensorFlow's and Orbax's checkpoints, which hold arrays alone.
            return self._leave_to_keras(read, source)
        if name_of(source).endswith(".json"):
            # Keras fetches the shards, which lie beside their index.
            stock_checks.check_readable(source, self._storage_options(source))
            return self._leave_to_keras(read, source)
        with self._local_path(source) as path:
            return _check_and_read(read, path)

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

    def _local_path(self, source: Any) -> contextlib.AbstractContextManager[str]:
        filename = os.path.basename(locations.label(source).partition("?")[0])
        return weights.local_path(self._address(source), filename)


def _check_and_read(read: Stock, path: str) -> Any:
    """What Keras's own `read` gives for a local file that passes the checks."""
    stock_checks.check_file(path)
    with patching.unpatched():
        return read(path)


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
