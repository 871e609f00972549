"""What the stages of a tf.data pipeline are made of, without reading any of their elements.

A stage's Python object knows its inputs and its settings. The datasets that its functions make are
nodes of their graphs. Those that it captures, or has as elements, are known only as variant
tensors, which TensorFlow can turn into graphs.
"""

import graphlib
import itertools
import re
import weakref
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf
import xxhash
from tensorflow.core.framework.dataset_options_pb2 import Options
from tensorflow.python.framework import op_def_registry

from kerchive.frameworks.tf_steps import draws

# Stages that change neither the elements nor their order.
TRANSPARENT = ("Prefetch", "Options")
_RESHUFFLE_FLAGS = ("reshuffle_each_iteration", "rerandomize_each_iteration")
# Attributes that differ between processes, on any operation.
_GENERATED = frozenset({"token", "shared_name", "container", "seed", "seed2"})
# A stage's settings that differ between processes, or that affect its speed alone.
_IGNORED = _GENERATED | {
    *("name", "metadata", "variant_tensor_attr", "seed_generator", "cache", "filename"),
    *("num_parallel_calls", "buffer_output_elements", "prefetch_input_elements", "parallel_copy"),
    *("deterministic", "sloppy", "use_inter_op_parallelism", "preserve_cardinality"),
    *("force_synchronous", "use_unbounded_threadpool", "output_shapes", "output_types"),
}


@dataclass(eq=False)
class Shuffle:
    """A stage whose order moves on at each pass."""

    seeds: list[int]
    # Its Python object, or else the name of the resource that holds its position.
    stage: "weakref.ref[Any] | None" = None
    generator: str | None = None

    def may_be(self, other: "Shuffle") -> bool:
        """Whether both are the very same stage; True where that can no longer be told."""
        if self.seeds != other.seeds:
            return False
        if self.stage is not None and other.stage is not None:
            return self.stage() is not None and self.stage() is other.stage()
        names = {self._generator_name(), other._generator_name()}
        return None in names or len(names) == 1

    def _generator_name(self) -> str | None:
        stage = None if self.stage is None else self.stage()
        if self.generator is None and stage is not None:
            found = StageContents()
            found.add_dataset(stage._variant_tensor)
            if found.shuffles:
                self.generator = found.shuffles[-1].generator
        return self.generator


@dataclass
class StageContents:
    """What a stage holds that is not among its inputs."""

    # The operations that its functions run, at any depth.
    operations: set[str] = field(default_factory=set)
    seeds: list[int] = field(default_factory=list)
    # Not the shuffles that a function makes: those are new at each call, and so repeat themselves.
    shuffles: list[Shuffle] = field(default_factory=list)
    is_unseeded: bool = False
    # Whether one of its functions has a stateful random operation without a seed.
    draws_unseeded: bool = False
    is_unordered: bool = False
    is_unreadable: bool = False
    has_parallel_interleave: bool = False
    # What it was made from, by name.
    settings: dict[str, Any] = field(default_factory=dict)
    # The tensors of many strings among those, of which `settings` has a digest.
    strings: dict[str, Any] = field(default_factory=dict)
    # For its function and what that captures, digests in which arrays of floats are rounded.
    rounded: dict[str, str] = field(default_factory=dict)
    # The variables that its own function uses.
    variables: list[Any] = field(default_factory=list)

    def add_dataset(self, variant: Any) -> str:
        """Take in the dataset in a variant tensor, and return its digest."""
        try:
            # The policy lets stateful operations through.
            text = tf.raw_ops.DatasetToGraphV2(input_dataset=variant, external_state_policy=1)
            definition = tf.compat.v1.GraphDef.FromString(text.numpy())
            (result,) = (node.name for node in definition.node if node.op == "_Retval")
            return _GraphReader(self, definition.library).digest(definition.node, [result], None)
        except Exception:
            # Not every stage can be serialised, nor can more than 2 GB.
            self.is_unreadable = True
            return "unknown"

    def add(self, name: str, value: Any) -> None:
        """Take in one of a stage's attributes."""
        if isinstance(value, bool | int | float | str):
            self.settings[name] = value
        elif isinstance(value, list | tuple | dict):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                self.add(f"{name}.{key}", item)
        elif type(value).__name__ == "StructuredFunctionWrapper":
            library, code = value.function.graph.as_graph_def().library, value.function.function_def
            self.settings[name] = _GraphReader(self, library).function_digest(code)
            roughly = _GraphReader(StageContents(), library, rounds=True)
            self.rounded[name] = roughly.function_digest(code)
            self.add(f"{name}.captured", value.function.captured_inputs)
            self.variables += value.function.variables
        elif isinstance(value, tf.RaggedTensor | tf.SparseTensor):
            self.add(name, tf.nest.flatten(value, expand_composites=True))
        elif isinstance(value, tf.Tensor) and value.dtype == tf.variant:
            datasets = tf.unstack(tf.reshape(value, [-1])) if value.shape.rank else [value]
            self.settings[name] = _digest([self.add_dataset(dataset) for dataset in datasets])
        elif isinstance(value, tf.Tensor) and value.dtype != tf.resource:
            self.settings[name] = _plain(value)
            if value.dtype == tf.string and value.shape.rank:
                self.strings[name] = value
            elif ".captured" in name and value.dtype.is_floating and value.shape.rank:
                self.rounded[name] = _digest([_rounded(value.numpy())])


def _plain(tensor: Any) -> Any:
    """A tensor as a scalar or a read-only view; many strings, as their digest."""
    if tensor.dtype == tf.string:
        if tensor.shape.rank == 0:
            return tensor.numpy().decode(errors="backslashreplace")
        return _digest(itertools.chain([tensor.shape.as_list()], tensor.numpy().flat))
    # Unlike numpy(), this does not copy.
    array = np.asarray(getattr(tensor, "_numpy", tensor.numpy)()).view()
    array.flags.writeable = False
    return array if array.ndim else array.item()


def _rounded(array: Any) -> bytes:
    """Floats to 8 bits of the largest. `adapt` sums in the order of a shuffle, and rounds by it."""
    exponent = np.frexp(np.abs(array.astype(np.float64)).max(initial=0))[1]
    step = 2.0 ** (int(exponent) - 8)
    # Adding 0 turns -0 into 0.
    return bytes((np.round(array.astype(np.float64) / step) * step + 0).tobytes())


def _digest(parts: Any) -> str:
    hasher = xxhash.xxh3_64()
    for part in parts:
        data = part if isinstance(part, bytes) else repr(part).encode()
        hasher.update(len(data).to_bytes(8, "little"))
        hasher.update(data)
    return hasher.hexdigest()


def kind_of(name: str) -> str:
    """A stage's kind, such as "Map", from the name of its class or its operation."""
    return re.sub(r"^_|Parallel|Dataset|V\d+$", "", name)


def _is_ignored(kind: str, setting: str) -> bool:
    return setting in _IGNORED or (setting == "buffer_size" and "Shuffle" not in kind)


def unwrapped(dataset: Any) -> Any:
    """The stage that a class such as TextLineDataset stands for, and whose inputs it hides."""
    for value in vars(dataset).values():
        if isinstance(value, tf.data.Dataset) and value._variant_tensor is dataset._variant_tensor:
            return unwrapped(value)
    return dataset


_contents: "weakref.WeakKeyDictionary[Any, StageContents]" = weakref.WeakKeyDictionary()
_own_shuffles: "weakref.WeakKeyDictionary[Any, Shuffle]" = weakref.WeakKeyDictionary()


def contents_of(stage: Any) -> StageContents:
    """What a stage holds, worked out once for each stage."""
    if stage not in _contents:
        found, kind = StageContents(), kind_of(type(stage).__name__)
        try:
            for name, value in _attributes(stage, kind).items():
                if not _is_ignored(kind, name):
                    found.add(name, value)
        except Exception:
            # A stage of a kind that we do not know must not end the training.
            found.is_unreadable = True
        _contents[stage] = found
    return _contents[stage]


def _attributes(stage: Any, kind: str) -> dict[str, Any]:
    found = {name.lstrip("_"): value for name, value in vars(stage).items()}
    if kind == "Variant":
        found["dataset"] = stage._variant_tensor
    if kind in ("Tensor", "TensorSlice", "List"):
        specs = [s for s in tf.nest.flatten(stage.element_spec) for _ in s._flat_tensor_specs]
        pairs = zip(found["tensors"], itertools.cycle(specs))
        is_sliced = kind == "TensorSlice"
        found["tensors"] = [_decoded(tensor, spec, is_sliced=is_sliced) for tensor, spec in pairs]
    return found


def _decoded(tensor: Any, spec: Any, *, is_sliced: bool) -> Any:
    """A ragged or sparse element out of its variant tensor. Any other tensor as it is."""
    if tensor.dtype != tf.variant or isinstance(spec, tf.data.DatasetSpec):
        return tensor
    return (spec._batch(None) if is_sliced else spec)._from_compatible_tensor_list([tensor])


def _has_seeds(stage: Any) -> bool:
    # A shuffle must have them, so that another name for them is an error.
    return hasattr(stage, "_seed2") or type(stage).__name__ == "_ShuffleDataset"


def own_seeds(stage: Any) -> list[int]:
    """The two seeds of a stage that has them, or else none."""
    return [int(stage._seed), int(stage._seed2)] if _has_seeds(stage) else []


def own_shuffle(stage: Any) -> Shuffle | None:
    """The stage itself, if its order moves on at each pass."""
    # To a shuffle, None means True. ShuffleAndRepeat has no such flag, and always moves on.
    if "Shuffle" in type(stage).__name__ and _has_seeds(stage):
        is_moving = getattr(stage, "_reshuffle_each_iteration", None) is not False
    else:
        is_moving = bool(getattr(stage, "_rerandomize", None))
    if not is_moving:
        return None
    return _own_shuffles.setdefault(stage, Shuffle(own_seeds(stage), weakref.ref(stage)))


class _GraphReader:
    """Reads graphs that share a library of functions into a `StageContents`."""

    def __init__(self, found: StageContents, library: Any, *, rounds: bool = False) -> None:
        self._found, self._rounds = found, rounds
        self._functions = {function.signature.name: function for function in library.function}
        self._digests: dict[str, str] = {}

    def function_digest(self, function: Any) -> str:
        signature = function.signature
        if signature.name not in self._digests:
            self._found.operations.update(node.op for node in function.node_def)
            self._found.draws_unseeded |= any(
                draws({node.op}) and not _has_seed_attribute(node) for node in function.node_def
            )
            results = [function.ret[result.name] for result in signature.output_arg]
            arguments = [argument.name for argument in signature.input_arg]
            self._digests[signature.name] = self.digest(function.node_def, results, arguments)
        return self._digests[signature.name]

    def digest(self, nodes: Any, results: list[str], arguments: list[str] | None) -> str:
        """A digest of how `results` are computed, in which no name has a part.

        `arguments` is None for the graph of a dataset that exists outside any function.
        """
        by_name = {node.name: node for node in nodes}
        digests = {name: str(position) for position, name in enumerate(arguments or ())}

        def of(source: str) -> str:
            name, _, output = source.partition(":")
            if name in by_name and "Dataset" in by_name[name].op:
                return digests[name]
            return f"{digests[name]}:{output}"

        sources = {node.name: [_producer(s) for _, s in _inputs(node)] for node in nodes}
        for name in graphlib.TopologicalSorter(sources).static_order():
            if (node := by_name.get(name)) is None:
                continue
            is_stage, kind = "Dataset" in node.op, kind_of(node.op)
            if is_stage:
                self._note(node, by_name, is_shared=arguments is None)
            if is_stage and kind in TRANSPARENT:
                digests[name] = of(node.input[0])
                continue
            parts = [self._called(node.op) or (kind if is_stage else node.op)]
            for key, source in _inputs(node):
                if not (is_stage and _is_ignored(kind, key)):
                    parts.append(of(source))
            for key in sorted(node.attr):
                is_ignored = _is_ignored(kind, key) if is_stage else key in _GENERATED
                if not is_ignored and not key.startswith("_"):
                    parts += key, self._attribute(node.attr[key])
            digests[name] = _digest(parts)
        return _digest(map(of, results))

    def _called(self, name: str) -> str:
        return self.function_digest(self._functions[name]) if name in self._functions else ""

    def _attribute(self, value: Any) -> Any:
        if functions := [value.func] if value.HasField("func") else value.list.func:
            return [self._called(function.name) for function in functions]
        if value.tensor.resource_handle_val:
            return "resource"
        is_array = self._rounds and value.tensor.tensor_shape.dim
        if is_array and tf.as_dtype(value.tensor.dtype).is_floating:
            return _rounded(tf.make_ndarray(value.tensor))
        return value.SerializeToString(deterministic=True)

    def _note(self, node: Any, by_name: dict[str, Any], *, is_shared: bool) -> None:
        """Record what a dataset's node says about its order."""
        found, attributes = self._found, node.attr

        def is_set(flag: str) -> bool:
            return flag in attributes and bool(attributes[flag].b)

        if "deterministic" in attributes and attributes["deterministic"].s == b"false":
            found.is_unordered = True
        if "serialized_options" in attributes:
            options = Options.FromString(attributes["serialized_options"].s)
            found.is_unordered |= options.HasField("deterministic") and not options.deterministic
        found.is_unordered |= is_set("sloppy")
        found.has_parallel_interleave |= "ParallelInterleave" in node.op
        inputs = {key: by_name.get(_producer(source)) for key, source in _inputs(node)}
        if "seed2" not in inputs:
            return
        given = [inputs["seed"], inputs["seed2"]]
        seeds = [number for source in given for number in _integers(source, by_name)]
        found.seeds += seeds
        if all(source and source.op == "Const" for source in given) and not any(seeds):
            found.is_unseeded = True
        if is_shared and any(map(is_set, _RESHUFFLE_FLAGS)):
            holder = inputs.get("seed_generator")
            handles = holder.attr["value"].tensor.resource_handle_val if holder else []
            found.shuffles.append(Shuffle(seeds, generator=handles[0].name if handles else None))


def _has_seed_attribute(node: Any) -> bool:
    return any(name in node.attr and node.attr[name].i for name in ("seed", "seed2"))


def _producer(source: str) -> str:
    return source.partition(":")[0]


def _inputs(node: Any) -> list[tuple[str, str]]:
    """A node's data inputs: the name of each parameter, and where its value comes from."""
    names = []
    for parameter in getattr(op_def_registry.get(node.op), "input_arg", ()):
        count = 1
        if parameter.number_attr:
            count = node.attr[parameter.number_attr].i
        elif parameter.type_list_attr:
            count = len(node.attr[parameter.type_list_attr].list.type)
        names += [parameter.name] * count
    sources = [source for source in node.input if not source.startswith("^")]
    return list(zip(itertools.chain(names, itertools.repeat("")), sources, strict=False))


def _integers(node: Any, by_name: dict[str, Any]) -> list[int]:
    """The integer constants that a node's value is computed from."""
    found, pending, seen = [], [node], set()
    while pending:
        if (node := pending.pop()) is None or node.name in seen:
            continue
        seen.add(node.name)
        pending += (by_name.get(_producer(source)) for _, source in _inputs(node))
        if node.op == "Const":
            tensor = node.attr["value"].tensor
            if tf.as_dtype(tensor.dtype).is_integer and not tensor.tensor_shape.dim:
                found.append(int(tf.make_ndarray(tensor)))
    return found
