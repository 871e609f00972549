"""Copy the files of a `TensorBoard` callback from the chief's disk to the store."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kerchive import stores
from kerchive.stores.upload import write_bytes


class EventFiles:
    """The event files that appear or grow in a local folder from now on."""

    def __init__(self, folder: str, url: str, options: Mapping[str, Any] | None) -> None:
        self._folder, self._target = Path(folder).resolve(), stores.address(url, options)
        # What TensorBoard writes straight to a store on disk is there already.
        self._on_disk = Path(url.removeprefix("file://")).resolve()
        self._sent = self._sizes()

    def _sizes(self) -> dict[Path, int]:
        files = self._folder.rglob("events.out.tfevents.*")
        return {f: f.stat().st_size for f in files if not f.is_relative_to(self._on_disk)}

    def upload(self) -> None:
        sizes = self._sizes()
        for file, _ in sizes.items() - self._sent.items():
            target = self._target
            for name in file.relative_to(self._folder).parts:
                target = target.child(name)
            # Read at once, as TensorBoard may still be adding to it.
            write_bytes(target, file.read_bytes())
        self._sent = sizes
