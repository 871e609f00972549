"""A signal's handler that saves is refused where kerchive holds a lock that the save may need."""

import signal
import sys
import uuid

import numpy as np
import pytest

import kerchive


def read_tensors(run):
    with kerchive.open(run.list()[0]) as archive:
        return dict(archive.tensors)


def verify(run):
    return kerchive.verify(run.list()[0])


DRIVERS = "kerchive.stores.drivers."


@pytest.mark.parametrize(
    ("package", "call"),
    [
        *((DRIVERS, call) for call in (kerchive.Run.steps, kerchive.Run.latest, read_tensors)),
        # Only these have HDF5 read a file that has its footer.
        *(("h5py.", call) for call in (kerchive.Run.latest, verify)),
    ],
)
def test_a_save_is_refused_inside_hdf5_and_inside_a_drivers_request(model, tmp_path, package, call):
    run, outcomes, seen = kerchive.Run(f"memory://{uuid.uuid4()}"), set(), set()
    run.save(1, model, state={"array": np.ones(3)})

    def handler(*_):
        try:
            kerchive.save(model, tmp_path / "handler.h5")
            outcomes.add("saved")
        except kerchive.UsageError as error:
            outcomes.add("refused" if "interrupted another call" in str(error) else str(error))

    def watch(frame, event, argument):
        is_inside = frame.f_globals.get("__name__", "").startswith(package)
        is_request = package == "h5py." or frame.f_code.co_name == "_once"
        if event == "call" and is_inside and is_request and frame.f_code not in seen:
            seen.add(frame.f_code)
            signal.raise_signal(signal.SIGINT)

    earlier = signal.signal(signal.SIGINT, handler)
    sys.setprofile(watch)
    try:
        call(run)
    finally:
        sys.setprofile(None)
        signal.signal(signal.SIGINT, earlier)
    assert outcomes == {"refused"}
