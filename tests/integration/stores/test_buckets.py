"""Requests, retries and refusals, seen from between the client and a real server."""

import asyncio
import itertools
import logging
import re
import socket
import threading
import traceback
import uuid

import numpy as np
import pytest

import kerchive
from servers import buckets, processes
from stores import kit
from training import stateful
from zoo.base import X, Y, compiled, keras, layers, mlp

pytestmark = [pytest.mark.once("jax"), pytest.mark.on("moto", "seaweedfs", "azurite", "gcs")]
on_s3 = pytest.mark.on("moto", "seaweedfs")


@pytest.fixture
def no_back_off(monkeypatch):
    sleep = asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda delay, *rest: sleep(min(delay, 0.01), *rest))


@pytest.fixture(scope="module")
def many_tensors(tmp_path_factory):
    model = keras.Sequential([keras.Input((96,)), *(layers.Dense(96) for _ in range(375))])
    kerchive.save(model, path := tmp_path_factory.mktemp("many") / "model.h5")
    return path


def is_part(request):
    return request.sent > kit.MB


def test_750_tensors_open_in_10_requests_and_one_is_read_alone(
    store, relay, many_tensors, record_property
):
    data = many_tensors.read_bytes()
    with store.address.child("model.h5").publish(len(data), overwrite=True, durable=True) as sink:
        sink.write(data)

    def cost(label):
        requests, received = len(relay.requests), sum(r.received for r in relay.requests)
        record_property(label, f"{requests} requests, {received} of {len(data)} bytes")
        relay.requests.clear()
        return requests, received

    relay.requests.clear()
    with kerchive.open(store.url(), storage_options=store.options) as archive:
        assert len(archive.tensors) == 750
        assert cost("open")[0] <= 10
        name = [name for name in archive.tensors if name.endswith("kernel")][200]
        np.testing.assert_array_equal(
            archive.tensors[name], kerchive.open(many_tensors).tensors[name]
        )
        requests, received = cost("one tensor")
        assert requests <= 10
        assert received < len(data) / 20
    assert kerchive.verify(store.url(), storage_options=store.options).tensors == 750
    assert cost("all")[0] <= 15


@pytest.mark.not_on("gcs")
def test_parts_go_up_and_ranges_come_down_side_by_side(store, relay):
    def meet_if(is_chosen):
        barrier, arrivals, met = threading.Barrier(2, timeout=60), itertools.count(), []

        def spoil(request):
            if is_chosen(request) and next(arrivals) < 2:
                met.append(barrier.wait())

        relay.spoil = spoil
        return met

    def is_long_range(request):
        start, _, end = request.headers.get("x-ms-range", request.headers["Range"])[6:].partition(
            "-"
        )
        return int(end) - int(start) > kit.MB

    met = meet_if(is_part)
    store.save(1, size=kit.LARGE)
    assert sorted(met) == [0, 1]
    met = meet_if(lambda request: request.method == "GET" and is_long_range(request))
    assert store.number() == 1
    assert sorted(met) == [0, 1]


def test_passing_failures_are_retried(store, relay, no_back_off):
    relay.spoil = lambda request: 503 if len(relay.requests) in (1, 4, 6) else None
    store.save(1, size=kit.LARGE)
    relay.requests.clear()
    assert store.number() == 1


def test_an_answer_that_breaks_off_is_asked_for_again(store, relay, no_back_off):
    store.save(1, size=kit.MB)
    relay.requests.clear()
    relay.spoil = lambda request: "cut" if len(relay.requests) == 2 else None
    assert store.number() == 1


def test_lasting_failures_get_one_series_of_retries(store, relay, no_back_off):
    # On S3, a 503 is throttling, which lasts until the deadline.
    relay.spoil = lambda request: 500 if store.kind in ("moto", "seaweedfs") else 503
    for action in (store.number, store.address.names, lambda: store.save(1)):
        relay.requests.clear()
        with pytest.raises(kerchive.StoreError, match=store.folder) as caught:
            action()
        assert not isinstance(caught.value, kerchive.NotFoundError)
        assert 2 <= len(relay.requests) <= 6


def s3_error(status, code, message="Try later"):
    return status, [], f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode()


@pytest.mark.on("moto")
def test_s3_is_tried_under_throttling_until_the_deadline(store, relay, no_back_off):
    relay.spoil = lambda request: s3_error(503, "SlowDown") if len(relay.requests) % 20 else None
    store.save(1)
    assert store.number() == 1
    relay.spoil = lambda request: s3_error(503, "SlowDown")
    store.options["request_deadline"] = 1
    with pytest.raises(kerchive.StoreError, match=r"Try later|503|request_deadline"):
        store.save(2)


@pytest.mark.on("moto")
@pytest.mark.parametrize(("status", "code"), [(403, "SignatureDoesNotMatch"), (400, "InvalidPart")])
def test_an_s3_error_without_a_message_is_named_by_its_code(store, relay, status, code):
    relay.spoil = lambda request: s3_error(status, code, message="")
    with pytest.raises(kerchive.StoreError, match=code):
        store.save(1)


def is_commit(request):
    """Whether a request is the one that makes an object appear."""
    if request.method not in ("PUT", "POST") or re.search(r"uploads|partNumber", request.path):
        return False
    if span := re.fullmatch(r"bytes \d+-(\d+)/(\d+)", request.headers.get("Content-Range", "")):
        return int(span[1]) + 1 == int(span[2])
    return not re.search(r"comp=block&|comp=block$|=resumable", request.path)


def once(is_chosen, fault):
    faults = [fault]
    return lambda request: faults.pop() if faults and is_chosen(request) else None, faults


@pytest.mark.on("moto")
@pytest.mark.parametrize("size", [8, 9 * kit.MB])
def test_s3_commits_again_after_a_conflict(store, relay, no_back_off, size):
    relay.spoil, left = once(is_commit, s3_error(409, "ConditionalRequestConflict"))
    store.save(1, size=size, overwrite=False)
    assert (left, store.number()) == ([], 1)


@pytest.mark.not_on("gcs")
@pytest.mark.parametrize("size", [8, 9 * kit.MB])
def test_a_commit_whose_answer_is_lost_is_no_lost_race(store, relay, no_back_off, size):
    relay.spoil, left = once(is_commit, "lose")
    store.save(1, size=size, overwrite=False)
    assert (left, store.number()) == ([], 1)


@pytest.mark.on("gcs")
def test_a_part_of_which_gcs_has_kept_nothing_is_sent_again(store, relay):
    relay.spoil, left = once(is_part, 308)
    store.save(1, size=kit.LARGE)
    assert (left, store.number()) == ([], 1)


@pytest.mark.on("moto")
def test_an_access_point_names_the_host(store, monkeypatch):
    import aiobotocore.httpsession

    async def send(session, request):
        urls.append(request.url)
        raise PermissionError

    # Its host name cannot be a loopback one, so the request stops before it is sent.
    urls = []
    monkeypatch.setattr(aiobotocore.httpsession.AIOHTTPSession, "send", send)
    with pytest.raises(kerchive.StoreError):
        url = "s3://arn:aws:s3:us-east-1:123456789012:accesspoint/models/a/model.h5"
        kit.number_in(url, storage_options=store.options)
    assert re.fullmatch(r"http://models-123456789012\.127\.0\.0\.1:\d+/a/model.h5", urls[0])


@pytest.mark.on("moto")
def test_a_botocore_that_would_drop_the_condition_is_refused(store, monkeypatch):
    monkeypatch.setattr("botocore.__version__", "1.34.162")
    with pytest.raises(kerchive.UsageError, match=r"botocore 1\.35\.2"):
        store.save(1, overwrite=False)
    assert store.address.names() == []


def test_a_run_that_keeps_all_needs_no_right_to_delete(store, relay):
    relay.spoil = lambda request: 403 if request.method == "DELETE" else None
    stateful.forget_seeds()
    for epochs in (2, 3):
        checkpoint = kerchive.Checkpoint(store.folder, keep=None, storage_options=store.options)
        compiled(mlp()).fit(X, Y, epochs=epochs, callbacks=[checkpoint], verbose=0)
    assert len(kerchive.Run(store.folder, storage_options=store.options).list()) == 3
    assert "DELETE" not in {request.method for request in relay.requests}


def test_a_part_that_cannot_be_sent_leaves_the_old_file(store, relay, no_back_off):
    store.save(1)
    relay.spoil = lambda request: 500 if is_part(request) else None
    with pytest.raises(kerchive.StoreError, match="what it held before"):
        store.save(2, size=kit.LARGE)
    assert store.number() == 1


def test_denied_access_fails_at_once(store, relay):
    relay.spoil = lambda request: 403
    for action in (store.number, store.address.names, lambda: store.save(1)):
        relay.requests.clear()
        with pytest.raises(kerchive.StoreError, match=f"{store.folder}.*access is denied"):
            action()
        assert len(relay.requests) <= 2


def test_the_right_to_write_is_enough_to_save(store, relay):
    relay.spoil = lambda request: 403 if request.method in ("GET", "HEAD") else None
    store.save(1)
    relay.spoil = lambda request: None
    assert store.number() == 1


def test_a_missing_bucket_fails_at_once_and_is_not_made(store, relay):
    store.folder = store.folder.replace(buckets.BUCKET, "absent")
    for action in (lambda: store.save(1), store.number, store.address.names):
        relay.requests.clear()
        with pytest.raises(kerchive.StoreError, match=r"no (bucket|container) named absent"):
            action()
        assert len(relay.requests) <= 2


@pytest.mark.on("moto", "seaweedfs", "azurite", "gcs", "hdfs")
def test_a_server_that_stops_answering_does_not_hang_the_caller(store, server):
    store.save(1)
    hasty = kit.Store(store.kind, store.folder, {**(store.options or {}), "request_deadline": 0.5})
    with processes.stopped(server.name_node if store.kind == "hdfs" else server.process):
        for action in (hasty.number, hasty.address.names, lambda: hasty.save(2)):
            with pytest.raises(kerchive.StoreError, match=r"no answer in 0\.5 s.*request_deadline"):
                action()
    assert store.number() == 1


def test_a_server_that_is_gone_is_an_error_and_not_a_missing_file(store, server, no_back_off):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        store.options = server.options_for(deaf.getsockname()[1])
        for action in (store.number, store.address.names, lambda: store.save(1)):
            with pytest.raises(kerchive.StoreError, match=r"(?i)connect") as caught:
                action()
            assert not isinstance(caught.value, kerchive.NotFoundError)


@pytest.mark.not_on("gcs")
def test_credentials_reach_no_file_log_or_error(store, relay, caplog, capfd):
    caplog.set_level(logging.DEBUG)
    report = store.save(1)
    reader = store.address.child("model.h5").open()
    reader.read_into(0, [data := memoryview(bytearray(reader.size))])
    archive = kerchive.open(store.url(), storage_options=store.options)
    relay.spoil = lambda request: 403
    with pytest.raises(kerchive.StoreError) as caught:
        store.save(2)
    said = [bytes(data), report, archive, store.address, caplog.text, capfd.readouterr()]
    text = repr([*said, traceback.format_exception(caught.value)])
    assert buckets.SECRET not in text
    assert buckets.AZURE_KEY not in text


@pytest.mark.on("seaweedfs", "azurite")
def test_a_wrong_key_is_denied_and_not_shown(store, server):
    store.options = server.options_for(server.port, "the-wrong-secret")
    for action in (store.number, lambda: store.save(1)):
        with pytest.raises(kerchive.StoreError, match="access is denied") as caught:
            action()
        assert "the-wrong-secret" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.on("gcs")
@pytest.mark.parametrize("size", [8, kit.LARGE])
def test_gcs_is_asked_to_create_exclusively_and_its_refusal_is_understood(store, relay, size):
    relay.spoil = lambda request: 412 if "ifGenerationMatch=0" in request.path else None
    with pytest.raises(kerchive.ExistsError):
        store.save(1, size=size, overwrite=False)


@pytest.mark.on("azurite")
def test_azure_takes_each_spelling(store):
    store.save(1)
    key = store.url().removeprefix(f"az://{buckets.BUCKET}")
    for host in ("", "@test.dfs.cloud.invalid"):
        url = f"abfss://{buckets.BUCKET}{host}{key}"
        assert kit.number_in(url, storage_options=store.options) == 1
    url = f"abfs://test.dfs.cloud.invalid/{buckets.BUCKET}{key}"
    assert kit.number_in(url, storage_options=store.options) == 1


@pytest.mark.on("azurite")
@pytest.mark.parametrize(
    "mark", [{"hdi_isfolder": "true"}, {"Hdi_isfolder": "True"}, {"is_directory": "true"}]
)
def test_azure_knows_a_folder_by_each_mark(store, mark):
    from azure.storage.blob import BlobClient

    key = store.url("folder").removeprefix(f"az://{buckets.BUCKET}/")
    blob = BlobClient.from_connection_string(
        store.options["connection_string"], buckets.BUCKET, key
    )
    blob.upload_blob(b"", metadata=mark)
    assert store.address.names() == []
    with pytest.raises(kerchive.StoreError, match="folder"):
        store.number("folder")


@on_s3
def test_an_interrupted_upload_leaves_no_parts(store, server):
    def interrupt():
        raise KeyboardInterrupt

    with kit.midway(interrupt), pytest.raises(KeyboardInterrupt):
        store.save(1, size=kit.LARGE)
    uploads = buckets.s3_client(server.port).list_multipart_uploads(Bucket=buckets.BUCKET)
    assert not [u for u in uploads.get("Uploads", ()) if store.url().endswith(u["Key"])]


@on_s3
@pytest.mark.parametrize("size", [8, 9 * kit.MB])
def test_s3_options_reach_the_requests(store, relay, server, size):
    extras = {"Metadata": {"team": "vision"}, "ChecksumAlgorithm": "SHA256"}
    store.options |= {"requester_pays": True, "s3_additional_kwargs": extras}
    store.save(1, size=size)
    assert (store.number(), store.address.names()) == (1, ["model.h5"])
    assert {request.headers["x-amz-request-payer"] for request in relay.requests} == {"requester"}
    key = store.url().split("/", 3)[3]
    head = buckets.s3_client(server.port).head_object(Bucket=buckets.BUCKET, Key=key)
    metadata = {name.lower(): value for name, value in head["Metadata"].items()}
    assert (metadata.keys(), metadata["team"]) == ({"team", "kerchiveupload"}, "vision")


@pytest.mark.on("moto")
def test_a_bucket_with_versions_gives_the_one_that_was_opened_or_named(store, server):
    client, bucket = buckets.s3_client(server.port), uuid.uuid4().hex
    client.create_bucket(Bucket=bucket)
    client.put_bucket_versioning(Bucket=bucket, VersioningConfiguration={"Status": "Enabled"})
    store.folder = f"s3a://{bucket}"
    store.save(1, size=kit.MB)
    first = "model.h5?versionId=" + client.head_object(Bucket=bucket, Key="model.h5")["VersionId"]
    with kerchive.open(
        store.url(), storage_options={**store.options, "version_aware": True}
    ) as old:
        store.save(2, size=kit.MB)
        assert (old.state["filler"] == 1).all()
    assert (store.number(first), store.number()) == (1, 2)
    with pytest.raises(kerchive.UsageError, match="version cannot be written"):
        store.save(3, first)


@pytest.mark.on("moto")
@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"request_deadline": 0}, "positive number"),
        ({"request_deadline": "5"}, "positive number"),
        ({"secert": "my-hidden-word"}, "secert.*storage_options"),
    ],
)
def test_bad_options_are_named(store, options, advice):
    store.options |= options
    with pytest.raises(kerchive.KerchiveError, match=advice) as caught:
        store.save(1)
    assert "my-hidden-word" not in str(caught.value)
