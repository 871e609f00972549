"""Make a formula's function from records, as a load does, with no Keras."""

import base64
import json
import types
from pathlib import Path

from kerchive.architecture.building.code import CodeRunner
from kerchive.architecture.building.formulas import Libraries
from kerchive.introspection.formulas.stored import Formulas
from kerchive.snapshot.records import Code, Import
from kerchive.snapshot.values import Ref

_NO_KERAS = types.SimpleNamespace(name="keras3", backend="numpy")


def bytecode():
    """The marshalled code of each function in `functions.py`, by its Python and its name."""
    stored = json.loads(Path(__file__).with_name("bytecode.json").read_text())
    return {v: {n: base64.b64decode(x) for n, x in each.items()} for v, each in stored.items()}


def function_of(source):
    """The function of some source that may use `np` and `math`. None if it is no formula."""
    code = Code("function", "__main__", "<lambda>", source, globals={"np": Ref(1), "math": Ref(2)})
    formula = Formulas([code, Import("numpy"), Import("math")]).at(0)
    if formula is None:
        return None
    return CodeRunner(lambda value: value, "").formula(formula, Libraries(_NO_KERAS, formula, str))
