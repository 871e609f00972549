"""Read the Lambda layers in a config."""

from typing import TYPE_CHECKING, Any

import numpy as np

from kerchive.display import printable, table
from kerchive.errors import RebuildError, TrustError
from kerchive.introspection import lambdas
from kerchive.legacy.config import bytecode
from kerchive.legacy.config.ir import BACKEND_NAMES, Bytecode, Name

if TYPE_CHECKING:
    from kerchive.legacy.config.parser import Parser


class LambdaParser:
    """Parses one file's Lambdas, and collects those that cannot be built for one error."""

    def __init__(self, parser: "Parser") -> None:
        self._parser = parser
        self._unsupported: dict[str, str] = {}
        self._foreign_lambdas: list[str] = []

    def layer(self, raw: dict[str, Any], config: dict[str, Any], stored_name: str) -> Any:
        """The spec of a Lambda layer."""
        fields = self._parser.fields(self._lambda(config))
        return self._parser.made(raw, fields, "layers", stored_name)

    def elsewhere(self, raw: dict[str, Any], area: str) -> Any:
        """The spec of a lambda outside a Lambda layer, such as an activation."""
        return self._parser.spec(raw, area)

    def _function(self, config: dict[str, Any], key: str, given_as: str) -> Any:
        """A Lambda's "function" or its "mask". The caller's comes under the name `given_as`."""
        function = config[key]
        if isinstance(function, dict) and function.get("class_name") == "__lambda__":
            function = [function["config"].get(key) for key in ("code", "defaults", "closure")]
        function = self._parser.value(function)
        if self._parser.target.is_given(given_as):
            return Name("", given_as)
        if isinstance(function, str) and config.get(f"{key}_type") != "lambda":
            module = config.get("module" if key == "function" else f"{key}_module")
            function = self._parser.name(function, "activations", module)
        if isinstance(function, Name):
            return function
        code, defaults, closure = (function, None, None) if isinstance(function, str) else function
        raw, ended_masks = lambdas.decoded(code), False
        if not lambdas.is_of_this_python(raw):
            self._foreign_lambdas.append(given_as)
        elif self._parser.converts and self._parser.target.runs_code:
            for name in bytecode.attributes_read(raw, BACKEND_NAMES):
                if f"keras.backend.{name}" not in self._parser.target.operations:
                    self._unsupported[f"K.{name}"] = f"has no stand-in; {given_as} uses it"
            raw, ended_masks = bytecode.for_keras3(raw), bytecode.may_return_its_input(raw)
        is_old = self._parser.is_old or bytecode.OLD_MARK.encode() in raw
        return Bytecode(given_as, raw, defaults, list(closure or ()), is_old, ended_masks)

    def _lambda(self, config: dict[str, Any]) -> dict[str, Any]:
        kept = ("name", "trainable", "dtype", "arguments", "batch_input_shape", "input_dtype")
        found = {key: config[key] for key in kept if key in config}
        function = self._function(config, "function", config["name"])
        if config.get("mask") is not None:
            found["mask"] = self._function(config, "mask", f"{config['name']}_mask")
        shape = config.get("output_shape")
        is_code = config.get("output_shape_type", "raw") != "raw" or "__lambda__" in str(shape)
        if (
            not is_code
            and not isinstance(shape := self._parser.value(shape), Name)
            and shape is not None
        ):
            found["output_shape"] = tuple(shape) if all(map(np.isscalar, shape)) else shape
        return found | {"function": function}

    def check(self, unknown: dict[str, str]) -> None:
        """Raise one error for the Lambdas that cannot be built. It lists the `unknown` too."""
        if self._unsupported:
            raise RebuildError(
                f"{self._parser.stored.name} uses what Keras 3 does not have.\n"
                f"{table(self._unsupported | unknown)}\n"
                'Load it with into="tf_keras", or build the model yourself and use restore(). A '
                "Lambda's function can be given in custom_objects=, under its layer's name."
            )
        if self._foreign_lambdas:
            reasons = dict.fromkeys(self._foreign_lambdas, "is bytecode of another Python version")
            pairs = ", ".join(f"{printable(ascii(name))}: ..." for name in self._foreign_lambdas)
            raise TrustError(
                f"{self._parser.stored.name} has Lambda layers that cannot be run, even with "
                "run_code=True."
                f"\n{table(reasons | unknown)}\n"
                f"Pass each one's function under its layer's name: custom_objects={{{pairs}}}"
            )
