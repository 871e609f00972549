"""What the call stack says about the work that a save has interrupted.

Python runs a signal's handler on the main thread, on top of whatever that was doing.
"""

import dis
import functools
import inspect
import signal
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

from kerchive.errors import UsageError

_KERAS = ("keras.", "tf_keras.")
# Keras's functions that change or create variables one after another.
_CHANGING = frozenset(
    {
        *("apply", "apply_gradients", "finalize_variable_values", "_apply_to_ema_optimizers"),
        *("_swap_variables", "set_weights", "load_weights"),
        *("build", "build_wrapper", "_maybe_build", "_symbolic_build"),
    }
)
_TRACING = frozenset({"trace_function", "func_graph_from_py_func"})
# Python's functions that hold a lock without which no thread can start.
_LOCKING = {
    "threading": ("start", "_stop", "enumerate", "active_count"),
    "concurrent.futures.thread": ("submit",),
}


def refusal(what: str) -> UsageError:
    """The error for a call that came at a moment when the state cannot be read."""
    return UsageError(
        f"{what}, so nothing was done. To save on a signal during fit, use "
        "kerchive.Checkpoint(url, signals=[signal.SIGUSR1]), or have the handler set a flag, and "
        "save from a callback or from your own loop."
    )


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def has_interrupted(matches: Callable[[FrameType], bool]) -> bool:
    """Whether we are called from a signal's handler that has interrupted a frame that `matches`."""
    # Frames further out are left alone: reading their locals would keep those alive.
    inner: list[FrameType] = []
    for frame in _stack():
        if inner and matches(frame):
            if any(map(_is_handler, inner)):
                return True
            inner.clear()
        if not _module_of(frame).startswith(("kerchive.", "contextlib")):
            inner.append(frame)
    return False


def _is_handler(frame: FrameType) -> bool:
    """Whether a frame is a signal's handler, by its arguments or by being installed as one.

    Either sign may be missing: a handler can delete its arguments, or uninstall itself.
    """
    arguments = inspect.getargvalues(frame)
    given = [arguments.locals.get(name) for name in arguments.args]
    if isinstance(rest := arguments.locals.get(arguments.varargs or ""), tuple):
        given += rest
    if any(value is frame.f_back for value in given):
        return True
    return any(_code_of(signal.getsignal(n)) is frame.f_code for n in signal.valid_signals())


def _code_of(handler: Any) -> CodeType | None:
    while isinstance(handler, functools.partial):
        handler = handler.func
    if callable(handler) and not inspect.isroutine(handler):
        handler = handler.__call__
    return getattr(handler, "__code__", None)


def require_threads() -> None:
    """Refuse a handler's call that would wait for ever for a thread to start."""
    if has_interrupted(lambda frame: frame.f_code.co_name in _LOCKING.get(_module_of(frame), ())):
        raise refusal("A signal's handler has interrupted the start or the end of a thread")


def require_whole_state() -> None:
    """Refuse a handler's save if only some variables are updated, or none can be read."""
    if has_interrupted(_changes_variables):
        raise refusal("A signal's handler has interrupted the update or the building of variables")
    if has_interrupted(_traces):
        raise refusal("A signal's handler has interrupted the tracing of a function")


def _changes_variables(frame: FrameType) -> bool:
    module, name = _module_of(frame), frame.f_code.co_name
    if module.startswith("torch.optim."):
        return name in ("step", "wrapper")
    return name in _CHANGING and module.startswith(_KERAS)


def _traces(frame: FrameType) -> bool:
    module = _module_of(frame)
    if module.startswith("tensorflow."):
        return frame.f_code.co_name in _TRACING or not sys.modules["tensorflow"].executing_eagerly()
    return module == "torch._dynamo.convert_frame"


def notes() -> list[str]:
    """What the report of a save must say about the moment at which it was made."""
    if not has_interrupted(_runs_training_step):
        return []
    return [
        "Training will not go on bit for bit: a signal's handler saved in the middle of a step."
    ]


def _runs_training_step(frame: FrameType) -> bool:
    code = frame.f_code
    if code.co_name in ("fit", "train_on_batch"):
        return frame.f_lineno in _lines_that_train(code)
    return code.co_name == "train_step"


@functools.cache
def _lines_that_train(code: CodeType) -> set[int | None]:
    """The lines of `fit` or `train_on_batch` that call the training function."""
    found = (i for i in dis.get_instructions(code) if _loads(i, "train_function"))
    return {instruction.positions.lineno for instruction in found if instruction.positions}


def _loads(instruction: dis.Instruction, *names: str) -> bool:
    return instruction.opname in ("LOAD_ATTR", "LOAD_METHOD") and instruction.argval in names


def require_between_steps(model: Any) -> None:
    """Refuse to bring back a state that JAX's trainer has given to a step.

    Its arrays may be gone. If they are not, the trainer would take them up again after the step,
    and lose that step's result.
    """
    for frame in _stack():
        is_in_step = "_jax_state" in frame.f_code.co_names and frame.f_lasti in _step(frame.f_code)
        if is_in_step and frame.f_locals.get("self") is model:
            raise refusal("On JAX, the model's variables cannot be read in the middle of a step")


@functools.cache
def _step(code: CodeType) -> range:
    """The offsets in a trainer's method from taking the state to putting the new one down."""
    start = None
    for instruction in dis.get_instructions(code):
        if start is None:
            if _loads(instruction, "_jax_state_synced", "_get_jax_state"):
                start = instruction.offset
        elif instruction.opname == "STORE_ATTR" and instruction.argval == "_jax_state":
            return range(start, instruction.offset + 1)
    return range(0)
