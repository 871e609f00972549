"""Paths and URLs as people give them, and the drivers that they choose."""

import importlib.util
import os
import traceback
import zipfile

import fsspec
import pytest

import kerchive
from kerchive.stores import urls
from stores import kit


@pytest.fixture
def store(tmp_path):
    kit.register()
    return kit.Store("fsspec", f"plain://{tmp_path}/store")


@pytest.mark.parametrize("name", ["m.h5", "a b é [1] #2 100%.h5", "what?.h5"])
@pytest.mark.parametrize(
    "spell",
    [
        str,
        os.fsencode,
        lambda path: path.as_uri(),
        lambda path: f"file://{path}",
        lambda path: f"file:{path}",
        lambda path: f"FILE://localhost{path}",
        lambda path: f"file://./{path.name}",
        lambda path: f"file://~/{path.name}",
        lambda path: f"./{path.name}",
    ],
)
def test_each_spelling_of_a_path_names_the_same_file(tmp_path, monkeypatch, spell, name):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    kit.save(spell(tmp_path / name), 1)
    assert os.listdir() == [name]
    assert kit.number_in(spell(tmp_path / name)) == 1


def test_a_file_url_finds_a_folder_whose_name_only_looks_escaped(tmp_path):
    (tmp_path / "a%20b").mkdir()
    kit.save(f"file://{tmp_path}/a%20b/m.h5", 1)
    assert kit.number_in(tmp_path / "a%20b" / "m.h5") == 1


@pytest.mark.parametrize("start", ["dbfs:/", "dbfs://", "dbfs:///", "DBFS:/"])
def test_dbfs_is_its_mount(tmp_path, monkeypatch, start):
    monkeypatch.setattr(urls, "DBFS_MOUNT", str(tmp_path / "dbfs"))
    with pytest.raises(kerchive.StoreError, match="needs DBFS mounted"):
        kit.save(f"{start}ml/m.h5", 1)
    (tmp_path / "dbfs").mkdir()
    kit.save(f"{start}ml/m.h5", 1)
    assert kit.number_in(tmp_path / "dbfs/ml/m.h5") == kit.number_in(f"{start}ml/m.h5") == 1


@pytest.mark.parametrize(
    ("scheme", "extra"),
    [("s3", "s3"), ("gs", "gcs"), ("abfs", "azure"), ("hdfs", "hdfs"), ("https", "http")],
)
def test_a_missing_driver_names_its_extra(monkeypatch, tmp_path, scheme, extra):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("HADOOP_HOME", raising=False)
    with pytest.raises(kerchive.StoreError, match=rf"Install kerchive\[{extra}\]"):
        kerchive.stores.address(f"{scheme}://127.0.0.1/m.h5")


def test_a_missing_fsspec_driver_says_what_fsspec_says(monkeypatch):
    entry = {"class": "nonesuch.FileSystem", "err": "Install nonesuchfs"}
    monkeypatch.setitem(
        importlib.import_module("fsspec.registry").known_implementations, "no", entry
    )
    with pytest.raises(kerchive.StoreError, match="Install nonesuchfs"):
        kerchive.load("no://a/m.h5")


def test_a_file_is_read_inside_a_zip(path, tmp_path):
    kit.save(path, 1, kit.MB)
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as bundle:
        bundle.write(path, "inner/m.h5")
    assert kit.number_in(f"zip://inner/m.h5::{tmp_path}/a.zip") == 1
    assert kit.number_in("zip://inner/m.h5", storage_options={"fo": f"{tmp_path}/a.zip"}) == 1


def test_memory_urls_are_fsspecs_own(tmp_path):
    url = f"memory://{tmp_path.name}/m.h5"
    kit.save(url, 1)
    fsspec.filesystem("memory").copy(url, f"{url}.copy")
    assert kit.number_in(f"{url}.copy") == 1


def test_a_copy_that_breaks_off_gives_the_old_file_its_name_back(store, tmp_path, monkeypatch):
    def copy(self, source, target):
        with open(source, "rb") as reader, open(target, "wb") as writer:
            writer.write(reader.read(100 if source.endswith("-part") else -1))
            if reader.read():
                raise OSError("the line went dead")

    store.save(1)
    monkeypatch.setattr(kit.PlainFileSystem, "cp_file", copy)
    with pytest.raises(kerchive.StoreError, match="the line went dead"):
        store.save(2)
    assert (store.number(), os.listdir(tmp_path / "store")) == (1, ["model.h5"])


@pytest.mark.parametrize("method", ["__init__", "ls"])
def test_credentials_that_a_driver_quotes_are_left_out(store, monkeypatch, method):
    url = "plain://me:hidden/one@host/m.h5?sig=hidden-two"
    options = {"password": "hidden three", "client": {"api_key": "hidden-four"}}

    def complain(*_, **__):
        raise RuntimeError(f"cannot use {url} with {options}")

    monkeypatch.setattr(kit.PlainFileSystem, method, complain)
    with pytest.raises(kerchive.StoreError, match=r"plain://host/m\.h5.*cannot use") as caught:
        kit.save(url, 1, storage_options=options)
    assert "hidden" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("uri", "advice"),
    [
        ("runs:/0123abcd/model.h5", "kerchive.mlflow"),
        ("Models:/net/1", "kerchive.mlflow"),
        ("mlflow-artifacts://localhost/0/model.h5", "kerchive.mlflow"),
        ("wandb-artifact:/team/net:v1", "own client"),
        ("hf:/org/net/model.h5", "two slashes"),
        ("S3:/bucket/model.h5", "two slashes"),
        ("wasbs:/container/model.h5", "two slashes"),
    ],
)
def test_a_uri_of_a_known_scheme_is_never_a_local_folder(tmp_path, monkeypatch, uri, advice):
    monkeypatch.chdir(tmp_path)
    for call in (lambda: kit.save(uri, 1), lambda: kerchive.open(uri), kerchive.Run(uri).list):
        with pytest.raises(kerchive.UsageError, match=advice):
            call()
    assert os.listdir() == []


@pytest.mark.parametrize("name", ["trial:/model.h5", "./runs:/model.h5", "runs:1/model.h5"])
def test_other_names_with_a_colon_are_local(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    kit.save(name, 1)
    assert os.path.isfile(name)
