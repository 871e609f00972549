"""What a file needs consent for."""

from dataclasses import dataclass, field

from kerchive.snapshot.records import Symbol

# Layers that act on something other than tensors, whatever their config.
RISKY_LAYERS = {
    "TFSMLayer": "loads a SavedModel from a path",
    "TorchModuleWrapper": "unpickles a PyTorch module",
    "TensorFlowOpLayer": "runs any TensorFlow operation",
}


@dataclass
class TrustRequirements:
    """What a file needs consent for, and the arguments of `load` that give it."""

    reasons: dict[str, str] = field(default_factory=dict)
    trusted: list[str] = field(default_factory=list)
    run_code: bool = False
    custom_objects: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.reasons)

    def add_module(self, label: str, module: str) -> None:
        self.reasons[label] = "would be imported"
        if module not in self.trusted:
            self.trusted.append(module)

    def add_code(self, label: str, reason: str = "is code stored in the file") -> None:
        self.reasons[label] = reason
        self.run_code = True

    def add_symbol(self, symbol: Symbol, *, importable: bool) -> None:
        is_local = "<locals>" in symbol.name
        if symbol.code is not None and (is_local or not importable):
            self.add_code(symbol.label)
        elif is_local or not symbol.module:
            why = "was defined inside a function" if is_local else "is not one of Keras's"
            self.reasons[symbol.label] = why
            self.custom_objects.append(symbol.name.rpartition(".")[2])
        else:
            self.add_module(symbol.label, symbol.module)
