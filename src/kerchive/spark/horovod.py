"""Horovod's `Store` and `SparkBackend`, for scripts that were written for it."""

import copy
import os
import re
import warnings
from collections.abc import Mapping
from typing import Any

from kerchive import stores
from kerchive.display import printable
from kerchive.errors import ExistsError, UsageError
from kerchive.stores import resolve

# For tuning parts that do not exist here.
WITHOUT_EFFECT = (
    *("categorical_cols", "compress_sparse_cols", "continuous_cols", "gradient_compression"),
    *("inmemory_cache_all", "label_shapes", "mp_start_method", "partitions_per_process"),
    *("reader_pool_type", "shuffle_buffer_size", "train_reader_num_workers"),
    "val_reader_num_workers",
)
_REPLACED = {"checkpoint_callback": "monitor= and mode=", "data_module": "transformation_fn="}
# Horovod keeps a model under one of these names, as a file or as a SavedModel's folder.
_CHECKPOINT_NAMES = ("checkpoint", "checkpoint.h5", "checkpoint.tf")


class Store(str):
    """A store's URL, with the options and the folders that Horovod's `Store` has besides.

    Examples:
        >>> kerchive.spark.Store.create("hdfs://namenode/models").get_runs_path()
        'hdfs://namenode/models/runs'
    """

    storage_options: Mapping[str, Any] | None = None
    train_path: str | None = None
    val_path: str | None = None
    runs_path: str | None = None

    @staticmethod
    def create(
        prefix_path: str,
        *,
        train_path: str | None = None,
        val_path: str | None = None,
        test_path: str | None = None,
        runs_path: str | None = None,
        storage_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> "Store":
        """The store at a path or a URL. Other `options`, such as `host`, go to its driver."""
        if not resolve.has_path(prefix_path):
            raise UsageError("store= takes a path or a URL that the driver and the workers share.")
        store = Store(resolve.text_of(prefix_path))
        store.train_path, store.val_path, store.runs_path = train_path, val_path, runs_path
        if "save_runs" in options:
            del options["save_runs"]
            warnings.warn("Horovod's save_runs= has no effect here.", stacklevel=2)
        options |= options.pop("extra_conf", None) or {}
        given = {name: value for name, value in options.items() if value is not None}
        store.storage_options = given | dict(storage_options or {}) or None
        return store

    @classmethod
    def of(cls, given: Any) -> "Store":
        """A new `Store` like what `store=` was given: a path, a URL, or a store of Horovod's."""
        if isinstance(given, Store):
            return copy.copy(given)

        def folder(getter: str) -> Any:
            return getattr(given, getter)() if hasattr(given, getter) else None

        return cls.create(
            getattr(given, "prefix_path", given),
            train_path=folder("get_train_data_path"),
            val_path=folder("get_val_data_path"),
            runs_path=folder("get_runs_path"),
            storage_options=getattr(given, "storage_options", None),
        )

    @property
    def prefix_path(self) -> str:
        return str(self)

    def get_train_data_path(self) -> str:
        return self._folder(self.train_path, "intermediate_train_data")

    def get_val_data_path(self) -> str:
        return self._folder(self.val_path, "intermediate_val_data")

    def get_runs_path(self) -> str:
        return self._folder(self.runs_path, "runs")

    def _folder(self, given: str | None, name: str) -> str:
        """A folder's URL or absolute path, which means the same in any working folder."""
        text = resolve.text_of(given) if given else f"{self.rstrip('/')}/{name}"
        is_url = re.match(r"[A-Za-z][\w+.-]+:/", text)
        return text.rstrip("/") if is_url else os.path.abspath(os.path.expanduser(text))


class SparkBackend:
    """Horovod's `SparkBackend`. Only the number of workers and their environment are used.

    Variables in `env` reach the workers only if they differ from the driver's own.

    Examples:
        >>> kerchive.spark.SparkBackend(num_proc=4).num_processes()
        4
    """

    def __init__(
        self, num_proc: int | None = None, env: Mapping[str, str] | None = None, **_: Any
    ) -> None:
        self._num_proc, self._env = num_proc, env

    def num_processes(self) -> int | None:
        return self._num_proc


def translated(values: dict[str, Any]) -> dict[str, Any]:
    """An estimator's parameters, with those that only Horovod has turned into ours or left out."""
    for name in _REPLACED.keys() & values.keys():
        if values.pop(name) is not None:
            raise UsageError(f"Horovod's {name}= has no meaning here. Use {_REPLACED[name]}.")
    for name in filter(values.__contains__, WITHOUT_EFFECT):
        del values[name]
        warnings.warn(f"Horovod's {name}= has no effect here.", stacklevel=4)
    if (backend := values.pop("backend", None)) is None:
        return values
    if not hasattr(backend, "num_processes"):
        raise UsageError("backend= takes a SparkBackend. Or use num_proc= and backend_env=.")
    if values.get("num_proc") not in (None, backend.num_processes()):
        raise UsageError("backend= and num_proc= give different numbers of workers. Give one.")
    # Scripts pass a copy of the driver's environment, which must not reach other machines.
    given = (getattr(backend, "_env", None) or {}).items()
    environment = {name: value for name, value in given if os.environ.get(name) != value}
    environment |= values.get("backend_env") or {}
    values["num_proc"] = backend.num_processes()
    return values | {"backend_env": environment} if environment else values


def refuse_its_run(folder: stores.Address, filename: str) -> None:
    """Raise if a run's folder has a trained model that no fit of ours put there."""
    names = folder.names()
    found = [name for name in (filename, *_CHECKPOINT_NAMES) if name in names]
    found = found or [name for name in _CHECKPOINT_NAMES if folder.child(name).names()]
    if (
        found
        and not folder.child("checkpoints").names()
        and "history.csv" not in folder.child("logs").names()
    ):
        model = printable(folder.child(found[0]).name, 400)
        raise ExistsError(
            f"This run_id has a model from Horovod or another program: {model}. To train it "
            "further, give model=kerchive.load(...) of that file, and a new run_id."
        )
