"""What holds on every store."""

import errno
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kerchive
from stores import kit
from zoo.base import X, Y, compiled, mlp

pytestmark = pytest.mark.once("jax")

ODD_NAMES = ["a b é层 [1] #2 100% %41 +&=,'{x}$*?.h5", "-rf", "denied, not found#1234"]


@pytest.fixture(scope="module")
def trained():
    model = compiled(mlp())
    model.train_on_batch(X, Y)
    return model


def test_a_model_comes_back_through_every_function(store, trained, capfd):
    url, options = store.url("new/folders/model.h5"), {"storage_options": store.options}
    report = kerchive.save(trained, url, metadata={"epoch": 3}, **options)
    checked = kerchive.verify(url, **options)
    assert (report.target, report.nbytes) == (url, checked.nbytes)
    with kerchive.open(url, **options) as archive:
        assert archive.metadata == {"epoch": 3}
    kerchive.restore(blank := compiled(mlp()), url, **options)
    for model in (blank, kerchive.load(url, **options)):
        np.testing.assert_array_equal(model.predict_on_batch(X), trained.predict_on_batch(X))
    assert capfd.readouterr() == ("", "")


@pytest.mark.not_on("memory")
def test_a_fresh_process_loads_it(store, trained, elsewhere):
    kerchive.save(trained, store.url(), storage_options=store.options)
    predictions, steps = elsewhere("predict", store.url(), store.options)
    np.testing.assert_array_equal(np.float32(predictions), trained.predict_on_batch(X))
    assert steps == 1


def test_a_file_of_several_parts_replaces_a_small_one_and_the_reverse(store):
    for number, size in enumerate((8, kit.LARGE, 80)):
        store.save(number, size=size)
        assert store.number() == number
    assert store.address.names() == ["model.h5"]


def test_a_base_stays_while_a_file_beside_it_needs_it(store):
    def save(name, seed, **options):
        state = {"frozen": np.random.default_rng(seed).random(100)}
        kerchive.save(kit.empty_model(), store.url(name), state=state, **options, **given)

    given = {"storage_options": store.options}
    save("base.h5", 0)
    save("adapter.h5", 1)
    # By now, this process has seen that the adapter needs no base.
    save("base.h5", 2)
    save("adapter.h5", 2, base=store.url("base.h5"))
    with pytest.raises(kerchive.UsageError, match=r"is the base of adapter\.h5"):
        save("base.h5", 3)
    kerchive.verify(store.url("adapter.h5"), **given)
    assert store.address.flags() == set()


def test_names_are_taken_literally(store):
    store.folder += "/run [a] 5%"
    for number, name in enumerate(ODD_NAMES):
        store.save(-1, name)
        store.save(number, name)
    assert store.address.names() == sorted(ODD_NAMES)
    for number, name in enumerate(ODD_NAMES):
        assert store.number(name) == number
        store.address.child(name).delete()
    assert store.address.names() == []


def test_a_folder_lists_its_own_files_and_deletes_them(store):
    folder = store.address
    assert folder.names() == []
    for name in ("b.h5", "b.h5.old", "inner/c.h5"):
        store.save(1, name)
    assert folder.names() == ["b.h5", "b.h5.old"]
    assert folder.folders() == ["inner"]
    assert folder.child("inner").names() == ["c.h5"]
    assert folder.child("in").names() == []
    assert folder.child("b.h5").name == store.url("b.h5")
    for _ in range(2):
        folder.child("b.h5").delete()
    assert kerchive.stores.address(store.folder + "/", store.options).names() == ["b.h5.old"]


def test_a_child_is_written_and_read(store):
    child = store.address.child("notes")
    for data in (b"", b"some bytes"):
        with child.publish(len(data), overwrite=True, durable=True) as sink:
            sink.write(data)
        reader, buffer = child.open(), bytearray(20)
        assert (reader.size, reader.read_into(0, [memoryview(buffer)])) == (len(data), len(data))
        assert buffer.rstrip(b"\0") == data
        reader.close()
    with pytest.raises(kerchive.FormatError, match="not a model file"):
        store.number("notes")


def test_what_is_no_file_is_named(store):
    with pytest.raises(kerchive.NotFoundError, match=r"no file at .*model\.h5"):
        store.number()
    with pytest.raises(kerchive.StoreError, match="names a folder"):
        store.save(1, "inner/")
    store.save(1, "inner/model.h5")
    with pytest.raises(kerchive.StoreError, match=r"is a folder|no file at") as caught:
        store.address.child("inner").open()
    assert isinstance(caught.value, kerchive.NotFoundError) or caught.value.errno == errno.EISDIR


class Mishap(Exception):
    pass


@pytest.mark.parametrize("failure", [Mishap, KeyboardInterrupt])
def test_a_failure_in_mid_upload_leaves_the_old_file(store, failure):
    def fail():
        if failure is KeyboardInterrupt:
            signal.raise_signal(signal.SIGINT)
        raise Mishap

    store.save(1)
    for name in ("model.h5", "new.h5"):
        with kit.midway(fail), pytest.raises(failure):
            store.save(2, name, kit.LARGE)
    assert store.number() == 1
    assert store.address.names() == ["model.h5"]


@pytest.mark.not_on("memory")
def test_sigkill_in_mid_upload_leaves_the_old_file(store, elsewhere):
    store.save(1)
    assert elsewhere("save_until_killed", store.url(), store.options) == "SIGKILL"
    assert store.number() == 1
    assert store.address.names() == ["model.h5"]
    store.save(3)
    assert store.number() == 3


def test_a_reader_sees_the_old_file_during_an_upload(store):
    store.save(1)
    seen = []
    with kit.midway(lambda: seen.append((store.number(), store.address.names()))):
        store.save(2, size=kit.LARGE)
    assert seen == [(1, ["model.h5"])]
    assert store.number() == 2


def test_overwrite_false_refuses_a_file_that_exists(store):
    store.save(1, overwrite=False)
    with pytest.raises(kerchive.ExistsError, match="overwrite=True"):
        store.save(2, overwrite=False)
    assert store.number() == 1


# The GCS emulator ignores the condition; test_buckets.py checks that it is sent.
@pytest.mark.not_on("gcs")
@pytest.mark.parametrize("size", [kit.MB, kit.LARGE])
def test_overwrite_false_loses_to_a_file_that_appears_during_the_upload(store, size):
    with kit.midway(lambda: store.save(1), size * 0.9), pytest.raises(kerchive.ExistsError):
        store.save(2, size=size, overwrite=False)
    assert store.number() == 1


# moto looks and then writes, without a lock, and so must a driver that has no exclusive move.
@pytest.mark.not_on("gcs", "moto", "fsspec")
@pytest.mark.fresh_java
def test_one_of_several_exclusive_writers_wins(store):
    barrier = threading.Barrier(3)

    def wins(number):
        barrier.wait()
        try:
            store.save(number, size=kit.MB, overwrite=False)
        except kerchive.ExistsError:
            return False
        return True

    with ThreadPoolExecutor(3) as pool:
        outcomes = list(pool.map(wins, range(3)))
    assert outcomes.count(True) == 1
    assert store.number() == outcomes.index(True)


@pytest.mark.parametrize("change", ["same size", "smaller", "deleted"])
def test_a_file_replaced_while_open_gives_its_old_bytes_or_says_so(store, change):
    store.save(1, size=2 * kit.MB)
    with kerchive.open(store.url(), storage_options=store.options) as archive:
        if change == "deleted":
            store.address.child("model.h5").delete()
        else:
            store.save(2, size=2 * kit.MB if change == "same size" else 8)
        if store.kind in ("local", "command", "hadoop"):
            assert (archive.state["filler"] == 1).all()
        else:
            with pytest.raises(kerchive.ChangedError, match="Read it again"):
                _ = archive.state


# memory:// keeps the file. moto and hadoop each share their driver with one of these.
@pytest.mark.on("local", "command", "fsspec", "seaweedfs", "azurite", "gcs", "hdfs")
def test_an_upload_takes_less_than_256_mb(store, elsewhere, record_property):
    extra = elsewhere("memory_of_save", store.url(), store.options, 288 * kit.MB)
    store.address.child("model.h5").delete()
    record_property("extra_mb", round(extra / 1e6))
    assert extra < 256e6


@pytest.mark.not_on("memory")
def test_an_address_and_an_open_file_work_after_a_fork(store, elsewhere):
    before, in_child, saved = elsewhere("use_across_fork", store.url(), store.options)
    assert (before, in_child, saved) == (["model.h5"], [1, ["model.h5", "model.h5.child"]], 2)
