"""Find what a formula's names stand for in the libraries, and how its operations are meant."""

import ast
import importlib
from collections.abc import Callable
from typing import Any

from kerchive.frameworks import Framework
from kerchive.introspection.formulas import names, stored
from kerchive.introspection.formulas.evaluating import Member, Semantics
from kerchive.introspection.formulas.stored import Formula

# It is imported by name, like the stand-ins that a file names, as it needs Keras 3.
_OLD_SEMANTICS = "kerchive.legacy.stand_ins.lambdas"


class Libraries:
    """The libraries of one formula. `here` gives the name that a stored module has now."""

    def __init__(self, fw: Framework, formula: Formula, here: Callable[[str], str]) -> None:
        self._fw, self._formula, self._here = fw, formula, here
        self._module = formula.code.module
        self._has_stand_ins = False

    def scope(self) -> dict[str, Any]:
        """The modules and the functions of libraries among the globals and in the closure."""
        held = self._formula.code.globals.keys() | self._formula.code.closure.keys()
        return {n: self._find(path) for n, path in self._formula.libraries.items() if n in held}

    def members(self) -> dict[ast.expr, Member]:
        """What each use of a library stands for."""
        paths = {use.node: self._formula.path_of(use) for use in self._formula.syntax.uses}
        return {n: Member(names.full_name(p), self._find(p)) for n, p in paths.items() if p}

    def semantics(self) -> Semantics:
        """TensorFlow's, if the formula was written for its tensors. Ask after `members`."""
        if self._fw.name == "keras3" and (self._has_stand_ins or self._module == stored.OF_KERAS2):
            found: Semantics = importlib.import_module(_OLD_SEMANTICS).TensorFlowSemantics()
            return found
        return Semantics()

    def _find(self, path: str) -> Any:
        """The object at a dotted path, which begins like a name that formulas may use."""
        path = self._usable(path)
        self._has_stand_ins |= names.is_stand_in(path)
        try:
            return _follow(path)
        except (AttributeError, ImportError):
            if not path.startswith("tensorflow."):
                raise
            return _follow(path.replace("tensorflow.", "tensorflow.compat.v1.", 1))

    def _usable(self, path: str) -> str:
        """A path, or that of its stand-in where the library cannot serve."""
        name = names.full_name(path)
        package, dot, rest = name.partition(".")
        is_ours = self._module in (stored.OF_KERAS2, stored.OF_KERAS3) or names.is_stand_in(path)
        if self._fw.name == "keras2":
            keras = self._fw.objects.keras.__name__
            spelled = f"{keras}{dot}{rest}" if package == "keras" else name
            return spelled if is_ours else self._here(path)
        if self._fw.backend == "tensorflow" and not is_ours:
            return path
        if package == "tensorflow":
            return f"{names.OLD_TENSORFLOW}{dot}{rest}"
        # Under its own name, Keras 3 has a `backend` with a few settings and no operations.
        if name.startswith("keras.backend") and (is_ours or path != name):
            return names.OLD_BACKEND + name.removeprefix("keras.backend")
        is_old = self._module == stored.OF_KERAS2 or path.startswith(names.OLD_KERAS)
        if package == "keras" and is_old:
            return f"{names.OLD_KERAS}{dot}{rest}"
        return name


def _follow(path: str) -> Any:
    """What a dotted path leads to. A module is imported where it is not an attribute yet."""
    reached, *steps = path.split(".")
    found = importlib.import_module(reached)
    for step in steps:
        reached += f".{step}"
        is_absent = hasattr(found, "__path__") and not hasattr(found, step)
        found = importlib.import_module(reached) if is_absent else getattr(found, step)
    return found
