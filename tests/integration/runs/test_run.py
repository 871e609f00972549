"""A run's folder: names, pruning and damage."""

import math
import os
import uuid

import numpy as np
import pytest

import crafting
import kerchive
from kerchive import Keep, Run
from servers import buckets, processes
from zoo.base import X, Y, keras, mlp

pytestmark = pytest.mark.once("jax")


@pytest.fixture(scope="module")
def model():
    return mlp()


@pytest.fixture(params=["local", "memory"])
def url(request, tmp_path):
    return tmp_path / "a run" if request.param == "local" else f"memory://runs/{uuid.uuid4()}"


def fill(run, model, losses):
    for step, loss in enumerate(losses, 1):
        model.layers[-1].bias.assign(np.full(2, step, "float32"))
        run.save(step, model, metrics={"val_loss": loss}, epoch=step, state={"step": step})


def step_of(model):
    return int(model.layers[-1].bias.numpy()[0])


def damage(file):
    crafting.flip(file, crafting.offset_of(file, "kerchive/tensors/@state/filler"))


def test_a_custom_loop_saves_finds_restores_and_deletes(model, url):
    run = Run(url, keep=Keep(last=2, best=1, every=4))
    assert (run.latest(), run.best(), run.list(), run.restore(model)) == (None, None, [], None)
    fill(run, model, [0.9, 0.2, math.nan, 0.5, 0.2, 0.7, math.inf])
    again, fresh, state = Run(url), mlp(), {"step": 0}
    assert again.steps() == [2, 4, 6, 7]
    assert (again.latest().metrics, again.best().step) == ({"val_loss": math.inf}, 2)
    assert again.best("val_loss", "max").step == 7
    assert again.restore(fresh, state=state).step == state["step"] == step_of(fresh) == 7
    assert again.restore(fresh, 4).step == step_of(fresh) == 4
    assert step_of(kerchive.load(again.best())) == 2
    again.delete(7)
    assert step_of(kerchive.load(url)) == kerchive.restore(fresh, url).step == 6
    assert (kerchive.open(url).step, kerchive.verify(url).tensors) == (6, 12)
    with pytest.raises(kerchive.NotFoundError, match="Its steps: 2, 4, 6"):
        again.restore(fresh, 5)


@pytest.mark.parametrize(
    ("filename", "last"),
    [
        ("checkpoint.h5", "checkpoint.h5"),
        ("{step}", "11"),
        ("[é] {epoch:02d}-{val_loss:.2f}.h5", "[é] 11-0.50.h5"),
    ],
)
def test_the_file_name_is_the_users(model, tmp_path, filename, last):
    fill(Run(tmp_path, filename=filename, keep=Keep(last=2)), model, [0.5] * 11)
    assert len(os.listdir(tmp_path)) == (1 if filename == last else 2)
    assert Run(tmp_path, filename=filename).latest().name == last
    assert step_of(kerchive.load(tmp_path)) == 11


def test_damaged_checkpoints_are_reported_and_passed_over(model, tmp_path):
    run = Run(tmp_path, keep=None)
    for step in (1, 2, 3):
        run.save(step, model, state={"filler": np.full(9, step)}, metrics={"val_loss": -step})
    first, second, third = (tmp_path / saved.name for saved in run)
    damage(second)
    third.write_bytes(third.read_bytes()[:-100])
    state = {"filler": None}
    for find in (lambda: run.restore(model, state=state), run.latest, run.best):
        with pytest.warns(kerchive.CheckpointWarning) as caught:
            assert find().step == 1
        assert all(f.name in "".join(str(w.message) for w in caught) for f in (second, third))
    with pytest.raises(kerchive.CorruptError) as caught:
        kerchive.verify(tmp_path)
    assert caught.value.damaged == (second.name, third.name)
    damage(first)
    for find in (lambda: run.restore(model, state=state), run.latest):
        with pytest.raises(kerchive.CorruptError, match="No checkpoint"):
            find()


def test_damaged_newer_files_do_not_push_the_good_ones_out(model, tmp_path):
    for step in (10, 20, 30):
        Run(tmp_path).save(step, model, state={"filler": np.ones(9)})
    for saved in Run(tmp_path).list()[1:]:
        damage(saved.url)
    run = Run(tmp_path, keep=Keep(last=2))
    with pytest.warns(kerchive.CheckpointWarning):
        run.restore(model, state={"filler": None})
    run.save(11, model)
    assert run.steps() == [10, 11, 20, 30]


def test_a_newer_format_is_not_taken_for_damage(model, tmp_path):
    fill(run := Run(tmp_path), model, [0.1, 0.2])
    with crafting.editing(run.latest().url) as manifest:
        manifest["format_version"] = 99
    with pytest.raises(kerchive.VersionError):
        run.restore(model)


def test_the_branch_that_a_run_goes_back_to_is_the_run(model, url):
    def save(run, steps, branch):
        for step in steps:
            run.save(step, model, metadata=branch, metrics={"val_loss": -step}, durable=False)

    keep = Keep(last=3, every=40)
    save(run := Run(url, keep=keep), range(10, 260, 10), "first")
    # To look at an old checkpoint and then go on is not to go back.
    run.restore(mlp(), 40)
    save(run, [260], "first")
    assert run.steps() == [40, 80, 120, 160, 200, 240, 250, 260]
    run.restore(model, 80)
    save(run, [85, 90], "second")
    restarted = Run(url, keep=keep)
    assert restarted.restore(model).step == 90
    save(restarted, [95, 100], "second")
    assert (run.steps(), run.best().step) == ([40, 80, 90, 95, 100], 100)
    assert (kerchive.open(url).metadata, len(run.list(abandoned=True))) == ("second", 11)
    assert run.restore(model, 250).metadata == "first"
    save(run, [255], "third")
    assert kerchive.open(url).metadata == "third"
    run.clear()
    assert (run.list(abandoned=True), run.restore(model)) == ([], None)


def test_the_checkpoints_alone_say_which_branch_is_the_run(model, tmp_path, monkeypatch):
    fill(run := Run(tmp_path, keep=None), model, [0.1] * 12)
    run.restore(model, 3)
    # A machine whose clock is behind.
    monkeypatch.setattr("time.time", lambda: 1e9)
    run.save(4, model, metadata="new")
    assert kerchive.open(tmp_path).metadata == "new"
    (tmp_path / ".kerchive-index").write_bytes(b"damaged")
    assert (kerchive.open(tmp_path).metadata, run.steps()) == ("new", [1, 2, 3, 4])


def test_a_loop_of_ones_own_goes_back_from_nan(tmp_path):
    model, run = mlp(), Run(tmp_path, keep=Keep(last=1))
    run.save(1, model)
    model.layers[-1].bias.assign(np.float32([0, np.inf]))
    with pytest.warns(kerchive.CheckpointWarning, match="Step 1 is kept"):
        run.save(5, model)
    run.save(9, model)
    assert run.prune() == []
    with pytest.warns(kerchive.CheckpointWarning, match="diverged"):
        assert run.restore(model).step == 1
    run.save(2, model)
    assert (run.steps(), run.latest().step) == ([2], 2)


@pytest.mark.parametrize("filename", ["step-{step:09d}.h5", "{epoch}.h5"])
def test_a_restart_takes_few_requests_however_many_files_are_kept(tmp_path, monkeypatch, filename):
    def requests_for(action):
        before = len(sent)
        action(Run(url, keep=Keep(last=1, best=40), **options))
        return len(sent) - before

    sent, model = [], keras.Sequential()
    for name, value in processes.CLIENT_ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    with buckets.moto(tmp_path) as server:
        import s3fs

        url, call = f"{server.url}/run", s3fs.S3FileSystem._call_s3
        options = {"filename": filename, "storage_options": server.options}
        monkeypatch.setattr(
            s3fs.S3FileSystem, "_call_s3", lambda *a, **k: sent.append(a[1]) or call(*a, **k)
        )
        run = Run(url, keep=None, **options)
        for step in range(40):
            run.save(step, model, epoch=step, metrics={"val_loss": -step})
        # A listing of 1,000 files takes one request more.
        assert requests_for(lambda r: r.save(40, model, epoch=40, metrics={"val_loss": -40})) < 9
        assert requests_for(lambda r: r.restore(model, 20)) < 9
        assert requests_for(lambda r: r.restore(model)) < 9
        assert run.steps() == list(range(1, 41))


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda: kerchive.Checkpoint("r", every_steps=0), "whole number"),
        (lambda: kerchive.Checkpoint("r", every_seconds="5"), "positive number"),
        (lambda: kerchive.Checkpoint("r", on_change="ignore"), "on_change="),
        (lambda: kerchive.Checkpoint("r", max_failures=0), "whole number"),
        (lambda: kerchive.Checkpoint("r", signals=[9]), "signals="),
        (lambda: kerchive.Checkpoint("r", resume_from=-1), "resume_from="),
        (lambda: kerchive.Checkpoint("r", resume_from=1, resume=False), "resume=False"),
        (lambda: kerchive.Checkpoint("r", rename=["a"]), "rename="),
        (lambda: kerchive.Batches(X, Y[:3]), "one length"),
    ],
)
def test_bad_arguments_say_what_to_do(tmp_path, monkeypatch, call, advice):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(kerchive.UsageError, match=advice):
        call()
    assert os.listdir() == []


def test_a_store_that_cannot_be_listed_is_no_fresh_start(model, path):
    path.write_text("a file, and not a folder")
    for call in (Run(path).latest, Run(path).list, lambda: Run(path).restore(model)):
        with pytest.raises(kerchive.StoreError, match="Could not list"):
            call()
