import pytest


@pytest.fixture(autouse=True)
def no_seed():
    """A Checkpoint compares a script's seed, so none is left over from another test."""
    from training import stateful

    stateful.forget_seeds()
