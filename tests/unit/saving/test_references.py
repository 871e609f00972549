"""Files that store only what differs from a base, alone and in an incremental run."""

import io
import os
import shutil

import numpy as np
import pytest

import crafting
import kerchive
from kerchive.stores.local import LocalFile
from without_keras import Variable


def numbers(seed, count=100_000):
    return np.random.default_rng(seed).random(count, "float32")


def held(source, **options):
    with kerchive.open(source, **options) as archive:
        return {
            path.removeprefix("@state/"): array.tobytes() for path, array in archive.tensors.items()
        }


def raw(state):
    return {name: getattr(value, "array", value).tobytes() for name, value in state.items()}


@pytest.fixture
def pair(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    kerchive.save(model, "base.h5", state={"a": numbers(0), "b": numbers(1)})
    state = {"renamed": numbers(0), "b": numbers(1), "new": numbers(2, 10)}
    state["b"][-1] = -1
    kerchive.save(model, "delta.h5", state=state, base="base.h5")
    return raw(state)


def test_tensors_are_matched_by_content(pair):
    assert held("delta.h5") == pair
    with kerchive.open("delta.h5") as archive:
        assert (archive.references, archive.format_version) == ({"@state/renamed": "base.h5"}, 3)
    assert os.path.getsize("delta.h5") < 0.55 * os.path.getsize("base.h5")
    assert kerchive.verify("delta.h5").tensors == 3


def test_a_file_that_shares_nothing_with_its_base_stands_alone(pair, model):
    kerchive.save(model, "other.h5", state={"a": numbers(5)}, base="base.h5")
    os.remove("base.h5")
    assert kerchive.open("other.h5").references == {}
    assert held("other.h5") == raw({"a": numbers(5)})


def test_a_base_is_found_beside_the_file_or_its_link_or_by_name(pair, tmp_path):
    os.mkdir("moved")
    os.symlink(tmp_path / "delta.h5", "moved/link.h5")
    assert held("moved/link.h5") == pair
    os.rename("base.h5", "moved/elsewhere.h5")
    assert kerchive.open("delta.h5").tensor_info.keys() == {f"@state/{name}" for name in pair}
    for action in held, kerchive.verify:
        with pytest.raises(kerchive.CorruptError, match=r"base\.h5, which is missing.*base="):
            action("delta.h5")
    assert held("delta.h5", base="moved/elsewhere.h5") == pair
    assert held(io.BytesIO((tmp_path / "delta.h5").read_bytes()), base="moved/elsewhere.h5") == pair


@pytest.mark.parametrize("state", [{"a": numbers(9)}, {"a": numbers(0, 5)}, {"c": numbers(0)}])
def test_another_base_is_refused(pair, model, state):
    kerchive.save(model, "other.h5", state=state)
    os.replace("other.h5", "base.h5")
    with pytest.raises(kerchive.CorruptError, match="is not the base"):
        held("delta.h5")


def test_a_damaged_base_is_refused_by_a_save_and_by_a_read(pair, model):
    shutil.copy("base.h5", "copy.h5")
    for name in "base.h5", "copy.h5":
        with open(name, "r+b") as file:
            file.seek(100_000)
            file.write(b"damage")
    with pytest.raises(kerchive.CorruptError, match=r"base\.h5 is damaged"):
        held("delta.h5")
    with pytest.raises(kerchive.CorruptError, match=r"copy\.h5 is damaged"):
        kerchive.save(model, "new.h5", state={"a": numbers(0)}, base="copy.h5")
    assert not os.path.exists("new.h5")


def test_a_delta_as_a_base_leads_to_bytes_and_never_to_a_reference(pair, model):
    state = {"x": numbers(0), "y": numbers(2, 10)}
    os.mkdir("away")
    kerchive.save(model, "away/second.h5", state=state, base="delta.h5")
    assert kerchive.open("away/second.h5").references == {
        "@state/x": "base.h5",
        "@state/y": "delta.h5",
    }
    assert held("away/second.h5", base="delta.h5") == raw(state)
    kerchive.save(model, "away/third.h5", state={"x": numbers(0)}, base="delta.h5")
    assert held("away/third.h5", base="delta.h5") == raw({"x": numbers(0)})


@pytest.mark.parametrize("target", ["delta.h5", "./base.h5"])
def test_a_save_never_replaces_a_base_that_it_needs(pair, model, target):
    with pytest.raises(kerchive.UsageError, match="needs as a base"):
        kerchive.save(model, target, state={"a": numbers(0)}, base="delta.h5")
    assert held("delta.h5") == pair


@pytest.mark.parametrize("name", ["b?x.h5", "b#x.h5", "b x%20é.h5"])
def test_a_base_with_an_odd_name_is_found_and_never_replaced(pair, model, name):
    state = {"a": numbers(0)}
    os.rename("base.h5", name)
    with open(name, "rb") as file:
        for base in name, file:
            with pytest.raises(kerchive.UsageError, match="needs as a base"):
                kerchive.save(model, name, state=state, base=base)
            kerchive.save(model, "new.h5", state=state, base=base)
            assert held("new.h5") == raw(state)
    with pytest.raises(kerchive.UsageError, match="take itself"):
        kerchive.save(model, f"out/{name}", state=state, base=name)
    with pytest.raises(kerchive.UsageError, match="Rename"):
        kerchive.save(model, "new.h5", state=state, base=shutil.copy(name, "a\\b.h5"))


def test_a_base_cannot_be_named_outside_the_folder(pair):
    with crafting.editing("delta.h5") as manifest:
        manifest["bases"] = ["../base.h5"]
    with pytest.raises(kerchive.CorruptError, match="outside its folder"):
        kerchive.open("delta.h5")


def state_at(step, frozen=0):
    return {
        "frozen": Variable(numbers(frozen, 10**6), is_trainable=False),
        "lora": Variable(numbers(step, 999)),
    }


def bases(folder):
    return sorted(path.name for path in folder.glob("*.kerchive-base"))


@pytest.mark.parametrize("filename", ["step-{step}.h5", "one.h5"])
def test_a_run_stores_what_is_frozen_once_through_restarts(model, tmp_path, filename):
    sizes = []
    for steps in (1, 2, 3), (4, 5):
        run = kerchive.Run(
            tmp_path, incremental=True, keep=kerchive.Keep(last=2), filename=filename
        )
        sizes += [run.save(step, model, state=state_at(step)).nbytes for step in steps]
    assert max(sizes[1:]) < 0.01 * sizes[0] and len(bases(tmp_path)) == 1
    assert run.steps() == ([5] if filename == "one.h5" else [4, 5])
    assert all(held(saved) == raw(state_at(saved.step)) for saved in run)
    assert held(tmp_path) == raw(state_at(5))
    run.clear()
    assert os.listdir(tmp_path) == []


def test_a_save_looks_in_few_bases_however_many_the_run_has(model, tmp_path, monkeypatch):
    def state(step):
        return {
            "frozen": numbers(0),
            "target": numbers(1 + step // 3),
            "online": numbers(99 + step),
        }

    opened, original = [], LocalFile.open
    monkeypatch.setattr(LocalFile, "open", lambda file: opened.append(file.name) or original(file))
    for steps in range(60), range(60, 63):
        run = kerchive.Run(tmp_path, incremental=True, keep=None)
        for step in steps:
            opened.clear()
            saved = run.save(step, model, state=state(step))
            assert sum(name.endswith(".kerchive-base") for name in opened) < 10
    assert len(bases(tmp_path)) > 20 and saved.nbytes < 1.1 * numbers(0).nbytes
    assert held(tmp_path) == raw(state(62))


def test_a_base_goes_with_the_last_checkpoint_that_needs_it(model, tmp_path):
    run = kerchive.Run(tmp_path, incremental=True, keep=kerchive.Keep(last=2))
    counts = []
    for step, frozen in enumerate([0, 0, 1, 1, 1, 1]):
        run.save(step, model, state=state_at(step, frozen))
        counts.append(len(bases(tmp_path)))
        assert kerchive.verify(tmp_path).files == min(step + 1, 2)
    assert counts == [1] * 6 and max(saved.nbytes for saved in run) < 100_000
    # A run that is not incremental prunes them as well.
    plain = kerchive.Run(tmp_path, keep=None)
    plain.save(6, model, state=state_at(6))
    plain.delete(4)
    assert len(bases(tmp_path)) == 1
    plain.prune(kerchive.Keep(last=1))
    assert bases(tmp_path) == []


class Killed(BaseException):
    pass


def test_no_kill_between_two_changes_of_the_folder_loses_a_byte(model, tmp_path, monkeypatch):
    def whole_then(original):
        def change(*args, **kwargs):
            shutil.copytree(tmp_path / "run", copy := tmp_path / f"copy-{len(copies)}")
            copies.append(copy)
            return original(*args, **kwargs)

        return change

    copies, plan = [], [0, 0, 1, 1, 2, 2, 2]
    run = kerchive.Run(tmp_path / "run", incremental=True, keep=kerchive.Keep(last=1))
    with monkeypatch.context() as patch:
        for name in "delete", "_commit":
            patch.setattr(LocalFile, name, whole_then(getattr(LocalFile, name)))
        for step, frozen in enumerate(plan):
            run.save(step, model, state=state_at(step, frozen))
    assert len(copies) > 2 * len(plan)
    for copy in copies:
        again = kerchive.Run(copy, incremental=True, keep=kerchive.Keep(last=1))
        assert all(held(s) == raw(state_at(s.step, plan[s.step])) for s in again)
        again.save(10, model, state=state_at(10, 5))
        assert len(bases(copy)) <= 1 and held(copy) == raw(state_at(10, 5))


def test_a_run_whose_base_is_lost_says_so_and_goes_on_saving_whole(model, tmp_path):
    kerchive.Run(tmp_path, incremental=True).save(1, model, state=state_at(1))
    (tmp_path / bases(tmp_path)[0]).unlink()
    run = kerchive.Run(tmp_path, incremental=True)
    with pytest.raises(kerchive.CorruptError, match="missing"):
        run.latest()
    run.save(2, model, state=state_at(2))
    assert held(run.latest()) == raw(state_at(2))


def test_a_background_save_stores_the_values_of_its_call(model, tmp_path):
    run = kerchive.Run(tmp_path, incremental=True)
    for step in range(3):
        state = state_at(step)
        run.save(step, model, state=state, background=True)
        for variable in state.values():
            variable.array[:] = 0
    assert all(held(saved) == raw(state_at(saved.step)) for saved in run)


@pytest.mark.parametrize("keeps_its_time", [False, True])
def test_a_base_that_is_damaged_while_the_run_goes_on_is_not_relied_on(
    model, tmp_path, keeps_its_time
):
    run = kerchive.Run(tmp_path, incremental=True)
    run.save(1, model, state=state_at(1))
    before = (base := tmp_path / bases(tmp_path)[0]).stat()
    crafting.flip(base, 100_000)
    os.utime(base, ns=(before.st_atime_ns, before.st_mtime_ns + (0 if keeps_its_time else 10**9)))
    if keeps_its_time:
        with pytest.raises(kerchive.CorruptError):
            kerchive.verify(tmp_path)
    with pytest.warns(kerchive.CheckpointWarning, match="stored again"):
        run.save(2, model, state=state_at(2))
    assert held(tmp_path) == raw(state_at(2))


def test_a_copy_of_a_checkpoint_keeps_its_base(model, tmp_path):
    run = kerchive.Run(tmp_path / "run", incremental=True, keep=kerchive.Keep(last=1))
    run.save(1, model, state=state_at(1))
    copy = shutil.copy(run.latest().url, tmp_path / "run" / "keep-me.h5")
    for step in 2, 3, 4:
        run.save(step, model, state=state_at(step, frozen=1))
    assert held(copy) == raw(state_at(1))
    run.clear()
    assert held(copy) == raw(state_at(1))
    assert sorted(os.listdir(tmp_path / "run"))[1:] == ["keep-me.h5"]
