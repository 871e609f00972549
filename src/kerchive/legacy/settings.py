"""The settings in which a live model differs from the config in one of Keras's files."""

import collections
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from kerchive.frameworks import Framework
from kerchive.legacy.config import masks
from kerchive.legacy.config.ir import Name, Network, ObjectSpec, calls_behind, flattened, outputs_in
from kerchive.snapshot import paths
from kerchive.snapshot.records import STAND_INS
from kerchive.snapshot.settings import CHOSEN_LATER, WITHOUT_EFFECT


def _name_of(symbol: Name) -> str:
    """A function's name as a live config gives it."""
    return f"kerchive>{symbol.name}" if symbol.module == STAND_INS else symbol.name


def _is_same(stored: Any, live: Any) -> bool:
    """Whether two values that are no objects are the same, as far as that can be told."""
    if isinstance(live, dict) and live.get("class_name") == "function":
        live = live["config"]
    if isinstance(stored, Name):
        return str(live) in (_name_of(stored), stored.registered)
    if isinstance(stored, np.ndarray) or isinstance(live, np.ndarray | dict):
        return stored is not None or not live
    ours, theirs = flattened(live), flattened(stored)
    if len(ours) > 1 or len(theirs) > 1:
        # A size that is given once holds for every axis.
        ours, theirs = (
            x * max(len(ours), len(theirs)) if len(x) == 1 else x for x in (ours, theirs)
        )
    return len(ours) == len(theirs) and all(
        math.isclose(a, b, rel_tol=1e-6, abs_tol=1e-11)
        if isinstance(a, int | float) and isinstance(b, int | float)
        else a == b
        for a, b in zip(ours, theirs, strict=True)
    )


def _differing(spec: ObjectSpec, config: Mapping[str, Any], rank: int | None) -> Iterator[str]:
    """The keys that differ between a stored and a live config, with those of objects in them."""
    for key, stored in spec.config.items():
        if key not in config or key == "function" or WITHOUT_EFFECT.fullmatch(key):
            continue
        live = config[key]
        if key in CHOSEN_LATER and (stored is None or live is None):
            continue
        if key == "axis" and None not in (stored, live):
            if rank is None:
                continue
            stored, live = ([axis % rank for axis in flattened(x)] for x in (stored, live))
        for inner, other in _paired(stored, live):
            if isinstance(inner, ObjectSpec | Network) and _class_of(inner) == "Model":
                continue  # `SettingsComparison` takes it layer by layer.
            if not isinstance(inner, ObjectSpec):
                if not _is_same(inner, other):
                    yield key
            elif not isinstance(other, dict) or "config" not in other:
                yield key
            elif _class_of(inner) == masks.replaced_class(other["class_name"]).rpartition(">")[2]:
                found = _differing(inner, other["config"], None)
                yield from (f"{key}/{name}" for name in found)
            elif not key.endswith("regularizer"):
                yield key


def _paired(stored: Any, live: Any) -> list[tuple[Any, Any]]:
    """A stored and a live value, or the items of two lists of objects, such as cells."""
    has_objects = isinstance(stored, list) and any(isinstance(x, ObjectSpec) for x in stored)
    if has_objects and isinstance(live, list) and len(live) == len(stored):
        return list(zip(stored, live, strict=True))
    return [(stored, live)]


def _class_of(spec: ObjectSpec | Network) -> str:
    is_model = isinstance(spec, Network) or spec.cls.name == "Sequential"
    return "Model" if is_model else masks.replaced_class(spec.cls.name)  # type: ignore[union-attr]


def _turns_mask_off(spec: Any, live_layers: list[Any]) -> bool:
    """Whether a stored graph ends a mask with `mask=None`, and the live one does not."""
    calls = calls_behind(spec.outputs) if isinstance(spec, Network) else []
    given = [x for call in calls if call.ignores_masks for x in outputs_in(call.args)]
    names = {getattr(x.call.layer, "config", {}).get("name", "") for x in given}
    return any(n.startswith(masks.REMOVER) for n in names - {layer.name for layer in live_layers})


class SettingsComparison:
    """Pairs a file's layers with a live model's, and lists the paths of differing settings."""

    def __init__(self, fw: Framework, path_of: Callable[[Any], str], rename: Mapping[str, str]):
        self._fw, self._path_of, self._rename = fw, path_of, rename

    def of(self, spec: Any, obj: Any) -> Iterator[str]:
        """The differences of one model, layer or optimizer."""
        if isinstance(spec, Network) or spec.cls.name == "Sequential":
            stored = spec.layers if isinstance(spec, Network) else spec.config["layers"]
            for pair in self._pairs(stored, getattr(obj, "layers", [])):
                yield from self.of(*pair)
            if self._fw.name == "keras3" and _turns_mask_off(spec, getattr(obj, "layers", [])):
                yield paths.join(self._path_of(obj), "mask=None")
            return
        path, cls = self._path_of(obj), type(obj).__name__
        if _class_of(spec) != masks.replaced_class(cls):
            return
        if (
            self._fw.name == "keras3"
            and spec.cls.name.startswith(masks.PREFIX)
            and spec.cls.name != cls
        ):
            is_of_images = cls in ("RandomCrop", "Resizing", "UpSampling2D")
            yield paths.join(path, "call" if is_of_images else "compute_mask")
        inner = spec.config.get("layer")
        if isinstance(inner, ObjectSpec | Network) and _class_of(inner) == "Model":
            yield from self.of(inner, obj.layer)
        try:
            config = obj.get_config()
        except NotImplementedError:
            return
        build = obj.get_build_config() if hasattr(obj, "get_build_config") else None
        shape = (build or {}).get("input_shape")
        first = shape[0] if shape and isinstance(shape[0], list | tuple) else shape
        yield from (
            paths.join(path, key) for key in _differing(spec, config, len(first or ()) or None)
        )

    def _pairs(self, specs: list[Any], layers: list[Any]) -> Iterator[tuple[Any, Any]]:
        """Layers of one class go by their names if all have namesakes, and else by their order."""
        stored, live = collections.defaultdict(list), collections.defaultdict(list)
        for spec in specs:
            if isinstance(spec, ObjectSpec | Network):
                stored[_class_of(spec)].append(spec)
        for layer in layers:
            is_model = self._fw.graphs.is_network(layer)
            live["Model" if is_model else masks.replaced_class(type(layer).__name__)].append(layer)
        for cls in (cls for cls in stored if cls not in ("InputLayer", "TensorOperation")):
            by_name = {layer.name: layer for layer in live[cls]}
            names = [self._rename.get(spec.stored_name, spec.stored_name) for spec in stored[cls]]
            if len(names) == len(by_name) and set(names) != by_name.keys():
                yield from zip(stored[cls], live[cls], strict=True)
            else:
                named = zip(stored[cls], names, strict=True)
                yield from ((spec, by_name[name]) for spec, name in named if name in by_name)
