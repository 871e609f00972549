"""Find a model that is stored as several files, from its folder, its prefix or one of the files.

TensorFlow's readers are imported only when they are needed, so that a command starts quickly.
"""

import codecs
import re
from collections.abc import Collection

from kerchive.display import printable
from kerchive.errors import FormatError, StoreError
from kerchive.formats.base import ModelFile
from kerchive.legacy.readers import keras_files
from kerchive.legacy.readers.formats import GRAPH_FILE
from kerchive.legacy.readers.parts import Parts
from kerchive.legacy.readers.stored import KerasContent
from kerchive.stores import Address

_STATE_FILE = "checkpoint"
_OF_CHECKPOINT = re.compile(r"(.*)\.(?:index|data-\d{5}-of-\d{5})")
_OF_SAVED_MODEL = (GRAPH_FILE, "keras_metadata.pb")


def _saved_model(folder: Address) -> ModelFile:
    from kerchive.legacy.readers.tensorflow import saved_model

    parts = Parts.in_folder(folder.name, folder.child)

    def read() -> KerasContent:
        stored = saved_model.read(parts)
        stored.saved_model = folder
        return stored

    return parts.as_file(None, read)


def _checkpoint(folder: Address, prefix: str) -> ModelFile:
    from kerchive.legacy.readers.tensorflow import checkpoint

    parts = Parts.in_folder(folder.child(prefix).name if prefix else folder.name, folder.child)
    return parts.as_file(None, lambda: checkpoint.read(parts, prefix))


def _newest_prefix(folder: Address) -> str | None:
    """The checkpoint that TensorFlow's state file names. Its folder may have moved since."""
    parts = Parts.in_folder(folder.name, folder.child)
    with parts.opened:
        text = parts.read(_STATE_FILE)
    found = re.search(rb'(?m)^(?:\xef\xbb\xbf)?model_checkpoint_path: *"(.*)"', text)
    if found is None:
        return None
    path = codecs.escape_decode(found[1])[0].decode(errors="replace")
    # A dot is the checkpoint with no name, which a path that ends in a slash gives.
    return "" if path == "." else re.split(r"[/\\]", path)[-1]


def _is_there(file: Address) -> bool:
    try:
        file.open().close()
    except StoreError:
        return False
    return True


def by_member(file: Address) -> ModelFile | None:
    """The checkpoint or the SavedModel of which this file is a part. None if it is no such."""
    folder, name = file.places()[-1]
    if name in _OF_SAVED_MODEL:
        return _saved_model(folder)
    if found := _OF_CHECKPOINT.fullmatch(name):
        return _checkpoint(folder, found[1])
    prefix = _newest_prefix(folder) if name == _STATE_FILE else None
    return None if prefix is None else _checkpoint(folder, prefix)


def as_whole_folder(folder: Address, names: Collection[str]) -> ModelFile | None:
    """A SavedModel, or a `.keras` archive that is not zipped. None for any other folder."""
    return _saved_model(folder) if GRAPH_FILE in names else keras_files.open_folder(folder, names)


def by_prefix_or_folder(place: Address, names: list[str] | None) -> ModelFile | Address | None:
    """The checkpoint that a path is the prefix of, or else the one model in that folder.

    A TensorFlow.js model comes back as its `model.json`.
    """
    folder, name = place.places()[-1]
    if _is_there(folder.child(f"{name}.index")):
        return _checkpoint(folder, name)
    if names is None:
        # A web server lists nothing.
        names = [n for n in (GRAPH_FILE, "model.json") if _is_there(place.child(n))]
        if GRAPH_FILE in names:
            return _saved_model(place)
    prefixes = sorted(name.removesuffix(".index") for name in names if name.endswith(".index"))
    if prefixes and _STATE_FILE in names and (newest := _newest_prefix(place)) is not None:
        return _checkpoint(place, newest)
    if len(prefixes) > 1:
        raise FormatError(
            f"{place.name} holds several TensorFlow checkpoints, and does not say which is the "
            f"newest. Add one of these to its path: {printable(', '.join(prefixes), 400)}."
        )
    if prefixes:
        return _checkpoint(place, prefixes[0])
    return place.child("model.json") if "model.json" in names else None
