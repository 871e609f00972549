"""`save`, `load`, `restore` and their kin: where live objects meet stored bytes."""

from kerchive.api.loading import load, restore
from kerchive.api.opening import Archive, open, verify
from kerchive.api.publishing import __version__
from kerchive.api.reports import RestoreReport, Saved, SaveReport, VerifyReport
from kerchive.api.saving import save, save_async

__all__ = [
    "Archive",
    "RestoreReport",
    "SaveReport",
    "Saved",
    "VerifyReport",
    "__version__",
    "load",
    "open",
    "restore",
    "save",
    "save_async",
    "verify",
]
