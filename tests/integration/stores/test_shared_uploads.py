"""Several workers, here threads, write one object together."""

import json
import re

import numpy as np
import pytest
from threads import on_workers, succeeding

import kerchive
import without_keras
from stores import kit
from without_keras import Variable

pytestmark = [pytest.mark.once("jax"), pytest.mark.on("moto", "seaweedfs", "azurite", "gcs")]
ARRAYS = {
    "sharded": np.random.default_rng(0).random((1500, 2002), "float32"),
    "replicated": np.random.default_rng(1).random(3_000_001, "float32"),
}


@pytest.fixture
def save(store, monkeypatch):
    without_keras.let_save_take_any_object(monkeypatch)

    def save(cluster, options=None, **more):
        step = 2002 // cluster.size
        half = (0, 1500), (step * cluster.rank, step * (cluster.rank + 1))
        state = {name: Variable(array) for name, array in ARRAYS.items()}
        state["sharded"].boxes = [half]
        options = options or store.options
        return kerchive.save(
            None, store.url(), state=state, cluster=cluster, storage_options=options, **more
        )

    return save


def assert_is_whole(store):
    with kerchive.open(store.url(), storage_options=store.options) as archive:
        assert all(np.array_equal(archive.tensors[f"@state/{n}"], a) for n, a in ARRAYS.items())
    assert list(store.address.driver.entries(store.address._path)) == ["model.h5"]


def test_each_worker_sends_about_half(store, server, save):
    from servers import web

    with web.relay(server.port) as first, web.relay(server.port) as second:
        relays = first, second
        report, _ = succeeding(lambda c: save(c, server.options_for(relays[c.rank].port)), 2)
    assert (report.writers, report.notes) == (2, ())
    assert report.nbytes < 1.15 * sum(array.nbytes for array in ARRAYS.values())
    if store.kind != "gcs":  # Its emulator answers an upload with an address of its own.
        assert all(
            0.35 < sum(r.sent for r in relay.requests) / report.nbytes < 0.65 for relay in relays
        )
    assert_is_whole(store)
    errors = on_workers(lambda cluster: save(cluster, overwrite=False), 2)
    assert [type(error) for error in errors] == [kerchive.ExistsError] * 2


def test_a_failure_in_mid_write_leaves_the_old_object_and_nothing_else(store, save):
    def fail():
        raise kerchive.StoreError("The disk is on fire.")

    succeeding(save, 2)
    with kit.midway(fail, after=11 * kit.MB):
        errors = on_workers(save, 2)
    assert all("on fire" in str(error) for error in errors)
    assert_is_whole(store)


@pytest.mark.on("moto")
def test_a_worker_that_cannot_reach_the_store_leaves_the_writing_to_the_chief(store, server, save):
    from servers import processes

    nowhere = server.options_for(processes.free_ports(1)[0])
    report, _ = succeeding(lambda c: save(c, nowhere if c.rank else None, timeout=4), 2)
    assert report.writers == 1 and "worker 1 cannot write" in report.notes[0]
    assert_is_whole(store)


@pytest.mark.on("moto")
def test_the_commit_lists_every_part_that_was_sent_as_ceph_demands(store, relay, save):
    succeeding(save, 2)
    sent = {m[1] for r in relay.requests if (m := re.search(r"partNumber=(\d+)", r.path))}
    (commit,) = (r.body for r in relay.requests if b"CompleteMultipartUpload" in r.body)
    assert set(re.findall(r"<PartNumber>(\d+)", commit.decode())) == sent
    assert_is_whole(store)


@pytest.mark.on("gcs")
def test_gcs_is_asked_to_delete_what_it_composes(store, relay, save):
    succeeding(save, 2)
    composing = [json.loads(r.body) for r in relay.requests if "/compose" in r.path]
    assert composing and all(body["deleteSourceObjects"] for body in composing)
