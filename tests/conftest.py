"""One run tests one Keras, chosen with --keras; `make test` runs all four."""

import os

import pytest
from hypothesis import HealthCheck, settings

import flavours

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
    parser.addoption("--keras", choices=flavours.ALL, default="jax", help="the Keras to test")
    parser.addoption("--services", action="store_true", help="run the tests that need servers")
    parser.addoption("--cluster", action="store_true", help="run the tests that start workers")


def pytest_configure(config):
    if config.getoption("--cluster") and "KERCHIVE_CONFINED" not in os.environ:
        raise pytest.UsageError(
            "Run --cluster through tests/confined.py, as `make test-cluster` does."
        )
    config.addinivalue_line("markers", "cluster: starts workers; runs with --cluster alone")
    config.addinivalue_line("markers", "only(*flavours): runs on these flavours of Keras alone")
    config.addinivalue_line("markers", "thorough(*flavours): on these, in a thorough run alone")
    config.addinivalue_line("markers", "services: needs a server; runs with --services alone")
    os.environ.update(flavours.environment(config.getoption("--keras")))
    # Fresh processes then compile nothing that an earlier one did.
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(config.rootpath / "build" / "jax-cache")
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"


def pytest_collection_modifyitems(config, items):
    def applies(item):
        for suite in ("services", "cluster"):
            if bool(item.get_closest_marker(suite)) != config.getoption(f"--{suite}"):
                return False
        is_slow = any(flavours.current() in mark.args for mark in item.iter_markers("thorough"))
        if is_slow and not flavours.IS_THOROUGH:
            return False
        return all(flavours.current() in mark.args for mark in item.iter_markers("only"))

    config.hook.pytest_deselected(items=[item for item in items if not applies(item)])
    items[:] = filter(applies, items)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.h5"
