"""Copy the files of a `TensorBoard` callback from the chief's disk to the store."""

from pathlib import Path

from kerchive import stores
from kerchive.stores.upload import BytesPayload, Uploader


class EventFiles:
    """The files that appear or grow in a local folder from now on."""

    def __init__(self, folder: Path, target: stores.Address) -> None:
        self._folder, self._target = folder, target
        self._sent = self._sizes()

    def _sizes(self) -> dict[Path, int]:
        return {file: file.stat().st_size for file in self._folder.rglob("*") if file.is_file()}

    def upload(self) -> None:
        sizes = self._sizes()
        for file, _ in sizes.items() - self._sent.items():
            target = self._target
            for name in file.relative_to(self._folder).parts:
                target = target.child(name)
            # Read at once, as TensorBoard may still be adding to it.
            Uploader(overwrite=True, quiet=True).send(BytesPayload(file.read_bytes()), target)
        self._sent = sizes
