"""An open file of one of Keras's own formats."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import xxhash
from numpy.typing import NDArray

from kerchive.errors import UsageError
from kerchive.formats.base import ModelFile, StockConfigs
from kerchive.formats.in_memory import InMemoryFile
from kerchive.legacy.readers import optimizers, stock_needs, summary
from kerchive.legacy.readers.stored import KerasContent
from kerchive.snapshot import paths
from kerchive.snapshot.manifest import StockSupport, WriterInfo
from kerchive.snapshot.regions import Region
from kerchive.snapshot.summary import LayerSummary
from kerchive.snapshot.trust_requirements import TrustRequirements
from kerchive.stores import Reader


class KerasFile(InMemoryFile):
    """A file that lists weights by position. `legacy/binding/` finds their places in a model."""

    def __init__(self, stored: KerasContent, reader: Reader | None) -> None:
        framework: Any = "keras3" if stored.version >= (3,) else "keras2"
        super().__init__(
            stored.name,
            reader,
            stored.format,
            stored.arrays(),
            has_checksums=stored.check is not None or stored.tracked is not None,
            writer=WriterInfo("", framework, stored.keras, stored.backend, ""),
        )
        self.stored = stored
        # The open files that it is read from.
        self.parts = contextlib.ExitStack()

    def read_regions(self, wanted: Sequence[Region]) -> list[NDArray[Any]]:
        if self.stored.check is not None:
            self.stored.check()
        return super().read_regions(wanted)

    def close(self) -> None:
        self.parts.close()

    @property
    def identity(self) -> int:
        return xxhash.xxh3_64_intdigest(repr(self.stored.config).encode(), seed=super().identity)

    @property
    def has_architecture(self) -> bool:
        return self.stored.config is not None

    def layers(self) -> list[LayerSummary]:
        return summary.of(self.stored, list(self.manifest.tensors))

    def optimizers(self) -> dict[str, str]:
        found = dict.fromkeys(self.stored.optimizers, "unnamed") | super().optimizers()
        if (tracked := self.stored.tracked) is not None:
            for node, path in tracked.root.paths().items():
                if node.is_optimizer:
                    found[path] = optimizers.class_in(node.named_weights()) or "unnamed"
        if self.stored.optimizer is not None:
            found[paths.OPTIMIZER] = self.stored.optimizer.cls
        return found

    def trust_requirements(self) -> TrustRequirements:
        if not self.has_architecture:
            return super().trust_requirements()
        # Here, so that a command that does not ask starts quickly.
        from kerchive.introspection.consent import survey
        from kerchive.legacy.config import converting

        return survey(converting.without_keras(self.stored).manifest)

    def stock_view(self) -> StockSupport:
        if self.stored.kind and self.stored.tracked is None:
            return None
        is_of_keras3 = self.stored.groups is not None and self.stored.version >= (3,)
        fails = is_of_keras3 and not stock_needs.keras3_builds_classic(self.stored.config)
        return "model" if self.has_architecture and not fails else "weights"

    def stock_configs(self) -> StockConfigs:
        return StockConfigs(self.stored.config, self.stored.training, self.stored.tree is None)


def joined(architecture: ModelFile, weights: ModelFile) -> KerasFile:
    """One file's architecture and another's weights, to be shown as one file."""
    is_pair = architecture.has_architecture
    if not (is_pair and isinstance(architecture, KerasFile) and isinstance(weights, KerasFile)):
        raise UsageError(
            f"{architecture.name} and {weights.name} are not an architecture and weights that "
            "Keras wrote. Inspect each by itself."
        )
    ours, name = architecture.stored, f"{architecture.name} with {weights.name}"
    keras = ours.keras or weights.stored.keras
    stored = dataclasses.replace(
        weights.stored, name=name, keras=keras, config=ours.config, training=ours.training
    )
    found = KerasFile(stored, None)
    found.size = architecture.size + weights.size
    found.format = f"{architecture.format} and {weights.format}"
    return found
