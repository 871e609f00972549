"""Checkpoints, SavedModels, TensorFlow.js models, YAML and pickles, read with no framework."""

import bz2
import gzip
import io
import json
import lzma
import shutil
import zlib

import fsspec
import numpy as np
import pytest
import yaml

import flavours
import kerchive
from kerchive.loading import sources
from kerchive.snapshot import buffers
from kerchive.snapshot.regions import Region, index
from legacy import packed
from legacy.packed import CHECKPOINT, SAVED_MODEL, WEIGHTS, Reduced, pickled


def tensors_of(source):
    with kerchive.open(source) as archive:
        return {path: archive.tensors[path] for path in archive.tensors}


def assert_holds(source, expected=WEIGHTS):
    found = tensors_of(source)
    by_shape = {array.shape: array for array in found.values()}
    assert len(found) == len(expected)
    for array in expected.values():
        np.testing.assert_array_equal(by_shape[array.shape], array, strict=True)


@pytest.mark.parametrize("dtype", [None, "uint8", "uint16", "float16"])
def test_tfjs_weights_are_joined_across_shards_and_dequantised(tmp_path, dtype):
    meant = packed.write_tfjs(tmp_path, dtype)
    assert tensors_of(tmp_path).keys() == meant.keys()
    assert_holds(tmp_path / "model.json", meant)
    if dtype:
        # Otherwise a load holds the weights twice.
        assert all(map(buffers.is_adoptable, tensors_of(tmp_path).values()))


def test_a_tfjs_model_that_is_not_whole_is_refused(tmp_path):
    packed.write_tfjs(tmp_path, shard_bytes=1000)
    (shard,) = tmp_path.glob("*.bin")
    for content, words in [
        (shard.read_bytes() + b"\r", "take 764 bytes, and their files have 765"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ]:
        shard.write_bytes(content)
        with pytest.raises(kerchive.FormatError, match=words):
            kerchive.verify(tmp_path)
    shard.unlink()
    with pytest.raises(kerchive.CorruptError, match=f"{shard.name} is missing"):
        kerchive.verify(tmp_path)
    text = (tmp_path / "model.json").read_text()
    (tmp_path / "model.json").write_text(text.replace("./", "../"))
    with pytest.raises(kerchive.FormatError, match="outside its folder"):
        kerchive.verify(tmp_path)
    (tmp_path / "model.json").write_text(json.dumps({"modelTopology": {"node": []}}))
    with pytest.raises(kerchive.FormatError, match="graph model"):
        kerchive.verify(tmp_path)


@pytest.mark.parametrize(
    "text",
    [packed.YAML, yaml.dump(packed.YAML), f"\ufeff# net\n---\n{packed.YAML}".replace("\n", "\r\n")],
    ids=["plain", "as one string", "from Windows"],
)
def test_yaml_gives_the_layers_that_json_does(text):
    same = json.dumps(packed.CONFIG | {"keras_version": "2.2.4"})
    assert not kerchive.diff(io.BytesIO(text.encode()), io.BytesIO(same.encode()))


def test_yaml_neither_runs_nor_grows_without_bound(tmp_path):
    call = f"config: !!python/object/apply:os.mkdir [{tmp_path / 'made'}]"
    with pytest.raises(kerchive.FormatError, match=r"asks for a os\.mkdir"):
        kerchive.open(io.BytesIO(call.encode()))
    assert not (tmp_path / "made").exists()
    lines = (f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]" for n in range(40))
    with pytest.raises(kerchive.LimitError):
        kerchive.open(io.BytesIO("\n".join([f"config: &a0 {'x' * 9999}", *lines]).encode()))


@pytest.mark.parametrize("protocol", range(6))
def test_a_pickled_model_is_found_inside_other_objects(protocol):
    optimizer = packed.archive(config={"class_name": "Adam", "config": {}})
    for model in (
        Reduced(packed.archive()),
        Reduced(np.frombuffer(packed.archive("variables.h5"), np.uint8)),
        Reduced(state=packed.state_of_2_2(protocol)),
    ):
        steps = [("scale", np.ones(300)), ("net", Reduced(state={"model_": model}))]
        pipeline = {"steps": steps, (1, 2): {3}, "optimizer": Reduced(optimizer)}
        assert_holds(io.BytesIO(pickled(pipeline, protocol)))


@pytest.mark.parametrize("compress", [zlib.compress, gzip.compress, bz2.compress, lzma.compress])
def test_a_compressed_pickle_is_unpacked(compress):
    assert_holds(io.BytesIO(compress(pickled(Reduced(packed.archive())))))


def test_a_pickle_may_not_unpack_without_bound():
    with pytest.raises(kerchive.LimitError):
        kerchive.open(io.BytesIO(zlib.compress(b"\x80\x04" + bytes(80 << 20), 4)))


def test_a_pickle_has_one_model_or_is_refused():
    content = pickled([Reduced(archive := packed.archive()), 1])
    assert_holds(io.BytesIO(pickled("a scaler") + content))
    # Its file was never closed.
    assert_holds(io.BytesIO(content[: content.index(archive) + len(archive)]))
    for broken, words in [
        (content[:-200], "truncated"),
        (content * 2, "2 Keras models"),
        (pickled(Reduced(packed.tar(without="variables/"))), "no weights.*on Windows"),
    ]:
        with pytest.raises(kerchive.FormatError, match=words):
            kerchive.open(io.BytesIO(broken))


def test_a_saved_model_is_the_same_in_a_pickle_on_a_store_and_by_its_graphs_file():
    fsspec.filesystem("memory").put(str(SAVED_MODEL), "/artifacts/saved", recursive=True)
    graph, in_pickle = SAVED_MODEL / "saved_model.pb", io.BytesIO(pickled(Reduced(packed.tar())))
    for source in graph, in_pickle, "memory://artifacts/saved":
        assert not kerchive.diff(SAVED_MODEL, source)
    with kerchive.open(SAVED_MODEL) as archive:
        assert [layer.cls for layer in archive.layers][-2:] == ["Dense", "Dense"]
        assert archive.optimizers == {"optimizer": "RMSprop"} and not archive.needs_trust


def test_every_byte_of_a_checkpoints_data_has_a_checksum(tmp_path):
    shutil.copytree(CHECKPOINT, tmp_path, dirs_exist_ok=True)
    assert kerchive.verify(tmp_path).unchecked == ()
    for file in tmp_path.iterdir():
        whole = file.read_bytes()
        for at in 0, len(whole) // 2, len(whole) - 1:
            file.write_bytes(whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :])
            with pytest.raises(kerchive.CorruptError):
                kerchive.verify(tmp_path)
        file.write_bytes(whole)


@pytest.mark.parametrize("source", [CHECKPOINT, SAVED_MODEL])
def test_a_part_of_a_tensor_is_read_across_its_slices(source):
    file = sources.open_file(source, None)
    path = next(path for path, info in file.manifest.tensors.items() if info.shape == (15, 3))
    box = (3, 14), (1, 3)
    whole, part = file.read_regions([Region(path), Region(path, box)])
    file.close()
    np.testing.assert_array_equal(part, whole[index(box)])
    assert whole.all()


def test_a_folder_of_checkpoints_goes_by_its_state_file_even_if_it_has_moved(tmp_path):
    for prefix in "first", "sécond":
        for file in CHECKPOINT.iterdir():
            shutil.copy(file, tmp_path / file.name.replace("ckpt", prefix))
    with pytest.raises(
        kerchive.FormatError, match=r"several TensorFlow checkpoints.*first, sécond"
    ):
        kerchive.verify(tmp_path)
    state = 'model_checkpoint_path: "C:\\\\runs\\\\s\\303\\251cond"\r\n'
    (tmp_path / "checkpoint").write_text(state)
    assert kerchive.verify(tmp_path).source == str(tmp_path / "sécond")


def test_a_run_comes_before_tensorflows_checkpoints_in_its_folder(model, tmp_path):
    shutil.copytree(CHECKPOINT, tmp_path, dirs_exist_ok=True)
    kerchive.Run(tmp_path).save(7, model)
    with kerchive.open(tmp_path) as archive:
        assert archive.step == 7


def test_no_changed_byte_gives_a_foreign_error_a_hang_or_a_flood(tmp_path):
    read, refused, megabytes = map(int, flavours.run("-m", "legacy.mutating", tmp_path, 25).split())
    assert read and refused and megabytes < 200
