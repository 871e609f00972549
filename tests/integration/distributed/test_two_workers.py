"""Two real processes make the same calls, with no `if is_chief`."""

import contextlib
import json
import os
import shutil
import signal
import socket
import zlib

import h5py
import numpy as np
import pytest

import flavours
import kerchive
from cluster import jobs
from golden import RELEASES, assert_resumed_exactly
from golden import workers as golden
from zoo.base import FLAVOUR, values

pytestmark = pytest.mark.cluster
LAYOUTS = {
    "jax": [pytest.param("data", marks=pytest.mark.thorough("jax")), "model"],
    "torch": ["data", "model"],
    "tensorflow": ["workers"],
    "tf_keras": ["chief"],
}


def free_ports():
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        return a.getsockname()[1], b.getsockname()[1]


def launch(phase, layout, folder):
    ports = free_ports()
    with contextlib.ExitStack() as stack:
        workers = []
        for rank in range(2):
            (folder / str(rank)).mkdir(exist_ok=True)
            log = stack.enter_context(open(folder / f"log-{rank}", "w"))
            arguments = "-m", "cluster.worker", phase, layout, folder, rank, *ports
            workers.append(stack.enter_context(flavours.start(*arguments, stdout=log, stderr=log)))
            stack.callback(workers[-1].kill)
        statuses = [worker.wait(400) for worker in workers]
    logs = "\n".join((folder / f"log-{rank}").read_text()[-3000:] for rank in range(2))
    return statuses, logs, [folder / f"seen-{rank}.json" for rank in range(2)]


@pytest.fixture(scope="module", params=LAYOUTS[FLAVOUR])
def seen(request, tmp_path_factory):
    folder, found = tmp_path_factory.mktemp("workers"), [{}, {}]
    if golden.LAYOUTS.get(FLAVOUR) == request.param:
        for release in RELEASES:
            shutil.copytree(golden.folder_in(release) / "run", folder / release.name)
    # The custom loop has no callback to take SIGTERM.
    ending = -signal.SIGKILL if FLAVOUR == "tensorflow" else -signal.SIGTERM
    for phase, status in ("first", ending), ("second", 0):
        statuses, logs, files = launch(phase, request.param, folder)
        assert statuses == [status, status], logs
        for own, file in zip(found, files, strict=True):
            own |= json.loads(file.read_text()) | {"folder": folder, "layout": request.param}
    return found


def test_the_chief_writes_one_file_and_no_worker_returns_before_it_is_there(seen):
    assert [(own["committed"], own["later"]) for own in seen] == [(True, True)] * 2
    assert os.listdir(seen[0]["folder"] / "1") == []
    assert [file.name for file in seen[0]["folder"].glob("*.h5")] == ["model.h5"]


def test_each_worker_gets_its_own_state_back_even_if_only_the_chief_sees_the_store(seen):
    assert seen[0]["whole"]["state"] != seen[1]["whole"]["state"] or FLAVOUR == "jax"
    for rank, own in enumerate(seen):
        assert own["restored"] == [own["whole"]["state"], rank, []]
        assert own["loaded"] == own["whole"]["state"]


@pytest.mark.only("jax", "torch")
def test_each_worker_writes_half_of_one_file_and_reads_what_it_holds(seen):
    is_sharded, path = seen[0]["layout"] == "model", seen[0]["folder"] / "large.kerchive"
    with h5py.File(path) as file:
        layer = file["model_weights/n1_wide"]
        kernel = layer[layer.attrs["weight_names"][0]]
        whole = kernel[()]
        assert (kernel.chunks is not None) == is_sharded
    assert np.array_equal(values(kerchive.load(path).weights)[2], whole)
    for rank, own in enumerate(seen):
        writers, written, read, is_same, delta = own["large"]
        assert (writers, is_same) == (2, True) and written < 0.55 and delta < 0.01
        assert read < 0.55 or not is_sharded
        assert own["overflow"] == [["wide/kernel"], True]
        (_, width), checksum = own["kernel"]
        assert zlib.crc32((whole[:, -width:] if rank else whole[:, :width]).tobytes()) == checksum


def test_an_interrupted_run_goes_on_bit_for_bit(seen):
    for own in seen:
        resumed = own["resumed"]
        assert 7 <= resumed["resumed"]["step"] <= 10
        assert resumed["resumed"]["reasons"] == []
        assert resumed | {"resumed": None} == own["whole"]


@pytest.mark.only(*golden.LAYOUTS)
@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_a_run_that_two_workers_of_a_release_left_resumes_exactly(seen, release):
    if seen[0]["layout"] != golden.LAYOUTS[FLAVOUR]:
        pytest.skip("There is no golden run with this layout")
    for rank, own in enumerate(seen):
        step, *resumed = own[release.name]
        left_alone = golden.folder_in(release) / f"left_alone-{rank}.json"
        assert step == golden.STOP
        assert_resumed_exactly(*resumed, json.loads(left_alone.read_text()))


@pytest.mark.parametrize(
    ("failure", "kind", "words"),
    [
        ("on_worker", "UnsavableError", "odd"),
        ("on_chief", "ExistsError", "overwrite=True"),
        ("in_background", "StoreError", "x.h5"),
        ("other_urls", "ClusterError", "x1.h5"),
        ("mismatch", "MismatchError", "missing"),
    ],
)
def test_a_failure_on_one_worker_is_raised_on_both(seen, failure, kind, words):
    for own in seen:
        assert own[failure][0] == kind and words in own[failure][1], own[failure]
        assert own["untouched"]


def test_a_worker_that_never_calls_is_named_and_one_can_opt_out(seen):
    kind, message = seen[0]["absent"]
    assert kind == "ClusterError" and "waiting for worker 1 to save to ../x.h5" in message
    if seen[0]["layout"] == "model":
        assert "every worker" in seen[0]["alone"][1]
    else:
        assert seen[0]["alone"] is None


def test_one_process_restores_the_whole_model_and_says_that_it_is_not_exact(seen):
    model = jobs.network(is_plain=seen[0]["layout"] == "model" and FLAVOUR == "torch")
    report = kerchive.restore(model, seen[0]["folder"] / "model.h5")
    assert "Not exact: the number of workers was 2, and is now 1." in str(report)
    halves = [np.float32(own["whole"]["state"][0]) for own in seen]
    kernel = np.concatenate(halves, axis=1) if seen[0]["layout"] == "model" else halves[1]
    np.testing.assert_array_equal(values(model.weights)[0], kernel, strict=True)
    if FLAVOUR == "tf_keras":
        means = np.float32([own["whole"]["state"][4] for own in seen])
        np.testing.assert_array_equal(values(model.weights)[4], means.mean(0))
