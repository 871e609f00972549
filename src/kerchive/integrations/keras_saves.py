"""What `model.save`, `save_weights` and `ModelCheckpoint` do under `patch_keras`."""

import contextlib
import functools
import os
from collections.abc import Mapping
from typing import Any

from kerchive import frameworks, locations, registry
from kerchive.distributed import worker_group
from kerchive.errors import NotFoundError, UsageError
from kerchive.formats.base import NATIVE
from kerchive.frameworks import exporting, patching
from kerchive.integrations.keras_calls import HDF5_EXTENSIONS, KerasCalls, Stock, in_checkpoint
from kerchive.legacy.saved_model import GRAPH_FILE
from kerchive.locations import is_url, name_of
from kerchive.saving.save import save
from kerchive.stores import resolve
from kerchive.training.manager import as_number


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

    def begin_checkpoints(self, stock: Stock, callback: Any, logs: Any = None) -> None:
        """Keras 2's `ModelCheckpoint.on_train_begin`. It refuses what would fail later."""
        name = name_of(target := callback.filepath)
        is_one_remote_name = is_url(target) and "{" not in name and not callback.save_weights_only
        if is_one_remote_name and self._model_format(target, {}) == "saved_model":
            raise UsageError(
                f"ModelCheckpoint would replace the SavedModel at {name}, which a remote store "
                'cannot do safely. End the name in ".h5", or put "{epoch}" into it.'
            )
        stock(callback, logs)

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
        token = in_checkpoint.set(cluster)
        try:
            with patching.without_folders():
                stock(callback, epoch, batch, logs)
        finally:
            in_checkpoint.reset(token)

    def _needs_all(self, model: Any, format: str) -> bool:
        """Whether no worker could save the model alone."""
        fw = frameworks.of(model)
        if fw.backend == "tensorflow":
            return format == NATIVE
        return any(map(fw.variables.is_sharded, getattr(model, "weights", ())))
