"""A model on its way to another process, with the code that it needs."""

import io
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import xxhash
from pyspark import cloudpickle

from kerchive import frameworks
from kerchive.architecture.trust import Consent
from kerchive.errors import UnsavableError
from kerchive.loading.load import load
from kerchive.saving.save import save
from kerchive.tools.open import open as open_archive


@dataclass(frozen=True)
class SerializedModel:
    """A model as the bytes of a kerchive file, and what it takes to load them.

    Saved stages hold the names of its fields.
    """

    content: bytes = field(repr=False)
    framework: str
    backend: str
    # The modules that its classes come from.
    modules: list[str]
    # Classes that have no source to store, as in a script read from standard input.
    pickled: bytes | None = field(repr=False)

    @classmethod
    def of(cls, model: Any) -> "SerializedModel":
        fw, file, pickled = frameworks.of(model), io.BytesIO(), None
        try:
            save(model, file, code=True, cluster=False)
            has_code = True
        except UnsavableError:
            save(model, file, cluster=False)
            has_code = False
        with open_archive(file) as archive:
            needs = archive.needs_trust
        if not has_code:
            names = (
                n.removeprefix("__main__.") for n in needs.reasons if n.startswith("__main__.")
            )
            script = vars(sys.modules["__main__"])
            pickled = cloudpickle.dumps({name: script[name] for name in names if name in script})
        modules = [module for module in needs.trusted if module != "__main__"]
        return cls(file.getvalue(), fw.name, fw.backend, modules, pickled)

    @property
    def key(self) -> str:
        return xxhash.xxh3_128_hexdigest(self.content + (self.pickled or b""))

    @property
    def has_code(self) -> bool:
        return self.pickled is None

    def environment(self, given: Mapping[str, Any] | None) -> dict[str, str]:
        legacy = {"TF_USE_LEGACY_KERAS": os.environ.get("TF_USE_LEGACY_KERAS", "0")}
        return (
            {"KERAS_BACKEND": self.backend} | legacy | {k: str(v) for k, v in (given or {}).items()}
        )

    def open_with(self, consent: Consent) -> Any:
        """The model of a saved stage, which gets only the consent of whoever loads it."""
        if consent.run_code:
            return self.open(on_driver=True)
        return load(io.BytesIO(self.content), trusted=consent.trusted, cluster=False)

    def open(self, *, on_driver: bool = False, compile: bool = True) -> Any:
        return load(
            io.BytesIO(self.content),
            custom_objects=self.pickled and cloudpickle.loads(self.pickled),
            trusted=[*self.modules, "__main__"] if on_driver else self.modules,
            run_code=True,
            compile=compile,
            cluster=False,
        )
