"""Keep of a snapshot's state what `only=` selects."""

from collections.abc import Sequence

from kerchive.display import printable
from kerchive.errors import UsageError
from kerchive.snapshot import paths
from kerchive.snapshot.manifest import Manifest
from kerchive.state.live_codec import LiveTensors
from kerchive.state.locate import Locator, Selection
from kerchive.state.walk import Walk


def keep_only(walk: Walk, manifest: Manifest, tensors: LiveTensors, only: Sequence[str]) -> None:
    """Take the rest out of the manifest and the tensors. The patterns are those of a restore."""
    state = manifest.state
    for node in walk:
        node.stored = node.path
    wanted = Selection(only, Locator(state))
    wanted.settle(walk)
    kept = {node.path for node in walk if wanted.has(node)}
    leaves = [*state.variables, *state.values]
    kept.update(filter(wanted.has_stored, leaves))
    if not any(path in kept and not path.startswith(paths.STATE) for path in leaves) and not any(
        pattern.startswith(paths.STATE) for pattern in only
    ):
        raise UsageError(f"only={printable(repr(list(only)))} selects no state. Nothing was saved.")
    state.left_out = [path for path in leaves if path not in kept]
    state.variables = {path: flag for path, flag in state.variables.items() if path in kept}
    state.values = {path: value for path, value in state.values.items() if path in kept}
    # An optimizer of which nothing is kept is left as it is by a restore.
    above = {step for path in state.variables for step in paths.lineage(path)}
    state.optimizers = {path: info for path, info in state.optimizers.items() if path in above}
    for info in state.optimizers.values():
        info.slots = {n: [p if p in kept else None for p in slot] for n, slot in info.slots.items()}
    # So that a file of adapters does not list the settings of the whole model.
    dropped = {*state.layers, paths.OPTIMIZER} - above - kept
    owners = dropped | above | kept
    manifest.settings = {
        path: text
        for path, text in manifest.settings.items()
        if next((step for step in paths.lineage(path) if step in owners), "") not in dropped
    }
    tensors.keep(set(manifest.needed_tensors()))
