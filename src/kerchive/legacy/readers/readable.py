"""Make sure that kerchive can read a `.keras` archive that Keras has just written for it."""

import zipfile
from pathlib import Path

from kerchive.errors import UnsavableError
from kerchive.snapshot import limits


def ensure(archive: Path, values: int) -> None:
    """Pad the archive of a model whose variables have `values` values, or refuse its config.

    A load builds only as much as the file's size allows, and Keras stores no metric's variables.
    Keras ignores the padding.
    """
    with zipfile.ZipFile(archive) as content:
        size = content.getinfo("config.json").file_size
        problem = limits.excess_of_size(size) or limits.excess(content.read("config.json"))
    if problem:
        raise UnsavableError(
            f"The file could not be read again: its config {problem}. Save to a .h5 instead, "
            "which stores large constants as arrays."
        )
    # Twice, as a load may build a variable and then replace it.
    if (lacking := limits.bytes_to_build(2 * values) - archive.stat().st_size) > 0:
        with zipfile.ZipFile(archive, "a") as content:
            content.writestr("padding", bytes(lacking))
