"""Workers write one file together, and each reads only its part of it."""

import contextlib
import itertools
import math
import os
import shutil

import h5py
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from threads import on_workers, succeeding

import kerchive
from kerchive.distributed import ALONE
from kerchive.formats.native import ArchiveFile, partition
from kerchive.loading import sources
from kerchive.snapshot import regions
from kerchive.snapshot.manifest import TensorInfo
from kerchive.snapshot.regions import Region
from kerchive.stores import local
from kerchive.stores.file_writer import FileWriter
from without_keras import Variable


def numbers(*shape, seed=0, dtype="float32"):
    return (np.random.default_rng(seed).random(shape, "float32") * 100).astype(dtype)


def shards(shape, counts, cluster):
    """A worker's boxes, where `counts` says into how many parts each axis is cut."""
    steps = [-(-size // count) for size, count in zip(shape, counts, strict=True)]
    sides = [
        [(start, min(start + step, size)) for start in range(0, size, step)]
        for size, step in zip(shape, steps, strict=True)
    ]
    boxes = list(itertools.product(*sides))
    return boxes[cluster.rank :: cluster.size] or [boxes[cluster.rank % len(boxes)]]


def variables(arrays, cluster, **counts):
    return {
        name: Variable(
            array, shards(array.shape, counts[name], cluster) if name in counts else None
        )
        for name, array in arrays.items()
    }


def has_chunks(source):
    with kerchive.open(source) as archive:
        return bool(archive._manifest.chunks)


def assert_holds(path, arrays):
    kerchive.verify(path)
    with kerchive.open(path) as archive, h5py.File(path) as file:
        for name, array in arrays.items():
            assert archive.tensors[f"@state/{name}"].tobytes() == array.tobytes()
            dataset = file[f"kerchive/tensors/@state/{name}"]
            assert np.array_equal(dataset[()], array.astype(dataset.dtype))
    with h5py.File(path) as file, kerchive.open(file) as archive:
        for name, array in arrays.items():
            assert archive.tensors[f"@state/{name}"].tobytes() == array.tobytes()


@pytest.fixture
def written(monkeypatch):
    """The ranges that were written to shared files."""
    spans, write = [], local._SharedFile.write
    monkeypatch.setattr(
        local._SharedFile,
        "write",
        lambda self, span, *a: spans.append(span) or write(self, span, *a),
    )
    return spans


def test_replicated_state_is_shared_out_and_gives_the_very_file_of_one_writer(
    model, tmp_path, written
):
    arrays = {"large": numbers(3000, 1001), "small": numbers(7), "medium": numbers(300, 300)}

    def work(cluster):
        state = variables(arrays, cluster)
        return kerchive.save(
            model, tmp_path / "m.h5", state=state, cluster=cluster
        ), cluster.bytes_sent

    for report, sent in succeeding(work):
        assert (report.writers, report.notes) == (3, ())
        assert sent < 10_000
    assert_holds(tmp_path / "m.h5", arrays)
    assert not has_chunks(tmp_path / "m.h5")
    assert max(map(len, written)) < 0.35 * report.nbytes == 0.35 * sum(map(len, written))
    assert os.listdir(tmp_path) == ["m.h5"]


def test_workers_whose_weights_have_drifted_apart_give_the_chiefs_and_no_mix(model, tmp_path):
    def work(cluster):
        arrays = {"same": numbers(1000, 1000), "drifted": numbers(1000, 1000, seed=1)}
        arrays["drifted"][-1, -1] = cluster.rank
        kerchive.save(model, tmp_path / "m.h5", state=variables(arrays, cluster), cluster=cluster)
        return arrays

    assert_holds(tmp_path / "m.h5", succeeding(work)[0])


@settings(max_examples=25)
@given(st.data())
def test_any_regular_sharding_is_one_tensor_for_h5py_and_any_box_can_be_read(model, tmp_path, data):
    size = data.draw(st.integers(2, 4))
    shape = tuple(data.draw(st.lists(st.sampled_from([4, 7, 33, 130]), min_size=1, max_size=3)))
    counts = [data.draw(st.integers(1, 3)) for _ in shape]
    counts[-1] += math.prod(counts) == 1
    dtype = data.draw(st.sampled_from(["float32", "int8", ml_dtypes.bfloat16, "complex128"]))
    arrays = {"a": numbers(*shape, dtype=dtype), "b": numbers(5, 3), "c": numbers(6, 4, seed=2)}

    def work(cluster):
        state = variables(arrays, cluster, a=counts, c=(1, 2))
        kerchive.save(model, tmp_path / "m.h5", state=state, cluster=cluster)
        return sum(variable.gathers for variable in state.values())

    assert succeeding(work, size) == [0] * size
    assert_holds(tmp_path / "m.h5", arrays)
    kerchive.save(model, tmp_path / "plain.h5", state={"a": arrays["a"]})
    sides = [sorted(data.draw(st.tuples(*[st.integers(0, n)] * 2))) for n in shape]
    box = tuple(map(tuple, sides))
    for name in "m.h5", "plain.h5":
        (part,) = sources.find(ALONE, tmp_path / name, None).read_regions([Region("@state/a", box)])
        assert part.tobytes() == arrays["a"][regions.index(box)].tobytes()


def test_more_chunks_than_a_page_of_hdf5s_list_holds(model, tmp_path):
    arrays = {"a": numbers(50, 50), "deep": numbers(*[2] * 12, dtype=ml_dtypes.float8_e4m3fn)}

    def work(cluster):
        state = variables(arrays, cluster, a=(50, 50), deep=(2,) + (1,) * 11)
        kerchive.save(model, tmp_path / "m.h5", state=state, cluster=cluster)

    succeeding(work, 2)
    assert_holds(tmp_path / "m.h5", {"a": arrays["a"]})
    assert (
        kerchive.open(tmp_path / "m.h5").tensors["@state/deep"].tobytes()
        == arrays["deep"].tobytes()
    )


@pytest.fixture
def by_columns(model, tmp_path):
    arrays = {"a": numbers(2048, 1024)}
    succeeding(
        lambda cluster: kerchive.save(
            model, tmp_path / "m.h5", state=variables(arrays, cluster, a=(1, 2)), cluster=cluster
        ),
        2,
    )
    return tmp_path / "m.h5", arrays


@pytest.mark.parametrize(
    "box", [((0, 2048), (512, 1024)), ((1024, 2048), (0, 1024)), ((0, 2048), (256, 512))]
)
def test_a_reader_with_any_sharding_fetches_its_share(by_columns, monkeypatch, box):
    counts, read = [], local.FileReader.read_into
    file = sources.find(ALONE, by_columns[0], None)
    monkeypatch.setattr(
        local.FileReader, "read_into", lambda *a: counts.append(read(*a)) or counts[-1]
    )
    (part,) = file.read_regions([Region("@state/a", box)])
    assert np.array_equal(part, by_columns[1]["a"][regions.index(box)])
    assert part.nbytes <= sum(counts) < 1.02 * part.nbytes


def test_damage_to_a_chunk_is_found_and_a_repacked_file_still_reads(by_columns, tmp_path):
    path, arrays = by_columns
    with h5py.File(path) as source, h5py.File(tmp_path / "copy.h5", "w") as copy:
        source.copy("kerchive", copy)
    assert_holds(tmp_path / "copy.h5", arrays)
    with open(path, "r+b") as file:
        file.seek(path.stat().st_size // 3 * 2)
        file.write(b"damage")
    for check in kerchive.verify, lambda path: kerchive.open(path).tensors["@state/a"]:
        with pytest.raises(kerchive.CorruptError, match="@state/a"):
            check(path)


def test_a_worker_that_fails_in_mid_write_leaves_the_old_file(
    by_columns, model, tmp_path, monkeypatch
):
    path, arrays = by_columns
    write = FileWriter._write_now

    def fail_later(self, data):
        if self._written + len(data) > 6 << 20:
            raise OSError(28, "No space left on device")
        write(self, data)

    monkeypatch.setattr(FileWriter, "_write_now", fail_later)
    other = {"a": numbers(2048, 1024, seed=1)}
    errors = on_workers(
        lambda cluster: kerchive.save(
            model, path, state=variables(other, cluster, a=(1, 2)), cluster=cluster
        ),
        2,
    )
    assert all(isinstance(e, kerchive.StoreError) and "No space" in str(e) for e in errors)
    assert_holds(path, arrays)
    assert os.listdir(tmp_path) == ["m.h5"]


def test_overwrite_false_refuses_on_all_workers(by_columns, model):
    path, arrays = by_columns
    errors = on_workers(
        lambda cluster: kerchive.save(
            model,
            path,
            state=variables(arrays, cluster, a=(2, 1)),
            cluster=cluster,
            overwrite=False,
        )
    )
    assert [type(error) for error in errors] == [kerchive.ExistsError] * 3


@pytest.mark.parametrize("cause", ["one writer only", "worker 1 cannot write", "regular grid"])
def test_where_workers_cannot_write_together_the_chief_gathers_and_says_so(
    model, tmp_path, monkeypatch, cause
):
    arrays, url = {"a": numbers(10, 6)}, "memory://m.h5" if "only" in cause else tmp_path / "m.h5"
    if "cannot" in cause:
        join = local._SharedFile.join
        monkeypatch.setattr(
            local._SharedFile, "join", lambda self, _, rank: join(self, "other", rank)
        )

    def work(cluster):
        state = variables(arrays, cluster, a=(2, 1))
        if "grid" in cause:
            state["a"].boxes = [((3, 10) if cluster.rank else (0, 3), (0, 6))]
        return kerchive.save(model, url, state=state, cluster=cluster)

    for report in succeeding(work, 2):
        assert report.writers == 1 and cause in report.notes[0] and "gathered" in report.notes[0]
    assert not has_chunks(url)
    with kerchive.open(url) as archive:
        assert np.array_equal(archive.tensors["@state/a"], arrays["a"])


@pytest.mark.parametrize("counts", [{}, {"a": (1, 3)}], ids=["replicated", "sharded"])
def test_a_run_sees_nan_on_any_worker_without_a_gather(model, tmp_path, counts):
    def work(cluster):
        run = kerchive.Run(tmp_path, cluster=cluster)
        for step, name in enumerate(["", *"abcdef"]):
            arrays = {key: numbers(300, 300, seed=step) for key in "abcdef"}
            if name:
                arrays[name][-1, -1] = np.nan
            run.save(step, model, state=(state := variables(arrays, cluster, **counts)))
            assert not any(variable.gathers for variable in state.values())
            if cluster.rank == 0:
                newest = tmp_path / f"step-{step:09}.h5"
                with contextlib.closing(ArchiveFile(local.LocalFile(str(newest)))) as file:
                    assert file.manifest.mark.non_finite == (name and f"@state/{name}")

    with pytest.warns(kerchive.CheckpointWarning, match="NaN"):
        succeeding(work)


@pytest.mark.parametrize("base_is_sharded", [False, True])
def test_sharded_tensors_that_a_base_holds_are_references(model, tmp_path, base_is_sharded):
    arrays = {"frozen": numbers(1000, 600), "trained": numbers(8, 600)}
    changed = arrays | {"trained": numbers(8, 600, seed=1)}

    def work(cluster):
        counts = {"frozen": (2, 1)} if base_is_sharded else {}
        kerchive.save(
            model, tmp_path / "base.h5", state=variables(arrays, cluster, **counts), cluster=cluster
        )
        state = variables(changed, cluster, frozen=(1, 2), trained=(1, 2))
        report = kerchive.save(
            model, tmp_path / "m.h5", state=state, base=tmp_path / "base.h5", cluster=cluster
        )
        assert not any(variable.gathers for variable in state.values())
        return report

    assert succeeding(work, 2)[0].nbytes < 100_000
    with kerchive.open(tmp_path / "m.h5") as archive:
        assert archive.references == {"@state/frozen": "base.h5"}
        assert all(np.array_equal(archive.tensors[f"@state/{n}"], a) for n, a in changed.items())


def test_an_incremental_run_of_sharded_tensors(model, tmp_path):
    def arrays(step):
        return {"frozen": numbers(2000, 600), "trained": numbers(8, 600, seed=step)}

    def work(cluster):
        run, reports = kerchive.Run(tmp_path / "run", incremental=True, cluster=cluster), []
        for step in range(3):
            state = variables(arrays(step), cluster, frozen=(1, 2), trained=(1, 2))
            state["frozen"].is_trainable = False
            reports.append(run.save(step, model, state=state))
            assert not any(variable.gathers for variable in state.values())
        return reports

    first, *later = succeeding(work, 2)[0]
    assert first.writers == 2 and all(report.nbytes < 0.025 * first.nbytes for report in later)
    shutil.move(tmp_path / "run", tmp_path / "moved")
    for saved in kerchive.Run(tmp_path / "moved").list():
        tensors = kerchive.open(saved).tensors
        assert all(np.array_equal(tensors[f"@state/{n}"], a) for n, a in arrays(saved.step).items())


@pytest.mark.parametrize("sharded_share", [0, 0.5, 1])
@pytest.mark.parametrize(("workers", "terabytes"), [(2, 1), (256, 1), (256, 0.01), (16, 4)])
def test_a_large_file_keeps_within_the_limits_of_s3(workers, terabytes, sharded_share):
    rows = int(terabytes * 1e12 / 20 / 4 / 65536) // workers * workers
    info = TensorInfo("float32", (rows, 65536), rows * 65536 * 4)
    step = rows // workers
    holders = {((n * step, (n + 1) * step), (0, 65536)): [n] for n in range(workers)}
    tiled = partition.tiling(info, holders, 0)
    tilings = {str(n): tiled for n in range(int(20 * sharded_share))}
    end = (5 << 20) + (20 - len(tilings)) * info.nbytes
    found = partition.Sharing(workers, tilings, frozenset(), 5 << 20).partition(
        dict.fromkeys(tilings, info), 5 << 20, end
    )
    size = found.ranges[-1].stop
    assert math.prod(tiled.chunk) * 4 < 2**32
    assert (
        5 << 20 <= found.part_bytes <= 5 << 30
        and size / found.part_bytes < partition.MOST_PARTS - 1
    )
    assert all(own.start % found.part_bytes == 0 for own in found.ranges)
    assert [a.stop for a in found.ranges[:-1]] == [a.start for a in found.ranges[1:]]
    loads = np.bincount([a.rank for a in found.ranges], [a.stop - a.start for a in found.ranges])
    assert loads.max() < 20 * info.nbytes / workers + 2 * found.part_bytes


def test_workers_that_give_other_arguments_are_told_so(by_columns, model, tmp_path):
    def work(cluster):
        base = by_columns[0] if cluster.rank == 0 else None
        kerchive.save(model, tmp_path / "new.h5", base=base, cluster=cluster)

    assert [type(error) for error in on_workers(work)] == [kerchive.ClusterError] * 3
