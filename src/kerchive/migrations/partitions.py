"""Older releases stored each part of a partitioned TensorFlow variable by itself."""

import dataclasses
import itertools
from collections.abc import Mapping

import numpy as np
from msgspec.structs import replace

from kerchive.snapshot import Snapshot, paths, tensors
from kerchive.snapshot.tensors import AnyArray, LazyArray


def joined(snapshot: Snapshot, counts: Mapping[str, int]) -> Snapshot:
    """The snapshot with such parts joined. `counts` has each live variable's number of parts.

    The parts had no names, only their positions in their layer, in the order of the variables.
    """
    manifest = snapshot.manifest
    counts = {path: n for path, n in counts.items() if path not in manifest.tensors}
    if not counts:
        return snapshot
    arrays: dict[str, AnyArray] = {
        path: LazyArray(snapshot.tensors, path, info) for path, info in manifest.tensors.items()
    }
    variables = dict(manifest.state.variables)
    for path, count in counts.items():
        layer = path.rpartition("/")[0]
        unnamed = (p for p in variables if paths.is_unnamed(p) and p.rpartition("/")[0] == layer)
        if len(parts := list(itertools.islice(unnamed, count))) == count:
            arrays[path] = np.concatenate([arrays.pop(part) for part in parts])
            variables[path] = variables[parts[0]]
            for part in parts:
                del variables[part]
    infos = {path: tensors.info_of(array) for path, array in arrays.items()}
    manifest = replace(manifest, tensors=infos, state=replace(manifest.state, variables=variables))
    return dataclasses.replace(snapshot, manifest=manifest, tensors=tensors.ArrayTensors(arrays))
