"""URLs that choose a cloud driver, or a file system in front of one."""

import pytest
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.registry import _registry

import kerchive
from stores import kit

pytestmark = pytest.mark.once("jax")


def test_an_azure_url_names_its_account_and_its_cloud():
    options = {"account_key": "ZHVtbXk="}
    found = kerchive.stores.address("abfss://models@team.dfs.core.cloud.invalid/m.h5", options)
    assert found.driver.blob("m.h5").url == "https://team.blob.core.cloud.invalid/models/m.h5"


@pytest.mark.on("moto")
def test_a_file_system_put_in_place_of_a_stock_one_is_used(store, monkeypatch):
    class Fake(MemoryFileSystem):
        protocol = "s3"
        store, pseudo_dirs = {}, [""]

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("s3://"))

    monkeypatch.setitem(_registry, "s3", Fake)
    for number in (1, 2):
        store.save(number)
    assert list(Fake.store) == [store.url().removeprefix("s3:/")]
    assert store.number() == 2


@pytest.mark.on("moto")
def test_a_subclass_of_s3fs_serves_a_scheme_of_its_own(store, server, monkeypatch):
    import s3fs

    class Ours(s3fs.S3FileSystem):
        protocol = "ours"

        def __init__(self, **options):
            super().__init__(**server.options | options)

    monkeypatch.setitem(_registry, "ours", Ours)
    ours = kit.Store("ours", store.folder.replace("s3://", "ours://"))
    for number in (1, 2):
        ours.save(number)
    assert (ours.number(), store.number(), ours.address.names()) == (2, 2, ["model.h5"])


@pytest.mark.on("moto")
@pytest.mark.parametrize("cache", ["simplecache", "filecache"])
def test_a_cache_in_front_of_a_url_downloads_once(store, relay, tmp_path, cache):
    store.save(1)
    options = {"s3": store.options, cache: {"cache_storage": str(tmp_path)}}
    for _ in range(2):
        relay.requests.clear()
        assert kit.number_in(f"{cache}::{store.url()}", storage_options=options) == 1
    assert sum(request.received for request in relay.requests) < 1000
    kit.save(f"{cache}::{store.url()}", 2, storage_options=options)
    assert store.number() == kit.number_in(f"{cache}::{store.url()}", storage_options=options) == 2
