"""The rules for kerchive's own older files. A manifest is upgraded once, when its file is opened.

The rest of kerchive reads only the newest form. Where an old file lacks something that cannot be
worked out, a migration says so in the manifest, and that excuses this file alone.
"""

from collections.abc import Callable

from kerchive.migrations import architecture, names, state
from kerchive.snapshot.manifest import FORMAT_VERSION, Manifest

# Each step, after the newest format version that needs it. A step changes the manifest in place.
# One release wrote both version 1 and version 2, so the two share their steps.
_STEPS: list[tuple[int, Callable[[Manifest], None]]] = [
    (2, names.rename_modules),
    (2, architecture.mark_unset_as_unknown),
    (2, architecture.move_input_specs),
    (2, state.add_graph_constants),
    (2, state.mark_unknown_splits),
    (2, state.mark_gaps),
    (2, state.mark_library_caches),
    (2, state.mark_state_under_functions),
]


def upgrade(manifest: Manifest) -> None:
    """Bring a manifest that has passed its checks to the newest form.

    `format_version` stays that of the file. `upgraded_from` gets it too, and keeps it when
    `convert` writes the manifest again in the newest version.
    """
    if manifest.format_version >= FORMAT_VERSION:
        return
    manifest.upgraded_from = manifest.upgraded_from or manifest.format_version
    for version, step in _STEPS:
        if manifest.format_version <= version:
            step(manifest)
