"""Nothing that kerchive does destroys a base that a file in the same folder needs."""

import concurrent.futures
import errno
import os
import shutil

import fsspec
import h5py
import numpy as np
import pytest

import kerchive
from cli.terminal import kerchive_
from kerchive import Keep, Run
from kerchive.stores.local import LocalFile
from without_keras import Variable


def state(frozen, tuned=0):
    arrays = (
        np.random.default_rng(seed).random(20_000, "float32") for seed in (frozen, 99 + tuned)
    )
    return {
        "frozen": Variable(next(arrays), is_trainable=False),
        "tuned": Variable(next(arrays)[:9]),
    }


def assert_holds(source, frozen, tuned=0):
    with kerchive.open(source) as archive:
        for name, variable in state(frozen, tuned).items():
            np.testing.assert_array_equal(archive.tensors[f"@state/{name}"], variable.array)


@pytest.fixture(params=["disk", "memory"])
def folder(request, tmp_path):
    return (
        str(tmp_path)
        if request.param == "disk"
        else f"memory://{tmp_path.parent.name}-{tmp_path.name}"
    )


@pytest.fixture
def pair(model, tmp_path):
    kerchive.save(model, tmp_path / "base.h5", state=state(1))
    kerchive.save(model, tmp_path / "adapter.h5", state=state(1, 1), base=tmp_path / "base.h5")
    return tmp_path / "base.h5", tmp_path / "adapter.h5"


def test_a_base_is_replaced_only_by_the_same_tensors_or_once_it_is_not_needed(model, folder):
    base, adapter = f"{folder}/base.h5", f"{folder}/adapter.h5"
    for _ in range(2):
        kerchive.save(model, adapter, state=state(5))
        kerchive.save(model, base, state=state(1))
    kerchive.save(model, adapter, state=state(1, 1), base=base)
    with pytest.raises(kerchive.UsageError, match=r"is the base of adapter\.h5"):
        kerchive.save(model, base, state=state(2))
    kerchive.save(model, base, state=state(1, 7))
    assert_holds(adapter, 1, 1)
    kerchive.save(model, adapter, state=state(1, 1))
    kerchive.save(model, base, state=state(2))
    assert_holds(base, 2)


@pytest.mark.parametrize("name", ["copy.h5", "adapter.h5.bak", "adapter"])
def test_copies_in_a_new_folder_are_protected(model, pair, tmp_path, name):
    (copies := tmp_path / "copies").mkdir()
    for number in range(250):
        (copies / f"{number}.h5").touch()
    shutil.copy(pair[1], copies / name)
    shutil.copy(pair[0], copies)
    (tmp_path / "link.h5").symlink_to(copies / "base.h5")
    for target in copies / "base.h5", tmp_path / "link.h5":
        with pytest.raises(kerchive.UsageError, match="is the base of"):
            kerchive.save(model, target, state=state(2))
    assert_holds(copies / name, 1, 1)


def test_a_file_of_many_tensors_is_protected(model, pair, tmp_path):
    many = state(1) | {f"tensor {n}": np.full(2, n) for n in range(300)}
    kerchive.save(model, pair[1], state=many, base=pair[0])
    with pytest.raises(kerchive.UsageError, match="is the base of"):
        kerchive.save(model, pair[0], state=state(2))


def test_a_file_that_h5py_has_repacked_is_protected(model, pair, tmp_path):
    with h5py.File(pair[1]) as source, h5py.File(tmp_path / "repacked.h5", "w") as copy:
        source.copy("kerchive", copy)
    pair[1].unlink()
    with pytest.raises(kerchive.UsageError, match="is the base of repacked"):
        kerchive.save(model, pair[0], state=state(2))


def test_convert_does_not_replace_a_base(model, pair, tmp_path):
    kerchive.save(model, other := tmp_path / "other.h5", state=state(2))
    refused = kerchive_("convert", other, pair[0], "--overwrite", code=2)
    assert "is the base of" in refused.stderr
    assert_holds(pair[1], 1, 1)


def test_a_namesake_of_a_base_in_another_folder_may_be_replaced(model, pair, tmp_path):
    (away := tmp_path / "away").mkdir()
    kerchive.save(model, away / "adapter.h5", state=state(1, 2), base=pair[0])
    for frozen in 3, 4:
        kerchive.save(model, away / "base.h5", state=state(frozen))
    assert kerchive.verify(away / "adapter.h5", base=pair[0]).tensors == 2


def test_with_no_right_to_list_a_file_is_replaced_but_no_base_is_taken(model, pair, monkeypatch):
    def deny(path):
        raise PermissionError(errno.EACCES, "Permission denied")

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", deny)
        patch.setattr(os, "listdir", deny)
        kerchive.save(model, pair[1], state=state(2))
        with pytest.raises(kerchive.StoreError, match="cannot be protected"):
            kerchive.save(model, pair[1], state=state(1), base=pair[0])
    assert_holds(pair[1], 2)


def test_a_run_keeps_a_checkpoint_that_is_a_base(model, folder, tmp_path):
    run = Run(folder, keep=Keep(last=1))
    adapter = f"{folder}/adapter.h5"
    Run(tmp_path).save(1, model, state=state(1))
    kerchive.save(model, tmp_path / "adapter.h5", state=state(1, 1), base=tmp_path)
    if "://" in folder:
        for file in tmp_path.iterdir():
            fsspec.filesystem("memory").pipe(f"{folder}/{file.name}", file.read_bytes())
        with pytest.raises(kerchive.UsageError, match="on a remote store"):
            kerchive.save(model, f"{folder}/new.h5", state=state(1, 2), base=folder)
    for step in 2, 3:
        run.save(step, model, state=state(step))
    assert run.prune() == run.prune(dry_run=True) == []
    for harm in lambda: run.delete(1), run.clear, lambda: run.save(1, model, state=state(9)):
        with pytest.raises(kerchive.UsageError, match=r"is the base of adapter\.h5"):
            harm()
    assert run.steps() == [1, 3]
    assert_holds(adapter, 1, 1)
    kerchive.save(model, adapter, state=state(1, 1))
    assert [saved.step for saved in run.prune()] == [1]


@pytest.mark.parametrize(
    ("options", "target", "cause"),
    [
        ({}, "adapter.h5", "another folder"),
        ({"incremental": True}, "adapter.h5", "another folder"),
        ({"filename": "one.h5"}, "run/adapter.h5", "at each save"),
    ],
)
def test_a_base_that_cannot_be_protected_is_refused(model, tmp_path, options, target, cause):
    Run(tmp_path / "run", **options).save(1, model, state=state(1))
    with pytest.raises(kerchive.UsageError, match=cause):
        kerchive.save(model, tmp_path / target, state=state(1, 1), base=tmp_path / "run")
    assert not (tmp_path / target).exists()
    kerchive_("convert", tmp_path / "run", tmp_path / "base.h5")
    kerchive.save(model, tmp_path / "adapter.h5", state=state(1, 1), base=tmp_path / "base.h5")
    assert_holds(tmp_path / "adapter.h5", 1, 1)


@pytest.fixture
def just_before(monkeypatch):
    """Has another writer act just before a file is first committed or deleted."""

    def arrange(method, ending, action):
        original, pool = getattr(LocalFile, method), concurrent.futures.ThreadPoolExecutor(1)
        outcomes = []

        def interrupted(self, *arguments, **options):
            if self.path.name.endswith(ending) and not outcomes:
                outcomes.append(None)
                with pool:
                    outcomes[0] = pool.submit(action)
            return original(self, *arguments, **options)

        monkeypatch.setattr(LocalFile, method, interrupted)
        return outcomes

    return arrange


def save_step(folder, model, step, frozen, last=3):
    Run(folder, incremental=True, keep=Keep(last=last)).save(step, model, state=state(frozen))


def test_another_writer_spares_the_base_of_a_save_under_way(model, tmp_path, just_before):
    other = just_before("_commit", "2.h5", lambda: save_step(tmp_path, model, 1, frozen=1))
    save_step(tmp_path, model, 2, frozen=2)
    other[0].result()
    for saved in Run(tmp_path):
        assert_holds(saved, saved.step)


def test_a_save_does_not_rely_on_a_base_that_is_being_pruned(model, tmp_path, just_before):
    save_step(tmp_path, model, 1, frozen=1)
    other = just_before("delete", "-base", lambda: save_step(tmp_path, model, 3, frozen=1))
    save_step(tmp_path, model, 2, frozen=2, last=1)
    other[0].result()
    assert_holds(tmp_path / "step-000000003.h5", 1)


@pytest.mark.parametrize("first", ["base.h5", "new.h5"])
def test_a_base_is_not_replaced_under_a_save_that_refers_to_it(model, tmp_path, just_before, first):
    base, new = tmp_path / "base.h5", tmp_path / "new.h5"
    kerchive.save(model, base, state=state(1))
    saves = {
        "base.h5": lambda: kerchive.save(model, base, state=state(2)),
        "new.h5": lambda: kerchive.save(model, new, state=state(1, 1), base=base),
    }
    save = saves.pop(first)
    other = just_before("_commit", first, *saves.values())
    save()
    assert isinstance(other[0].exception(), kerchive.UsageError) == (first == "new.h5")
    assert_holds(new, 1, 1)
    assert sorted(os.listdir(tmp_path)) == ["base.h5", "new.h5"]
