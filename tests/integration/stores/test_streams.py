"""A trained model in open files, and in HDF5 files of the user's own."""

import contextlib
import io
import tempfile
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest

import kerchive
from kerchive.stores import ranges
from stores import kit
from zoo.base import X, Y, compiled, mlp

pytestmark = pytest.mark.once("jax")


@pytest.fixture(scope="module")
def trained():
    model = compiled(mlp())
    model.train_on_batch(X, Y)
    return model


@pytest.mark.parametrize(
    "opener",
    [
        io.BytesIO,
        tempfile.TemporaryFile,
        tempfile.NamedTemporaryFile,
        tempfile.SpooledTemporaryFile,
    ],
)
def test_a_file_is_read_back_rewound_or_not_and_stays_open(trained, opener):
    with opener() as file:
        report = kerchive.save(trained, file)
        assert file.tell() == report.nbytes
        np.testing.assert_array_equal(
            kerchive.load(file).predict_on_batch(X), trained.predict_on_batch(X)
        )
        file.seek(0)
        kerchive.restore(blank := compiled(mlp()), file)
        np.testing.assert_array_equal(blank.predict_on_batch(X), trained.predict_on_batch(X))
        assert kerchive.verify(file).nbytes == report.nbytes


def test_a_stream_gets_the_bytes_that_a_path_gets(trained, path):
    kerchive.save(trained, path)
    kerchive.save(trained, buffer := io.BytesIO())
    assert buffer.getvalue() == path.read_bytes()
    with pytest.raises(kerchive.UsageError, match="BytesIO"):
        kerchive.load(buffer.getvalue())


@pytest.mark.parametrize("is_embedded", [False, True])
def test_no_read_waits_for_a_driver_while_h5py_is_locked(trained, is_embedded, monkeypatch):
    """A driver's thread needs that lock as soon as it collects an h5py object."""

    class Driven(io.BytesIO):
        def read(self, count):
            pool.submit(h5py.h5s.create, h5py.h5s.SCALAR).result(60)
            return super().read(count)

    with contextlib.ExitStack() as stack:
        file = io.BytesIO()
        kerchive.save(trained, stack.enter_context(h5py.File(file, "w")) if is_embedded else file)
    # Small pages, so that each step has some to fetch.
    monkeypatch.setattr(ranges, "_PAGE_BYTES", 64)
    with ThreadPoolExecutor(1) as pool:
        np.testing.assert_array_equal(
            kerchive.load(Driven(file.getvalue())).predict_on_batch(X), trained.predict_on_batch(X)
        )
        assert kerchive.verify(Driven(file.getvalue())).tensors > 4
        view = kerchive.open(Driven(file.getvalue())).stock_view
    assert view == "model"


def test_damage_is_judged_alike_in_a_local_file_and_in_one_that_is_fetched(
    trained, path, monkeypatch
):
    def damage_in(source):
        try:
            kerchive.verify(source)
        except kerchive.FormatError as error:
            return type(error), getattr(error, "damaged", ())
        return None

    monkeypatch.setattr(ranges, "_PAGE_BYTES", 1024)
    size, verdicts = kerchive.save(trained, path).nbytes, []
    whole = path.read_bytes()
    # The tensors are the last and smallest part.
    for offset in (*range(0, size, size // 30), *range(size - 1200, size, 64)):
        (data := bytearray(whole))[offset] ^= 4
        path.write_bytes(data)
        verdicts.append(damage_in(path))
        assert damage_in(io.BytesIO(data)) == verdicts[-1]
    assert len(set(verdicts)) > 5


@pytest.mark.parametrize("where", ["/", "runs/7"])
def test_a_model_lives_in_a_group_beside_the_users_data(trained, path, where):
    with h5py.File(path, "w") as file:
        group = file if where == "/" else file.create_group(where)
        group["mine"] = [1, 2, 3]
        kerchive.save(trained, group, metadata={"epoch": 3})
        kerchive.save(trained.optimizer, file.create_group("optimizer"))
    with h5py.File(path) as file:
        np.testing.assert_array_equal(
            kerchive.load(file[where]).predict_on_batch(X), trained.predict_on_batch(X)
        )
        assert kerchive.open(file[where]).metadata == {"epoch": 3}
        assert kerchive.verify(file[where]).tensors > 4
        (blank := compiled(mlp())).optimizer.build(blank.trainable_variables)
        kerchive.restore(blank.optimizer, file["optimizer"])
        for ours, theirs in zip(
            blank.optimizer.variables, trained.optimizer.variables, strict=True
        ):
            np.testing.assert_array_equal(ours, theirs)
        assert list(file[where]["mine"]) == [1, 2, 3]


@pytest.mark.parametrize("libver", ["earliest", "latest"])
def test_an_archive_at_the_root_of_a_users_file_is_also_read_by_its_path(trained, path, libver):
    with h5py.File(path, "w", libver=libver) as file:
        file["mine"] = np.arange(100_000)
        kerchive.save(trained, file)
    np.testing.assert_array_equal(
        kerchive.load(path).predict_on_batch(X), trained.predict_on_batch(X)
    )
    assert kerchive.verify(path).tensors > 4


def test_a_saved_file_is_read_and_replaced_through_h5py(trained, path):
    kerchive.save(trained, path)
    with h5py.File(path, "r+") as file:
        np.testing.assert_array_equal(
            kerchive.load(file).predict_on_batch(X), trained.predict_on_batch(X)
        )
        kit.save(file, 2)
        assert list(file) == ["kerchive"]
    assert kit.number_in(path) == 2
    assert kerchive.verify(path).tensors == 1
