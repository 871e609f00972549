"""The state in a kerchive file from Keras 2, under the paths of the same model in Keras 3."""

from collections.abc import Mapping
from typing import Any

from kerchive.frameworks import Framework
from kerchive.legacy.binding.binder import Binder
from kerchive.legacy.readers import optimizers as tables
from kerchive.legacy.readers.stored import KerasContent
from kerchive.snapshot import Snapshot, paths
from kerchive.snapshot.codec import Decoder
from kerchive.snapshot.manifest import OptimizerInfo
from kerchive.snapshot.tensors import LazyArray

# Random streams differ between the two, and metrics start again with each epoch.
_LEFT_BEHIND = {"random_generator", "loss_scale", paths.METRICS, paths.STATE, "hyper", "m_cache"}
_LEFT_BEHIND |= {"current_learning_rate", paths.ATTRIBUTES}


def bind(fw: Framework, snapshot: Snapshot, model: Any, layers: Mapping[str, Any]) -> Snapshot:
    """The snapshot for `model`, whose `layers` are given by their paths in the file."""
    binder = Binder(fw, KerasContent(snapshot.name), {"": model}, is_loading=True)
    state, live = snapshot.manifest.state, {node.path: node for node in binder.walk}
    prefixes = {
        path: binder.path_of(layer.layer if type(layer).__name__ == "TimeMajor" else layer)
        for path, layer in layers.items()
    }
    for path in state.optimizers:
        prefixes[path] = path.replace("optimizer/optimizer", "optimizer/inner_optimizer")

    def moved(path: str) -> str:
        prefix = next((step for step in paths.lineage(path) if step in prefixes), "")
        found = prefixes.get(prefix, "") + path.removeprefix(prefix)
        # DepthwiseConv's variable was renamed, and SeparableConv's was not.
        renamed = found.removesuffix("depthwise_kernel") + "kernel"
        return renamed if found not in live and renamed in live else found

    # Nested models, and all models with compile=False, have no optimizer here.
    absent = {path for path in state.optimizers if moved(path) not in live}

    def is_wanted(path: str) -> bool:
        return _LEFT_BEHIND.isdisjoint(path.split("/")) and absent.isdisjoint(paths.lineage(path))

    for path in filter(is_wanted, state.variables):
        array = LazyArray(snapshot.tensors, path, snapshot.manifest.tensors[path])
        node = live.get(moved(path))
        binder.put_at(moved(path), array, bool(node and fw.variables.is_trainable(node.obj)))
    decoder = Decoder(snapshot.tensor)
    for path in filter(is_wanted, state.values):
        binder.put_value(moved(path), decoder.decode(state.values[path]))
    for path in state.optimizers.keys() - absent:
        if is_wanted(path):
            info, optimizer = state.optimizers[path], live[moved(path)].obj
            cls = type(optimizer).__name__
            names = tables.slot_names(cls, optimizer.get_config()) if tables.is_known(cls) else {}
            is_old = not info.slots.keys() & names.keys() or "v" in info.slots
            renamed = {old: new for new, old in names.items()} if is_old else {}
            slots = {
                renamed.get(n, n): [p and moved(p) for p in found]
                for n, found in info.slots.items()
            }
            if cls == "SGD" and "momentums" not in names:
                # Keras 2 makes momenta even where it uses none.
                for unused in slots.pop("momentums", ()):
                    del binder.state.variables[unused or ""]
            variables = info.variables and [p and moved(p) for p in info.variables]
            binder.state.optimizers[moved(path)] = OptimizerInfo(cls, variables, slots)
            own = ("learning_rate", "step_counter", "dynamic_scale", "u_product", "iterations")
            binder.unstored.update(f"{moved(path)}/{name}" for name in own)
    return binder.snapshot()
