"""The places in Keras 2 and 3 where `patch_keras` takes over, and taking it out again."""

import contextlib
import functools
import importlib.abc
import importlib.util
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from kerchive.frameworks import hooks

PACKAGES = ("keras", "tf_keras")
Undo = Callable[[], object]


class _ThreadState(threading.local):
    # Whether Keras is doing a part of a call of kerchive's, and must do it as it always did.
    is_stock = False
    # Whether a ModelCheckpoint is saving through kerchive.
    is_in_checkpoint = False


_thread = _ThreadState()


@contextlib.contextmanager
def _flag(name: str) -> Iterator[None]:
    previous = getattr(_thread, name)
    setattr(_thread, name, True)
    try:
        yield
    finally:
        setattr(_thread, name, previous)


def unpatched() -> contextlib.AbstractContextManager[None]:
    """Within the block, Keras's saving and loading functions are its own on this thread."""
    return _flag("is_stock")


def without_folders() -> contextlib.AbstractContextManager[None]:
    """Within the block, ModelCheckpoint makes no folder, neither for the file nor for a worker."""
    return _flag("is_in_checkpoint")


class KerasPackage:
    """The private parts of one imported Keras. It may be used while TensorFlow is importing it."""

    def __init__(self, package: str) -> None:
        self._package = package
        self.keras = sys.modules[package]
        self.is_keras2 = self.keras.__version__.startswith("2.")

    def _private(self, module: str) -> Any:
        return importlib.import_module(f"{self._package}.src.{module}")

    def may_overwrite(self, name: str) -> bool:
        """Ask on the terminal, as Keras does for `overwrite=False`."""
        return bool(self._private("utils.io_utils").ask_to_proceed_with_overwrite(name))

    def is_safe(self, safe_mode: bool | None) -> bool:
        """Whether a load may run no code. `enable_unsafe_deserialization` outranks the argument."""
        ambient = self._private("saving.serialization_lib").in_safe_mode()
        return ambient is not False and safe_mode is not False

    def safe_mode(self, is_safe: bool) -> Any:
        """A context that sets Keras's safe mode, for a function that has no such argument."""
        return self._private("saving.serialization_lib").SafeModeScope(is_safe)

    def is_in_graph_mode(self) -> bool:
        """Whether variables have their values in a session, where only Keras 2 reaches them."""
        if not self.is_keras2:
            return False
        return not sys.modules["tensorflow"].compat.v1.executing_eagerly_outside_functions()

    def ambient_objects(self) -> dict[str, Any]:
        """The custom objects that are registered, or given by a `custom_object_scope`."""
        registration = self._private("saving.object_registration")
        if self.is_keras2:
            scoped = vars(registration._THREAD_LOCAL_CUSTOM_OBJECTS)
        else:
            state = self._private("backend.common.global_state")
            scoped = state.get_global_attribute("custom_objects_scope_dict", {})
        return {**registration.get_custom_objects(), **scoped}

    def build_metrics(self, model: Any) -> None:
        """Make a model's metrics, as Keras 2's save and load do, for `metrics_names` to list."""
        if self.is_keras2 and getattr(model, "optimizer", None) is not None:
            self._private("saving.legacy.saving_utils").try_build_compiled_arguments(model)

    def download_from_hub(self, url: str) -> str:
        """The local folder of an `hf://` model, fetched as Keras 3 fetches it."""
        if (hub := self._private("saving.saving_lib").huggingface_hub) is None:
            raise ImportError("Loading from hf:// needs the package huggingface_hub. Install it.")
        folder: str = hub.snapshot_download(
            repo_id=url.removeprefix("hf://"),
            library_name="keras",
            library_version=self.keras.__version__,
        )
        return folder

    def patch(
        self,
        functions: Mapping[str, hooks.Handler],
        model_methods: Mapping[str, hooks.Handler],
        checkpoint_methods: Mapping[str, hooks.Handler],
    ) -> Undo:
        """Send Keras's functions to handlers, which get the original first."""
        with contextlib.ExitStack() as undo:
            for name, handler in functions.items():
                undo.callback(_replace(getattr(self._home_of(name), name), handler))
            for name, method in model_methods.items():
                undo.callback(_set_method(self.keras.Model, name, method))
            for name, handler in checkpoint_methods.items():
                undo.callback(_replace(vars(self.keras.callbacks.ModelCheckpoint)[name], handler))
            for function, answer in self._folder_functions():
                undo.callback(_replace(function, _answering_in_checkpoint(answer)))
            return undo.pop_all().close

    def _home_of(self, function: str) -> Any:
        if function != "model_from_json":
            return self._private("saving.saving_api")
        return self._private("saving.legacy.model_config" if self.is_keras2 else "models.model")

    def _folder_functions(self) -> list[tuple[Any, Callable[..., Any]]]:
        """What ModelCheckpoint prepares folders with, each with what makes it do nothing."""
        if not self.is_keras2:
            return [(self._private("utils.file_utils").exists, lambda path: True)]
        of_workers = self._private("distribute.distributed_file_utils")
        return [
            (sys.modules["tensorflow.python.lib.io.file_io"].file_exists_v2, lambda path: True),
            (of_workers.write_filepath, lambda path, strategy: path),
            (of_workers.remove_temp_dir_with_filepath, lambda path, strategy: None),
        ]


def _replace(function: Any, handler: hooks.Handler) -> Undo:
    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        def dispatch(*args: Any, **kwargs: Any) -> Any:
            if _thread.is_stock:
                return original(*args, **kwargs)
            return handler(original, *args, **kwargs)

        return dispatch

    return hooks.replace_body(function, wrap)


def _answering_in_checkpoint(answer: Callable[..., Any]) -> hooks.Handler:
    def handler(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # A model's own `save` method may look at files too, and must be told the truth.
        is_asked = _thread.is_in_checkpoint and _caller() in _CHECKPOINT_METHODS
        return (answer if is_asked else original)(*args, **kwargs)

    return handler


_CHECKPOINT_METHODS = ("_save_model", "_get_file_path", "_maybe_remove_file")


def _caller() -> str:
    """The name of the function that has called a replaced one."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals["__name__"] == __name__:
        frame = frame.f_back
    # That is the replaced function's own frame.
    return frame.f_back.f_code.co_name if frame.f_back else ""


def _set_method(cls: type, name: str, handler: hooks.Handler) -> Undo:
    """Give a class a method. The handler's original is None if the class has had none."""
    own, original = vars(cls).get(name), getattr(cls, name, None)

    @functools.wraps(handler)
    def method(*args: Any, **kwargs: Any) -> Any:
        return handler(original, *args, **kwargs)

    del method.__wrapped__
    setattr(cls, name, method)
    return functools.partial(delattr, cls, name) if own is None else lambda: setattr(cls, name, own)


class _ImportWatcher(importlib.abc.MetaPathFinder):
    """Tells of each Keras that is imported from now on, as soon as its import ends."""

    def __init__(self, action: Callable[[KerasPackage], None]) -> None:
        self._action = action

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in PACKAGES:
            return None
        others = (f for f in sys.meta_path if f is not self and hasattr(f, "find_spec"))
        spec: Any = next(filter(None, (f.find_spec(name, path, target) for f in others)), None)
        if spec is None or spec.origin is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_tell(module: Any) -> None:
            del spec.loader.exec_module
            execute(module)
            if self in sys.meta_path:
                self._action(KerasPackage(name))

        spec.loader.exec_module = execute_and_tell
        return spec


def for_each_keras(action: Callable[[KerasPackage], None]) -> Undo:
    """Run `action` on each Keras, now or when it is imported. Returns what ends the watch.

    Importing one here would fix its back end before the script has chosen.
    """
    for package in filter(sys.modules.get, PACKAGES):
        action(KerasPackage(package))
    sys.meta_path.insert(0, watcher := _ImportWatcher(action))
    return functools.partial(sys.meta_path.remove, watcher)
