"""The checks around a file that the patch has stock Keras read."""

import collections
import contextlib
import zipfile
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np

from kerchive import detect, locations, stores
from kerchive.architecture.trust import Consent
from kerchive.display import printable
from kerchive.errors import CorruptError, FormatError, TrustError
from kerchive.formats.base import ModelFile, RawFile, reporting_damage
from kerchive.formats.native.file import VIEW
from kerchive.formats.native.layout import block_checksums
from kerchive.frameworks import Framework
from kerchive.frameworks.kinds import Role
from kerchive.legacy import stock_configs
from kerchive.legacy.binding import pairing
from kerchive.legacy.readers import hdf5
from kerchive.legacy.readers.file import KerasFile
from kerchive.legacy.readers.formats import KerasWeights
from kerchive.legacy.readers.stored import KerasContent
from kerchive.snapshot import paths
from kerchive.snapshot.tensors import AnyArray
from kerchive.state.walk import Walk


def check_readable(source: Any, storage_options: locations.StorageOptions = None) -> None:
    """Raise if kerchive's readers refuse a file, or its own checksums do not match."""
    if isinstance(file := detect.detect(source, storage_options), ModelFile):
        with contextlib.closing(file):
            if isinstance(file, KerasFile) and file.stored.check is not None:
                file.stored.check()
            elif file.is_native:
                verify_for_keras(file)


def is_repaired(file: ModelFile) -> bool:
    """Whether someone has edited the stock view. Before format 3, that may as well be damage."""
    return not file.manifest.upgraded_from and file.has_edited_view()


def verify_for_keras(file: ModelFile) -> None:
    """Verify a kerchive file that Keras is to read, and pass over a repair of its stock view."""
    try:
        file.verify()
    except CorruptError as error:
        if error.damaged != (VIEW,) or not is_repaired(file):
            raise


@contextlib.contextmanager
def as_keras_file(path: str, name: str) -> Iterator[KerasFile | None]:
    """What Keras would read from a local path, which of a kerchive file is the stock view."""
    file = detect.detect(path, None)
    if isinstance(file, ModelFile) and file.is_native:
        file.close()
        reader = stores.address(path, None).open()
        file = KerasWeights().open(RawFile(name, reader)) or file
    with contextlib.closing(file) if isinstance(file, ModelFile) else contextlib.nullcontext():
        yield file if isinstance(file, KerasFile) else None


def check_file(path: str) -> None:
    """Raise unless all that Keras could read from a local file is that file's own bytes.

    Keras tells a format by the name, and may look at other parts than kerchive does.
    """
    if path.endswith(".keras") and zipfile.is_zipfile(path):
        with open(path, "rb") as file:
            if file.read(2) != b"PK":
                raise FormatError(f"{printable(path)} has other content before its zip archive.")
        check_readable(path)
    elif h5py.is_hdf5(path):
        check_readable(path)
        reader = stores.address(path, None).open()
        with contextlib.closing(reader), reporting_damage(path):
            hdf5.check_whole(reader, printable(path, 400))


def check_graph(folder: str, name: str) -> None:
    """Raise if the graph of a local SavedModel does more than compute. `name` is for errors."""
    # Only now, as it imports TensorFlow.
    from kerchive.frameworks.keras2 import saved_graph

    if found := saved_graph.operations_beyond_computing(folder):
        raise TrustError(
            f"{name} needs your consent. Nothing was built. Its graph has operations that reach "
            f"files or run Python: {printable(', '.join(sorted(found)), 400)}.",
            run_code=True,
        )


@contextlib.contextmanager
def checking_configs(fw: Framework, name: str, consent: Consent) -> Iterator[None]:
    """Within the block, Keras builds nothing from a config that lacks the caller's consent."""
    refusals: list[TrustError] = []

    def check(config: Any) -> None:
        if not consent.run_code and (refusal := stock_configs.refusal(fw, consent, name, config)):
            refusals.append(refusal)
            raise refusal

    try:
        with fw.configs.inspecting(check):
            yield
    finally:
        # Keras wraps such an error, or goes on with something else in the layer's place.
        if refusals:
            raise refusals[0]


def holds_all_weights(fw: Framework, model: Any, path: str) -> bool:
    """Whether each weight in a file is the value of a variable of its own in the model."""
    with as_keras_file(path, printable(path, 400)) as file:
        if file is None:
            # Orbax's checkpoint, whose reader fills every variable or fails.
            return True
        arrays = map(np.asarray, _weights_in(file.stored))
        stored = collections.Counter(_digest(a) for a in arrays if a.dtype.kind not in "OSU")
    variables = Walk(fw).visit({"": model}).having(Role.VARIABLE)
    live = collections.Counter(_digest(fw.variables.read(node.obj)) for node in variables)
    return stored <= live


def _weights_in(stored: KerasContent) -> Iterator[AnyArray]:
    """A file's arrays, without those of what `compile` makes."""
    for group in (*(stored.groups or {}).values(), stored.own):
        yield from (weight.array for weight in group)
    for path, array in stored.tree.arrays() if stored.tree else ():
        steps = path.split("/")
        if paths.OPTIMIZER not in steps and not any(map(pairing.OF_METRICS.fullmatch, steps)):
            yield array


def _digest(array: Any) -> tuple[Any, ...]:
    # A back end may hold whole numbers in another width than the file does.
    values = array.astype("int64") if array.dtype.kind in "iub" else array
    return array.shape, *block_checksums(values)
