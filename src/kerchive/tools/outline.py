"""A file's layers and tensors under the names that people are shown."""

import fnmatch
import math
import re
from collections.abc import Iterable, Sequence

from kerchive.display import printable
from kerchive.errors import UsageError
from kerchive.formats.base import ModelFile
from kerchive.snapshot import paths
from kerchive.snapshot.summary import LayerSummary

# The parts of a shown name, each but the first with the separator before it: ("block", "/dense").
Name = tuple[str, ...]

# Where Keras's files keep training state.
_KERAS_STATE = re.compile(r"(^|/)_?(\w*optimizer(_weights)?|(compile_)?metrics)/")
_SEED = re.compile(r"(^|/)(@random/|_?(seed|random)_generator(/|_state))")


def split(path: str) -> Name:
    """The parts of a path. Dots mark levels too, except in kerchive's own paths, which have "@"."""
    levels = r"/*[^/]+|/+" if "@" in path else r"[/.]*[^/.]+|[/.]+"
    return tuple(re.findall(levels, path)) or (path,)


def _below(parent: Name, part: str) -> Name:
    return (*parent, f"/{part}" if parent else part)


class Outline:
    """Which tensors of a file are weights, which of those train, and what each is called.

    A layer that is stored by its position, such as `block/#0`, is shown under its own name.
    """

    def __init__(self, file: ModelFile) -> None:
        self.tensors = file.manifest.tensors
        self.layers = {layer.path: layer for layer in file.layers()}
        self.layer_names = self._name_layers()
        self.owners = {path: x for x in self.layers.values() for path in x.tensors}
        self.names = {path: self._name_tensor(path) for path in self.tensors}
        self.is_native, self._state = file.is_native, file.manifest.state
        self._is_keras2 = file.manifest.writer.framework == "keras2"
        # All other tensors are training state, or data such as a vocabulary.
        self.weights = {path for path in self.tensors if self._is_weight(path)}
        self.trainable = {path for path in self.weights if self._is_trainable(path)}

    def parent(self, path: str) -> str:
        """The path of the nearest layer above a path. Empty for the model."""
        return next((p for p in paths.lineage(path) if p != path and p in self.layers), "")

    def name_of(self, path: str) -> str:
        """What a tensor, a layer or a value is called."""
        name = self.names.get(path) or self.layer_names.get(path) or self.place(path)
        return "".join(name)

    def place(self, path: str) -> Name:
        """The name of any path: that of the nearest layer, and then the rest."""
        above = self.parent(path)
        return self.layer_names.get(above, ()) + split(path[len(above) :])

    def settings(self, layer: LayerSummary) -> dict[str, str]:
        """All that the file says of a layer: its config, its dtype policy and its attributes."""
        found, state = dict(layer.settings), self._state
        if (info := state.layers.get(layer.path)) is not None:
            attributes = state.values.get(paths.join(layer.path, paths.ATTRIBUTES))
            found["@"] = repr((info.policy, info.quantization, attributes))
        return found

    def count(self, tensors: Iterable[str]) -> int:
        """The number of values in some tensors."""
        return sum(math.prod(self.tensors[path].shape) for path in tensors)

    def _name_layers(self) -> dict[str, Name]:
        names: dict[str, Name] = {"": ()}
        taken: dict[str, set[str]] = {}
        # Parents first, and among siblings those whose names are not ours to choose.
        for path in sorted(filter(None, self.layers), key=lambda p: (p.count("/"), "#" in p)):
            above = self.parent(path)
            part = path[len(above) :].lstrip("/")
            if paths.is_unnamed(path) and self.layers[path].name:
                part = self.layers[path].name
            names[path] = _below(names[above], paths.unique(part, taken.setdefault(above, set())))
        return names

    def _name_tensor(self, path: str) -> Name:
        if (owner := self.owners.get(path)) is None:
            # A slot's path ends in that of its weight.
            *kind, weight = path.split("/", 2)
            if weight in self.owners and kind:
                first, *rest = self._name_tensor(weight)
                return (*split("/".join(kind)), f"/{first}", *rest)
            return self.place(path)
        if paths.is_within(path, owner.path):
            own = path[len(owner.path) :].lstrip("/")
        else:
            # A `.keras` file has its weights under their layers' classes.
            own = re.sub(r"^(layers/[^/]+/)+", "", path)
        return _below(self.layer_names[owner.path], own)

    def _is_weight(self, path: str) -> bool:
        info, owner = self.tensors[path], self.owners.get(path)
        is_counter = path.endswith("/state") and "int" in info.dtype and info.shape == (2,)
        if is_counter or ("int" in info.dtype and _SEED.search(path)):
            return False
        if self.is_native:
            return owner is not None
        return not _KERAS_STATE.search(self.names[path][-1] if owner else path)

    def _is_trainable(self, path: str) -> bool:
        if (owner := self.owners.get(path)) is None:
            return False
        # In Keras 3, a layer inside a frozen one can train, unless the whole model is frozen.
        deciding = [*paths.lineage(owner.path)] if self._is_keras2 else []
        deciding += [""] if self.is_native else ["", owner.path]
        is_open = all(self.layers[p].trainable for p in deciding if p in self.layers)
        return is_open and self._state.variables.get(path, not is_statistic(owner, path))

    def names_state(self, patterns: Sequence[str]) -> bool:
        """Whether a glob asks for training state, which is so if it matches no weight."""
        return any(not self.matching([pattern], self.weights) for pattern in patterns)

    def matching(self, patterns: Sequence[str], among: Iterable[str]) -> set[str]:
        """The paths of those tensors, values or layers that a glob matches, or lie in a match.

        With no globs, that is all of them.
        """
        if not patterns:
            return set(among)
        model = self.layers[""].name if "" in self.layers else ""
        # The model's own name heads the tree, but is no part of the names below it.
        bare = ["*" if p == model else p.removeprefix(f"{model}/").rstrip("/") for p in patterns]
        globs = (fnmatch.translate(p + rest) for p in (*patterns, *bare) for rest in ("", "[/.]*"))
        # A glob may leave out the levels above.
        found = re.compile(f"(?s:.*[/.])?(?:{'|'.join(globs)})").match

        def matches(path: str) -> bool:
            # A path in a `.keras` file spells a layer's class, which may be another layer's name.
            owner = self.owners.get(path)
            is_by_class = owner is not None and not paths.is_within(path, owner.path)
            return bool(found(self.name_of(path)) or (not is_by_class and found(path)))

        return set(filter(matches, among))


def is_statistic(layer: LayerSummary, path: str) -> bool:
    """Whether a weight is one that Keras's normalisation layers compute, and never train."""
    if layer.cls.endswith("BatchNormalization"):
        return "moving_" in path or ("/vars/" in path and path in layer.tensors[-2:])
    return layer.cls == "Normalization"


def require_matches(
    patterns: Sequence[str], *outlines: Outline, values: Iterable[str] = ()
) -> None:
    """Refuse a glob that matches nothing, which would otherwise look like an all-clear."""
    for pattern in patterns:
        if not any(o.matching([pattern], [*o.tensors, *o.layers, *values]) for o in outlines):
            raise UsageError(
                f"No layer or tensor matches {printable(pattern)!r}. Give a name that "
                "`kerchive inspect` shows, or a glob such as '*dense*'."
            )
