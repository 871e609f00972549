"""The MLflow flavor "kerchive": any Keras model as one file, with a pyfunc to serve it."""

import importlib.metadata
import os
import sys
import tempfile
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import mlflow
from mlflow.models import Model

from kerchive import frameworks
from kerchive.display import printable
from kerchive.errors import ExistsError, FormatError, FormatWarning, RebuildError, UnsavableError
from kerchive.integrations import environment_consent, own_code
from kerchive.integrations.mlflow_pyfunc import Predictor, signature_of
from kerchive.introspection import origins
from kerchive.loading import checks
from kerchive.loading.load import load
from kerchive.saving.save import save
from kerchive.tools.open import open as open_archive
from kerchive.version import __version__

FLAVOR_NAME = "kerchive"

_MODULE = "kerchive.mlflow"
_FILENAME = "model.h5"
_DATA = f"data/{_FILENAME}"
# The content of each module that a model has used, as a downloaded one may be deleted later.
_modules_read: dict[Path, bytes] = {}


def get_default_pip_requirements(model: Any) -> list[str]:
    """kerchive, the model's Keras and back end, and the libraries of its classes, all pinned.

    Examples:
        >>> kerchive.mlflow.get_default_pip_requirements(model)[0]
        'kerchive==...'
    """
    fw = frameworks.of(frameworks.unwrapped(model))
    modules = {symbol.module for symbol, _ in own_code.symbols_of(model)}
    packages = {fw.objects.keras.__name__, fw.backend, "numpy"}
    packages.update(module.partition(".")[0] for module in modules if origins.is_library(module))
    if fw.backend == "jax":
        packages.update(("jaxlib", "scipy"))
    providers = importlib.metadata.packages_distributions()
    names = {name for package in packages - {"kerchive"} for name in providers.get(package, ())}
    # A local version, such as "+cpu", is on no index.
    pins = (f"{name}=={importlib.metadata.version(name).partition('+')[0]}" for name in names)
    return [f"kerchive=={__version__}", *sorted(pins)]


def _save_file(model: Any, file: Path, *, code: bool | None, **options: Any) -> None:
    """Save, by default with the source of those classes that no package would bring."""
    symbols = own_code.symbols_of(model) if code is None else []
    if any(origins.is_users(symbol.module) for symbol, _ in symbols):
        try:
            save(model, file, code=True, **options)
            return
        except UnsavableError as error:
            message = f"The model is saved without its source, so a server must import it. {error}"
            warnings.warn(message, FormatWarning, stacklevel=3)
    save(model, file, code=bool(code), **options)


def _lines(requirements: str | Iterable[str] | None) -> list[str]:
    """Requirements that are given as a list, or as the path of a file."""
    return [f"-r {requirements}"] if isinstance(requirements, str) else list(requirements or ())


def save_model(
    model: Any,
    path: str | os.PathLike[str],
    *,
    signature: Any = None,
    input_example: Any = None,
    code: bool | None = None,
    code_paths: Sequence[str] | None = None,
    state: Mapping[str, Any] | None = None,
    metadata: dict[str, Any] | None = None,
    pip_requirements: str | Iterable[str] | None = None,
    extra_pip_requirements: str | Iterable[str] | None = None,
    conda_env: Any = None,
    mlflow_model: Any = None,
) -> None:
    """Save a model, with its optimizer, as an MLflow model in a new local folder.

    Args:
        model: Any Keras model. On several workers, one of them makes this call.
        path: The folder.
        signature: By default it is worked out from `input_example`, or else from the model's
            inputs. False leaves it out.
        input_example: A batch, as an array or a dict of arrays.
        code: Whether the file holds the source of your classes. By default it does if some are
            from no installed package.
        state: As for `kerchive.save`.

    The other arguments are those of every MLflow flavor.

    Examples:
        >>> kerchive.mlflow.save_model(model, "flavor")

    Signatures and code:
        - A subclassed model does not record its input types, so give it an `input_example` unless
          they are `float32`. Several inputs or outputs go by name.
        - A process imports a module of `code_paths` only once, so it refuses a model that needs
          another version of that module.
    """
    model = frameworks.unwrapped(model)
    fw = frameworks.of(model)
    if os.path.isfile(path) or (os.path.isdir(path) and os.listdir(path)):
        raise ExistsError(f"{printable(path)} exists. MLflow needs a new or empty folder.")
    if conda_env is None and pip_requirements is None:
        pip_requirements = [*get_default_pip_requirements(model), *_lines(extra_pip_requirements)]
        extra_pip_requirements = None
    if isinstance(input_example, list | tuple):
        input_example = Predictor(model).named(input_example)
    if signature is None:
        signature = signature_of(model, input_example)
    described = mlflow_model or Model()
    described.add_flavor(
        FLAVOR_NAME, data=_DATA, kerchive_version=__version__, keras=fw.version, backend=fw.backend
    )
    with tempfile.TemporaryDirectory(prefix="kerchive-") as folder:
        _save_file(model, file := Path(folder, _FILENAME), code=code, state=state, cluster=False)
        mlflow.pyfunc.save_model(
            os.fspath(path),
            loader_module=_MODULE,
            data_path=str(file),
            code_paths=code_paths and list(code_paths),
            mlflow_model=described,
            signature=signature or None,
            input_example=input_example,
            metadata=metadata,
            pip_requirements=pip_requirements,
            extra_pip_requirements=extra_pip_requirements,
            conda_env=conda_env,
        )


def log_model(
    model: Any, artifact_path: str | None = None, *, name: str | None = None, **options: Any
) -> Any:
    """Log a model to the active run, and return MLflow's `ModelInfo`.

    It takes the arguments of `save_model`, and MLflow's own, such as `registered_model_name`.

    Examples:
        >>> import mlflow
        >>> with mlflow.start_run():
        ...     info = kerchive.mlflow.log_model(model, name="net")
        >>> model = kerchive.mlflow.load_model(info.model_uri)
    """
    flavor = importlib.import_module(_MODULE)
    return Model.log(None, flavor, name=name or artifact_path or "model", model=model, **options)


def load_model(
    model_uri: str | os.PathLike[str],
    dst_path: str | None = None,
    *,
    custom_objects: Mapping[str, Any] | Iterable[Any] | None = None,
    trusted: str | Iterable[str] = (),
    run_code: bool = False,
    compile: bool = True,
) -> Any:
    """The Keras model at any URI of MLflow's, such as "models:/name/1", ready to train on.

    `dst_path` is a folder to download to. The other arguments are those of `kerchive.load`.

    kerchive's other functions do not take `runs:/` or `models:/` URIs.

    Examples:
        >>> kerchive.mlflow.save_model(model, "flavor")
        >>> len(kerchive.mlflow.load_model("flavor").layers)
        2
    """
    uri, trusted = os.fspath(model_uri), checks.names_in(trusted, "trusted")
    folder = Path(mlflow.artifacts.download_artifacts(uri, dst_path=dst_path))
    if FLAVOR_NAME not in (flavors := Model.load(str(folder)).flavors):
        raise FormatError(
            f"{printable(uri)} has the flavors {printable(', '.join(flavors))}, and not "
            f'"{FLAVOR_NAME}". Load it with the module that logged it.'
        )
    shipped = {entry.stem for entry in folder.glob("code/*")} - {"__pycache__"}
    # Whatever lies there could be imported, so all of it needs consent.
    is_allowed = run_code is True or shipped <= {name.partition(".")[0] for name in trusted}
    if shipped and is_allowed and str(folder / "code") not in sys.path:
        sys.path.append(str(folder / "code"))
    model = load(
        folder / _DATA,
        custom_objects=custom_objects,
        trusted=trusted,
        run_code=run_code,
        compile=compile,
        cluster=False,
    )
    _refuse_other_code(folder)
    return model


def _refuse_other_code(folder: Path) -> None:
    """Raise if a module of `code_paths` is in use in another version: Python imports only one."""
    for file in folder.glob("code/**/*.py"):
        name = ".".join(file.relative_to(folder / "code").with_suffix("").parts)
        module = sys.modules.get(name.removesuffix(".__init__"))
        used = Path(getattr(module, "__file__", None) or file)
        if used.is_file():
            _modules_read[used] = used.read_bytes()
        if _modules_read.get(used) != file.read_bytes():
            raise RebuildError(
                f"The model would run {printable(used)}, which is not the {printable(name)} that "
                "was logged with it. Load it in a process that has no other. To use it with that "
                f"code, give {printable(folder / _DATA, 400)} to kerchive.load."
            )


def load_pyfunc(path: str) -> Predictor:
    """What `mlflow.pyfunc.load_model` and `mlflow models serve` predict with."""
    if not sys.modules.get("keras"):
        with open_archive(path) as archive:
            os.environ.setdefault("KERAS_BACKEND", archive.writer.backend)
    with environment_consent.from_environment() as consent:
        model = load(
            path, trusted=consent.trusted, run_code=consent.run_code, compile=False, cluster=False
        )
    _refuse_other_code(Path(path).parents[1])
    return Predictor(model)
