"""The list of formats, and choosing the one to write."""

from kerchive.display import printable
from kerchive.errors import UsageError
from kerchive.formats.base import NATIVE, Format
from kerchive.formats.native import Native
from kerchive.formats.safetensors import Safetensors
from kerchive.formats.serving import LiteRt, Onnx
from kerchive.legacy.readers.formats import KerasArchive, KerasWeights
from kerchive.legacy.saved_model import SavedModel

# A file is offered to each in turn. Keras's take any zip, HDF5 or JSON file, so another format
# that is one of those goes before them.
FORMATS: list[Format] = [
    Native(),
    KerasArchive(),
    KerasWeights(),
    Safetensors(),
    SavedModel(),
    Onnx(),
    LiteRt(),
]


def named(name: str) -> Format:
    """The format that `format=` names."""
    for format in FORMATS:
        if format.name == name:
            return format
    names = ", ".join(format.name for format in FORMATS)
    raise UsageError(f"format= takes one of {names}, but got {printable(name)!r}.")


def for_target(filename: str, format_name: str | None = None) -> Format:
    """The format to write: the one that is named, or else the one of the file's extension."""
    if format_name is not None:
        return named(format_name)
    for format in FORMATS:
        if format.extension and filename.lower().endswith(format.extension):
            return format
    return named(NATIVE)
