"""The project's checks, and the environments that they run in. `nox --list` describes them.

The Makefile runs these sessions, several at a time. Every version is in `pyproject.toml`, under
`[dependency-groups]`. Arguments after `--` go to pytest, as in `nox -s test-jax -- -k golden`.
"""

import contextlib
import fcntl
import os
import shlex
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import nox

nox.options.default_venv_backend = "none"
nox.options.error_on_missing_interpreters = True
nox.options.sessions = ["lint", "test-fast"]

ROOT = Path(__file__).parent.resolve()
BUILD = ROOT / "build"
PROJECT = nox.project.load_toml(ROOT / "pyproject.toml")
# The main environment, with every back end. Most sessions run in it.
MAIN = ROOT / ".venv"
MAIN_PYTHON = MAIN / "bin" / "python"

PYTHON = os.environ.get("PYTHON") or "python3"
IS_QUICK = bool(os.environ.get("QUICK"))
IS_THOROUGH = bool(os.environ.get("KERCHIVE_THOROUGH"))

FLAVOURS = ("tf_keras", "jax", "torch", "tensorflow")
# The Pythons that we claim. 3.12.1 stands for those that start no thread at exit.
PYTHONS = ("3.11", "3.12.1", "3.13", "3.14")
# What each other release of Keras runs. An empty LEG runs all of these folders.
CORE = [f"tests/integration/{name}" for name in ("formats/native", "state", "runs", "training")]
SAMPLE = (
    "-k '(again and (lora or tied or tile or vae or accumulating_wrapper)) or golden"
    " or (ends_the_same and arrays_and)'"
)
LEG = [*shlex.split(os.environ.get("LEG", SAMPLE)), *CORE]
WITH_THREADS = [f"tests/unit/{name}" for name in ("introspection", "runs", "saving")]
AS_INSTALLED = "tests/integration/test_pythons.py"
NOTEBOOK = "tests/integration/test_notebook.py"
READERS = "tests/integration/readers"
ECOSYSTEM = "tests/integration/ecosystem"

# Nothing is compiled as it is installed, and the tests start hundreds of processes.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


# Installing


def group(name: str) -> tuple[str, ...]:
    return nox.project.dependency_groups(PROJECT, name)


def pinned() -> tuple[str, str]:
    """The arguments that hold an install to the group "pins"."""
    file = BUILD / "constraints.txt"
    with once(BUILD / "constraints-ready") as is_due:
        if is_due:
            file.write_text("\n".join(group("pins")))
    return "--constraint", str(file)


@contextlib.contextmanager
def once(stamp: Path) -> Iterator[bool]:
    """Yield whether a step is due, as `pyproject.toml` has changed since it was last done.

    A session that needs the same step meanwhile waits for it.
    """
    BUILD.mkdir(exist_ok=True)
    with (BUILD / f"{stamp.parent.name}-{stamp.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        changed = (ROOT / "pyproject.toml").stat().st_mtime
        is_due = not stamp.exists() or stamp.stat().st_mtime < changed
        yield is_due
        if is_due:
            stamp.touch()


def run(session: nox.Session, *command: object, **env: str) -> None:
    session.run(*map(str, command), env=env, external=True)


def uv_install(session: nox.Session, python: Path, *arguments: object) -> None:
    uv = Path(sys.executable).with_name("uv")
    run(session, uv, "--quiet", "pip", "install", "--python", python, *arguments)


def pip_install(session: nox.Session, python: Path, *arguments: str) -> None:
    run(session, python, "-m", "pip", "install", "--quiet", "--no-compile", *pinned(), *arguments)


def python_of(session: nox.Session) -> Path:
    """The interpreter of a session that has an environment of its own."""
    return Path(session.bin, "python")


def for_each(pattern: str, values: tuple[str, ...], **options: object) -> Callable[..., None]:
    """Make a session of a function for each value, named as the Makefile's target is."""

    def register(function: Callable[[nox.Session, str], None]) -> None:
        for value in values:

            def session(session: nox.Session, value: str = value) -> None:
                function(session, value)

            session.__doc__ = function.__doc__
            nox.session(name=pattern.format(value), **options)(session)

    return register


@nox.session(name="venv")
def main_environment(session: nox.Session) -> None:
    """Install .venv: every back end, every store's driver, and the tools."""
    with once(MAIN / "ready") as is_due:
        if not is_due:
            return
        if not session.run(PYTHON, "--version", silent=True).startswith("Python 3.11."):
            session.error(
                "The pinned frameworks need Python 3.11: run make with PYTHON=python3.11. "
                "make test-fast and make demo take any from 3.11."
            )
        run(session, PYTHON, "-m", "venv", MAIN)
        # With pip, which can be pointed at a CPU build of PyTorch. uv is much faster for the rest.
        pip_install(session, MAIN_PYTHON, "torch")
        extras = "jax,tensorflow,torch,tf-keras,s3,gcs,azure,hdfs,http,demo"
        uv_install(session, MAIN_PYTHON, *pinned(), "--editable", f".[{extras}]", *group("dev"))
        uv_install(session, MAIN_PYTHON, "--no-deps", *group("accumulator"))


@nox.session(name="venv-spark")
def add_spark(session: nox.Session) -> None:
    """Add Spark, and Hadoop's servers, to .venv."""
    main_environment(session)
    with once(MAIN / "spark-ready") as is_due:
        if is_due:
            uv_install(session, MAIN_PYTHON, *pinned(), *group("spark"))
            # The tests of clusters have no network to fetch them from.
            fetch = "from servers import hadoop; hadoop.install_servers()"
            run(session, MAIN_PYTHON, "-c", fetch, PYTHONPATH="tests/support")


def overlay(session: nox.Session, name: str) -> Path:
    """A folder with a group's packages and none that they need, to go ahead of .venv's."""
    main_environment(session)
    folder = BUILD / name
    with once(folder / "ready") as is_due:
        if is_due:
            shutil.rmtree(folder, ignore_errors=True)
            uv_install(session, MAIN_PYTHON, "--no-deps", "--target", folder, *group(name))
    return folder


def ecosystem(session: nox.Session) -> Path:
    # MLflow needs the pandas and the pyarrow that come with Spark.
    add_spark(session)
    return overlay(session, "ecosystem")


def pytest(
    session: nox.Session,
    *arguments: str,
    python: Path = MAIN_PYTHON,
    ahead: tuple[Path, ...] = (),
    is_confined: bool = False,
) -> None:
    """Run pytest, with the folders `ahead` on its path, and if confined with loopback alone."""
    if python == MAIN_PYTHON:
        main_environment(session)
    start = [python, "tests/support/confined.py", python] if is_confined else [python]
    options = "-q", "--disable-warnings", "--durations", "5"
    path = os.pathsep.join(filter(None, [*map(str, ahead), os.environ.get("PYTHONPATH")]))
    env = {"PYTHONPATH": path} if path else {}
    run(session, *start, "-m", "pytest", *options, *arguments, *session.posargs, **env)


# In .venv


@nox.session
def lint(session: nox.Session) -> None:
    """ruff, strict mypy and the import rules."""
    main_environment(session)
    for command in "ruff check .", "ruff format --check .", "mypy", "lint-imports --no-logo":
        tool, *arguments = command.split()
        run(session, MAIN / "bin" / tool, *arguments)


@for_each("test-{}", FLAVOURS)
def test(session: nox.Session, flavour: str) -> None:
    """One flavour's share of the tests that need Keras."""
    # The sessions of each Python run that file.
    left_out = [] if IS_THOROUGH else ["--ignore", AS_INSTALLED]
    pytest(session, "--keras", flavour, "tests/golden", "tests/integration", *left_out)


@nox.session(name="test-services")
def services(session: nox.Session) -> None:
    """The stores against real servers, and the built package in a fresh environment."""
    pytest(session, "--services", "--keras", "jax")


@for_each("cluster-{}", FLAVOURS)
def cluster(session: nox.Session, flavour: str) -> None:
    """Two workers, and Spark."""
    add_spark(session)
    pytest(session, "--cluster", "--keras", flavour, is_confined=True)


@for_each("on-keras-{}", ("3.12.0", "3.15.1"))
def on_keras(session: nox.Session, version: str) -> None:
    """Round trips and resumes on an earlier Keras 3."""
    pytest(session, "--keras", "jax", *LEG, ahead=(overlay(session, f"keras-{version}"),))


@nox.session(name="on-spark-3.5")
def on_spark_3(session: nox.Session) -> None:
    """A few tests of the estimator on Spark 3.5."""
    add_spark(session)
    chosen = "-k", "it_trains or from_a_url or nulls or short_epochs"
    tests = "--cluster", "--keras", "torch", "tests/integration/distributed/spark", *chosen
    pytest(session, *tests, ahead=(overlay(session, "spark-3.5"),), is_confined=True)


@nox.session(name="test-hub")
def hub(session: nox.Session) -> None:
    """Tiny KerasHub tasks, and objects of TensorFlow Probability and Optax."""
    folder, tests = overlay(session, "hub"), "tests/integration/others"
    # KerasHub feeds its tasks through Grain if that is installed, and otherwise through tf.data.
    pytest(session, "--keras", "jax", tests, ahead=(folder, ecosystem(session)))
    for flavour in ("torch", "tensorflow") if IS_THOROUGH else ("tensorflow",):
        pytest(session, "--keras", flavour, tests, ahead=(folder,))


@nox.session(name="test-ecosystem")
def in_ecosystem(session: nox.Session) -> None:
    """Grain, KerasTuner, MLflow, ONNX and LiteRT."""
    for flavour in FLAVOURS if IS_THOROUGH else ("torch", "tensorflow"):
        pytest(session, "--keras", flavour, ECOSYSTEM, ahead=(ecosystem(session),))


@nox.session(name="test-readers")
def readers(session: nox.Session) -> None:
    """Netron, TensorFlow.js's converter and h5dump."""
    tools = from_conda(session, "hdf5", "hdf5=1.14") / "bin"
    session.env["PATH"] = f"{os.environ['PATH']}{os.pathsep}{tools}"
    for flavour in "tf_keras", "torch":
        pytest(session, "--keras", flavour, READERS, ahead=(overlay(session, "readers"),))


@nox.session(name="test-notebook")
def notebook(session: nox.Session) -> None:
    """The tutorial's notebook, in a Jupyter kernel."""
    pytest(session, "--keras", "jax", NOTEBOOK, ahead=(overlay(session, "notebook"),))


@nox.session(name="test-ray")
def on_ray(session: nox.Session) -> None:
    """Ray Train and Tune. Ray probes the network as it starts, so it runs where there is none."""
    for flavour in ("torch", "jax") if IS_THOROUGH else ("torch",):
        tests = "--cluster", "--keras", flavour, ECOSYSTEM
        pytest(session, *tests, ahead=(ecosystem(session),), is_confined=True)


@nox.session
def faults(session: nox.Session) -> None:
    """The fault campaigns. QUICK=1 shortens them."""
    main_environment(session)
    arguments = ["--quick"] if IS_QUICK else []
    run(
        session,
        MAIN_PYTHON,
        "-m",
        "faults",
        *arguments,
        *session.posargs,
        PYTHONPATH="tests/support",
    )


@nox.session
def bench(session: nox.Session) -> None:
    """The benchmarks. QUICK=1 runs one briefly."""
    main_environment(session)
    uv_install(session, MAIN_PYTHON, *pinned(), *group("bench"))
    if IS_QUICK:
        run(session, MAIN_PYTHON, "bench/compare.py", "--quick", *session.posargs)
        return
    add_spark(session)
    for flavour in FLAVOURS:
        run(session, MAIN_PYTHON, "bench/compare.py", "--keras", flavour)
    for script in (
        "growth",
        "background",
        "replay_buffer",
        "tracking",
        "sharded",
        "gpu",
        "s3",
        "network",
        "spark_transform",
    ):
        run(session, MAIN_PYTHON, f"bench/{script}.py")


# In environments of their own


@nox.session(name="test-fast", python=PYTHON, venv_backend="venv", reuse_venv=True)
def unit(session: nox.Session) -> None:
    """The unit tests, where no ML framework is installed."""
    python = python_of(session)
    with once(python.parents[1] / "ready") as is_due:
        if is_due:
            pip_install(session, python, "--editable", ".", *group("test"))
    pytest(session, "tests/unit", python=python)


@nox.session(python=PYTHON, venv_backend="venv", reuse_venv=True)
def demo(session: nox.Session) -> None:
    """Two examples, where JAX alone is installed."""
    python = python_of(session)
    with once(python.parents[1] / "ready") as is_due:
        if is_due:
            pip_install(session, python, "--editable", ".[jax,demo]")
    for example in "accumulate", "resume":
        run(session, python, f"examples/{example}.py")


@nox.session(python=PYTHON, venv_backend="uv", reuse_venv=True)
def docs(session: nox.Session) -> None:
    """Build the manual into site/. A broken link fails it."""
    python = python_of(session)
    uv_install(session, python, *group("docs"))
    # The pages keep their places in the repository, so that one link works there and on the site.
    pages = BUILD / "manual"
    shutil.rmtree(pages, ignore_errors=True)
    for pattern in "*.md", "docs/*", "examples/*.py", "examples/tutorial/tutorial.ipynb":
        for file in ROOT.glob(pattern):
            (copy := pages / file.relative_to(ROOT)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, copy)
    run(session, python.with_name("zensical"), "build", "--clean", "--strict")


@nox.session(name="on-tf-2.15", python=PYTHON, venv_backend="uv", reuse_venv=True)
def on_tensorflow_2_15(session: nox.Session) -> None:
    """Round trips and resumes on the last TensorFlow that came with Keras 2."""
    python = python_of(session)
    uv_install(session, python, "--editable", ".", *group("tf-2.15"))
    uv_install(session, python, "--no-deps", *group("accumulator"))
    pytest(session, "--keras", "tf_keras", *LEG, python=python)


@for_each("python-{}", PYTHONS)
def on_python(session: nox.Session, version: str) -> None:
    """The unit tests, and an install with the newest releases that this Python takes."""
    base = from_conda(session, f"python-{version}", f"python={version}") / "bin" / "python"
    folder, uv = BUILD / f"python-{version}-venv", Path(sys.executable).with_name("uv")
    python = folder / "bin" / "python"
    package = "--reinstall-package", "kerchive", *group("test")
    # `make test` has run the unit tests on 3.11.
    if version != "3.11":
        run(session, uv, "--quiet", "venv", "--clear", "--python", base, folder)
        uv_install(session, python, *pinned(), *package, ".")
        is_for_threads = version == "3.12.1" and not IS_THOROUGH
        pytest(session, *(WITH_THREADS if is_for_threads else ["tests/unit"]), python=python)
    run(session, uv, "--quiet", "venv", "--clear", "--python", base, folder)
    uv_install(session, python, *package, ".[jax]")
    pytest(session, "--keras", "jax", AS_INSTALLED, python=python)


def from_conda(session: nox.Session, name: str, package: str, *options: str) -> Path:
    """The folder of a package from conda-forge."""
    if not (folder := BUILD / name).joinpath("conda-meta").exists():
        create = "micromamba", "create", "--quiet", "--yes", "--channel", "conda-forge"
        run(session, *create, "--prefix", folder, *options, package)
    return folder


@nox.session(name="test-lowest", python=PYTHON, venv_backend="uv")
def lowest(session: nox.Session) -> None:
    """The oldest release of each requirement that pyproject.toml allows."""
    python = python_of(session)
    oldest = "--resolution", "lowest-direct", "--reinstall-package", "kerchive"
    uv_install(session, python, *oldest, ".[jax,s3,http]", *group("lowest"))
    pytest(session, "--keras", "jax", AS_INSTALLED, "tests/unit", python=python)
    contract = "tests/integration/stores/test_contract.py", "-k", "moto"
    pytest(session, "--keras", "jax", *contract, python=python)


@nox.session(name="test-windows")
def windows(session: nox.Session) -> None:
    """Windows's own CPython, under Wine."""
    folder = from_conda(session, "windows", "python=3.11", "--platform", "win-64")
    platform = "--python-version", "3.11", "--python-platform", "windows", "--only-binary", ":all:"
    packages = "--requirements", "pyproject.toml", *group("windows")
    target = "--target", folder / "Lib" / "site-packages"
    uv_install(session, Path(sys.executable), *platform, *target, *packages)
    env = {
        "WINEDEBUG": "-all",
        "WINEPREFIX": str(BUILD / "wine"),
        "WINEPATH": f"Z:{folder}/Library/bin",
        "WINEDLLOVERRIDES": (
            "mscoree,mshtml,winemenubuilder.exe,winedbg.exe=;"
            "ucrtbase,msvcp140,vcruntime140,vcruntime140_1=n,b"
        ),
        "KERAS_BACKEND": "jax",
        "PYTHONPATH": "src",
    }
    tests = "-m", "pytest", "-q", "--noconftest", "tests/windows", *session.posargs
    run(session, os.environ.get("WINE", "wine"), folder / "python.exe", *tests, **env)


@nox.session(name="test-others", python=PYTHON, venv_backend="uv", reuse_venv=True)
def others(session: nox.Session) -> None:
    """Two pretrained KerasHub models from Hugging Face, and those of keras.applications."""
    python, models = python_of(session), BUILD / "others"
    uv_install(session, python, "--editable", ".[tensorflow]", *group("others"))
    shutil.rmtree(models, ignore_errors=True)
    for half in "save", "load":
        script = "tests/integration/others/models.py", models, half
        run(session, python, *script, KERAS_BACKEND="tensorflow")
    run(session, python, "bench/incremental.py", KERAS_BACKEND="tensorflow")
