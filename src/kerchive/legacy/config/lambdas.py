"""Read the Lambda layers in a config, and say why any cannot be built."""

import ast
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from kerchive.display import printable, source_lines, table
from kerchive.errors import RebuildError, TrustError
from kerchive.introspection import lambdas
from kerchive.introspection.bytecode import reading
from kerchive.introspection.formulas.names import full_name
from kerchive.introspection.formulas.stored import OLD_MARK, Formulas
from kerchive.introspection.formulas.syntax import NoFormula
from kerchive.legacy.config import bytecode
from kerchive.legacy.config.ir import BACKEND_NAMES, Bytecode, Name, Translated
from kerchive.legacy.config.translating import MissingNames, Translator
from kerchive.snapshot.records import Record, Symbol
from kerchive.snapshot.values import Value

if TYPE_CHECKING:
    from kerchive.legacy.config.parser import Parser

_KEPT = ("name", "trainable", "dtype", "arguments", "batch_input_shape", "input_dtype")
_MOST_SHOWN = 5


@dataclass(frozen=True)
class _Stored:
    """A function as Keras stores it."""

    raw: bytes
    defaults: Any
    closure: list[Any]


@dataclass(frozen=True)
class _Refused:
    """A function that is no formula, and that may not or cannot be run."""

    source: str
    why: NoFormula
    is_of_this_python: bool


class LambdaParser:
    """Parses one file's Lambdas, and collects those that cannot be built for one error."""

    def __init__(self, parser: "Parser") -> None:
        self._parser, self._target = parser, parser.target
        self._unsupported: dict[str, str] = {}
        self._refused: dict[str, _Refused] = {}
        self._count_elsewhere = 0

    def layer(self, raw: dict[str, Any], config: dict[str, Any], stored_name: str) -> Any:
        """The spec of a Lambda layer."""
        found = self._parser.fields({key: config[key] for key in _KEPT if key in config})
        found["function"] = self._function(config, "function", config["name"])
        if config.get("mask") is not None:
            found["mask"] = self._function(config, "mask", f"{config['name']}_mask")
        if (shape := self._output_shape(config, found["function"])) is not None:
            found["output_shape"] = shape
        return self._parser.made(raw, found, "layers", stored_name)

    def elsewhere(self, raw: dict[str, Any], area: str) -> Any:
        """The spec of a lambda outside a Lambda layer, such as an activation."""
        self._count_elsewhere += 1
        return self._function({"function": raw}, "function", f"<lambda {self._count_elsewhere}>")

    def of_record(
        self, records: list[Record], index: int, decode: Callable[[Value], Any]
    ) -> Translated | None:
        """The spec of a record in a kerchive file from Keras 2, if it is a formula of data."""
        record = records[index]
        formula = Formulas(records).at(record.code if isinstance(record, Symbol) else index)
        if formula is None or formula.code.keyword_defaults is not None:
            return None
        code, held = formula.code, formula.code.globals | formula.code.closure
        libraries = {n: full_name(path) for n, path in formula.libraries.items() if n in held}
        values = {name: decode(value) for name, value in formula.values.items()}
        source, reads_mask = ast.unparse(formula.syntax.definition), formula.syntax.reads_mask
        name, defaults = code.name.removesuffix(".<lambda>"), decode(code.defaults)
        return Translated(name, source, libraries, values, defaults, True, reads_mask)

    def _function(self, config: dict[str, Any], key: str, given_as: str) -> Any:
        """A Lambda's "function" or its "mask". The caller's comes under the name `given_as`."""
        # A global that the caller gives may have a layer's name.
        if self._target.is_given(given_as) and callable(self._target.given.get(given_as, print)):
            return Name("", given_as)
        function = self._stored(config, key)
        if isinstance(function, _Stored):
            return self._from_bytecode(function, given_as)
        if isinstance(function, str):
            module = config.get("module" if key == "function" else f"{key}_module")
            return self._parser.name(function, "activations", module)
        return function

    def _stored(self, config: dict[str, Any], key: str) -> Any:
        """A function's bytecode with its values, or else whatever the config has in its place."""
        function = config[key]
        is_marked = isinstance(function, dict) and function.get("class_name") == "__lambda__"
        if is_marked:
            inner = function["config"]
            function = inner.get("value") or [inner.get(k) for k in ("code", "defaults", "closure")]
        function = self._parser.value(function)
        if isinstance(function, str) and config.get(f"{key}_type") == "lambda":
            function = function, None, None
        is_code = isinstance(function, list | tuple) and function and isinstance(function[0], str)
        if not is_code:
            return function
        code, defaults, closure = function
        return _Stored(lambdas.decoded(code), defaults, list(closure or ()))

    def _output_shape(self, config: dict[str, Any], function: Any) -> Any:
        """What a Lambda says of its output's shape. None leaves Keras to work that out."""
        if config.get("output_shape") is None:
            return None
        shape, parser = self._stored(config, "output_shape"), self._parser
        if isinstance(shape, _Stored):
            # Keras 3 cannot always work it out, as it tries floats in place of any input.
            try:
                name = f"{config['name']}_output_shape"
                return None if self._is_old(shape) else self._translated(shape, name)
            except NoFormula:
                return None
        # tf.keras paid no heed to it, so it may well be wrong.
        was_unused = parser.converts and not parser.stored.is_standalone
        if isinstance(shape, Name | str) or (was_unused and isinstance(function, Translated)):
            return None
        return tuple(shape) if all(map(np.isscalar, shape)) else shape

    def _is_old(self, function: _Stored) -> bool:
        return self._parser.is_old or OLD_MARK.encode() in function.raw

    def _translated(self, function: _Stored, name: str) -> Translated:
        found, is_old = reading.read(function.raw), self._is_old(function)
        translator = Translator(self._parser.stored, self._target, found, is_old=is_old)
        return translator.translated(name, function.defaults, function.closure)

    def _from_bytecode(self, function: _Stored, name: str) -> Translated | Bytecode:
        is_of_this_python = lambdas.is_of_this_python(function.raw)
        may_run = self._target.runs_code and is_of_this_python
        try:
            translated = self._translated(function, name)
            # The real TensorFlow takes more arguments than its stand-ins do.
            is_real = self._target.backend == "tensorflow" and "tf" in translated.libraries
            if not (may_run and is_real and OLD_MARK.encode() not in function.raw):
                return translated
        except NoFormula as why:
            if not may_run or isinstance(why, MissingNames):
                source = reading.read(function.raw).source
                self._refused[name] = _Refused(source, why, is_of_this_python)
            if isinstance(why, MissingNames):
                # It is never built, and tells `inspect` what is missing.
                return why.incomplete
        raw, ended_masks = function.raw, False
        if may_run and self._parser.converts:
            for used in bytecode.attributes_read(raw, BACKEND_NAMES):
                if f"keras.backend.{used}" not in self._target.operations:
                    self._unsupported[f"K.{used}"] = f"has no stand-in; {name} uses it"
            raw, ended_masks = bytecode.for_keras3(raw), bytecode.may_return_its_input(raw)
        is_old = self._is_old(function)
        return Bytecode(name, raw, function.defaults, function.closure, is_old, ended_masks)

    def check(self, unknown: dict[str, str]) -> None:
        """Raise one error for the Lambdas that cannot be built. It lists the `unknown` too."""
        if self._unsupported:
            raise RebuildError(
                f"{self._parser.stored.name} uses what Keras 3 does not have.\n"
                f"{table(self._unsupported | unknown)}\n"
                'Load it with into="tf_keras", or build the model yourself and use restore(). A '
                "Lambda's function can be given in custom_objects=, under its layer's name."
            )
        if self._refused:
            raise self._refusal(unknown)

    def _refusal(self, unknown: dict[str, str]) -> TrustError:
        """The error that shows each refused function, and the arguments that would load it."""
        reasons, wanted, shown = {}, [], dict[str, str]()
        for name, refused in self._refused.items():
            whose = "code stored in the file"
            whose = whose if refused.is_of_this_python else "bytecode of another Python version"
            reasons[name] = f"is {whose}, and {refused.why}"
            wanted += refused.why.missing if isinstance(refused.why, MissingNames) else [name]
            if refused.source and len(shown) < _MOST_SHOWN:
                shown.setdefault(refused.source, name)
        lines = [
            f"{self._parser.stored.name} has Lambdas that cannot be translated into operations."
        ]
        lines.append(table(reasons | unknown))
        for source, name in shown.items():
            lines += [f"{printable(name)} reads:", *(f"    {x}" for x in source_lines(source))]
        pairs = (f"{printable(ascii(name))}: ..." for name in dict.fromkeys([*wanted, *unknown]))
        lines.append(
            "Give each missing value under its name, or a Lambda's whole function under its "
            f"layer's name: custom_objects={{{', '.join(pairs)}}}"
        )
        refusals = self._refused.values()
        can_run = all(x.is_of_this_python and not isinstance(x.why, MissingNames) for x in refusals)
        if can_run:
            lines.append("Or, if you trust the file, pass: run_code=True")
        return TrustError("\n".join(lines), run_code=can_run)
