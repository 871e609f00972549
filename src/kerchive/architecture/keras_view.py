"""The stock view of a live model: what Keras's own file would say, unless that would mislead."""

import contextlib
import contextvars
import json
import warnings
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec
import xxhash

from kerchive.architecture import stock_trials
from kerchive.architecture.stock_obstacles import Obstacles
from kerchive.display import printable
from kerchive.snapshot import StockView, paths
from kerchive.snapshot.manifest import Manifest
from kerchive.snapshot.records import Code, Instance, Part, Record, Symbol, reachable, values_of
from kerchive.snapshot.values import array_paths
from kerchive.state.redaction import Redactor
from kerchive.state.walk import StateNode, Walk

_TOP_LEVEL = "top_level_model_weights"
# How the notes start that say what stock Keras does not get.
NOTE = "Stock Keras "


class _Config(NamedTuple):
    """A `model_config`, if one may be shown, and why stock Keras gets no model, if it does not."""

    text: str | None
    reason: str | None = None


# By a live model's id: the digest of what a save read from it, and its config for stock Keras.
_last_configs: dict[int, tuple[bytes, _Config]] = {}
_has_custom_objects = contextvars.ContextVar("has_custom_objects", default=False)


def view(walk: Walk, manifest: Manifest, redactor: Redactor) -> tuple[StockView | None, list[str]]:
    """What stock Keras is shown, if anything, and notes on what was left out of it."""
    fw, root = walk.fw, next(iter(walk))
    obstacles = Obstacles(walk, manifest)
    if reason := obstacles.to_weights():
        return None, [f"{NOTE}cannot open the file: {reason}."]
    layers, own = obstacles.weights
    _, *names = _distinct([_TOP_LEVEL, *(layer.name for layer, _ in layers)])
    groups = [(name, _named(walk, held)) for name, (_, held) in zip(names, layers, strict=True)]
    shown = StockView(fw.version, fw.backend, groups, _named(walk, own))

    config = _model_config(walk, manifest, obstacles, groups)
    if config.text is not None and _has_credential(config.text, redactor):
        config = _Config(None, "its config holds a credential")
    notes = []
    if config.reason is not None:
        notes.append(f"{NOTE}can load the weights, but not the model: {config.reason}.")
    if config.text is None:
        return shown, notes
    shown = msgspec.structs.replace(shown, model_config=config.text, builds=not config.reason)
    if manifest.state.without_optimizer or fw.layers.compile_arguments(root.obj) is None:
        return shown, notes
    try:
        return _with_training(shown, walk, manifest, redactor), notes
    except Exception as error:
        cause = printable(str(error).strip().partition("\n")[0].partition(". ")[0], 200)
        return shown, notes or [f"{NOTE}loads the model, but not its optimizer: {cause}."]


@contextlib.contextmanager
def for_readers_with_custom_objects() -> Iterator[None]:
    """Within the block, the view has compile settings that name the user's losses and metrics.

    Keras's own files do, and so open only with `custom_objects` or `compile=False`. Elsewhere, such
    settings are left out, so that a plain `load_model` opens the file.
    """
    token = _has_custom_objects.set(True)
    try:
        yield
    finally:
        _has_custom_objects.reset(token)


def _with_training(
    shown: StockView, walk: Walk, manifest: Manifest, redactor: Redactor
) -> StockView:
    """The view with the compile settings and the optimizer's state, or an error if they fail."""
    fw, model = walk.fw, next(iter(walk)).obj
    if fw.objects.facts(type(model)).defines("compile"):
        raise ValueError("the model has a compile method of its own")
    with warnings.catch_warnings(action="ignore"):
        text = fw.stock.training_config(model)
    if text is None:
        return shown
    if _has_credential(text, redactor, has_own_keys=True):
        raise ValueError("its compile settings hold a credential")
    is_known = _has_custom_objects.get()
    stock_trials.try_compile_settings(fw, model, text, with_custom_objects=is_known)
    variables = fw.stock.optimizer_weights(model.optimizer)
    named = _named(walk, variables)
    if len(named) < len(variables) or not all(path in manifest.tensors for _, path in named):
        raise ValueError("not all of its variables are stored")
    return msgspec.structs.replace(shown, training_config=text, optimizer=named)


def _named(walk: Walk, variables: list[Any]) -> list[tuple[str, str]]:
    """Each variable's name in stock Keras's file, with its path in ours."""
    # The parts of a partitioned variable have one node, which a reader without parts wants once.
    firsts: dict[StateNode | None, Any] = {}
    found = ((walk.find(variable), variable) for variable in variables)
    nodes = [node for node, v in found if node is not None and firsts.setdefault(node, v) is v]
    names = _distinct(walk.fw.stock.weight_name(node.obj) for node in nodes)
    return [(name, node.path) for name, node in zip(names, nodes, strict=True)]


def _distinct(names: Iterable[str]) -> list[str]:
    """The names as they are, apart from any that HDF5 would refuse beside the earlier ones."""
    found, taken, groups = [], set[str](), set[str]()
    for name in names:
        group, framed = name.rpartition("/")[0], f"/{name}/"
        # A group that is known has been checked, with all those above it.
        above = [] if group in groups else list(paths.lineage(group))
        is_valid = "\0" not in name and "//" not in framed and "/./" not in framed
        if is_valid and name not in taken and name not in groups and taken.isdisjoint(above):
            groups.update(above)
        else:
            name = paths.unique(paths.escape(name) or "_", taken | groups)
        taken.add(name)
        found.append(name)
    return found


def _has_credential(config: str, redactor: Redactor, *, has_own_keys: bool = False) -> bool:
    """Whether a config has a known credential. With `has_own_keys`, also any other by its key."""
    secrets = (text for texts in redactor.withheld.values() for text in texts)
    texts = (s if isinstance(s, str) else s.decode(errors="replace") for s in secrets)
    if any(json.dumps(text) in config for text in texts):
        return True
    if has_own_keys:
        (finder := Redactor()).redacted(json.loads(config), "")
        return bool(finder.withheld)
    return False


def _model_config(walk: Walk, manifest: Manifest, obstacles: Obstacles, groups: object) -> _Config:
    """The config from which stock Keras rebuilds the model.

    The last save's serves again only if all that it was made from has just been read, and is the
    same: the records hold each layer's config and the graph, and the state has the rest.
    """
    fw, model, architecture = walk.fw, obstacles.nodes[0].obj, manifest.architecture
    if architecture is None:
        return _Config(None, "the architecture was not stored")
    state = manifest.state
    described = architecture, state.layers, state.variables, state.links, groups
    read = xxhash.xxh3_128_digest(msgspec.msgpack.encode(described))
    last_read, config = _last_configs.get(id(model), (None, _Config(None)))
    if read == last_read:
        return config
    records = list(reachable(architecture.records, [architecture.root], compiled=False).values())
    silent, loud = obstacles.to_config(records)
    if silent:
        return _Config(None, silent)
    try:
        with warnings.catch_warnings(action="ignore"):
            text = fw.stock.config(model)
    except Exception as error:
        return _Config(None, f"it cannot describe the model ({type(error).__name__})")
    is_all_said = _say_everything(records, obstacles.nodes)
    # Keras also writes the arguments of a constructor that kept no attribute of them.
    if not is_all_said and _has_credential(text, Redactor(), has_own_keys=True):
        return _Config(None, "its config holds a credential")
    config = _Config(text, loud or _failure(walk, records, text))
    if is_all_said:
        if id(model) not in _last_configs:
            weakref.finalize(model, _last_configs.pop, id(model), None)
        _last_configs[id(model)] = read, config
    return config


def _failure(walk: Walk, records: list[Record], config: str) -> str | None:
    """Why stock Keras would raise an error for this config, as for that of its own file."""
    if not walk.fw.stock.builds(config):
        return "it cannot read an argument of one of the layers back"
    has_globals = any(isinstance(record, Code) and record.globals for record in records)
    if walk.fw.name == "keras3" and '"__lambda__"' in config and has_globals:
        return "a lambda uses a global name, which it would not find"
    if any(isinstance(record, Part) for record in records):
        return "its layers share state in a way that a config cannot say"
    return None


def _say_everything(records: list[Record], inside: list[StateNode]) -> bool:
    """Whether the records leave nothing of stock Keras's config open.

    They do not show what the user's code does, an array's values or a vocabulary.
    """
    for record in records:
        if isinstance(record, Code):
            return False
        if isinstance(record, Symbol) and record.module.partition(".")[0] != "keras":
            return False
        if isinstance(record, Instance) and record.attached and record.attached.attributes:
            return False
    values = (value for record in records for value in values_of(record, compiled=False))
    return not array_paths(*values) and not any(node.is_accessor for node in inside)
