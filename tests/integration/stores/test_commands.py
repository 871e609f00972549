"""Stores that a command drives, when the process that saves is killed."""

import pytest

import kerchive
from stores import kit

pytestmark = [pytest.mark.once("jax"), pytest.mark.on("command")]


@pytest.mark.parametrize(
    ("step", "survivor"), [("put:1", 1), ("move:1", 1), ("move:2", 1), ("delete:1", 2)]
)
def test_sigkill_at_any_step_leaves_a_whole_file_and_the_next_save_tidies(
    store, fault, elsewhere, step, survivor
):
    store.save(1)
    fault(f"{step}:SIGKILL")
    assert elsewhere("save", store.url(), None, 2) == "SIGKILL"
    fault("::")
    assert (store.number(), store.address.names()) == (survivor, ["model.h5"])
    with pytest.raises(kerchive.ExistsError):
        store.save(3, overwrite=False)
    store.save(3)
    assert (store.number(), kit.everything_in(store)) == (3, ["model.h5"])


def test_deleting_a_file_also_deletes_the_version_that_was_set_aside(store, fault, elsewhere):
    store.save(1)
    fault("delete:1:SIGKILL")
    assert elsewhere("save", store.url(), None, 2) == "SIGKILL"
    store.address.child("model.h5").delete()
    assert kit.everything_in(store) == []
