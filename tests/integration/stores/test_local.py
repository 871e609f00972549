"""Whatever happens to a save, the last good file stays."""

import contextlib
import os
import random
import stat
import time
from pathlib import Path

import numpy as np
import pytest

import flavours
import kerchive
from stores import kit
from zoo.base import mlp

pytestmark = pytest.mark.once("jax")

# One import serves many writers: each line on stdin forks one, which saves until it is killed.
WRITERS = """
    import itertools, os, sys, warnings
    import numpy as np
    import keras, kerchive

    warnings.simplefilter("ignore")
    model = keras.Sequential()
    for line in sys.stdin:
        if (child := os.fork()) == 0:
            print(os.getpid(), flush=True)
            first, path = line.rstrip().split(" ", 1)
            for number in itertools.count(int(first)):
                state = {"number": number, "filler": np.full(4_000_000, number)}
                kerchive.save(model, path, state=state)
"""


@pytest.fixture(scope="module")
def model():
    return mlp()


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    program = flavours.script(tmp_path_factory.mktemp("writers") / "writers.py", WRITERS)
    with flavours.start(program, stdin=-1, stderr=None) as process:
        yield process
        process.kill()


@contextlib.contextmanager
def writers(parent, path):
    children = []

    def start(number):
        print(number, path, file=parent.stdin, flush=True)
        children.append(int(parent.stdout.readline()))
        return children[-1]

    try:
        yield start
    finally:
        # They stay zombies while their parent lives, so the ids are still theirs.
        for child in children:
            os.kill(child, 9)


def temporaries(folder):
    return [name for name in os.listdir(folder) if name.endswith(".kerchive-tmp")]


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def is_dead(pid):
    with open(f"/proc/{pid}/stat") as status:
        return (
            status.read().rpartition(") ")[2][0] == "Z"
            and len(os.listdir(f"/proc/{pid}/task")) == 1
        )


def test_sigkill_never_costs_the_last_good_file_and_its_litter_is_cleared(model, parent, tmp_path):
    path, generator = tmp_path / "run" / "model.h5", random.Random(0)
    kerchive.save(model, path, state={"number": 0, "filler": np.zeros(1)})
    interrupted = 0
    with writers(parent, path) as start:
        for round_number in range(1, 21):
            before = set(temporaries(path.parent))
            child = start(1000 * round_number)
            wait_for(lambda before=before: set(temporaries(path.parent)) - before)
            time.sleep(generator.random() * 0.03 * (round_number % 2))
            os.kill(child, 9)
            wait_for(lambda child=child: is_dead(child))
            kit.whole_number(path)
            left = temporaries(path.parent)
            assert len(left) <= 1
            interrupted += len(left)
    assert interrupted >= 5
    kerchive.save(model, path.with_name("another name.h5"))
    assert sorted(os.listdir(path.parent)) == ["another name.h5", "model.h5"]


def test_a_reader_sees_one_whole_version_while_two_writers_race(parent, tmp_path):
    path = tmp_path / "run" / "model.h5"
    with writers(parent, path) as start:
        children = [start(0), start(10**6)]
        wait_for(path.exists)
        seen = set()

        def both_have_saved_often():
            seen.add(kit.whole_number(path))
            return min(sum(n < 10**6 for n in seen), sum(n >= 10**6 for n in seen)) >= 5

        wait_for(both_have_saved_often)
        assert not any(map(is_dead, children))


def test_a_save_writes_through_a_link_and_keeps_permissions(model, path):
    path.touch()
    path.chmod(0o640)
    (link := path.with_name("latest [é] #1 100%.h5")).symlink_to(path)
    kerchive.save(model, link)
    assert link.is_symlink()
    assert kerchive.verify(path).tensors == 4
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


def test_relative_long_and_home_paths(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in ("bare", "层" * 80 + ".h5", "~/model.h5"):
        kerchive.save(model, name)
    assert sorted(os.listdir()) == ["bare", "home", "层" * 80 + ".h5"]
    assert kerchive.verify(tmp_path / "home" / "model.h5").tensors == 4


@pytest.mark.parametrize(
    ("target", "options", "advice"),
    [
        (".", {}, "is a folder"),
        ("new/", {}, "names a folder"),
        ("", {}, "not a path"),
        (7, {}, "Expected a path"),
        ("s3://key:secret@bucket/m.h5", {}, "Credentials and endpoints go in storage_options"),
        (Path("s3://bucket/m.h5"), {}, "pass the URL as a str"),
        ("file://host/m.h5", {}, "three slashes"),
        ("nonesuch://a/m.h5", {}, "No store serves nonesuch"),
        ("m.h5", {"format": "onnx"}, "onnx"),
        ("m.h5", {"storage_options": {"anon": True}}, "storage_options"),
        ("m.h5", {"state": [1]}, "takes a dict"),
    ],
)
def test_bad_arguments_say_what_to_do_and_leave_nothing(
    model, tmp_path, monkeypatch, target, options, advice
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(kerchive.KerchiveError, match=advice) as caught:
        kerchive.save(model, target, **options)
    assert "secret" not in str(caught.value)
    assert os.listdir() == []


def test_what_is_not_a_file_is_not_waited_for(model, path):
    with pytest.raises(FileNotFoundError, match="no file"):
        kerchive.load(path)
    with pytest.raises(kerchive.UsageError, match="object comes first"):
        kerchive.save(path, model)
    os.mkfifo(path)
    for action in (kerchive.load, lambda target: kerchive.save(model, target)):
        with pytest.raises(kerchive.StoreError, match="pipe"):
            action(path)
