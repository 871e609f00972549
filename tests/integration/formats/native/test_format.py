"""The file is what docs/format.md says, as plain h5py sees it."""

import struct

import h5py
import ml_dtypes
import numpy as np
import pytest
import xxhash

import crafting
import flavours
import kerchive
from zoo.base import X, Y, compiled, functional, layers, to_numpy

pytestmark = pytest.mark.once("jax")
EXTENDED = ("bfloat16", "float8_e4m3fn", "float8_e5m2", "int4", "uint4")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    shared = layers.Dense(4, name="shared")
    encoder = functional(shared, layers.Dense(600, name="wide"))
    encoder.name = "encoder"
    model = compiled(functional(shared, encoder, layers.Dense(2, name="head")))
    model.train_on_batch(X, Y)
    state = {name: np.arange(4).astype(getattr(ml_dtypes, name)) for name in EXTENDED}
    state |= {"words": np.array(["é", ""]), "empty": np.zeros((0, 2)), "flags": np.array([True])}
    path = tmp_path_factory.mktemp("format") / "model.h5"
    kerchive.save(model, path, state=state, metadata={"note": "hello"})
    return model, state, path


def test_tensors_are_aligned_datasets_with_readable_paths_and_are_stored_once(saved):
    model, _, path = saved
    with h5py.File(path) as file:
        kernel = file["kerchive/tensors/encoder/wide/kernel"]
        np.testing.assert_array_equal(kernel, to_numpy(model.layers[2].layers[2].kernel))
        assert "shared" not in file["kerchive/tensors/encoder"]
        shown = file["model_weights/shared"]
        assert shown[shown.attrs["weight_names"][0]] == file["kerchive/tensors/shared/kernel"]
        for name, info in crafting.read_manifest(path)["tensors"].items():
            assert not info["nbytes"] or file["kerchive/tensors"][name].id.get_offset() % 64 == 0


def test_the_checksum_table_is_last_and_can_be_recomputed(saved):
    raw, manifest = saved[2].read_bytes(), crafting.read_manifest(saved[2])
    with h5py.File(saved[2]) as file:
        table = file["kerchive/checksums"]
        expected = []
        for name, info in manifest["tensors"].items():
            if info["nbytes"]:
                start = file["kerchive/tensors"][name].id.get_offset()
                assert start < table.id.get_offset()
                expected.append(xxhash.xxh3_64_intdigest(raw[start : start + info["nbytes"]]))
        assert table[:-1].tolist() == expected
        seed = int(file["kerchive"].attrs["manifest_xxh3"])
        assert table[-1] == xxhash.xxh3_64_intdigest(table[:-1].tobytes(), seed)


def test_the_header_and_the_footer_say_where_the_parts_are(saved):
    raw = saved[2].read_bytes()
    mark, end, version, start, nbytes, checksum, index, table, own = struct.unpack_from(
        "<8s8Q", raw, 96
    )
    assert (mark, version, own) == (b"kerchive", 3, xxhash.xxh3_64_intdigest(raw[96:160]))
    assert raw[end:] == mark + raw[160:168]
    assert xxhash.xxh3_64_intdigest(raw[start : start + nbytes]) == checksum
    for name, offset in ("manifest", start), ("index", index), ("checksums", table):
        assert crafting.offset_of(saved[2], f"kerchive/{name}") == offset


def test_dtypes_that_numpy_lacks(saved):
    _, state, path = saved
    with kerchive.open(path) as archive, h5py.File(path) as file:
        for name, array in state.items():
            np.testing.assert_array_equal(archive.state[name], array, strict=True)
        stored = file["kerchive/tensors/@state"]
        assert stored["bfloat16"][()].tolist() == [0, 1, 2, 3]
        assert stored["float8_e4m3fn"].attrs["dtype"] == b"float8_e4m3fn"


def test_a_small_model_makes_a_file_of_about_the_size_of_stock_keras(path):
    model = functional(layers.Dense(2))
    model.save(path)
    stock = path.stat().st_size
    assert kerchive.save(model, path).nbytes == path.stat().st_size < stock + 6000


def test_the_same_state_gives_the_same_bytes(saved, path):
    model, state, first = saved
    # After other tensors the file is laid out afresh, and the next save uses that layout again.
    kerchive.save(functional(layers.Dense(1)), path)
    for layout in "fresh", "used again":
        kerchive.save(model, path, state=state, metadata={"note": "hello"})
        assert path.read_bytes() == first.read_bytes(), layout


def test_a_file_is_opened_and_verified_without_a_framework(saved):
    program = """if True:
        import sys, kerchive
        kerchive.verify(sys.argv[1])
        with kerchive.open(sys.argv[1]) as archive:
            print(archive.metadata, archive.tensors["head/bias"].shape, bool(archive.needs_trust))
            bias = archive.tensor_info["head/bias"]
            print(archive.stock_view, archive.writer.backend, bias.dtype)
        print({"keras", "tf_keras", "jax", "tensorflow", "torch"} & set(sys.modules))
    """
    lines = flavours.run("-c", program, saved[2]).splitlines()
    assert lines == ["{'note': 'hello'} (2,) False", f"model {flavours.current()} float32", "set()"]


def test_an_open_archive_keeps_its_version_until_it_is_closed(saved, path):
    kerchive.save(saved[0], path, state={"version": np.array([1])})
    with kerchive.open(path) as archive:
        kerchive.save(saved[0], path, state={"version": np.array([2])})
        assert archive.state["version"] == 1
        assert archive.tensors.get("nothing") is None
    with pytest.raises(kerchive.UsageError, match="closed"):
        archive.tensors["head/bias"]


def test_a_layout_that_is_used_again_gives_the_bytes_of_a_fresh_one(tmp_path):
    model = functional(layers.Dense(2))
    for name, number in ("first", 1), ("again", 2), ("other", [np.ones(3)]), ("fresh", 2):
        kerchive.save(model, tmp_path / name, metadata=number)
    assert (tmp_path / "again").read_bytes() == (tmp_path / "fresh").read_bytes()
    assert kerchive.open(tmp_path / "again").metadata == 2
