"""What `model.save`, `save_weights` and `ModelCheckpoint` do under `patch_keras`."""

import contextlib
import functools
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kerchive import frameworks, locations, registry
from kerchive.architecture import keras_view
from kerchive.distributed import ClusterChoice, worker_group
from kerchive.errors import FormatWarning, NotFoundError, UnsavableError
from kerchive.formats.base import NATIVE
from kerchive.frameworks import exporting, gfile, kv_store, patching
from kerchive.integrations import keras_errors, local_copies
from kerchive.integrations.keras_calls import HDF5_EXTENSIONS, KerasCalls, Stock, filename_of
from kerchive.legacy.readers.formats import GRAPH_FILE
from kerchive.locations import is_url, name_of
from kerchive.saving.save import save
from kerchive.saving.target import SaveTarget, destination_of
from kerchive.stores import resolve
from kerchive.training.manager import as_number

# The formats for whose names Keras has a single file of its own.
_FILES_OF_KERAS = (NATIVE, "keras", "weights")
_ONLY_WITH_KERCHIVE = "A program without kerchive cannot load the {} from this file. {}"


class KerasSaves(KerasCalls):
    """The patched saving functions of one Keras."""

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
        elif format == NATIVE:
            self._package.build_metrics(model)
        return self._save(
            model, filepath, format, write, overwrite=overwrite, include_optimizer=has_optimizer
        )

    def _model_format(self, target: Any, given: Mapping[str, Any]) -> str | None:
        """The format that `model.save` writes. None for what only Keras writes, or refuses."""
        name, is_keras2 = name_of(target), self._package.is_keras2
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
        is_unnamed = (
            format == NATIVE and resolve.has_path(target) and not name.endswith(HDF5_EXTENSIONS)
        )
        if asked in ("tf", "tensorflow") or (is_unnamed and not asked):
            return "saved_model" if self._may_replace_folder(target) else None
        named = {"h5": NATIVE, "hdf5": NATIVE, "keras": "keras", "keras_v3": "keras"}
        return named.get(asked) if asked else format

    def _may_replace_folder(self, target: Any) -> bool:
        """Whether a folder holds a SavedModel at most. Keras also writes one among other files."""
        if is_url(target):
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
        name, asked = name_of(target), given.get("save_format")
        format = registry.for_target(name).name
        if given.get("max_shard_size") is not None or asked not in (None, "h5", "hdf5", "keras"):
            return None
        if format in ("weights", "safetensors"):
            return format
        if format == NATIVE and (asked or name.endswith(HDF5_EXTENSIONS)):
            return None if given.get("objects_to_skip") else NATIVE
        return None

    def _save(
        self, model: Any, target: Any, format: str, write: Stock, *, overwrite: bool, **more: Any
    ) -> None:
        is_tensorflows = self._is_tensorflows(target)
        cluster = self._cluster(target, needs_all=self._needs_all(model))
        is_for_keras = self._package.is_in_graph_mode() or self._differ(cluster, target)
        if format == "saved_model" and (is_for_keras or is_tensorflows):
            self._leave_to_keras(write, target, overwrite=overwrite)
            return
        is_for_keras &= format in _FILES_OF_KERAS
        if is_for_keras or is_tensorflows:
            cluster = False
        if not overwrite and resolve.has_path(target):
            workers = worker_group(cluster, self._options().timeout)
            with workers.together(f"ask about {locations.label(target)}"):
                if not workers.from_chief(lambda: self._may_write(target, format), bool):
                    return
        with contextlib.ExitStack() as staging:
            if is_tensorflows:
                target = staging.enter_context(gfile.staged(resolve.text_of(target)))
            if is_for_keras:
                self._write_with_keras(write, target)
            else:
                self._write(model, target, format, write, cluster, more)

    def _write(
        self,
        model: Any,
        target: Any,
        format: str,
        write: Stock,
        cluster: ClusterChoice,
        more: Mapping[str, Any],
    ) -> None:
        """Save through kerchive if that can be done, and otherwise have Keras write its file."""
        is_of_stock = format in ("keras", "weights", "saved_model")
        try:
            with (
                exporting.written_by(write) if is_of_stock else contextlib.nullcontext(),
                keras_view.for_readers_with_custom_objects(),
            ):
                report = save(
                    model,
                    target,
                    format=format,
                    storage_options=self._storage_options(target),
                    cluster=cluster,
                    timeout=self._options().timeout,
                    **more,
                )
        except UnsavableError as error:
            if is_of_stock and error.__cause__ is not None:
                # That is what Keras raised.
                raise keras_errors.also_like(error, error.__cause__) from error.__cause__
            if format not in _FILES_OF_KERAS:
                raise
            with keras_errors.in_place_of(error, locations.label(target)):
                self._write_with_keras(write, target)
            return
        wanted = "model" if more.get("architecture", True) else "weights"
        if format == NATIVE and report.stock_view != wanted:
            why = " ".join(note for note in report.notes if note.startswith(keras_view.NOTE))
            warnings.warn(_ONLY_WITH_KERCHIVE.format(wanted, why), FormatWarning, stacklevel=1)

    def _write_with_keras(self, write: Stock, target: Any) -> None:
        """Have Keras write one file by itself, and publish that."""
        if not resolve.has_path(target):
            self._leave_to_keras(write, target)
            return
        where = destination_of(target, self._storage_options(target))
        with local_copies.temporary(filename_of(target)) as path:
            self._leave_to_keras(write, path)
            SaveTarget(locations.label(target), lambda: where).send(Path(path))

    def _differ(self, cluster: ClusterChoice, target: Any) -> bool:
        """Whether workers that all save give other names, as TensorFlow's guides have them do."""
        if cluster is not None or self._options().cluster is not None:
            return False
        workers, label = worker_group(cluster, self._options().timeout), locations.label(target)
        return bool(workers.poll("save a model", label, lambda sent: len(set(sent)) > 1))

    def _may_write(self, target: Any, format: str) -> bool:
        if self._is_tensorflows(target):
            is_taken = gfile.exists(resolve.text_of(target))
            return not is_taken or self._package.may_overwrite(name_of(target))
        address = self._address(target)
        try:
            (address.child(GRAPH_FILE) if format == "saved_model" else address).open().close()
        except NotFoundError:
            return True
        return self._package.may_overwrite(address.name)

    def save_checkpoint(
        self, stock: Stock, callback: Any, epoch: int, batch: Any, logs: Any
    ) -> None:
        """`ModelCheckpoint._save_model`. Workers that save together go by the chief's logs."""
        target = callback.filepath
        choose = self._weights_format if callback.save_weights_only else self._model_format
        if choose(target, {}) is None or self._is_tensorflows(target):
            self._require_reachable_by_keras(target)
            stock(callback, epoch, batch, logs)
            return
        cluster = self._cluster(target, needs_all=self._needs_all(callback.model))
        workers = worker_group(cluster, self._options().timeout)
        if workers.size > 1:
            numbers = {name: as_number(value) for name, value in (logs or {}).items()}
            chiefs = workers.poll("run ModelCheckpoint", numbers, lambda sent: sent[0])
            logs = (logs or {}) | {name: n for name, n in chiefs.items() if n is not None}
        with patching.without_folders():
            stock(callback, epoch, batch, logs)

    def _needs_all(self, model: Any) -> bool:
        """Whether a weight's value takes every worker to read, so that none saves alone."""
        if kv_store.detect() is None or self._package.is_in_graph_mode():
            return False
        variables = frameworks.of(model).variables
        return any(
            variables.is_sharded(weight) or variables.replicas(weight) is not None
            for weight in getattr(model, "weights", ())
        )
