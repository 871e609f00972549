"""Stand in for a Keras function on one thread, and leave it as it is on all others."""

import contextlib
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

# Called with the original function, and then with the caller's arguments.
Handler = Callable[..., Any]


def _trampoline(*args: Any, _kerchive_dispatch: Any, **kwargs: Any) -> Any:
    return _kerchive_dispatch(*args, **kwargs)


def replace_body(
    function: Any, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]
) -> Callable[[], None]:
    """Have a function run `wrap(original)` under all its names. Returns what undoes that."""
    code, keyword_defaults = function.__code__, function.__kwdefaults__
    original = types.FunctionType(
        code, function.__globals__, function.__name__, function.__defaults__
    )
    original.__kwdefaults__ = keyword_defaults
    function.__wrapped__ = original
    function.__kwdefaults__ = {**(keyword_defaults or {}), "_kerchive_dispatch": wrap(original)}
    function.__code__ = _trampoline.__code__

    def undo() -> None:
        function.__code__, function.__kwdefaults__ = code, keyword_defaults
        del function.__wrapped__

    return undo


class Hook(threading.local):
    """A replacement for some functions that holds for one thread, while it has a handler.

    Attaching changes the function for the rest of the process. With no handler, and on other
    threads, it calls the original.
    """

    handler: Handler | None = None

    @contextlib.contextmanager
    def handled_by(self, handler: Handler | None) -> Iterator[None]:
        """Within the block, send this thread's calls to `handler`."""
        previous, self.handler = self.handler, handler
        try:
            yield
        finally:
            self.handler = previous

    def _dispatcher(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def dispatch(*args: Any, **kwargs: Any) -> Any:
            if self.handler is None:
                return original(*args, **kwargs)
            return self.handler(original, *args, **kwargs)

        return dispatch

    def attach_to_method(self, cls: type, name: str) -> None:
        """Replace a class's method with one that goes through this hook."""
        setattr(cls, name, self._dispatcher(getattr(cls, name)))

    def attach_to_function(self, function: Any) -> None:
        """Replace a function's body, since Keras and its users import it under many names."""
        replace_body(function, self._dispatcher)
