"""What Keras's saving and loading functions share under `patch_keras`.

`keras_saves.py` and `keras_loads.py` have the functions themselves, as methods that get Keras's
own function first, and then the caller's arguments.
"""

import contextvars
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from kerchive import locations, stores
from kerchive.distributed import ClusterChoice
from kerchive.errors import UsageError
from kerchive.frameworks import patching
from kerchive.integrations import attendance
from kerchive.locations import is_url, name_of
from kerchive.stores import resolve

Stock = Callable[..., Any]

HDF5_EXTENSIONS = (".h5", ".hdf5")
# The URLs that Keras reaches by itself, through TensorFlow or Hugging Face's client.
_STOCK_URL = re.compile(r"(gs|s3|hdfs|hf|ram)://")
# What ModelCheckpoint has found out about the workers, for the save that it then makes.
in_checkpoint = contextvars.ContextVar[ClusterChoice | str]("cluster", default="unknown")


@dataclass(frozen=True)
class PatchOptions:
    """The arguments of `patch_keras`, which explains each."""

    trusted: tuple[str, ...]
    run_code: bool
    storage_options: Mapping[str, Any] | None
    cluster: ClusterChoice
    timeout: float


class KerasCalls:
    """The patched functions of one Keras."""

    def __init__(self, package: patching.KerasPackage, options: Callable[[], PatchOptions]) -> None:
        self._package, self._options = package, options

    def _leave_to_keras(self, call: Stock, place: Any, **kw: Any) -> Any:
        self._require_reachable_by_keras(place)
        with patching.unpatched():
            return call(place, **kw)

    def _require_reachable_by_keras(self, place: Any) -> None:
        """Refuse a URL that Keras would take for a local folder."""
        name = name_of(place)
        if is_url(place) and not _STOCK_URL.match(name):
            raise UsageError(
                f"With this name and these arguments, only Keras handles {name}, and it cannot "
                "reach that store. Use one file, such as model.h5 or model.weights.h5."
            )
        if resolve.has_path(place) and not is_url(place):
            self._address(place)

    def _cluster(self, verb: str, place: Any, *, needs_all: bool = False) -> ClusterChoice:
        """The `cluster=` of a call: False if some workers do not make it."""
        if not isinstance(known := in_checkpoint.get(), str):
            return known
        if (given := self._options().cluster) is not None or needs_all:
            return given
        call = f"{verb} {locations.label(place)}"
        return None if resolve.has_path(place) and attendance.is_made_by_all(call) else False

    def _storage_options(self, place: Any) -> locations.StorageOptions:
        return self._options().storage_options if is_url(place) else None

    def _address(self, place: Any) -> stores.Address:
        return stores.address(place, self._storage_options(place))
