"""`save`, `load`, `restore` and their kin: where live objects meet stored bytes."""

from kerchive.api.loading import load, restore
from kerchive.api.opening import Archive, open, verify
from kerchive.api.reports import RestoreReport, SaveReport, VerifyReport
from kerchive.api.saving import __version__, save

__all__ = [
    "Archive",
    "RestoreReport",
    "SaveReport",
    "VerifyReport",
    "__version__",
    "load",
    "open",
    "restore",
    "save",
    "verify",
]
