"""Give the weights of an old file the paths of a live model, so that they restore like any."""

from collections.abc import Mapping
from typing import Any

from kerchive.frameworks import Framework
from kerchive.legacy.binding import checkpoints, classic, from_tf_keras, optimizers, trees
from kerchive.legacy.binding.binder import Binder
from kerchive.legacy.readers.stored import KerasContent
from kerchive.snapshot import Snapshot

__all__ = ["Binder", "bind", "from_tf_keras"]


def bind(
    fw: Framework,
    stored: KerasContent,
    roots: dict[str, Any],
    *,
    known: Mapping[str, Any] | None = None,
    rename: Mapping[str, str] | None = None,
) -> Snapshot:
    """A snapshot of the file's weights, under their paths in `roots`.

    `known` has the layers by their stored names, if the model was built from this very file.
    """
    if stored.check is not None:
        stored.check()
    binder = Binder(fw, stored, roots, is_loading=known is not None)
    if stored.tracked is not None:
        checkpoints.bind(binder, stored.tracked.root, rename or {})
        return binder.snapshot()
    placed = []
    if stored.tree is not None:
        trees.bind(binder, stored.tree)
    elif stored.groups is not None and "" in roots:
        placed = classic.bind(binder, roots[""], known, rename or {})
    else:
        binder.expects_weights = False
    optimizers.bind_classic(binder, placed, rename or {})
    return binder.snapshot()
