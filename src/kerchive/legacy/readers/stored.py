"""What one of Keras's files holds, as plain data."""

import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kerchive.snapshot import paths
from kerchive.snapshot.tensors import AnyArray
from kerchive.stores import Address

if TYPE_CHECKING:
    from kerchive.legacy.readers.tracked import TrackedWeights

ARCHITECTURE_JSON = "Keras architecture JSON"
SAVED_MODEL = "TensorFlow SavedModel"
# What Keras 2 puts into a SavedModel as the config of a class that has no `get_config`.
WITHOUT_CONFIG = "layer was saved without config"


class NamedArray(NamedTuple):
    """A stored weight, with Keras's name for it."""

    name: str
    array: AnyArray


@dataclass(frozen=True)
class StoredTensor:
    """An array within a value that is to become a tensor of the back end."""

    array: NDArray[Any]


class OptimizerConfig(NamedTuple):
    """An optimizer's class and its config."""

    cls: str
    config: dict[str, Any]


@dataclass
class WeightTree:
    """The weights of a `.keras` or `.weights.h5` file, which follow the objects' attributes."""

    variables: dict[str, AnyArray] = field(default_factory=dict)
    assets: dict[str, bytes] = field(default_factory=dict)
    children: dict[str, "WeightTree"] = field(default_factory=dict)
    # Whether the file notes the object's name, which only Keras 3 does, and not its first releases.
    is_named: bool = False

    def at(self, path: str) -> "WeightTree":
        """The subtree at a path, which is made if it is missing."""
        # Some releases wrote the system's own separator.
        found = self
        for name in filter(None, re.split(r"[/\\]", path)):
            found = found.children.setdefault(name, WeightTree())
        return found

    def find(self, path: str) -> "WeightTree":
        """The subtree at a path. An empty one if there is none."""
        found = self
        for name in path.split("/"):
            found = found.children.get(name) or WeightTree()
        return found

    def read(self) -> dict[str, NDArray[Any]]:
        """The variables, in memory."""
        return {key: np.asarray(array) for key, array in self.variables.items()}

    def in_order(self) -> list[AnyArray]:
        return [self.variables[key] for key in sorted(self.variables, key=lambda k: (len(k), k))]

    def arrays(self, path: str = "") -> Iterator[NamedArray]:
        yield from (NamedArray(f"{path}vars/{key}", array) for key, array in self.variables.items())
        for name, child in self.children.items():
            yield from child.arrays(f"{path}{name}/")


@dataclass
class KerasContent:
    """A file's config, its training config, and its weights in the layout that it has."""

    # What errors call the file.
    name: str
    # Checks the format's own checksums, if it has any. It comes before any use of a weight.
    check: Callable[[], None] | None = field(default=None, kw_only=True)
    # Empty if the file does not say.
    keras: str = ""
    backend: str = ""
    config: Any = None
    training: Any = None
    # A classic file's weights, by layer, and the model's own.
    groups: dict[str, list[NamedArray]] | None = None
    own: list[NamedArray] = field(default_factory=list)
    optimizers: dict[str, list[NamedArray]] = field(default_factory=dict)
    tree: WeightTree | None = None
    tracked: "TrackedWeights | None" = None
    # The format in words, where the layout of the weights does not tell it.
    kind: str = ""
    # A SavedModel's folder, from which tf_keras can load it too.
    saved_model: Address | None = None

    @property
    def version(self) -> tuple[int, ...]:
        """The Keras that wrote it. The oldest files, and the newest weights, do not say."""
        if self.keras.startswith("tfjs"):
            # The layers of TensorFlow.js are a port of this release.
            return (2, 2, 4)
        numbers = tuple(map(int, re.findall(r"\d{1,6}", self.keras)[:3]))
        if numbers or self.groups is not None:
            return numbers or (1,)
        if self.config is not None and self.tree is None:
            return self._version_by_config
        return (2, 15) if self.tree is None else (3,)

    @functools.cached_property
    def _version_by_config(self) -> tuple[int, ...]:
        """The Keras of a JSON that does not say, by the arguments that each generation has."""
        text = repr(self.config)
        if "'batch_shape':" in text or "'DTypePolicy'" in text:
            return (3,)
        return (2, 15) if re.search(r"'(registered_name|\w+_initializer)':", text) else (1,)

    @property
    def is_standalone(self) -> bool:
        """Whether Keras wrote it before it became a part of TensorFlow."""
        return self.version < (2, 4) and not self.keras.endswith("tf")

    @property
    def has_weights(self) -> bool:
        return any(found is not None for found in (self.groups, self.tree, self.tracked))

    @property
    def format(self) -> str:
        if self.kind:
            return self.kind
        if self.config is not None and not self.has_weights:
            return ARCHITECTURE_JSON
        if self.tree is not None:
            return "Keras weights" if self.config is None else "Keras archive"
        return "classic Keras HDF5"

    @property
    def optimizer(self) -> OptimizerConfig | None:
        """The class and the config of the model's optimizer, if the file has both."""
        training = self.training if isinstance(self.training, dict) else {}
        match training.get("optimizer_config", training.get("optimizer")):
            case {"class_name": str(name), "config": dict(config)}:
                return OptimizerConfig(name.rpartition(">")[2], config)
        return None

    @property
    def is_theano(self) -> bool:
        if self.backend or self.version >= (2,):
            return self.backend == "theano"
        # Keras 1 does not say, but TensorFlow ends each name with an output's number.
        names = [weight.name for group in (self.groups or {}).values() for weight in group]
        return not any(name.endswith(":0") or name.startswith("param_") for name in names)

    def arrays(self) -> dict[str, AnyArray]:
        """All arrays, under paths like those that kerchive would give them."""
        if self.tracked is not None:
            return self.tracked.arrays
        found = dict(self.tree.arrays() if self.tree else ())
        groups = (self.groups or {}) | {"top_level_model_weights": self.own} | self.optimizers
        for group, weights in groups.items():
            taken: set[str] = set()
            for name, array in weights:
                # As kerchive would call it: "sequential/dense/kernel:0" is "dense/kernel".
                short = f"/{name}".partition(f"/{group}/")[2] or name
                part = paths.unique(short.removesuffix(":0"), taken)
                found[f"{paths.escape(group)}/{part}"] = array
        return found
