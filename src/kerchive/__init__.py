"""Save any Keras model, with everything needed to go on training it, to one HDF5 file."""

# A save at exit needs it, and by then it refuses to be imported.
import concurrent.futures.thread  # noqa: F401
import importlib
from typing import TYPE_CHECKING

from kerchive.errors import (
    ChangedError,
    CheckpointWarning,
    ClusterError,
    CorruptError,
    ExistsError,
    FormatError,
    FormatWarning,
    KerchiveError,
    LimitError,
    MismatchError,
    NotFoundError,
    RebuildError,
    StoreError,
    TakenOverError,
    TrustError,
    UnsavableError,
    UsageError,
    VersionError,
)
from kerchive.version import __version__

if TYPE_CHECKING:
    from kerchive.api.comparing import diff
    from kerchive.api.loading import load, restore
    from kerchive.api.opening import Archive, open, verify
    from kerchive.api.reports import DiffReport, RestoreReport, Saved, SaveReport, VerifyReport
    from kerchive.api.saving import save, save_async
    from kerchive.cluster import Cluster
    from kerchive.stores.connecting import register_store
    from kerchive.stores.drivers.command import CommandStore
    from kerchive.stores.drivers.hadoop import hadoop_store
    from kerchive.training.batches import Batches
    from kerchive.training.checkpoint import Checkpoint
    from kerchive.training.keep import Keep
    from kerchive.training.resumed import Resumed
    from kerchive.training.run import Run

__all__ = [
    "Archive",
    "Batches",
    "ChangedError",
    "Checkpoint",
    "CheckpointWarning",
    "Cluster",
    "ClusterError",
    "CommandStore",
    "CorruptError",
    "DiffReport",
    "ExistsError",
    "FormatError",
    "FormatWarning",
    "Keep",
    "KerchiveError",
    "LimitError",
    "MismatchError",
    "NotFoundError",
    "RebuildError",
    "RestoreReport",
    "Resumed",
    "Run",
    "SaveReport",
    "Saved",
    "StoreError",
    "TakenOverError",
    "TrustError",
    "UnsavableError",
    "UsageError",
    "VerifyReport",
    "VersionError",
    "__version__",
    "diff",
    "hadoop_store",
    "load",
    "open",
    "register_store",
    "restore",
    "save",
    "save_async",
    "verify",
]

# Imported on first use, so that a command starts quickly.
_HOMES = {
    "api.comparing": ("diff",),
    "api.loading": ("load", "restore"),
    "api.opening": ("Archive", "open", "verify"),
    "api.reports": ("DiffReport", "RestoreReport", "Saved", "SaveReport", "VerifyReport"),
    "api.saving": ("save", "save_async"),
    "cluster": ("Cluster",),
    "stores.drivers.command": ("CommandStore",),
    "stores.drivers.hadoop": ("hadoop_store",),
    "stores.connecting": ("register_store",),
    "training.batches": ("Batches",),
    "training.checkpoint": ("Checkpoint",),
    "training.keep": ("Keep",),
    "training.resumed": ("Resumed",),
    "training.run": ("Run",),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "spark":
            return importlib.import_module("kerchive.spark")
        for module, names in _HOMES.items():
            if name in names:
                found = globals()[name] = getattr(
                    importlib.import_module(f"kerchive.{module}"), name
                )
                return found
        raise AttributeError(f"module 'kerchive' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
