"""The unit tests import no ML framework."""

import pytest

import without_keras


@pytest.fixture
def model(monkeypatch):
    """An object that `kerchive.save` takes in place of a model, and of which it stores nothing."""
    without_keras.let_save_take_any_object(monkeypatch)
    return object()
