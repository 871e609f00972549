"""The formats that other tools need."""

import tempfile
import warnings
from pathlib import Path
from typing import Any

from kerchive import frameworks
from kerchive.capture.state.walk import Walk, synchronising
from kerchive.display import printable
from kerchive.errors import FormatWarning, StoreError, UnsavableError, UsageError
from kerchive.formats.registry import ENDINGS
from kerchive.frameworks import exporting
from kerchive.frameworks.kinds import Role
from kerchive.interop import lost_state


class Export:
    """A model on its way to another format. Stock Keras writes its own to a temporary folder."""

    def __init__(self, obj: Any, format: str, left_out: list[str]) -> None:
        self._model = model = frameworks.unwrapped(obj)
        self._fw = fw = frameworks.of(model)
        if not (fw.objects.is_model(model) and model.built):
            raise UsageError(
                f'The format "{format}" takes a model that is built. Save anything else to a .h5.'
            )
        self.format = format
        self._walk = Walk(fw, enter=synchronising(fw)).visit({"": model})
        self.weights = lost_state.weights_of(self._walk, model)
        self.notes = []
        if lost := [*lost_state.lost(self._walk, model, format), *left_out]:
            self.notes.append(f'The format "{format}" does not hold: {", ".join(lost)}.')
        self._folder: tempfile.TemporaryDirectory[str] | None = None

    def run(self) -> Path:
        self._folder = tempfile.TemporaryDirectory(prefix="kerchive-")
        path = Path(self._folder.name, f"model{ENDINGS.get(self.format, '')}")
        variables = [place.obj for place in self._walk.having(Role.VARIABLE)]
        try:
            exporting.write(self._fw, self._model, variables, self.format, str(path))
        except OSError as error:
            raise StoreError(f"Could not stage the file in TMPDIR: {printable(error)}.") from error
        except Exception as error:
            raise UnsavableError(
                f'Keras could not write the model as "{self.format}": {type(error).__name__}: '
                f"{printable(error, 600)}\nSave it to a .h5 instead."
            ) from error
        return path

    def warn(self) -> None:
        if self.notes:
            advice = "A kerchive file, such as model.h5, holds it all."
            warnings.warn(f"{self.notes[0]} {advice}", FormatWarning, stacklevel=7)

    def close(self) -> None:
        if self._folder is not None:
            self._folder.cleanup()
