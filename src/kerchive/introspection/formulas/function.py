"""The live object of a formula."""

import ast
import inspect
import types
from collections.abc import Mapping
from typing import Any

from kerchive.introspection.assignments import closure_of
from kerchive.introspection.formulas.evaluating import Evaluation, Member, Semantics
from kerchive.introspection.formulas.syntax import Syntax


class FormulaFunction:
    """Passes for a function, and evaluates its formula when it is called.

    It wraps a real function of the same source, which is never called. Keras and a later save look
    at that one's code, closure and globals, and so store it like any lambda.
    """

    __slots__ = ("__weakref__", "_function", "_members", "_semantics", "_syntax", "failure")
    _function: Any
    _members: Mapping[ast.expr, Member]
    _semantics: Semantics
    _syntax: Syntax
    # Why its last call failed, if it did. Keras hides that while it finds a Lambda's shape.
    failure: str | None

    # Without these, AutoGraph and `torch.compile` would run the real function in its place.
    autograph_info__ = None
    _torchdynamo_disable = True

    def __init__(
        self,
        function: types.FunctionType,
        syntax: Syntax,
        members: Mapping[ast.expr, Member],
        semantics: Semantics,
    ) -> None:
        object.__setattr__(self, "_function", function)
        object.__setattr__(self, "_syntax", syntax)
        object.__setattr__(self, "_members", members)
        object.__setattr__(self, "_semantics", semantics)
        object.__setattr__(self, "failure", None)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        object.__setattr__(self, "failure", None)
        try:
            return self._evaluate(args, kwargs)
        except Exception as error:
            object.__setattr__(self, "failure", f"{type(error).__name__}: {error}")
            raise

    def _evaluate(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        function = self._function
        if args and self._syntax.reads_mask:
            kwargs = self._semantics.keywords(args[0], kwargs)
        arguments = inspect.signature(function).bind(*args, **kwargs)
        arguments.apply_defaults()
        # They are read anew, as a restore or other code may have changed them.
        outside = {k: v for k, v in function.__globals__.items() if k != "__builtins__"}
        variables = outside | closure_of(function) | arguments.arguments
        return Evaluation(self._semantics, self._members, variables).run(self._syntax)

    def __getattribute__(self, name: str) -> Any:
        # These three are the ones that every class has of its own.
        if name in ("__class__", "__module__", "__doc__"):
            return getattr(self._function, name)
        return object.__getattribute__(self, name)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._function, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._function, name, value)

    def __copy__(self) -> "FormulaFunction":
        return self

    def __deepcopy__(self, memo: Any) -> "FormulaFunction":
        return self

    def __repr__(self) -> str:
        return f"<formula {self._function.__qualname__}>"
