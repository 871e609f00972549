"""Which tests a run takes. One run tests one flavour of Keras; `make test` runs all four."""

import gc
import os
import re

import pytest
from hypothesis import HealthCheck, settings

import flavours
from places import ROOT, TESTS

# The suites that run only on request, each with its option of the same name.
SUITES = {
    "services": "Needs servers: pass --services, or run `make test-services`",
    "cluster": "Starts workers: run `make test-cluster`",
}
MARKERS = (
    "only(*flavours): runs on these flavours of Keras alone",
    "once(flavour): any Keras 3 would do, and of the runs with --keras this one takes it",
    "thorough(*flavours): on these, runs with KERCHIVE_THOROUGH=1 alone",
    "also_needs(flavour): starts a process of another flavour",
    "services: needs a server; runs with --services alone",
    "cluster: starts workers; runs with --cluster alone",
)
# The packages that kerchive's extras and the Makefile add to those of the unit tests.
OPTIONAL_PACKAGES = {
    *("keras", "tf_keras", "jax", "tensorflow", "torch", "optree", "gradient_accumulator"),
    *("s3fs", "botocore", "moto", "gcsfs", "adlfs", "hdfs_native", "aiohttp"),
    *("pyspark", "pyarrow", "pandas", "safetensors", "tensorboard", "IPython"),
}

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    max_examples=60,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--keras", choices=flavours.ALL, help="the Keras to test")
    parser.addoption("--services", action="store_true", help="run the tests that need servers")
    parser.addoption("--cluster", action="store_true", help="run the tests that start workers")


def pytest_configure(config):
    if config.getoption("--cluster") and "KERCHIVE_CONFINED" not in os.environ:
        raise pytest.UsageError(
            "Run --cluster through tests/support/confined.py, as `make test-cluster` does."
        )
    flavour = config.getoption("--keras")
    if flavour and not flavours.is_installed(flavour):
        raise pytest.UsageError(f"--keras {flavour}: that flavour is not installed.")
    for marker in MARKERS:
        config.addinivalue_line("markers", marker)
    os.environ.update(flavours.environment(flavour or default_flavour(config)))
    gc.set_threshold(flavours.GC_THRESHOLD)
    # Fresh processes then compile nothing that an earlier one did.
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(ROOT / "build" / "jax-cache")
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"


def named_paths(config):
    """The files and folders on the command line."""
    folder = config.invocation_params.dir
    return {(folder / argument.partition("::")[0]).resolve() for argument in config.args}


def flavours_of(file):
    """Those that a file's `pytestmark` allows. Read as text, as an import would fix the flavour."""
    found = re.search(r'^pytestmark\b.*\.only\((".*?)\)', file.read_text(), re.MULTILINE)
    return re.findall(r"\w+", found[1]) if found else flavours.ALL


def default_flavour(config):
    """An installed one that suits the named files: KERAS_BACKEND's, or PyTorch, with most tests."""
    wishes = os.environ.get("KERAS_BACKEND"), "torch", *flavours.ALL
    installed = [f for f in wishes if f in flavours.ALL and flavours.is_installed(f)]
    limits = [flavours_of(path) for path in named_paths(config) if path.is_file()]
    return max(installed, key=lambda f: sum(f in allowed for allowed in limits), default="torch")


def pytest_report_header():
    flavour = flavours.current()
    return f"Keras flavour: {flavour if flavours.is_installed(flavour) else 'none is installed'}"


def is_a_share(config):
    """Whether this run was given one share of the tests, as the Makefile's runs are."""
    return any(config.getoption(name) for name in ("keras", *SUITES))


def skip_if_optional(error, config, path):
    """Skip for want of an optional package. A share must be whole, and unit tests need none."""
    is_optional = isinstance(error, ModuleNotFoundError) and error.name in OPTIONAL_PACKAGES
    if is_optional and not is_a_share(config) and not path.is_relative_to(TESTS / "unit"):
        pytest.skip(f"{error.name} is not installed", allow_module_level=True)


class SkippableModule(pytest.Module):
    """A file of tests, which is skipped if it imports an optional package that is absent."""

    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            skip_if_optional(error.__cause__, self.config, self.path)
            raise


def pytest_pycollect_makemodule(module_path, parent):
    return SkippableModule.from_parent(parent, path=module_path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except ModuleNotFoundError as error:
        skip_if_optional(error, item.config, item.path)
        raise


def reason_to_leave_out(item):
    config, flavour = item.config, flavours.current()
    for suite, reason in SUITES.items():
        if bool(item.get_closest_marker(suite)) != config.getoption(suite):
            return f"Runs without --{suite}" if config.getoption(suite) else reason
    limits = [mark.args for mark in item.iter_markers("only")]
    for mark in item.iter_markers("once"):
        limits.append(mark.args if config.getoption("keras") else flavours.KERAS3)
    for allowed in limits:
        if flavour not in allowed:
            return f"Runs with --keras {' or '.join(allowed)}"
    is_slow = any(flavour in mark.args for mark in item.iter_markers("thorough"))
    if is_slow and not flavours.IS_THOROUGH:
        return f"Runs on {flavour} with KERCHIVE_THOROUGH=1"
    if not is_a_share(config) and not item.path.is_relative_to(TESTS / "unit"):
        others = (mark.kwargs["flavour"] for mark in item.iter_markers("also_needs"))
        for needed in flavour, *others:
            if not flavours.is_installed(needed):
                return f"Keras on {needed} is not installed"
    return None


def pytest_collection_modifyitems(config, items):
    """Skip what cannot run here. A share drops it instead, unless its file was asked for."""
    named, kept, dropped = named_paths(config), [], []
    for item in items:
        if reason := reason_to_leave_out(item):
            item.add_marker(pytest.mark.skip(reason=reason))
        is_dropped = reason and is_a_share(config) and item.path not in named
        (dropped if is_dropped else kept).append(item)
    config.hook.pytest_deselected(items=dropped)
    items[:] = kept


@pytest.fixture(scope="module", autouse=True)
def _earlier_objects_are_frozen():
    """Keras collects garbage often, and each time would visit all that the frameworks import."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.h5"
