"""A store never sees a model, so here `kerchive.save` takes any object in place of one."""

import pytest

from stores import kit
from stores.fixtures import (  # noqa: F401
    clients_stay_on_loopback,
    ctrl_c_interrupts,
    fault,
    short_pauses,
)


@pytest.fixture(autouse=True)
def _no_model_is_needed(model, monkeypatch):
    monkeypatch.setattr(kit, "empty_model", object)
