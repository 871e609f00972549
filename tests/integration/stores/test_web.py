"""Reading over HTTP."""

import logging
import os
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
