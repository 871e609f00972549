"""A live model on its way to another tool's format."""

import contextlib
import math
import tempfile
import warnings
from pathlib import Path
from typing import Any

from kerchive import frameworks
from kerchive.display import on_one_line, printable
from kerchive.errors import FormatWarning, StoreError, UnsavableError, UsageError
from kerchive.formats.base import Format
from kerchive.frameworks import changed_settings, exporting
from kerchive.frameworks.kinds import Role
from kerchive.legacy.readers import readable
from kerchive.saving import self_test
from kerchive.saving.export import comparison, lost_state, runtimes
from kerchive.saving.request import SaveRequest
from kerchive.snapshot.manifest import StockSupport
from kerchive.state import script_state, slots
from kerchive.state.walk import Walk, synchronising

_STOCK_VIEWS: dict[str, StockSupport] = {"keras": "model", "weights": "weights"}


class Export:
    """What a format takes of a model, and what it loses."""

    def __init__(self, request: SaveRequest, format: Format) -> None:
        self._model = model = frameworks.unwrapped(request.obj)
        self._fw = fw = frameworks.of(model)
        # Where a user has called Keras's own function, that decides what it takes.
        is_built = fw.objects.is_model(model) and model.built
        if not (is_built or exporting.has_writer()):
            raise UsageError(
                f'The format "{format.name}" takes a model that is built. '
                "Save anything else to a .h5."
            )
        runtimes.require(format.name)
        self_test.require_working(fw)
        self._format = format
        self.stock_view = _STOCK_VIEWS.get(format.name)
        walk = Walk(fw, compiled=request.include_optimizer, enter=synchronising(fw))
        self._walk = walk.visit({"": model})
        script_state.add(walk)
        self.notes: list[str] = []
        self.weights = lost_state.weights_of(self._walk, model) if is_built else set()
        if not is_built:
            return
        if format.name == "keras":
            self._require_true_configs()
        if lost := [*lost_state.lost(self._walk, model, format), *request.extras()]:
            self.notes.append(f'The format "{format.name}" does not hold: {", ".join(lost)}.')
        if format.name == "keras" and (names := lost_state.stand_ins(self._walk, model)):
            self.notes.append(
                f"Stock Keras cannot open the file, and kerchive.load can: {', '.join(names)} "
                "give the model the behaviour of the Keras that it came from."
            )

    def _require_true_configs(self) -> None:
        for node in self._walk.having(Role.LAYER):
            if reason := changed_settings.obstacle(self._fw.objects, node.obj, in_stock_keras=True):
                raise UnsavableError(f"{printable(node.path)} {reason}.")

    def write_with_keras(self, cleanup: contextlib.ExitStack) -> Path:
        """Have Keras write the model, to a temporary path that lasts until `cleanup`."""
        folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="kerchive-"))
        path = Path(folder, f"model{self._format.extension}")
        variables = slots.variables_and_slots(self._walk)
        try:
            with exporting.uncompiled([] if self._walk.edges.compiled else self._models()):
                exporting.write(self._fw, self._model, variables, self._format.name, str(path))
        except OSError as error:
            raise StoreError(f"Could not stage the file in TMPDIR: {printable(error)}.") from error
        except ImportError as error:
            extra = self._format.name if self._format.name in runtimes.RUNNERS else "tensorflow"
            raise UsageError(
                f'Keras needs another package to write "{self._format.name}" on '
                f"{self._fw.backend}: {printable(on_one_line(error), 400)}\n"
                f"Install that, and kerchive[{extra}]."
            ) from error
        except Exception as error:
            raise UnsavableError(
                f'Keras could not write the model as "{self._format.name}": '
                f"{type(error).__name__}: {printable(on_one_line(error), 600)}\n"
                "Save it to a .h5 instead."
            ) from error
        if self._format.name in runtimes.RUNNERS:
            self._check_in_runtime(path)
        elif self._format.name == "keras" and path.is_file():
            shapes = (self._fw.variables.spec(variable).shape for variable in variables)
            readable.ensure(path, sum(math.prod(n or 0 for n in shape or ()) for shape in shapes))
        return path

    def _models(self) -> list[Any]:
        return [node.obj for node in self._walk if self._fw.objects.is_model(node.obj)]

    def _check_in_runtime(self, path: Path) -> None:
        """Refuse a graph that its own runtime cannot run, or that answers unlike the model."""
        name = self._format.name
        if len(list(path.parent.iterdir())) > 1:
            raise UnsavableError(
                f'The model is too large for one "{name}" file. Use model.export, with a folder.'
            )
        try:
            checked = comparison.compare_served(self._model, str(path))
        except Exception as error:
            raise UnsavableError(
                f'The "{name}" file that Keras wrote fails in its own runtime, and was not '
                f"published. {type(error).__name__}: {printable(on_one_line(error), 600)}\n"
                "To write it unchecked, or with options for the converter, use model.export."
            ) from error
        if checked.startswith(comparison.NOT_COMPARED):
            self.notes.append(checked)
            warnings.warn(
                f'The "{name}" file is not checked. {checked}', FormatWarning, stacklevel=1
            )

    def warn(self) -> None:
        """Warn of what is lost, at the line that called `save`."""
        if self.notes:
            advice = "A kerchive file, such as model.h5, holds it all."
            warnings.warn(f"{' '.join(self.notes)} {advice}", FormatWarning, stacklevel=7)
