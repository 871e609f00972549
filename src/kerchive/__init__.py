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
    from kerchive.distributed import Cluster
    from kerchive.integrations.patch import patch_keras
    from kerchive.loading.load import load
    from kerchive.loading.restore import restore
    from kerchive.reports import DiffReport, RestoreReport, Saved, SaveReport, VerifyReport
    from kerchive.runs.keep import Keep
    from kerchive.saving.save import save, save_async
    from kerchive.stores.drivers.command import CommandStore
    from kerchive.stores.drivers.hadoop import hadoop_store
    from kerchive.stores.registry import register_store
    from kerchive.tools.diff import diff
    from kerchive.tools.open import Archive, open
    from kerchive.tools.verify import verify
    from kerchive.training.batches import Batches
    from kerchive.training.checkpoint import Checkpoint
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
    "patch_keras",
    "register_store",
    "restore",
    "save",
    "save_async",
    "verify",
]

# Imported on first use, so that a command starts quickly.
_HOMES = {
    "tools.diff": ("diff",),
    "loading.load": ("load",),
    "tools.open": ("Archive", "open"),
    "loading.restore": ("restore",),
    "training.run": ("Run",),
    "saving.save": ("save", "save_async"),
    "tools.verify": ("verify",),
    "distributed": ("Cluster",),
    "integrations.patch": ("patch_keras",),
    "reports": ("DiffReport", "RestoreReport", "Saved", "SaveReport", "VerifyReport"),
    "runs.keep": ("Keep",),
    "stores.drivers.command": ("CommandStore",),
    "stores.drivers.hadoop": ("hadoop_store",),
    "stores.registry": ("register_store",),
    "training.batches": ("Batches",),
    "training.checkpoint": ("Checkpoint",),
    "training.resumed": ("Resumed",),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in ("mlflow", "ray", "spark"):
            return importlib.import_module(f"kerchive.{name}")
        for module, names in _HOMES.items():
            if name in names:
                from kerchive import collector

                home = collector.pausing(importlib.import_module)(f"kerchive.{module}")
                found = globals()[name] = getattr(home, name)
                return found
        raise AttributeError(f"module 'kerchive' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
