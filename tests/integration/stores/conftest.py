"""`store` is an empty folder on each store in turn. A server starts when a test first needs it."""

import contextlib
import json
import os
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

import flavours
from servers import buckets, hadoop, web
from stores import kit
from stores.fixtures import (  # noqa: F401
    clients_stay_on_loopback,
    ctrl_c_interrupts,
    fault,
    short_pauses,
)

EMBEDDED = ("local", "memory", "moto", "command", "fsspec")
SERVICES = ("seaweedfs", "azurite", "gcs", "hdfs", "hadoop")
SLOW_INSTALLS = (buckets.install_azurite, hadoop.install_servers, hadoop.install_shell)
STARTERS = {
    "moto": buckets.moto,
    "seaweedfs": buckets.seaweedfs,
    "azurite": buckets.azurite,
    "gcs": buckets.gcs_emulator,
    "hdfs": hadoop.hdfs,
}


def pytest_configure(config):
    config.addinivalue_line("markers", "on(*kinds): runs on these stores alone")
    config.addinivalue_line("markers", "not_on(*kinds): runs on all stores but these")
    config.addinivalue_line("markers", "fresh_java: each `hadoop fs` is a process of its own")


def pytest_generate_tests(metafunc):
    if "kind" not in metafunc.fixturenames:
        return
    only, but = map(metafunc.definition.get_closest_marker, ("on", "not_on"))
    kinds = [
        k for k in (only.args if only else EMBEDDED + SERVICES) if not but or k not in but.args
    ]
    marked = [pytest.param(k, marks=[pytest.mark.services] * (k in SERVICES)) for k in kinds]
    metafunc.parametrize("kind", marked)


@pytest.fixture(scope="package")
def started(tmp_path_factory, pytestconfig):
    """Gives the server of a kind. One that failed to start fails each later test at once."""
    servers = {}

    def server(kind):
        if kind not in servers:
            servers[kind] = None
            servers[kind] = stack.enter_context(STARTERS[kind](tmp_path_factory.mktemp(kind)))
        assert servers[kind] is not None, f"{kind} did not start"
        return servers[kind]

    with ThreadPoolExecutor(2) as pool, contextlib.ExitStack() as stack:
        # Only a head start: each server waits for its own install, or repeats it and fails.
        for install in SLOW_INSTALLS if pytestconfig.getoption("--services") else ():
            pool.submit(install)
        yield server


@pytest.fixture(scope="package")
def hadoop_command(started, tmp_path_factory):
    return hadoop.write_command(tmp_path_factory.mktemp("hadoop"), started("hdfs"))


@pytest.fixture(scope="package")
def resident_hadoop_command(started, tmp_path_factory):
    with hadoop.resident_command(tmp_path_factory.mktemp("shell"), started("hdfs")) as command:
        yield command


@pytest.fixture
def server(kind, started):
    return started("hdfs" if kind == "hadoop" else kind)


@pytest.fixture
def store(kind, request, tmp_path, monkeypatch):
    kit.register()
    unique = uuid.uuid4().hex
    if kind == "memory":
        return kit.Store(kind, f"memory://{unique}")
    if kind in ("local", "command", "fsspec"):
        scheme = {"local": "", "command": "tool://", "fsspec": "plain://"}[kind]
        return kit.Store(kind, f"{scheme}{tmp_path}/store")
    server = request.getfixturevalue("server")
    if kind == "hadoop":
        is_fresh = request.node.get_closest_marker("fresh_java")
        command = request.getfixturevalue(
            "hadoop_command" if is_fresh else "resident_hadoop_command"
        )
        monkeypatch.setenv("PATH", str(command.parent), prepend=os.pathsep)
        return kit.Store(kind, f"hadoop+{server.url}/{unique}")
    if kind == "gcs":
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.options["endpoint_url"])
    return kit.Store(kind, f"{server.url}/{unique}", getattr(server, "options", None))


@pytest.fixture
def relay(store, server):
    """Puts a relay between `store` and its server."""
    with web.relay(server.port) as relay:
        store.options = server.options_for(relay.port)
        yield relay


@pytest.fixture(scope="package", autouse=True)
def elsewhere():
    """Runs a function of `jobs` in a process that has never seen a model or a store.

    It starts with the first test, so that it imports Keras while others run.
    """

    def run(name, *arguments):
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        print(json.dumps([name, arguments, environment]), file=parent.stdin, flush=True)
        outcome = json.loads(parent.stdout.readline())
        assert "error" not in outcome, outcome["error"]
        return outcome["result"]

    with flavours.start("-m", "stores.jobs", stdin=subprocess.PIPE, stderr=None) as parent:
        try:
            yield run
        finally:
            parent.kill()
