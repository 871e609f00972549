"""Keras's own formats. Every save consults them, so their readers are imported on first use."""

from typing import TYPE_CHECKING

from kerchive.formats.base import Format, RawFile

if TYPE_CHECKING:
    from kerchive.legacy.readers.file import KerasFile

# The file that makes a folder a SavedModel.
GRAPH_FILE = "saved_model.pb"


class KerasArchive(Format):
    """`.keras`: a zip archive of a config, weights and assets."""

    name = "keras"
    extension = ".keras"
    is_written_by_keras = True

    def open(self, file: RawFile) -> "KerasFile | None":
        from kerchive.legacy.readers import keras_files

        return keras_files.open_zip(file)


class KerasWeights(Format):
    """Writes `.weights.h5`. Reads that, its shards, classic `.h5` files, JSON and YAML."""

    name = "weights"
    extension = ".weights.h5"
    is_written_by_keras = True

    def open(self, file: RawFile) -> "KerasFile | None":
        from kerchive.legacy.readers import keras_files

        return keras_files.open_plain(file)
