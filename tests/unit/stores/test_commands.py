"""Stores that a command drives, when the command goes wrong at each step."""

import dataclasses
import os
import sys
import tempfile

import pytest

import kerchive
from stores import kit


@pytest.fixture
def store(tmp_path):
    kit.register()
    return kit.Store("command", f"tool://{tmp_path}/store")


@pytest.mark.parametrize("step", ["put:1", "move:1", "move:2"])
@pytest.mark.parametrize(
    ("what", "error"), [("SIGINT", KeyboardInterrupt), ("broken", kerchive.StoreError)]
)
def test_a_failure_at_any_step_leaves_the_old_file_alone(store, fault, step, what, error):
    kerchive.register_store("tool", kit.tool_store(attempts=1))
    store.save(1)
    fault(f"{step}:{what}")
    with pytest.raises(error):
        store.save(2)
    assert (store.number(), kit.everything_in(store)) == (1, ["model.h5"])


def test_a_move_that_replaces_sets_nothing_aside(store, fault):
    kerchive.register_store("tool", kit.tool_store("replace", move_replaces=True))
    store.save(1)
    calls = fault("::")
    store.save(2)
    assert calls() == ["list", "put", "replace"]
    with kit.midway(lambda: store.save(3, "new.h5"), 0), pytest.raises(kerchive.ExistsError):
        store.save(4, "new.h5", overwrite=False)
    assert (store.number(), store.number("new.h5")) == (2, 3)


def test_failures_are_retried_a_few_times_and_denials_are_not(store, fault):
    fault("put:1:busy")
    store.save(1)
    fault("get:1:busy")
    assert store.number() == 1
    for what, tries, said in (("busy", 4, "status 1: busy"), ("Access denied", 1, "is denied")):
        calls = fault(f"get:all:{what}")
        with pytest.raises(kerchive.StoreError, match=said):
            store.number()
        assert calls() == ["get"] * tries


def test_a_command_that_hangs_is_ended(store, fault):
    fault("list:all:hang")
    store.options = {"request_deadline": 0.3}
    with pytest.raises(kerchive.StoreError, match=r"no answer in 0\.3 s"):
        store.save(1)


def test_a_folder_in_the_url_does_not_pass_for_the_cause_of_a_failure(store):
    store.folder += "/forbidden/denied"
    with pytest.raises(kerchive.NotFoundError):
        store.number()
    store.save(1)
    assert store.number() == 1


def test_no_shell_sees_a_name_and_nothing_stays_staged(store, tmp_path, monkeypatch):
    (staging := tmp_path / "staging").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(staging))
    monkeypatch.chdir(staging)
    name = "$(touch made); `touch made` {local}.h5"
    store.save(1, name)
    assert (store.number(name), kit.everything_in(store), os.listdir()) == (1, [name], [])


def test_a_listing_with_windows_line_ends_is_understood(store, fault):
    store.save(1)
    fault("list:all:CRLF")
    assert store.address.names() == ["model.h5"]
    with pytest.raises(kerchive.ExistsError):
        store.save(2, overwrite=False)


@pytest.mark.parametrize(
    "said",
    ["host not found", "profile prod does not exist", "libssl.so. No such file or directory"],
)
def test_a_listing_that_fails_does_not_pass_for_an_empty_folder(store, fault, said):
    store.save(1)
    fault(f"list:all:{said}")
    kerchive.register_store("tool", kit.tool_store(attempts=1))
    for action in (kerchive.Run(store.folder).list, lambda: store.save(2, overwrite=False)):
        with pytest.raises(kerchive.StoreError, match=said) as caught:
            action()
        assert not isinstance(caught.value, kerchive.NotFoundError)


def listing_with(*command):
    kerchive.register_store("tool", dataclasses.replace(kit.tool_store(), list=[*command, "{url}"]))


@pytest.mark.parametrize("output", ["", "store/"], ids=["nothing", "by prefix"])
def test_a_listing_that_fails_with_status_0_is_noticed(store, output):
    store.save(1)
    listing_with(sys.executable, "-ISc", f"print({output!r})")
    with pytest.raises(kerchive.StoreError, match="does not show a file"):
        kerchive.Run(store.folder).list()
    assert kit.everything_in(store) == ["model.h5"]


def test_a_tool_that_finds_no_empty_folder_can_begin_a_run(store):
    os.mkdir(store.folder.removeprefix("tool://"))
    code = "import os, sys; print(*os.listdir(sys.argv[1][7:]) or sys.exit('not found'), sep='\\n')"
    listing_with(sys.executable, "-ISc", code)
    assert (kerchive.Run(store.folder).list(), kit.everything_in(store)) == ([], [])
    store.save(1, overwrite=False)
    assert store.number() == 1


def test_a_command_that_cannot_start_does_not_pass_for_an_empty_folder(store, tmp_path):
    (script := tmp_path / "script").write_text("#!/no/such/interpreter\n")
    script.chmod(0o755)
    kerchive.register_store("tool", dataclasses.replace(kit.tool_store(), list=[script, "{url}"]))
    with pytest.raises(kerchive.StoreError, match="cannot be started"):
        kerchive.Run(store.folder).list()


def test_a_command_that_is_not_installed_is_named(store):
    kerchive.register_store(
        "tool", dataclasses.replace(kit.tool_store(), list=["nonesuch", "{url}"])
    )
    with pytest.raises(kerchive.StoreError, match="nonesuch is not on the PATH"):
        store.save(1)


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        ({"get": "tool get {url} {local}"}, "list of arguments"),
        ({"put": ["tool", "{url}"]}, r"\{local\} and \{url\}"),
        ({"entry": r".*"}, "group"),
        ({"missing": "("}, "not a pattern"),
        ({"attempts": 0}, "attempts"),
    ],
)
def test_a_mistake_in_a_store_is_refused_when_it_is_made(mistake, advice):
    with pytest.raises(kerchive.UsageError, match=advice):
        dataclasses.replace(kit.tool_store(), **mistake)


def test_register_store_checks_its_arguments():
    with pytest.raises(kerchive.UsageError, match="not a URL scheme"):
        kerchive.register_store("tool://", kit.tool_store())
    with pytest.raises(kerchive.UsageError, match="Expected a CommandStore"):
        kerchive.register_store("tool", {})
    with pytest.raises(kerchive.UsageError, match="list of arguments"):
        kerchive.hadoop_store("hdfs dfs")
