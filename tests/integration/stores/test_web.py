"""Reading over HTTP."""

import gzip
import logging
import os
import signal
import subprocess
import sys
import threading
import time
import traceback

import numpy as np
import pytest

import kerchive
from servers import web
from stores import kit
from zoo.base import X, mlp

pytestmark = pytest.mark.once("jax")
both_ways = pytest.mark.parametrize("site", ["ranges", "no ranges"], indirect=True)


@pytest.fixture
def site(tmp_path, request):
    ranges = getattr(request, "param", "ranges") == "ranges"
    with web.files(tmp_path, ranges=ranges) as port, web.relay(port) as relay:
        yield relay


def url_on(site, name="model.h5", user=""):
    return f"http://{user}127.0.0.1:{site.port}/{name}"


@both_ways
def test_a_model_is_loaded_through_a_redirect_and_a_query(site, tmp_path):
    kerchive.save(model := mlp(), tmp_path / "a é.h5")
    for name in ("a é.h5", "moved/a%20%C3%A9.h5?download=1"):
        np.testing.assert_array_equal(
            kerchive.load(url_on(site, name)).predict_on_batch(X), model.predict_on_batch(X)
        )


def test_opening_leaves_the_tensors_on_the_server(site, path):
    kit.save(path, 1, 8 * kit.MB)
    with kerchive.open(url_on(site)) as archive:
        assert sum(request.received for request in site.requests) < kit.MB / 2
        kit.save(path, 2, 8 * kit.MB)
        os.utime(path, (0, 0))
        with pytest.raises(kerchive.ChangedError):
            _ = archive.state


@pytest.mark.parametrize("name", ["a.safetensors", "a.weights.h5", "a.h5"])
def test_a_server_without_versions_never_mixes_two_files(tmp_path, name):
    model = mlp()

    def save(number):
        model.set_weights([np.full_like(weight, number) for weight in model.get_weights()])
        kerchive.save(model, tmp_path / name, state={"large": np.ones(kit.MB)} if is_ours else None)

    is_ours = name == "a.h5"
    save(1)
    with (
        web.files(tmp_path, versions=False) as port,
        web.relay(port) as site,
        kerchive.open(url_on(site, name)) as archive,
    ):
        save(2)
        if is_ours:
            # It is still read in ranges, as its checksums show the change.
            with pytest.raises(kerchive.FormatError):
                dict(archive.tensors)
        else:
            assert {n for array in archive.tensors.values() for n in array.flat} == {1}


@both_ways
@pytest.mark.parametrize("fault", [503, "cut"])
def test_a_passing_failure_is_retried(site, path, fault):
    kit.save(path, 1, kit.MB)
    site.spoil = lambda request: fault if len(site.requests) == 2 else None
    assert kit.number_in(url_on(site)) == 1


@pytest.mark.parametrize(
    ("status", "tries", "said"), [(503, 4, "HTTP 503"), (403, 1, "denied"), (404, 1, "no file")]
)
def test_a_lasting_failure_is_named_without_the_credentials(site, caplog, status, tries, said):
    caplog.set_level(logging.DEBUG)
    site.spoil = lambda request: status
    url = url_on(site, "model.h5?signature=hidden-one", user="me:hidden-two@")
    options = {"headers": {"X-Api-Key": "hidden-three"}}
    with pytest.raises(kerchive.StoreError, match=said) as caught:
        kerchive.load(url, storage_options=options)
    assert url_on(site) in str(caught.value)
    assert "hidden" not in "".join(traceback.format_exception(caught.value)) + caplog.text
    assert [request.headers["X-Api-Key"] for request in site.requests] == ["hidden-three"] * tries


def test_a_signed_url_is_sent_as_it_was_given(site, path):
    kit.save(path, 1)
    name = "model.h5?credential=me%2F2026%2Fs3&expires=10%3A00&signature=a%2Bb%3D"
    assert kit.number_in(url_on(site, name)) == 1
    assert {request.path for request in site.requests} == {f"/{name}"}


def test_a_signed_redirect_is_followed_as_it_was_spelt(site, path):
    kit.save(path, 1)
    signed = "/model.h5?credential=me%2F2026%2Fs3&expires=10%3A00&name=a%7Eb%2Cc"
    site.spoil = lambda r: (302, [("Location", signed)]) if r.path == "/latest" else None
    assert kit.number_in(url_on(site, "latest")) == 1
    assert {request.path for request in site.requests} == {"/latest", signed}


def test_credentials_stay_with_their_server_and_a_raw_redirect_is_escaped(site, tmp_path):
    kit.save(tmp_path / "a b.h5", 1)
    with web.relay(site.port) as first:
        first.spoil = lambda request: (302, [("Location", url_on(site, "a b.h5"))])
        options = {"headers": {"Authorization": "Bearer mine"}}
        assert kit.number_in(url_on(first), storage_options=options) == 1
    sent = [{r.headers["Authorization"] for r in server.requests} for server in (first, site)]
    assert sent == [{"Bearer mine"}, {None}]


def test_a_proxy_in_the_environment_is_used(site, tmp_path, path, monkeypatch):
    kit.save(path, 1)
    for name in ("no_proxy", "NO_PROXY", "HTTP_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with web.files(tmp_path / "nothing") as empty:
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{site.port}")
        assert kit.number_in(f"http://127.0.0.1:{empty}/model.h5") == 1
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        with pytest.raises(kerchive.NotFoundError):
            kit.number_in(f"http://127.0.0.1:{empty}/model.h5")


def test_a_busy_server_is_asked_again_for_as_long_as_it_says(site, path):
    kit.save(path, 1)
    site.spoil = lambda r: (429, [("Retry-After", "0")]) if len(site.requests) <= 9 else None
    assert kit.number_in(url_on(site)) == 1
    site.requests.clear()
    site.spoil = lambda request: (503, [("Retry-After", "Fri, 01 Jan 2100 00:00:00 GMT")])
    with pytest.raises(kerchive.StoreError, match="left alone past request_deadline"):
        kit.number_in(url_on(site))
    assert len(site.requests) == 1


@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_file_that_is_served_compressed_is_read(site, path, has_ranges):
    kit.save(path, 1, kit.MB)
    packed, encoding = gzip.compress(path.read_bytes()), ("Content-Encoding", "gzip")

    def answer(request):
        if has_ranges and request.headers["Range"] == "bytes=0-0":
            return 206, [encoding, ("Content-Range", f"bytes 0-0/{len(packed)}")], packed[:1]
        return 200, [encoding], packed

    site.spoil = answer
    assert kit.number_in(url_on(site)) == 1


@both_ways
def test_a_request_that_stalls_is_sent_again(site, path):
    kit.save(path, 1, kit.MB)
    has_ended = threading.Event()

    def stall_once(request):
        if request.headers["Range"] != "bytes=0-0":
            site.spoil = lambda request: None
            has_ended.wait()

    site.spoil = stall_once
    try:
        kerchive.verify(url_on(site), storage_options={"request_deadline": 10})
    finally:
        has_ended.set()


@pytest.mark.parametrize("call", ["load", "verify"])
def test_ctrl_c_ends_a_process_whose_reads_have_stalled(site, path, call):
    kerchive.save(mlp(inputs=kit.MB // 3), path)
    has_stalled, has_ended = threading.Event(), threading.Event()

    def stall(request):
        start, stop = map(int, request.headers["Range"].removeprefix("bytes=").split("-"))
        if start <= 4 * kit.MB <= stop:
            has_stalled.set()
            has_ended.wait()

    site.spoil = stall
    code = (
        "import signal, sys, kerchive; signal.signal(signal.SIGINT, signal.default_int_handler); "
        f"kerchive.{call}(sys.argv[1], storage_options={{'request_deadline': 3000}})"
    )
    with subprocess.Popen([sys.executable, "-c", code, url_on(site)]) as process:
        try:
            assert has_stalled.wait(120)
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == -signal.SIGINT
        finally:
            process.kill()
            has_ended.set()


def test_ranges_that_are_shorter_than_was_asked_are_joined(tmp_path, path):
    kit.save(path, 1, kit.MB)
    with web.files(tmp_path, most_bytes=50_000) as port:
        assert kit.number_in(f"http://127.0.0.1:{port}/model.h5") == 1


def test_the_web_is_read_only(site):
    with pytest.raises(kerchive.StoreError, match="read-only"):
        kit.save(url_on(site), 1)
    assert site.requests == []


@both_ways
def test_what_is_no_archive_says_so(site, path):
    for content, said in ((b"", "is empty"), (b"<html>Sign in</html>", "is an HTML page")):
        path.write_bytes(content)
        with pytest.raises(kerchive.FormatError, match=said):
            kerchive.load(url_on(site))


def test_a_large_read_is_spread_over_many_connections(site, path):
    kit.save(path, 1, 32 * kit.MB)
    together, arrivals = threading.Barrier(16, timeout=60), iter(range(16))

    def wait_for_the_others(request):
        first, last = map(int, request.headers["Range"][6:].split("-"))
        if last - first > kit.MB / 2 and next(arrivals, None) is not None:
            together.wait()

    site.spoil = wait_for_the_others
    assert kit.number_in(url_on(site)) == 1
    assert not together.broken and next(arrivals, None) is None


def test_a_server_that_takes_few_requests_at_a_time_is_sent_fewer(site, path, monkeypatch):
    monkeypatch.setattr("kerchive.stores.timeouts.FIRST_PAUSE_SECONDS", 0.001)
    kit.save(path, 1, 20 * kit.MB)
    places = threading.Semaphore(2)

    def throttle(request):
        if not places.acquire(blocking=False):
            return 429
        time.sleep(0.05)
        return places.release()

    site.spoil = throttle
    assert kit.number_in(url_on(site)) == 1


def test_a_read_goes_on_while_answers_that_break_off_bring_bytes(site, path, monkeypatch):
    monkeypatch.setattr("kerchive.stores.timeouts.FIRST_PAUSE_SECONDS", 0.001)
    kit.save(path, 1, kit.MB)

    def halve(request):
        first, last = map(int, request.headers["Range"][6:].split("-"))
        return "cut" if last - first > 1000 else None

    site.spoil = halve
    assert kit.number_in(url_on(site)) == 1
