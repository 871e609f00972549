"""What `load_model` and `load_weights` do under `patch_keras`.

A refusal of kerchive's is final. Keras reads a file only under the checks of `stock_checks.py`.
"""

import contextlib
import errno
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import h5py

from kerchive import background, detect, frameworks, locations, registry
from kerchive.architecture.building import model as loader
from kerchive.architecture.trust import Consent
from kerchive.distributed import Apart, WorkerGroup, calls, worker_group
from kerchive.errors import (
    ChangedError,
    ForeignError,
    FormatError,
    KerchiveError,
    NotFoundError,
    StoreError,
    TrustError,
    UsageError,
)
from kerchive.formats.base import NATIVE, ModelFile, RawFile
from kerchive.frameworks import gfile, patching
from kerchive.integrations import keras_errors, keras_json, local_copies, stock_checks, weights
from kerchive.integrations.keras_calls import HDF5_EXTENSIONS, KerasCalls, Stock, filename_of
from kerchive.integrations.keras_errors import MissingModelError, as_keras_raises
from kerchive.integrations.rollback import all_or_nothing
from kerchive.legacy import importing, saved_model
from kerchive.legacy.readers.file import KerasFile
from kerchive.legacy.readers.formats import GRAPH_FILE
from kerchive.loading import checks, sources
from kerchive.loading.load import load
from kerchive.locations import is_url, name_of
from kerchive.runs.directory import discover
from kerchive.snapshot.records import Instance
from kerchive.stores import resolve

_AREAS = ("layers", "activations", "losses", "metrics", "optimizers", "regularizers", "constraints")
_EDITED = (
    "The model_config of {}, or another part that Keras reads, has been edited. "
    "kerchive.load gives the model as it was saved."
)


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
        consent = self._consent(custom_objects, safe_mode)
        read = functools.partial(
            stock,
            custom_objects=custom_objects,
            compile=compile,
            safe_mode=not consent.run_code,
            **kw,
        )
        if name_of(filepath).startswith("hf://") and not self._package.is_keras2:
            filepath = self._package.download_from_hub(name_of(filepath))
        try:
            if self._package.is_keras2 and self._is_tensorflows(filepath):
                url = resolve.text_of(filepath)
                if gfile.exists(f"{url.rstrip('/')}/{GRAPH_FILE}"):
                    return self._load_saved_model(read, url, name_of(filepath), consent)
            with self._within_reach(filepath) as source:
                model = self._despite_writers(
                    source, lambda: self._load_model(read, source, consent, compile=bool(compile))
                )
        except KerchiveError as error:
            raise as_keras_raises(error) from error.__cause__
        self._package.build_metrics(model)
        return model

    @contextlib.contextmanager
    def _within_reach(self, source: Any) -> Iterator[Any]:
        """The source, or a local copy of one that only Keras would read where it is."""
        with contextlib.ExitStack() as copies:
            if self._is_tensorflows(source):
                source = copies.enter_context(gfile.local_copy(resolve.text_of(source)))
            elif isinstance(source, h5py.File) and (
                self._package.is_in_graph_mode() or _is_foreign(source)
            ):
                source = copies.enter_context(local_copies.of_open_file(source))
            yield source

    def _despite_writers(self, source: Any, action: Stock) -> Any:
        """Load again if the file is replaced, as each other worker's save may do once."""
        cluster = self._cluster(source)
        for _ in range(cluster.seat[1] - 1 if isinstance(cluster, Apart) else 0):
            with contextlib.suppress(ChangedError):
                return action()
        return action()

    def _load_model(self, read: Stock, source: Any, consent: Consent, *, compile: bool) -> Any:
        options, cluster = self._options(), self._cluster(source)
        kind = self._kind(worker_group(cluster, options.timeout), source)
        if kind == "saved_model" and self._package.is_keras2:
            address = self._address(source)
            copy = saved_model.local_copy(address)
            with copy if is_url(source) else self._local_path(source) as path:
                return self._load_saved_model(read, path, address.name, consent)
        if kind in ("ours", "edited", "other") and self._package.is_in_graph_mode():
            with self._local_path(source) as path:
                return self._read_checked(read, path, locations.label(source), consent)
        if kind == "edited":
            edit = FormatError(_EDITED.format(locations.label(source)))
            return self._load_stock_view(read, source, consent, edit, compile=compile)
        given = dict(consent.custom_objects)
        if kind == "ours":
            given |= _in_place_of_keras(self._package.ambient_objects() | given)
        try:
            model = load(
                source,
                custom_objects=given,
                trusted=consent.trusted,
                run_code=consent.run_code,
                compile=compile,
                into=self._framework().name,
                storage_options=self._storage_options(source),
                cluster=cluster,
                timeout=options.timeout,
            )
        except KerchiveError as error:
            is_final = keras_errors.is_refusal(error) or isinstance(error, StoreError)
            has_view = kind == "ours" and resolve.has_path(source)
            if has_view and (not is_final or isinstance(error, TrustError)):
                return self._load_stock_view(read, source, consent, error, compile=compile)
            if keras_errors.is_refusal(error):
                raise
            if kind != "other" and (kind != "folder" or is_url(source)):
                raise
            with self._local_path(source) as path:
                return self._build_with_keras(read, path, locations.label(source), consent, error)
        if kind == "ours":
            loader.draw_new_seeds(frameworks.of(model), model)
        return model

    def _load_stock_view(
        self, read: Stock, source: Any, consent: Consent, failure: KerchiveError, *, compile: bool
    ) -> Any:
        """Load a kerchive file as if Keras had written it, since its own architecture failed.

        The view needs consent for all that it names, as any file of Keras's does.
        """
        with contextlib.closing(sources.open_file(source, self._storage_options(source))) as file:
            is_refused = isinstance(failure, TrustError) and not _holds_made_parts(file)
            if is_refused or file.stock_view() != "model":
                raise failure
            with (
                local_copies.of_archive(file) as path,
                keras_errors.in_place_of(failure, f"The model from {file.name}"),
            ):
                try:
                    with stock_checks.as_keras_file(path, file.name) as view:
                        assert view is not None
                        with checks.explaining_failures(view):
                            into = self._framework().name
                            return importing.load_foreign(view, into, consent, compile=compile)
                except KerchiveError as error:
                    if keras_errors.is_refusal(error):
                        raise
                return self._build_with_keras(read, path, file.name, consent, failure)

    def _build_with_keras(
        self, read: Stock, path: str, name: str, consent: Consent, failure: KerchiveError
    ) -> Any:
        """Have Keras build what kerchive could not. If Keras cannot either, raise `failure`."""
        try:
            model = self._read_checked(read, path, name, consent)
        except Exception as error:
            if isinstance(error, KerchiveError) and keras_errors.is_refusal(error):
                raise
            raise keras_errors.also_like(failure, error) from failure.__cause__
        if not stock_checks.holds_all_weights(self._framework(), model, path):
            raise failure
        return model

    def _read_checked(self, read: Stock, path: str, name: str, consent: Consent) -> Any:
        with stock_checks.checking_configs(self._framework(), name, consent):
            return _check_and_read(read, path)

    def _load_saved_model(self, read: Stock, folder: str, name: str, consent: Consent) -> Any:
        if not consent.run_code:
            stock_checks.check_graph(folder, name)
        with stock_checks.checking_configs(self._framework(), name, consent), patching.unpatched():
            return read(folder)

    def load_weights(
        self, stock: Stock, model: Any, filepath: Any, skip_mismatch: bool = False, **kw: Any
    ) -> Any:
        read = functools.partial(stock, model, skip_mismatch=skip_mismatch, **kw)
        try:
            if self._is_tensorflows(filepath) and not _is_one_file(filepath):
                return self._fill_with_keras(model, read, filepath, "folder")
            with self._within_reach(filepath) as source:
                return self._despite_writers(
                    source, lambda: self._load_weights(read, model, source, skip_mismatch, kw)
                )
        except (FormatError, NotFoundError) as error:
            raise as_keras_raises(error) from error.__cause__

    def _load_weights(
        self, read: Stock, model: Any, source: Any, skip_mismatch: bool, kw: Mapping[str, Any]
    ) -> Any:
        workers = worker_group(self._cluster(source), self._options().timeout)
        kind = self._kind(workers, source)
        is_named_as_file = _is_one_file(source) or name_of(source).endswith(".json")
        if kind == "missing" and is_url(source) and is_named_as_file:
            raise MissingModelError(f"There is no file at {locations.label(source)}.")
        if kind == "edited" or (kind == "ours" and self._package.is_in_graph_mode()):
            kind = "other"
        is_pair = kind == "other" and id(model) in keras_json.converted and not any(kw.values())
        if kind != "ours" and not (is_pair and self._is_from_earlier_keras(source)):
            return self._fill_with_keras(model, read, source, kind)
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
        with calls.on_all_workers(workers, f"load weights from {locations.label(source)}"):
            found = sources.find(workers, source, self._storage_options(source))
            return sources.use(workers, found, fill)

    def _is_from_earlier_keras(self, source: Any) -> bool:
        with contextlib.closing(sources.open_file(source, self._storage_options(source))) as file:
            return isinstance(file, KerasFile) and self._is_earlier(file)

    def _fill_with_keras(self, model: Any, read: Stock, source: Any, kind: str) -> Any:
        # In graph mode, a value is in a session, where the rollback cannot keep it.
        is_graph = self._package.is_in_graph_mode()
        with contextlib.nullcontext() if is_graph else all_or_nothing(model):
            return self._read_weights(read, source, kind)

    def _read_weights(self, read: Stock, source: Any, kind: str) -> Any:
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
        """What the chief finds: "ours", "edited", "saved_model", "folder", "other" or "missing"."""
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
                if (found := next(filter(None, ours), None)) is None:
                    return "other"
                with contextlib.closing(found):
                    return "edited" if stock_checks.is_repaired(found) else "ours"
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
        return local_copies.of_address(self._address(source), filename_of(source))


def _is_one_file(source: Any) -> bool:
    return name_of(source).endswith((*HDF5_EXTENSIONS, ".keras", ".safetensors"))


def _holds_made_parts(file: ModelFile) -> bool:
    """Whether a file has a layer as its attributes, where Keras would only call its constructor.

    What that constructor makes is the caller's own code, and needs no consent.
    """
    instances = (record for record in file.manifest.records() if isinstance(record, Instance))
    return any(record.way == "attributes" and record.cls != record.base for record in instances)


def _is_foreign(file: h5py.File) -> bool:
    """Whether an open file holds no archive of kerchive's."""
    try:
        detect.detect(file, None)
    except ForeignError:
        return True
    return False


def _check_and_read(read: Stock, path: str) -> Any:
    """What Keras's own `read` gives for a local file that passes the checks."""
    stock_checks.check_file(path)
    with patching.unpatched():
        return read(path)


def _in_place_of_keras(given: Mapping[str, Any]) -> dict[str, Any]:
    """Custom objects under the full names by which they replace Keras's own."""
    return {f"keras.{area}.{name}": given[name] for name in given for area in _AREAS}
