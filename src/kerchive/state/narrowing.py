"""Round a live snapshot's variables, for `dtype=`."""

from kerchive.snapshot import rounding
from kerchive.state.snapshot import LiveSnapshot


def round_variables(live: LiveSnapshot, dtype: str) -> rounding.Change:
    """Have the variables read as `dtype`. Returns the largest change in what this worker holds."""
    tensors, manifest = live.tensors, live.manifest
    plain = (path for path in manifest.state.variables if path not in tensors.replicas)
    targets = rounding.targets(manifest, plain, dtype)
    held = (region for path in targets for region in tensors.local_regions(path))
    arrays = ((region.path, tensors.read_regions([region])[0]) for region in held)
    change = rounding.largest_change(arrays, targets)
    rounding.record(manifest, targets)
    for path, target in targets.items():
        tensors.round(path, target)
    return change
