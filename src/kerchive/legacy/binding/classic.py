"""The classic layout: a group for each layer, with a list of its weights."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from kerchive.display import printable
from kerchive.errors import MismatchError, UsageError
from kerchive.frameworks import preprocessing
from kerchive.frameworks.kinds import Role
from kerchive.legacy.binding import adapted, orders
from kerchive.legacy.binding.binder import Binder
from kerchive.legacy.config import masks
from kerchive.legacy.readers import layouts
from kerchive.legacy.readers.layouts import TargetVariable, WeightSource
from kerchive.legacy.readers.stored import NamedArray
from kerchive.snapshot import paths

# A nested model that had been compiled lists its metrics' totals too.
_OF_METRICS = (
    "total",
    "count",
    "true_positives",
    "false_positives",
    "true_negatives",
    "false_negatives",
)


class BoundGroup(NamedTuple):
    """A layer's stored weights, and the variables that they went to."""

    weights: list[NamedArray]
    sources: list[WeightSource]


def _stem(name: str) -> str:
    letters = re.sub(r"_\d+$", "", name).replace("_", "").lower()
    return letters.replace("convolution", "conv").removeprefix("cudnn")


def _has_generated_name(binder: Binder, layer: Any) -> bool:
    """Also true of a stand-in that has kept the name which Keras made up for the old layer."""
    replaced = masks.replaced_class(type(layer).__name__)
    return binder.fw.graphs.has_generated_name(layer) or _stem(layer.name) == _stem(replaced)


def pair_up(
    binder: Binder, names: list[str], layers: list[Any], rename: Mapping[str, str]
) -> dict[str, Any]:
    """The live layer for each stored name: by the names that the user gave, or else by order."""
    by_name = {layer.name: layer for layer in layers}
    found: dict[str, Any] = {}
    for stored, live in rename.items():
        if stored not in binder.stored.optimizers and (stored not in names or live not in by_name):
            raise UsageError(
                f"For this format, rename= maps a layer of the file to a layer of the model, and "
                f"not {printable(stored)!r} to {printable(live)!r}. The file has: "
                f"{printable(', '.join(names), 600)}."
            )
        if stored in names:
            found[stored] = by_name[live]
    namesakes = {n: by_name.get(n, by_name.get(re.sub(r"[/.]", "_", n))) for n in names}
    # Generated names say little, unless the model has just those of the file.
    is_named_alike = len(names) == len(layers) and None not in namesakes.values()
    for name, layer in namesakes.items():
        is_free = layer is not None and not any(layer is taken for taken in found.values())
        is_meant = is_free and (is_named_alike or not _has_generated_name(binder, layer))
        if is_meant and name not in found:
            found[name] = layer
    rest = [name for name in names if name not in found]
    taken = set(map(id, found.values()))
    free = [layer for layer in layers if id(layer) not in taken]
    if len(rest) == len(free):
        return found | dict(zip(rest, free, strict=True))
    for name in rest:
        like = [x for x in free if _has_generated_name(binder, x) and _stem(x.name) == _stem(name)]
        if like:
            found[name] = like[0]
            free = [layer for layer in free if layer is not like[0]]
    return found


def pair_layers(
    binder: Binder,
    model: Any,
    groups: Mapping[str, list[NamedArray]],
    layers: list[Any],
    rename: Mapping[str, str],
) -> dict[str, Any]:
    """The live layer for each group of weights. Generated names go by order if that fits too.

    Such names count up as layers are made, so two builds of one model can swap them.
    """
    by_name = pair_up(binder, list(groups), layers, rename)
    generated = {name for name, layer in by_name.items() if _has_generated_name(binder, layer)}
    names = [name for name in groups if name in generated and name not in rename]
    wanted = {id(by_name[name]) for name in names}
    found = dict(zip(names, (layer for layer in layers if id(layer) in wanted), strict=True))
    moved = [name for name in names if found[name] is not by_name[name]]

    def fits(pairs: dict[str, Any]) -> bool:
        return all(
            _stem(name) == _stem(pairs[name].name)
            and sum(math.prod(w.array.shape) for w in groups[name])
            == sum(math.prod(v.shape) for v in binder.variables_of(pairs[name].weights))
            for name in moved
        )

    if not (moved and fits(found)):
        return by_name
    # The same code may give a graph another order in the other generation of Keras.
    is_same_keras = (binder.stored.version < (3,)) == (binder.fw.name == "keras2")
    is_sequential = isinstance(model, binder.fw.objects.keras.Sequential)
    if fits(by_name) and not (is_same_keras or is_sequential or orders.of(model)):
        choices = [{name: pairs[name].name for name in moved} for pairs in (by_name, found)]
        raise MismatchError(
            f"{binder.stored.name} has the model's generated names in another order, and its "
            f"weights fit either way. To go by name, pass rename={printable(choices[0], 600)}. To "
            f"go by order, as Keras does, pass rename={printable(choices[1], 600)}."
        )
    return by_name | found


def _targets(binder: Binder, layer: Any, variables: list[Any]) -> list[TargetVariable]:
    fw, targets = binder.fw, []
    trained = set(map(binder.path_of, layer.trainable_weights))
    for variable in binder.variables_of(variables):
        node = binder.walk.find(variable)
        assert node is not None
        owner = next(p.obj for p in node.lineage() if p.role is Role.LAYER)
        base = fw.objects.facts(type(owner)).base or type(owner)
        targets.append(
            TargetVariable(
                node.path,
                getattr(variable, "path", variable.name),
                fw.variables.spec(variable).shape or (),
                node.path in trained,
                base.__name__,
                getattr(owner, "data_format", None) == "channels_first",
            )
        )
    return targets


def _adapted_bins(binder: Binder, layer: Any) -> list[Any]:
    """The Discretizations under a layer that had a weight in Keras 2, and have none now."""
    parts = binder.fw.layers.layers_under(layer) if binder.is_keras2 else ()
    return [part for part in parts if adapted.lacks_summary(binder.fw, part)]


def _without_adapted(binder: Binder, layer: Any, weights: list[NamedArray]) -> list[NamedArray]:
    """Bind the weights that are no variables in Keras 3, and return the others."""
    if preprocessing.takes_vocabulary(binder.fw.objects, type(layer)) and not layer.weights:
        # Keras 2 could write only a vocabulary that is in the config, and so are its idf weights.
        return []
    summaries = [weight for weight in weights if layouts.role_of(weight.name) == "summary"]
    if not summaries or len(bins := _adapted_bins(binder, layer)) != len(summaries):
        return weights
    for part, summary in zip(bins, summaries, strict=True):
        adapted.bind_boundaries(binder, part, summary.array)
    return [weight for weight in weights if layouts.role_of(weight.name) != "summary"]


def _fill(
    binder: Binder, layer: Any, variables: list[Any], weights: list[NamedArray], name: str
) -> BoundGroup:
    targets = _targets(binder, layer, variables)
    weights = _without_adapted(binder, layer, weights)
    if len(weights) > len(targets):
        roles = {target.role for target in targets}
        totals = set(_OF_METRICS) - roles
        weights = [weight for weight in weights if layouts.role_of(weight.name) not in totals]
    sources = layouts.sources(targets, weights, binder.stored, is_frozen_alike=binder.is_loading)
    arrays, by_path = [w.array for w in weights], {binder.path_of(v): v for v in variables}
    for source in sources:
        binder.put(by_path[source.target.path], layouts.made(source, arrays))
    used = {index for source in sources for index in source.indices}
    binder.add_unmatched(paths.escape(name), (w for n, w in enumerate(weights) if n not in used))
    return BoundGroup(weights, sources)


def bind(
    binder: Binder, model: Any, known: Mapping[str, Any] | None, rename: Mapping[str, str]
) -> list[BoundGroup]:
    """Bind every group, and return them in the file's order."""
    stored = binder.stored
    groups = {name: weights for name, weights in (stored.groups or {}).items() if weights}
    if known is None or not groups.keys() <= known.keys():
        layers = [model]
        if hasattr(model, "layers"):
            layers = binder.layers_of(model, is_keras2=stored.version < (3,))
        layers = [layer for layer in layers if layer.weights or _adapted_bins(binder, layer)]
        known = pair_layers(binder, model, groups, layers, rename)
    placed = []
    for name, weights in groups.items():
        if name in known:
            placed.append(_fill(binder, known[name], known[name].weights, weights, name))
        else:
            binder.add_unmatched(paths.escape(name), weights)
    if stored.own:
        own = binder.fw.objects.tracked(model)
        variables = own["trainable"] + own["non_trainable"]
        placed.append(_fill(binder, model, variables, stored.own, "top_level_model_weights"))
    return placed
