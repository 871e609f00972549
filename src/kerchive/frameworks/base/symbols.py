"""The names of Keras's own classes and functions, and which of them any file may use."""

import sys
import types
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from kerchive.frameworks import preprocessing
from kerchive.frameworks.base.objects import Objects
from kerchive.snapshot.trust_requirements import RISKY_LAYERS

_FUNCTION_MODULES = ("activations", "losses", "metrics", "ops", "backend", "random")
# Functions of `applications` and `utils`, whose other functions download or open files.
_PREPARING = frozenset({"preprocess_input", "normalize", "to_categorical"})
_NOT_COMPUTATION = frozenset({"get", "serialize", "deserialize", "clear_session"})
_TENSORFLOW_MODULES = frozenset(
    {
        *("", "__operators__", "bitwise", "dtypes", "image", "linalg", "losses", "math", "nn"),
        "debugging",
        *("ragged", "random", "sets", "signal", "sparse", "strings", "spectral", "quantization"),
        *("linalg.experimental", "math.special", "nn.experimental", "random.experimental"),
    }
)
# Operations in those modules that run Python or touch files.
_TENSORFLOW_REFUSED = frozenset(
    {
        *("py_function", "numpy_function", "py_func", "print", "Print"),
        *("read_file", "write_file", "matching_files", "fixed_unigram_candidate_sampler"),
    }
)


class Symbols(ABC):
    """Names Keras's classes and functions, looks them up, and says which are safe to use.

    Names start with "keras" for either generation, so that they outlive a renamed package.
    """

    # Any file may build subclasses of these that Keras defines.
    kinds: tuple[type, ...]

    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self._keras = objects.keras

    @abstractmethod
    def _exported_name(self, symbol: Any) -> str | None:
        """The symbol's public name, such as "keras.layers.Dense". None if it has none."""

    def operations_with_stand_ins(self) -> frozenset[str]:
        """The names of TensorFlow's functions that this Keras can compute without TensorFlow."""
        return frozenset()

    def registered_name(self, symbol: Any) -> str | None:
        """The name that `register_keras_serializable` gave the symbol, if it has one."""
        name = self._keras.saving.get_registered_name(symbol)
        return str(name) if ">" in name else None

    def registered(self, name: str) -> Any:
        """The object that is registered with Keras under a name, or None."""
        return self._keras.saving.get_registered_object(name)

    def name_of(self, symbol: Any) -> tuple[str, str] | None:
        """The module and name of something of Keras's or TensorFlow's, public where possible."""
        if self._objects.is_keras(symbol):
            if isinstance(symbol, type) and ".backend." in symbol.__module__:
                # A back end's own variant, such as PyTorch's Adam, has the name of its original.
                twins = [c for c in symbol.__mro__ if c.__name__ == symbol.__name__]
                symbol = twins[-1]
            module, _, name = (self._exported_name(symbol) or "").rpartition(".")
            if module and self._find(module, name) is symbol:
                return module, name
            module = "keras." + symbol.__module__.partition(".")[2]
            return (
                (module, symbol.__qualname__)
                if self._find(module, symbol.__qualname__) is symbol
                else None
            )
        if (getattr(symbol, "__module__", None) or "").startswith("tensorflow."):
            name = _tensorflow_exports().get_canonical_name_for_symbol(
                symbol, add_prefix_to_v1_names=True
            )
            if name:
                module, _, name = f"tensorflow.{name}".rpartition(".")
                return module, name
        return None

    def module_name(self, module: types.ModuleType) -> str:
        """The name that imports `module`. `tf.keras` stands for whichever Keras is in use."""
        if type(module).__name__ == "KerasLazyLoader":
            return str(module.Model.__module__.partition(".")[0])
        return module.__name__

    def _find(self, module: str, name: str) -> Any:
        """Look a name up in what Keras has already imported."""
        real = self._keras.__name__ + module.removeprefix("keras")
        if module.startswith("keras.src."):
            found = sys.modules.get(real)
            steps = [name]
        else:
            found = self._keras
            steps = [*module.split(".")[1:], name]
        for step in steps:
            is_module = isinstance(found, types.ModuleType)
            found = getattr(found, step, None) if is_module else None
        return found

    def lookup(self, module: str, name: str) -> Any:
        """Any public or private name of Keras's, or exported name of TensorFlow's."""
        package = module.partition(".")[0]
        if package == "tensorflow":
            return _tensorflow_exports().get_symbol_from_name(f"{module}.{name}".partition(".")[2])
        if package != "keras":
            return None
        found = self._find(module, name)
        if found is None and module.startswith("keras.src."):
            # Private classes move between modules from one release to the next.
            area = self._keras.__name__ + "." + ".".join(module.split(".")[1:3])
            homes = [vars(m) for path, m in list(sys.modules.items()) if path.startswith(area)]
            classes = {home[name] for home in homes if isinstance(home.get(name), type)}
            found = classes.pop() if len(classes) == 1 else None
        return found

    def harmless(self, module: str, name: str) -> Any:
        """The class or function, if its kind is one that only computes; otherwise None."""
        found = self.lookup(module, name)
        if module.partition(".")[0] == "tensorflow":
            is_holder = (module, name) == ("tensorflow", "Module")
            return found if is_holder or _is_tensorflow_operation(module, name, found) else None
        if not self._objects.is_keras(found):
            return None
        if isinstance(found, type):
            return found if issubclass(found, self.kinds) else None
        path = (self._exported_name(found) or "").split(".")
        computes = len(path) > 2 and (path[1] in _FUNCTION_MODULES or path[-1] in _PREPARING)
        if computes and path[1] == "backend":
            computes = hasattr(found, "_tf_fallback_dispatchers")
        return found if computes and path[-1] not in _NOT_COMPUTATION else None

    def risk(self, cls: type, config: Mapping[str, Any] | None) -> str | None:
        """Why building `cls` needs consent, if it does. None stands for a config not known."""
        for ancestor in cls.__mro__:
            if ancestor.__name__ in RISKY_LAYERS and self._objects.is_keras(ancestor):
                return RISKY_LAYERS[ancestor.__name__]
        takes_path = preprocessing.takes_vocabulary(self._objects, cls) and self._objects.is_keras(
            cls
        )
        if takes_path and (config is None or not _is_listed(config.get("vocabulary"))):
            return "reads its vocabulary from a path"
        return None


def _is_listed(vocabulary: Any) -> bool:
    return vocabulary is None or isinstance(vocabulary, list | tuple)


def _tensorflow_exports() -> Any:
    from tensorflow.python.util import tf_export

    return tf_export


def _is_tensorflow_operation(module: str, name: str, found: Any) -> bool:
    area = module.removeprefix("tensorflow").removeprefix(".").removeprefix("compat.v1")
    return (
        area.removeprefix(".") in _TENSORFLOW_MODULES
        and name not in _TENSORFLOW_REFUSED
        # The mark of a function that can be applied to a symbolic tensor.
        and hasattr(found, "_tf_fallback_dispatchers")
    )
