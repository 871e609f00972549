"""What a save is asked to store."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from kerchive import frameworks
from kerchive.errors import UnsavableError, UsageError
from kerchive.frameworks import releases
from kerchive.snapshot.manifest import CheckpointInfo
from kerchive.version import __version__

if TYPE_CHECKING:
    from kerchive.state.snapshot import LiveSnapshot


@dataclass(frozen=True)
class SaveRequest:
    """The live objects to save. `kerchive.save` explains the fields that it has as arguments."""

    obj: Any
    state: Mapping[str, Any] | None = None
    metadata: Any = None
    code: bool = False
    architecture: bool = True
    # Given if the file is one of a run's checkpoints.
    mark: CheckpointInfo | None = None
    # If given, it is told why the architecture cannot be recorded, and the state goes alone.
    without_architecture: Callable[[UnsavableError], None] | None = None
    include_optimizer: bool = True
    only: tuple[str, ...] | None = None
    dtype: str | None = None

    def snapshot(self) -> "LiveSnapshot":
        """Describe the objects as they are now. No variable is read yet."""
        try:
            return self._take(architecture=self.architecture)
        except UnsavableError as error:
            if self.without_architecture is None or not self.architecture:
                raise
            snapshot = self._take(architecture=False)
            self.without_architecture(error)
            return snapshot

    def weights_alone(self) -> "SaveRequest":
        """The part of this request that a format of weights can hold."""
        return SaveRequest(
            self.obj, architecture=False, include_optimizer=False, only=self.only, dtype=self.dtype
        )

    def extras(self) -> list[str]:
        """The arguments that were given and that only our own format holds."""
        given = {"state=": self.state, "metadata=": self.metadata is not None, "code=": self.code}
        return [name for name, is_given in given.items() if is_given]

    def _take(self, *, architecture: bool) -> "LiveSnapshot":
        from kerchive.saving import self_test
        from kerchive.saving.snapshot import take

        obj = frameworks.unwrapped(self.obj)
        self_test.require_working(fw := frameworks.of(obj))
        with explaining_walk_failures():
            snapshot = take(
                fw,
                obj,
                state=self.state,
                metadata=self.metadata,
                code=self.code,
                architecture=architecture,
                version=__version__,
                include_optimizer=self.include_optimizer,
                only=self.only,
            )
        snapshot.manifest.mark = self.mark
        return snapshot


@contextlib.contextmanager
def explaining_walk_failures() -> Iterator[None]:
    """Turn Python's own errors from a walk over live objects into ours."""
    try:
        yield
    except RecursionError:
        raise UnsavableError(
            "The model or its state nests too deeply to record. Flatten it, or pass "
            "architecture=False if the nesting is in the model's attributes."
        ) from None
    except AttributeError as error:
        package = type(error.obj).__module__.partition(".")[0]
        if package not in ("keras", "tf_keras") or not (error.name or "").startswith("_"):
            raise
        version = sys.modules[package].__version__
        raise releases.unsupported(package, version, f"{error}.") from error
    except RuntimeError as error:
        # Python's dicts, sets and deques all say so, and have no error type for it.
        if not str(error).endswith("during iteration"):
            raise
        raise UsageError(
            f"A container in the model or its state changed while it was being saved ({error}). "
            "Hold the thread that changes it for the time of the call, or save a copy."
        ) from error
