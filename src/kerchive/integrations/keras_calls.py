"""What Keras's saving and loading functions share under `patch_keras`.

`keras_saves.py`, `keras_loads.py` and `keras_json.py` have the functions themselves, as methods
that get Keras's own function first, and then the caller's arguments.
"""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from kerchive import frameworks, locations, stores
from kerchive.architecture.trust import Consent
from kerchive.distributed import Cluster, ClusterChoice, apart
from kerchive.errors import UsageError
from kerchive.frameworks import Framework, gfile, patching
from kerchive.legacy.readers.file import KerasFile
from kerchive.locations import is_url, name_of
from kerchive.stores import registry, resolve

Stock = Callable[..., Any]

HDF5_EXTENSIONS = (".h5", ".hdf5")
# The URLs that Keras reaches by itself, through TensorFlow or Hugging Face's client.
_STOCK_URL = re.compile(r"(gs|s3|hdfs|hf|ram)://")


@dataclass(frozen=True)
class PatchOptions:
    """The arguments of `patch_keras`, which explains each."""

    trusted: tuple[str, ...]
    run_code: bool
    storage_options: Mapping[str, Any] | None
    cluster: Cluster | bool | None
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
        if is_url(place) and not (_STOCK_URL.match(name) or self._is_tensorflows(place)):
            raise UsageError(
                f"With this name and these arguments, only Keras handles {name}, and it cannot "
                "reach that store. Use one file, such as model.h5 or model.weights.h5."
            )
        if resolve.has_path(place) and not is_url(place):
            self._address(place)

    def _is_tensorflows(self, place: Any) -> bool:
        """Whether it is a URL that kerchive has no driver for, and TensorFlow has."""
        # TensorFlow would ignore the options, which may name another server.
        if not is_url(place) or self._options().storage_options:
            return False
        return not registry.has_driver(url := resolve.text_of(place)) and gfile.serves(url)

    def _framework(self) -> Framework:
        return frameworks.named("keras2" if self._package.is_keras2 else "keras3")

    def _is_earlier(self, file: KerasFile) -> bool:
        """Whether an earlier generation of Keras wrote a file."""
        return file.stored.version < ((2,) if self._package.is_keras2 else (3,))

    def _consent(self, custom_objects: Mapping[str, Any] | None, safe_mode: bool | None) -> Consent:
        options = self._options()
        run_code = options.run_code or not self._package.is_safe(safe_mode)
        return Consent(dict(custom_objects or {}), options.trusted, run_code)

    def _cluster(self, place: Any, *, needs_all: bool = False) -> ClusterChoice:
        """The `cluster=` of a call. `needs_all`: stock Keras too would need every worker."""
        options = self._options()
        if options.cluster is not None:
            return None if options.cluster is True else options.cluster
        if needs_all:
            return None
        if not resolve.has_path(place):
            return False
        name = resolve.canonical_names(place, self._storage_options(place))[0]
        return apart(name, options.timeout)

    def _storage_options(self, place: Any) -> locations.StorageOptions:
        return self._options().storage_options if is_url(place) else None

    def _address(self, place: Any) -> stores.Address:
        return stores.address(place, self._storage_options(place))


def filename_of(place: Any) -> str:
    """The last part of a path or a URL, by which Keras tells the format."""
    return os.path.basename(locations.label(place).partition("?")[0])
